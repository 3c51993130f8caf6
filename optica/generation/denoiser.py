"""A model's streaming forward passes, on static memory so that CUDA graphs can replay them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optica.config.model import ModelConfig
from optica.errors import ConfigError
from optica.generation import cuda_graphs
from optica.model.context import FoldedConstants, ForwardContext, ForwardMode, LayerModifications
from optica.model.embeddings import EmbeddedPrompts
from optica.model.feed_forward import FeedForward
from optica.model.kv_cache import AttentionWindow, KVCache, SlidingWindowKVCache
from optica.model.layout import CONV_STATE_LENGTH, PassLayout
from optica.model.transformer import OpticaTransformer
from optica.model.weight_offload import restore_required_weights
from optica.ops.backend import get_backend
from optica.ops.precision import get_autocast_dtype
from optica.ops.rope import Rope

MAX_CACHED_CHUNKS = 64  # chunks whose layouts and CUDA graphs are retained for the next video
MAX_TEXT_BUCKETS = 8  # each bucket has its own folded text constants and CUDA graphs


class DenoiserSpec(NamedTuple):
    """Everything that determines a denoiser's tensor shapes."""

    model: OpticaTransformer
    batch_size: int
    rows_per_sample: int  # 2 if a video's prompt and negative prompt run in one batch, else 1
    position_count: int  # the video's length, including a conditioning prefix
    grid: tuple[int, int]  # a position's height and width in tokens
    fp8: bool = False
    window: AttentionWindow | None = None  # None if the video fits in the window
    fp8_attention: bool = False


@dataclass
class _CachedPass:
    """The static state of one kind of forward pass."""

    rope_positions: range  # the chunk for which the layout's RoPE table was last computed
    contexts: list[ForwardContext]  # one for each block
    graphed_callable: cuda_graphs.GraphedCallable


class _PassKey(NamedTuple):
    """What two chunks must have in common to share a `_CachedPass`."""

    cache_positions: range
    is_clean: bool
    prompts: EmbeddedPrompts  # of the pass's rows, from a `_TextBucket`. Compared by identity


class _TextBucket(NamedTuple):
    """The static buffers of the prompts that have the same padded lengths."""

    all_rows: EmbeddedPrompts
    prompt_rows: (
        EmbeddedPrompts  # a view without the negative prompts, or `all_rows` if it has none
    )


class _RunSettings(NamedTuple):
    """The settings that a denoiser reads once, and that apply to a full video."""

    backend: str
    autocast_dtype: torch.dtype | None
    config: ModelConfig


class _ModelState(NamedTuple):
    """What the folded constants and the CUDA graphs assume. Every pass checks it for changes."""

    modifications: LayerModifications
    storage: list[tuple[int, torch.dtype]]  # each parameter's address and dtype
    versions: list[int]  # autograd's count of in-place writes to each parameter

    def has_same_layers(self, other: "_ModelState") -> bool:
        """Return whether the two differ at most by in-place writes to the weights."""
        return self.modifications == other.modifications and self.storage == other.storage


class Denoiser:
    """The KV cache, prompt buffers, folded constants and CUDA graphs of one video at a time.

    Call `start_video`. Then, for each chunk, call `predict` at each step, and `update_kv_cache`
    once.
    """

    def __init__(self, spec: DenoiserSpec) -> None:
        self.spec = spec
        self._run_settings = _read_run_settings(spec.model)
        self._mode = ForwardMode.for_inference(fp8=spec.fp8)
        self._model_state = _prepare_model(spec.model, self._mode)
        self._constants = FoldedConstants(spec.model)
        self._prompts_by_bucket: dict[tuple[int, ...], _TextBucket] = {}
        self._has_history = False
        self._reset_passes()

    def is_reusable_for(self, spec: DenoiserSpec) -> bool:
        """Return whether this denoiser's memory and graphs can serve a new video of `spec`."""
        return (
            spec == self.spec
            and _read_run_settings(spec.model) == self._run_settings
            and _read_model_state(spec.model).has_same_layers(self._model_state)
            and len(self._prompts_by_bucket) < MAX_TEXT_BUCKETS
        )

    @torch.inference_mode()
    def start_video(self, embeddings: Sequence[Tensor]) -> None:
        """Clear the KV cache, and set a (L, channels) text embedding for each batch row."""
        self._has_history = False
        self.set_prompts(embeddings)
        self._cache.clear()

    @torch.inference_mode()
    def set_prompts(self, embeddings: Sequence[Tensor]) -> None:
        """Set a (L, channels) text embedding for each batch row, for the chunks that follow.

        This recomputes every folded constant. That costs one read of the weights, and it picks up
        changes to them that autograd's version counters miss, such as writes through `.data`.
        The constants of offloaded weights are recomputed only if their fingerprint has changed.
        """
        model = self.spec.model
        self._update_model_state()
        head_dim = model.config.attention_head_dim
        padded_lengths = tuple(_round_up_text_length(len(text), head_dim) for text in embeddings)
        prompts = model.embed_prompts(embeddings, padded_lengths)
        if not self._prompts_by_bucket:
            fp8 = self.spec.fp8_attention and self._mode is not ForwardMode.BASELINE
            self._cache = _allocate_kv_cache(self.spec, len(embeddings), prompts.tokens, fp8=fp8)

        # Graphs read the buffers of a bucket's first prompts, so later prompts are copied there.
        has_negatives = self.spec.rows_per_sample > 1
        prompt_rows = prompts.select_first_rows(self.spec.batch_size) if has_negatives else prompts
        self._bucket = self._prompts_by_bucket.setdefault(
            tuple(prompts.lengths), _TextBucket(prompts, prompt_rows)
        )
        buffers = self._bucket.all_rows
        assert buffers.mask is not None
        assert prompts.mask is not None
        buffers.tokens.copy_(prompts.tokens)
        buffers.mask.copy_(prompts.mask)
        self._constants.refresh(*self._bucket)

    @torch.inference_mode()
    def predict(
        self, chunk: range, noisy: Tensor, sigma: float, *, prompts_only: bool = False
    ) -> Tensor:
        """Run the forward pass of one denoising step. The history is unchanged.

        Args:
            chunk: The chunk's positions in the video.
            noisy: (B, C, latent frames of the chunk, H, W).
            sigma: The noise level of `noisy`.
            prompts_only: Whether to omit the negative prompts' rows, which halves the work.

        Returns:
            The final branch's prediction, (rows, C, latent frames, H, W).
        """
        prompts = self._bucket.prompt_rows if prompts_only else self._bucket.all_rows
        cached_pass = self._prepare_pass(chunk, prompts, is_clean=False)

        def run_pass(noisy: Tensor, sigma: Tensor) -> Tensor:
            return self.spec.model.predict(noisy, sigma, prompts, cached_pass.contexts).final

        return cached_pass.graphed_callable(run_pass, noisy, noisy.new_full((1, 1), sigma))

    @torch.inference_mode()
    def update_kv_cache(self, chunk: range, clean: Tensor) -> None:
        """Update the KV cache, and the linear attention and conv states, with a finished chunk.

        Args:
            chunk: The chunk's positions in the video.
            clean: Its clean latents, (B, C, latent frames of the chunk, H, W).
        """
        model = self.spec.model
        prompts = self._bucket.all_rows
        cached_pass = self._prepare_pass(chunk, prompts, is_clean=True)

        def run_pass(clean: Tensor) -> Tensor:
            model.update_kv_cache(clean, prompts, cached_pass.contexts)
            return clean  # a graphed callable must return a tensor

        cached_pass.graphed_callable(run_pass, clean)
        self._has_history = True
        remaining_length = self.spec.position_count - chunk.stop
        next_chunk_length = min(remaining_length, model.config.chunk_size or remaining_length)
        self._cache.advance(chunk, next_chunk_length)

    def _prepare_pass(
        self, chunk: range, prompts: EmbeddedPrompts, *, is_clean: bool
    ) -> _CachedPass:
        """Find or create the pass for `chunk`, and bring its constants and its RoPE up to date."""
        weights_changed = self._update_model_state()
        if weights_changed:
            self._constants.refresh(*self._bucket)

        # Past the window, or with no softmax layers, later chunks differ only in RoPE. They share
        # one pass, so memory does not grow with the video's length.
        start = self._cache.cached_position_count
        if not self.spec.model.config.softmax_layers:
            start = min(start, CONV_STATE_LENGTH)
        key = _PassKey(range(start, start + len(chunk)), is_clean, prompts)
        if key not in self._passes:
            passes_per_bucket = 2 * MAX_CACHED_CHUNKS  # a noisy and a clean one for each chunk
            if len(self._passes) > passes_per_bucket * len(self._prompts_by_bucket):
                self._passes.popitem()  # evict the newest: the next video starts with the oldest
            self._passes[key] = self._create_pass(key)

        cached_pass = self._passes[key]
        if cached_pass.rope_positions != chunk:
            self._update_rope(cached_pass, chunk)
        return cached_pass

    def _create_pass(self, key: _PassKey) -> _CachedPass:
        model = self.spec.model
        row_count = len(key.prompts.lengths)
        layout = PassLayout(
            model.config,
            self.spec.grid,
            model.device,
            noisy_chunks=[] if key.is_clean else [key.cache_positions],
            clean_chunks=[key.cache_positions] if key.is_clean else [],
            rows_per_sample=row_count // self.spec.batch_size,
        )
        contexts = self._cache.create_contexts(
            layout,
            row_count=row_count,
            mode=self._mode,
            constants=self._constants,
            modifications=self._model_state.modifications,
        )
        graphed_callable = cuda_graphs.GraphedCallable(self._graph_capturer)
        return _CachedPass(key.cache_positions, contexts, graphed_callable)

    def _update_rope(self, cached_pass: _CachedPass, chunk: range) -> None:
        """Overwrite the pass's RoPE table in place, where its graph reads it."""
        model = self.spec.model
        rope = cached_pass.contexts[0].layout.rope
        branch_count = rope.slot_count // len(chunk)
        times = list(chunk) * branch_count
        theta = model.config.rope_theta
        rope.copy_from(Rope.from_times(times, self.spec.grid, rope.head_dim, theta, model.device))
        cached_pass.rope_positions = chunk

    def _reset_passes(self) -> None:
        """Discard every cached pass and its CUDA graph."""
        model = self.spec.model
        uses_kernels = self._run_settings.backend in ("auto", "kernels")
        # A replay runs no Python, so it would skip hooks and miss a change to a wrapper's state.
        uses_graphs = uses_kernels and not self._model_state.modifications.affects_model
        self._graph_capturer = (
            cuda_graphs.create_graph_capturer(model.device) if uses_graphs else None
        )
        self._passes: dict[_PassKey, _CachedPass] = {}
        self._modified_convs = _find_modified_temporal_convs(model, self._model_state.modifications)

    def _update_model_state(self) -> bool:
        """Discard stale constants and graphs. Return whether any weight was written in place."""
        model = self.spec.model
        previous = self._model_state
        current = _read_model_state(model)
        if current.has_same_layers(previous):
            self._model_state = current
            return current.versions != previous.versions

        current = _prepare_model(model, self._mode)
        modified_convs = _find_modified_temporal_convs(model, current.modifications)
        if self._has_history and modified_convs != self._modified_convs:
            raise ConfigError(
                "a wrapper or hook on conv_temp, or a global module hook, was added or removed "
                "during a video, which changes the format of that layer's cached state: make the "
                "change before or after the video"
            )
        storage_changed = current.storage != previous.storage
        if storage_changed or current.modifications.layers != previous.modifications.layers:
            self._constants.clear()
        self._model_state = current
        self._reset_passes()
        return current.versions != previous.versions


class DenoiserPool:
    """The last-used denoiser, retained for the next video. Concurrent videos get one each."""

    def __init__(self) -> None:
        self._idle: list[Denoiser] = []  # at most one. `list.pop` is atomic, so no lock is needed

    @contextmanager
    def acquire(self, spec: DenoiserSpec) -> Iterator[Denoiser]:
        """Yield the idle denoiser if it is reusable for `spec`, and otherwise a new one."""
        denoiser = None
        with suppress(IndexError):
            denoiser = self._idle.pop()
        if denoiser is None or not denoiser.is_reusable_for(spec):
            # It allocates nothing until `start_video`, by which time the old one has been freed.
            denoiser = Denoiser(spec)
        try:
            yield denoiser
        finally:
            self._idle = [denoiser]

    def clear(self) -> None:
        """Free the idle denoiser."""
        self._idle = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Copy or pickle as an empty pool, since CUDA graphs cannot be copied."""
        return DenoiserPool, ()


def _round_up_text_length(length: int, head_dim: int) -> int:
    """Return a prompt's padded length, its bucket. Prompts in one bucket share CUDA graphs."""
    if length == 1:
        return 1
    multiple = 16 if length <= head_dim else 64
    return math.ceil(length / multiple) * multiple


def _allocate_kv_cache(spec: DenoiserSpec, row_count: int, like: Tensor, *, fp8: bool) -> KVCache:
    config = spec.model.config
    tokens_per_position = math.prod(spec.grid)
    if spec.window is not None:
        return SlidingWindowKVCache(
            config, row_count, spec.window, tokens_per_position, like, fp8=fp8
        )
    return KVCache(config, row_count, spec.position_count, tokens_per_position, like, fp8=fp8)


def _read_run_settings(model: OpticaTransformer) -> _RunSettings:
    return _RunSettings(get_backend(), get_autocast_dtype(model.device), model.config)


def _prepare_model(model: OpticaTransformer, mode: ForwardMode) -> _ModelState:
    """Move the offloaded weights that `mode` reads to the device. Return the resulting state."""
    restore_required_weights(model, mode, model.find_modifications())
    return _read_model_state(model)


def _read_model_state(model: OpticaTransformer) -> _ModelState:
    storage = []
    versions = []
    # This traversal runs at every step. `model.parameters()` builds names, and is several times
    # slower.
    modules: list[Any] = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        for parameter in module._parameters.values():
            if type(parameter) in (nn.Parameter, Tensor):  # a tensor subclass may have no storage
                storage.append((parameter.data_ptr(), parameter.dtype))
                versions.append(0 if parameter.is_inference() else parameter._version)
    return _ModelState(model.find_modifications(), storage, versions)


def _find_modified_temporal_convs(
    model: OpticaTransformer, modifications: LayerModifications
) -> list[bool]:
    """Return, for each block, whether its temporal conv has a wrapper or a hook.

    The cached state of such a conv holds its inputs instead of its outputs.
    """
    layers = (module for module in model.modules() if isinstance(module, FeedForward))
    return [layer.conv_temp in modifications.layers for layer in layers]
