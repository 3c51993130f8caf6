"""The models of diffusers and transformers with random weights, and the compiled baselines.

Both libraries are imported on use, so that the other cases run without them.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.bench.case import BenchmarkConfig
from optica.bench.workloads import (
    NEGATIVE_PROMPT_TOKENS,
    PROMPT_TOKENS,
    STEP_SIGMA,
    BenchmarkScale,
    get_sana_arguments,
)
from optica.encoders import VAE, TextEncoder, load_vae
from optica.model.softmax_attention import SoftmaxAttention
from optica.model.transformer import OpticaTransformer
from optica.ops.qk_norm_rope import softmax_inputs

_SANA_TEXT_TOKENS = 300  # diffusers' pipeline pads every prompt to this length
_SANA_TRAINING_TIMESTEPS = 1000


def build_diffusers_transformer(model: OpticaTransformer) -> Any:
    """Build a diffusers SANA-Video transformer that shares the weight tensors of `model`."""
    from accelerate import init_empty_weights
    from diffusers import SanaVideoTransformer3DModel

    with init_empty_weights(include_buffers=False):
        diffusers_model = SanaVideoTransformer3DModel(**get_sana_arguments(model.config))
    diffusers_model.load_state_dict(model.state_dict(), assign=True)
    return diffusers_model.to(model.device).eval()


def build_diffusers_pipeline(model: OpticaTransformer, diffusers_vae: Any) -> Any:
    """Build a diffusers SANA-Video pipeline on the weights of `model`, with no text encoder."""
    from diffusers import DPMSolverMultistepScheduler, SanaVideoPipeline

    pipeline = SanaVideoPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers_vae,
        transformer=build_diffusers_transformer(model),
        scheduler=DPMSolverMultistepScheduler(
            flow_shift=8.0, use_flow_sigmas=True, prediction_type="flow_prediction"
        ),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def pad_embeddings(embeddings: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad and stack (L, channels) embeddings as diffusers does. Return them and their mask."""
    padded = [F.pad(text, (0, 0, 0, _SANA_TEXT_TOKENS - len(text))) for text in embeddings]
    masks = [torch.arange(_SANA_TEXT_TOKENS, device=text.device) < len(text) for text in embeddings]
    return torch.stack(padded), torch.stack(masks)


def prepare_diffusers_forward(
    diffusers_model: Any, latents: Tensor, embeddings: list[Tensor]
) -> Callable[[], Tensor]:
    """Return a function that runs `latents` with each embedding, as diffusers' pipeline does."""
    text, text_mask = pad_embeddings(embeddings)
    text = text.to(diffusers_model.dtype)
    latents = torch.cat([latents] * len(embeddings)).to(diffusers_model.dtype)
    timesteps = torch.full(
        (len(latents),), STEP_SIGMA * _SANA_TRAINING_TIMESTEPS, device=latents.device
    )

    @torch.no_grad()
    def run_forward() -> Tensor:
        return diffusers_model(latents, text, timesteps, encoder_attention_mask=text_mask).sample

    return run_forward


def build_diffusers_vae(scale: BenchmarkScale) -> Any:
    """Build diffusers' Wan VAE in float32. Every call gives the same weights."""
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    return AutoencoderKLWan(**scale.vae).eval()


def build_optica_vae(config: BenchmarkConfig, video_mode: bool = False) -> VAE:
    """Load the weights of `build_diffusers_vae` into Optica's VAE."""
    with tempfile.TemporaryDirectory() as directory:
        build_diffusers_vae(config.scale).save_pretrained(directory)
        return load_vae(
            directory,
            dtype=config.dtype,
            device=config.device,
            mode="video" if video_mode else "image",
        )


class RandomGemma(TextEncoder):
    """A text encoder with the cost of Gemma-2-2B, random weights and fixed prompt lengths."""

    identity = "random"

    def __init__(self, scale: BenchmarkScale, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModel, Gemma2Config

        config = Gemma2Config(**scale.gemma)
        torch.manual_seed(0)
        with device:
            self._model = AutoModel.from_config(config, dtype=dtype).eval()
        self.channels = config.hidden_size
        self._device = device

    @torch.no_grad()
    def encode(self, prompt: str, negative: bool = False) -> Tensor:
        """Return (L, channels) embeddings, where L depends only on whether `prompt` is empty."""
        token_count = PROMPT_TOKENS if prompt else NEGATIVE_PROMPT_TOKENS
        token_ids = torch.arange(1, 1 + token_count)[None].to(self._device)
        output = self._model(token_ids, attention_mask=torch.ones_like(token_ids))
        return output.last_hidden_state[0]

    def save(self, pipeline_directory: Path) -> None:
        """Raise NotImplementedError."""
        raise NotImplementedError("RandomGemma cannot be saved")


@contextmanager
def compile_modules(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Compile each module separately in this context, so that similar blocks share graphs."""
    modules = list(modules)
    torch.compiler.reset()
    try:
        for module in modules:
            module.compile(dynamic=False)
        # Past its recompilation limit torch would run eagerly, which would inflate the speedup.
        with torch._dynamo.config.patch(
            fail_on_recompile_limit_hit=True, recompile_limit=256, accumulated_recompile_limit=4096
        ):
            yield
    finally:
        for module in modules:
            module._compiled_call_impl = None  # `Module.compile` has no public inverse


@contextmanager
def exclude_kv_cache_from_compile(model: OpticaTransformer) -> Iterator[None]:
    """Run softmax attention eagerly in this context, with its norms and RoPE compiled separately.

    If it were traced, the views of the KV cache would be recompiled for each chunk, and copied.
    """
    attention_by_block = {
        block: block.attn1
        for block in model.transformer_blocks
        if isinstance(block.attn1, SoftmaxAttention)
    }
    eager_reference = softmax_inputs.reference
    try:
        softmax_inputs.reference = torch.compile(eager_reference, dynamic=False)
        for block, attention in attention_by_block.items():
            block.attn1 = torch.compiler.disable(attention)
        model.record_layer_spec()  # blocks with modified layers would not share their graphs
        yield
    finally:
        softmax_inputs.reference = eager_reference
        for block, attention in attention_by_block.items():
            block.attn1 = attention
        model.record_layer_spec()
