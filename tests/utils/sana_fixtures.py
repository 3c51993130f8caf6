"""NVIDIA's SANA checkpoints as diffusers saves them, with small random weights."""

import inspect
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

CORRUPTION_KINDS = ("missing", "extra", "misshapen")
TEXT_CHANNELS = 16
WORDS = "a red ball cat walks on the grass blurry motion score: 10. 30. yellow disc"


def randomize_weights(model):
    """Reinitialize `model`, since diffusers' initialization is too small to expose some bugs."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("weight") and parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def get_tensor_shapes(tensors):
    return {key: tensor.shape for key, tensor in tensors.items()}


def create_wan_vae():
    from diffusers import AutoencoderKLWan

    return randomize_weights(AutoencoderKLWan(base_dim=8, num_res_blocks=1))


def get_latent_statistics(vae):
    """Return the mean and the standard deviation in a Wan VAE's config, each (C, 1, 1, 1)."""
    mean = torch.tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
    std = torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1)
    return mean, std


def create_dc_ae():
    from diffusers import AutoencoderDC

    return AutoencoderDC(
        latent_channels=8,
        scaling_factor=0.41407,
        encoder_block_out_channels=[8] * 6,
        encoder_layers_per_block=[1] * 6,
        decoder_block_out_channels=[8] * 6,
        decoder_layers_per_block=[1] * 6,
    ).eval()


def _get_cross_attention_config(head_count, head_dim):
    return {
        "num_cross_attention_heads": head_count,
        "cross_attention_head_dim": head_dim,
        "cross_attention_dim": head_count * head_dim,
        "caption_channels": TEXT_CHANNELS,
        "qk_norm": "rms_norm_across_heads",
    }


def create_video_transformer(head_dim=16):
    from diffusers import SanaVideoTransformer3DModel

    model = SanaVideoTransformer3DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=head_dim,
        mlp_ratio=3.0,
        **_get_cross_attention_config(head_count=2, head_dim=head_dim),
    )
    return randomize_weights(model)


def create_image_transformer(heads):
    """Build SANA-1.5. With over 2 `heads`, self attention has more than cross attention does."""
    from diffusers import SanaTransformer2DModel

    model = SanaTransformer2DModel(
        in_channels=8,
        out_channels=8,
        num_layers=4,
        num_attention_heads=heads,
        attention_head_dim=64 // heads,
        **_get_cross_attention_config(head_count=2, head_dim=32),
    )
    return randomize_weights(model)


def get_default_instruction(pipeline):
    """Return the lines that a diffusers pipeline prepends to each prompt by default."""
    return inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default


def _create_tokenizer():
    """Build a case-sensitive tokenizer that merges a space with the next word, as Gemma's does."""
    import transformers
    from diffusers import SanaPipeline, SanaVideoPipeline
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    instructions = [
        "\n".join(get_default_instruction(pipeline_class))
        for pipeline_class in (SanaPipeline, SanaVideoPipeline)
    ]
    trainer = trainers.WordLevelTrainer(
        special_tokens=["<pad>", "<unk>", "<bos>"], show_progress=False
    )
    tokenizer.train_from_iterator([*instructions, WORDS, WORDS.upper()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def _create_gemma(vocabulary_size):
    import transformers

    config = transformers.Gemma2Config(
        vocab_size=vocabulary_size,
        hidden_size=TEXT_CHANNELS,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        initializer_range=0.2,
    )
    return transformers.Gemma2Model(config).eval()


def _save_pipeline(pipeline_class, directory, *, vae, transformer, flow_shift):
    from diffusers import DPMSolverMultistepScheduler

    scheduler = DPMSolverMultistepScheduler(
        flow_shift=flow_shift, use_flow_sigmas=True, prediction_type="flow_prediction"
    )
    tokenizer = _create_tokenizer()
    text_encoder = _create_gemma(len(tokenizer))
    pipeline = pipeline_class(tokenizer, text_encoder, vae, transformer, scheduler)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained(directory, max_shard_size="200KB")
    return pipeline


def save_video_pipeline(directory, head_dim=16):
    """Save a SANA-Video pipeline, and return it."""
    from diffusers import SanaVideoPipeline

    torch.manual_seed(0)
    vae = create_wan_vae()
    transformer = create_video_transformer(head_dim)
    return _save_pipeline(
        SanaVideoPipeline, directory, vae=vae, transformer=transformer, flow_shift=8.0
    )


def save_image_pipeline(directory, heads=4):
    """Save a SANA-1.5 pipeline, and return it."""
    from diffusers import SanaPipeline

    torch.manual_seed(0)
    vae = create_dc_ae()
    transformer = create_image_transformer(heads)
    return _save_pipeline(SanaPipeline, directory, vae=vae, transformer=transformer, flow_shift=3.0)


def copy_as_longsana(source_directory, output_directory):
    """Copy SANA-Video as LongSANA, which differs only in its weights and transformer class."""
    shutil.copytree(source_directory, output_directory, dirs_exist_ok=True)
    class_name = "SanaVideoCausalTransformer3DModel"
    update_json_file(output_directory / "transformer" / "config.json", _class_name=class_name)
    update_json_file(output_directory / "model_index.json", transformer=["diffusers", class_name])
    return output_directory


def update_json_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_shard(directory, key, edit):
    """Replace the tensors of the file that holds `key` with `edit(tensors)`."""
    path = next(path for path in directory.glob("*.safetensors") if key in load_file(path))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, metadata={"format": "pt"})


def corrupt_tensor(directory, kind, key):
    """Apply one of `CORRUPTION_KINDS` at `key`. Return the key that an error must name."""
    if kind == "missing":
        edit_shard(directory, key, lambda tensors: {k: v for k, v in tensors.items() if k != key})
        return key
    corrupt_key = key.replace(".weight", ".surplus.weight") if kind == "extra" else key
    edit_shard(directory, key, lambda tensors: tensors | {corrupt_key: torch.ones(3)})
    return corrupt_key
