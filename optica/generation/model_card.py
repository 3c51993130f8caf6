"""A pipeline's model card, which the Hugging Face Hub shows as its page."""

import hashlib
import json
from pathlib import Path

from optica.config.model import ModelConfig
from optica.generation.serialization import PipelineConfig
from optica.model.transformer import OpticaTransformer

MODEL_CARD_FILE = "README.md"
_BODY_TEMPLATE = """
# A text-to-video model for Optica

```sh
optica generate "a prompt" --model DIRECTORY_OR_HUB_ID
```

| Property | Value |
|---|---|
{table}

`vae/` and `text_encoder/` are the encoders that the model runs with. Pretrained encoders and
any base model remain under their original licenses.
"""


def write_model_card(path: Path, model: OpticaTransformer, config: PipelineConfig) -> None:
    """Write a generated model card. `path` is in a staging directory, so it needs no atomicity."""
    path.write_text(_append_checksum(_format_model_card(model, config)), encoding="utf-8")


def is_user_written(path: Path) -> bool:
    """Return whether `path` exists and lacks the valid checksum that ends a generated card."""
    if not path.exists():
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    body, _, _ = text.rpartition("<!--")
    return text != _append_checksum(body)


def _append_checksum(text: str) -> str:
    return f"{text}<!-- {hashlib.sha256(text.encode()).hexdigest()[:12]} -->\n"


def _format_model_card(model: OpticaTransformer, config: PipelineConfig) -> str:
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    properties = {
        "Architecture": _describe_architecture(model.config),
        "Transformer": f"{parameter_count:,} parameters, in {model.config.num_layers} blocks of "
        f"hidden size {model.config.hidden_size}",
        "Latents": f"{model.config.in_channels} channels, with the VAE in {config.vae_mode} mode",
        "Video": f"{config.video} and {config.video.fps} fps",
        "Sampling": f"{config.sampling.steps} steps, guidance scale {config.sampling.guidance:g}",
        "Trained for image-to-video": "Yes" if config.from_image else "No",
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in properties.items())

    metadata = {"library_name": "optica", "pipeline_tag": "text-to-video"}
    if config.base_model:
        metadata["base_model"] = config.base_model
    # A JSON string is a valid YAML scalar.
    front_matter = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())
    return f"---\n{front_matter}---\n{_BODY_TEMPLATE.format(table=table)}"


def _describe_architecture(config: ModelConfig) -> str:
    if config.chunk_size is None:
        return "Bidirectional"
    return "Causal, by Conditional Residual Prediction" if config.free_branch else "Causal"
