"""Small transformers models with random weights, saved as their publishers save them."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from optica.evaluation.scorers.vlm import RATING_SCORES

CPU = torch.device("cpu")
TEXT_SIZES = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
RED_BALL_TOKEN_IDS = torch.tensor([[2, 3, 4, 5]])  # "a red ball", for `save_tokenizer`
TEXT_MODEL_FACTORIES = {
    "gemma2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(
            **TEXT_SIZES, intermediate_size=8, num_key_value_heads=1, head_dim=8
        )
    ),
    "t5": lambda: transformers.T5Model(transformers.T5Config(**TEXT_SIZES, d_ff=8)),
    "t5_encoder": lambda: transformers.T5EncoderModel(transformers.T5Config(**TEXT_SIZES, d_ff=8)),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**TEXT_SIZES, intermediate_size=8)
    ),
}


def save_tokenizer(directory, template="<s> $A", words=("a", "red", "ball")):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "</s>", "<s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 2)])
    fast_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>"
    )
    fast_tokenizer.save_pretrained(directory)


def save_gemma(directory, **config_changes):
    config = transformers.Gemma2Config(
        **TEXT_SIZES, intermediate_size=8, num_key_value_heads=1, head_dim=8, **config_changes
    )
    model = transformers.Gemma2Model(config).eval()
    model.save_pretrained(directory)
    save_tokenizer(directory)
    return model


def save_dinov2(directory):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=8, patch_size=8
    )
    transformers.Dinov2Model(config).save_pretrained(directory)


def save_llava(directory):
    """Save a vision-language model with a token for each rating. Return (processor, model)."""
    words = ["<unk>", "<image>", "is", *reversed(RATING_SCORES)]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    fast_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    fast_tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    template = "<image> {{ messages[0].content[1].text }} "
    processor = transformers.LlavaProcessor(
        image_processor,
        fast_tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        chat_template=template,
        image_token="<image>",
        num_additional_image_tokens=1,
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.5}
    vision_config = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    text_config = transformers.LlamaConfig(vocab_size=len(words), **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision_config, text_config=text_config, image_token_index=1
    )
    model = transformers.LlavaForConditionalGeneration(config)
    processor.save_pretrained(directory)
    model.save_pretrained(directory)
    return processor, model.eval()


def add_tensors(directory, new_tensors, file_name="model.safetensors"):
    """Add tensors to a saved model, or replace those of the same names."""
    path = directory / file_name
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()  # a loaded model may have the file mapped
    save_file(tensors | new_tensors, path, metadata={"format": "pt"})


def edit_last_value(directory, file_name="model.safetensors"):
    """Change one value of the largest matrix, outside the first row that 0.5.0 fingerprinted."""
    tensors = load_file(directory / file_name)
    matrices = [name for name in sorted(tensors) if tensors[name].ndim == 2]
    name = max(matrices, key=lambda name: tensors[name].numel())
    edited = tensors[name].clone()
    edited[-1, -1] += 1
    add_tensors(directory, {name: edited}, file_name)
