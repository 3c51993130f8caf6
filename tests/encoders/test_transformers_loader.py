"""Each transformers model that Optica loads rejects the tensors that it would drop or cast."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from optica.encoders import load_text_encoder
from optica.errors import InputError
from optica.evaluation.scorers.vlm import VlmScorer
from optica.preparation.curation.deduplication import ImageEmbedder
from tests.utils.common import compute_relative_error
from tests.utils.sana_fixtures import corrupt_tensor, update_json_file
from tests.utils.transformers_fixtures import (
    CPU,
    RED_BALL_TOKEN_IDS,
    TEXT_SIZES,
    add_tensors,
    save_dinov2,
    save_gemma,
    save_llava,
    save_tokenizer,
)

FP8_CONFIG = {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": None, "dequantize": True}
}


def run_embedder(directory):
    return ImageEmbedder(str(directory), CPU)(torch.zeros(1, 8, 8, 3, dtype=torch.uint8))


LOADERS = {
    "text_encoder": (save_gemma, load_text_encoder),
    "embedder": (save_dinov2, run_embedder),
    "scorer": (save_llava, lambda directory: VlmScorer(str(directory), CPU)),
}


@pytest.fixture(params=LOADERS)
def saved_model(request, tmp_path):
    """Return the model's load function, and the name and value of one of its weight matrices."""
    save_model, load_model = LOADERS[request.param]
    save_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    name = min(name for name in tensors if ".mlp." in name and tensors[name].ndim == 2)
    return lambda: load_model(tmp_path), name, tensors[name].clone()


@pytest.mark.parametrize(
    "template, expected",
    [
        ("{module}.weight_scale", "weight_scale"),
        ("{module}.lora_A.weight", "lora_A.weight"),
        ("base_model.model.{module}.lora_B.weight", "lora_B.weight"),
        ("scaled_fp8", "scaled_fp8"),
    ],
)
def test_unused_tensor_is_rejected_by_name(template, expected, saved_model, tmp_path):
    load_model, name, _ = saved_model
    add_tensors(tmp_path, {template.format(module=name.removesuffix(".weight")): torch.ones(1)})
    with pytest.raises(InputError, match=expected):
        load_model()


@pytest.mark.parametrize(
    "dtype, expected", [(torch.float8_e4m3fn, "F8_E4M3"), (torch.int8, "I8"), (torch.uint8, "U8")]
)
def test_quantized_weight_is_rejected_by_name(dtype, expected, saved_model, tmp_path):
    load_model, name, weight = saved_model
    add_tensors(tmp_path, {name: weight.to(dtype)})
    with pytest.raises(InputError, match=rf"{name} \({expected}\)"):
        load_model()


def test_missing_tensor_is_rejected_by_name(saved_model, tmp_path):
    load_model, name, _ = saved_model
    corrupt_tensor(tmp_path, "missing", name)
    with pytest.raises(InputError, match=f"lacks .*mlp{name.partition('mlp')[2]}"):
        load_model()


def test_peft_adapter_beside_weights_is_rejected(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = save_gemma(tmp_path)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="merge_and_unload"):
        load_text_encoder(tmp_path)


def save_scaled_fp8_gemma(directory, scale_suffix, quantization_config):
    """Return the model with the dequantized weights."""
    model = save_gemma(directory)
    tensors = {}
    for name, weight in model.state_dict().items():
        if name.endswith("proj.weight"):
            scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[name + scale_suffix] = scale.view(1, 1).clone()
            weight.copy_(tensors[name].float() * scale)
    add_tensors(directory, tensors)
    update_json_file(directory / "config.json", **quantization_config)
    return model


@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "unknown"}}])
def test_scaled_fp8_text_encoder_is_rejected(config, tmp_path):
    save_scaled_fp8_gemma(tmp_path, "_scale", config)
    with pytest.raises(InputError, match=r"down_proj\.weight_scale"):
        load_text_encoder(tmp_path)


def test_fp8_text_encoder_that_transformers_dequantizes_is_accepted(tmp_path):
    model = save_scaled_fp8_gemma(tmp_path, "_scale_inv", FP8_CONFIG)
    expected = model(RED_BALL_TOKEN_IDS).last_hidden_state[0]
    assert compute_relative_error(load_text_encoder(tmp_path).encode("a red ball"), expected) < 1e-3


def test_fp8_text_encoder_with_missing_scale_is_rejected(tmp_path):
    save_scaled_fp8_gemma(tmp_path, "_scale_inv", FP8_CONFIG)
    corrupt_tensor(tmp_path, "missing", "layers.0.mlp.up_proj.weight_scale_inv")
    with pytest.raises(InputError, match=r"up_proj\.weight \(F8_E4M3\)"):
        load_text_encoder(tmp_path)


@pytest.mark.parametrize(
    "class_name, config_changes",
    [
        ("Gemma2ForCausalLM", {"tie_word_embeddings": False, "num_key_value_heads": 1}),
        ("T5ForConditionalGeneration", {}),
        ("UMT5ForConditionalGeneration", {}),
        ("BertForPreTraining", {}),
        ("DistilBertForMaskedLM", {}),
        ("ElectraForPreTraining", {}),
        ("BartForConditionalGeneration", {"encoder_ffn_dim": 8, "decoder_layers": 0}),
    ],
)
def test_unused_head_or_decoder_is_accepted(class_name, config_changes, tmp_path):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**TEXT_SIZES, **config_changes)
    model_class(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert load_text_encoder(tmp_path).encode("a red ball").shape == (4, 16)


def test_constant_buffers_of_old_checkpoints_are_accepted(tmp_path):
    config = transformers.GPT2Config(**TEXT_SIZES)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    expected = load_text_encoder(tmp_path).encode("a red ball").clone()
    buffers = {
        "transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril(),
        "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    add_tensors(tmp_path, buffers)
    assert torch.equal(load_text_encoder(tmp_path).encode("a red ball"), expected)


def test_integer_batch_norm_buffers_are_accepted(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    assert run_embedder(tmp_path).shape == (1, 8)
