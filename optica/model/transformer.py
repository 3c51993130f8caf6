"""The causal video transformer. Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from typing import NamedTuple, Self, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.config.model import ModelConfig
from optica.errors import ConfigError, check_multiple
from optica.model import baseline, inference, serialization, unfused, weight_offload
from optica.model.block import Block, create_modulation_table
from optica.model.context import FoldedConstants, ForwardContext, ForwardMode, LayerModifications
from optica.model.embeddings import (
    MLP,
    EmbeddedPrompts,
    RMSNorm,
    TimeEmbedding,
    patchify_latents,
    unpatchify_latents,
)
from optica.model.history import TeacherForcingHistory
from optica.model.layout import PassLayout
from optica.model.meta_init import build_on_meta
from optica.model.shared_constants import SharedConstantCache
from optica.ops.backend import is_plain_backend
from optica.ops.dual_branch import Modulation, ResidualUpdate, dual_branch_step
from optica.utils.filesystem import PathLike, to_local_path
from optica.utils.hub import HubKwargs
from optica.utils.modified_layers import find_modified_layers, record_spec

OUTPUT_NORM_EPS = 1e-6


class Prediction(NamedTuple):
    """The model's outputs, each (B, C, frames, height, width) in fp32.

    Attributes:
        free: The output of the branch without history. None if the model has no free branch.
        final: The prediction with history: under CRP, the free output plus the conditioned
            branch's residual.
    """

    free: Tensor | None
    final: Tensor


class OpticaTransformer(nn.Module):
    """A chunk-causal video diffusion transformer with Conditional Residual Prediction.

    `forward` is the teacher-forced pass for training. Streaming generation calls `predict` at each
    denoising step and `update_kv_cache` after each chunk.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.shared_constants: SharedConstantCache | None = None  # set by weight offloading
        hidden_size = config.hidden_size
        patch_size = config.patch_size
        self.patch_embedding = nn.Conv3d(
            config.in_channels, hidden_size, patch_size, stride=patch_size
        )
        self.time_embed = TimeEmbedding(hidden_size)
        self.caption_projection = MLP(config.caption_channels, hidden_size, nn.GELU("tanh"))
        self.caption_norm = RMSNorm(hidden_size)
        self.transformer_blocks = nn.ModuleList(Block(config, i) for i in range(config.num_layers))
        self.scale_shift_table = create_modulation_table(2, hidden_size)
        self.proj_out = nn.Linear(hidden_size, patch_size[1] * patch_size[2] * config.out_channels)
        if config.residual_head:
            self.residual_out = nn.Linear(hidden_size, self.proj_out.out_features)
            nn.init.zeros_(self.residual_out.weight)
            nn.init.zeros_(self.residual_out.bias)
        if config.temporal_patch > 1:
            frame_count = config.temporal_patch
            self.temporal_down = nn.Linear(frame_count * hidden_size, hidden_size, bias=False)
            self.temporal_up = nn.Linear(hidden_size, frame_count * hidden_size, bias=False)
            # Initialize them to a mean over the frames, and to a copy into each frame.
            down_weight = self.temporal_down.weight.data.zero_()
            down_weight.view(hidden_size, frame_count, -1).diagonal(0, 0, 2).fill_(1 / frame_count)
            up_weight = self.temporal_up.weight.data.zero_()
            up_weight.view(frame_count, hidden_size, -1).diagonal(0, 1, 2).fill_(1)
        self.record_layer_spec()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self.scale_shift_table.dtype

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.scale_shift_table.device

    def forward(
        self,
        noisy: Tensor,
        sigma: Tensor,
        text: Tensor,
        text_mask: Tensor,
        clean: Tensor | None = None,
        image: Tensor | None = None,
    ) -> Prediction:
        """Predict every chunk at once, with the earlier chunks of `clean` as its history.

        Args:
            noisy: (B, C, frames, height, width), the noisy latents.
            sigma: (B, positions), the noise level of each position, in [0, 1].
            text: (B, L, caption_channels), the text encoder's output.
            text_mask: (B, L), false for padding.
            clean: The clean latents, with the shape of `noisy`. Without them, no chunk has history.
            image: (B, C, 1, height, width), a clean chunk of one position before all the others.
        """
        config = self.config
        position_count, grid = self.get_token_grid(noisy)
        _check_conditioning(config, noisy, sigma=sigma, clean=clean, image=image)
        prompts = self.embed_prompts(self.unpad_text(text, text_mask, len(noisy)))
        if image is None:
            chunks = noisy_chunks = config.list_chunks(position_count)
        else:
            chunks = config.list_chunks(1 + position_count, first_chunk_length=1)
            noisy_chunks = chunks[1:]
            if clean is not None:
                image_frames = image.expand(-1, -1, config.temporal_patch, -1, -1)
                clean = torch.cat([image_frames, clean], dim=2)
        layout = PassLayout(
            config,
            grid,
            noisy.device,
            noisy_chunks=noisy_chunks,
            clean_chunks=[] if clean is None else chunks[:-1],  # no chunk attends to the last
            use_history=clean is not None,
        )
        mode = ForwardMode.for_training()
        modifications = self.find_modifications()
        weight_offload.restore_required_weights(self, mode, modifications)
        context = ForwardContext(
            layout,
            TeacherForcingHistory(layout),
            mode=mode,
            constants=FoldedConstants(),
            modifications=modifications,
        )
        return self.predict(noisy, sigma, prompts, [context] * config.num_layers, clean)

    def predict(
        self,
        noisy: Tensor,
        sigma: Tensor,
        prompts: EmbeddedPrompts,
        contexts: Sequence[ForwardContext],
        clean: Tensor | None = None,
    ) -> Prediction:
        """Run one pass on the noisy chunks of the contexts' layout, and compose the branches.

        Args:
            noisy: (samples, C, frames, height, width).
            sigma: (samples, positions), or (1, 1) for one noise level throughout.
            contexts: One for each block.
            clean: The clean latents, if the layout has clean chunks.
        """
        config = self.config
        layout = contexts[0].layout
        clean_count, conditioned_count, free_count = layout.slot_counts
        latents = noisy
        if clean_count:
            assert clean is not None
            latents = torch.cat([clean[:, :, : clean_count * config.temporal_patch], noisy], dim=2)
            sigma = F.pad(sigma, (clean_count, 0))
        x, update, time_embedding = self._run_blocks(latents, sigma, prompts, contexts)
        x, _ = dual_branch_step(x, update, layout.latent_fusion, None)
        x = self._apply_output_norm(x[:, clean_count:], time_embedding[:, clean_count:])
        x_conditioned, x_free = x.split([conditioned_count, free_count], 1)

        conditioned_head = self.residual_out if config.residual_head else self.proj_out
        final = unpatchify_latents(conditioned_head(x_conditioned), layout.grid, config)
        if not config.free_branch:
            return Prediction(None, final)
        free = unpatchify_latents(self.proj_out(x_free), layout.grid, config)
        # Chunks without history have no conditioned branch, so their final output is the free one.
        free_only, free_base = free.split([free.shape[2] - final.shape[2], final.shape[2]], 2)
        if config.compose:
            final = final + (free_base.detach() if config.stop_gradient else free_base)
        return Prediction(free, torch.cat([free_only, final], dim=2) if conditioned_count else free)

    def update_kv_cache(
        self, clean: Tensor, prompts: EmbeddedPrompts, contexts: Sequence[ForwardContext]
    ) -> None:
        """Run the clean branch on a finished chunk, which appends the chunk to the KV cache."""
        self._run_blocks(clean, clean.new_zeros(1, 1), prompts, contexts)

    def _run_blocks(
        self,
        latents: Tensor,
        sigma: Tensor,
        prompts: EmbeddedPrompts,
        contexts: Sequence[ForwardContext],
    ) -> tuple[Tensor, ResidualUpdate | None, Tensor]:
        """Return the residual stream, the last block's update and each slot's time embedding."""
        expand_to_branches = contexts[0].layout.expand_to_branches
        x = self._embed_patches(latents, contexts[0])
        if contexts[0].can_optimize(self.time_embed):  # embed once for all branches and prompts
            time_embedding, modulation = self.time_embed(sigma)
            time_embedding = expand_to_branches(time_embedding.expand(*x.shape[:2], -1, -1))
            modulation = expand_to_branches(modulation.expand(*x.shape[:2], -1, -1))
        else:
            sigma = expand_to_branches(sigma.expand(x.shape[:2]))
            time_embedding, modulation = self.time_embed(sigma)
        x = expand_to_branches(x)
        update = None
        for block, context in zip(self.transformer_blocks, contexts, strict=True):
            x, update = block(x, update, modulation, prompts, context)
        return x, update, time_embedding

    def _embed_patches(self, latents: Tensor, context: ForwardContext) -> Tensor:
        """Map (B, C, frames, height, width) to (B, positions, T, D)."""
        embedding = self.patch_embedding
        temporal_patch = self.config.temporal_patch
        latents = latents.to(self.dtype)
        if context.is_modified(embedding):
            x = unfused.call_patch_embedding(embedding, latents, temporal_patch)
        else:
            patches = patchify_latents(latents, self.config)
            if temporal_patch > 1 and context.can_optimize(self.temporal_down):
                return inference.apply_folded_patch_embedding(
                    embedding, self.temporal_down, patches, context
                )
            x = F.linear(patches, embedding.weight.flatten(1), embedding.bias).flatten(3)
        return self.temporal_down(x) if temporal_patch > 1 else x

    def _apply_output_norm(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        """Map (B, P, T, D) to the output projection's input, (B, P, T x temporal_patch, D)."""
        if self.config.temporal_patch > 1:
            x = self.temporal_up(x).view(*x.shape[:2], -1, x.shape[3])
        shift, scale = (self.scale_shift_table + time_embedding).unbind(2)
        _, normalized = dual_branch_step(x, None, None, Modulation(shift, scale, OUTPUT_NORM_EPS))
        return normalized

    def embed_prompts(
        self, texts: Sequence[Tensor], padded_lengths: Sequence[int] = ()
    ) -> EmbeddedPrompts:
        """Project each batch row's text, (length, caption_channels), to the hidden size.

        Args:
            padded_lengths: The length to pad each text to. By default there is no padding.
        """
        lengths = [len(text) for text in texts]
        if is_plain_backend():
            padded_lengths = baseline.get_padded_text_lengths(lengths)
        mask = None
        if padded_lengths:
            texts = [
                F.pad(text, (0, 0, 0, padded_length - len(text)))
                for text, padded_length in zip(texts, padded_lengths, strict=True)
            ]
            masks = [
                torch.arange(padded_length, device=self.device) < length
                for length, padded_length in zip(lengths, padded_lengths, strict=True)
            ]
            mask = torch.cat(masks)
        tokens = self.caption_projection(torch.cat([text.to(self.device) for text in texts]))
        return EmbeddedPrompts(self.caption_norm(tokens), list(padded_lengths or lengths), mask)

    def unpad_text(self, text: Tensor, mask: Tensor, batch_size: int) -> list[Tensor]:
        """Validate `text` and `mask`, and return each sample's (length, channels) real tokens."""
        channel_count = self.config.caption_channels
        is_valid_mask = mask.ndim == 2 and len(mask) == batch_size
        if not is_valid_mask or text.shape != (*mask.shape, channel_count):
            raise ConfigError(
                f"text must be ({batch_size}, length, {channel_count}) with a ({batch_size}, "
                f"length) mask, not {tuple(text.shape)} with {tuple(mask.shape)}"
            )
        mask = mask.bool().cpu()
        if not mask.any(1).all():
            raise ConfigError(
                "each row of the text mask must have an unmasked token: an empty prompt has one"
            )
        return [tokens[row_mask] for tokens, row_mask in zip(text, mask, strict=True)]

    def get_token_grid(self, latents: Tensor) -> tuple[int, tuple[int, int]]:
        """Validate `latents`, and return their position count and (height, width) in tokens."""
        config = self.config
        if latents.ndim != 5 or len(latents) == 0 or latents.shape[1] != config.in_channels:
            raise ConfigError(
                f"latents must be (batch, {config.in_channels}, frames, height, width), "
                f"not {tuple(latents.shape)}"
            )
        frame_count, height, width = latents.shape[2:]
        _, patch_height, patch_width = config.patch_size
        check_multiple("the number of latent frames", frame_count, config.temporal_patch)
        check_multiple("the latent height", height, patch_height)
        check_multiple("the latent width", width, patch_width)
        return frame_count // config.temporal_patch, (height // patch_height, width // patch_width)

    def record_layer_spec(self) -> None:
        """Record the current layers as the unmodified ones, for `find_modifications`."""
        self._layer_spec = record_spec(self)

    def find_modifications(self) -> LayerModifications:
        """Find the layers that are currently wrapped, hooked or replaced."""
        modified_layers = find_modified_layers(self, self._layer_spec)
        blocks = self.transformer_blocks
        return LayerModifications(
            layers=modified_layers - {self, blocks, *blocks},
            affects_first_block=blocks[0] in modified_layers or self.time_embed in modified_layers,
            affects_model=bool(modified_layers),
        )

    @classmethod
    def create_on_meta(cls, config: ModelConfig) -> Self:
        """Build the model on the meta device, without allocating its weights."""
        with build_on_meta():
            return cls(config)

    @classmethod
    def from_state_dict(cls, config: ModelConfig, state_dict: dict[str, Tensor]) -> Self:
        """Build a model whose weights are the tensors of `state_dict`, without copying them."""
        model = cls.create_on_meta(config)
        model.load_state_dict(state_dict, assign=True)
        return model

    @classmethod
    def from_random_init(cls, config: ModelConfig) -> Self:
        """Build a model to train from scratch, with its output projection initialized to zero."""
        model = cls(config)
        for parameter in model.proj_out.parameters():
            nn.init.zeros_(parameter)
        return model

    @classmethod
    def from_pretrained(
        cls,
        folder: PathLike,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        offload_weights: bool = False,
        **hub_kwargs: Unpack[HubKwargs],
    ) -> Self:
        """Load an Optica, SANA-Video or LongSANA transformer, in evaluation mode.

        Args:
            folder: The directory or the hub id of a transformer, or of a pipeline that has one.
            dtype: The dtype to cast the weights to.
            device: The device to load the weights on.
            offload_weights: Whether the weights that FP8 generation quantizes stay in host memory.
                Any other use of the model moves them to `device`.
            hub_kwargs: `subfolder`, and download options such as `revision`.
        """
        model = serialization.load_transformer(
            cls.create_on_meta,
            folder,
            dtype=dtype,
            device=device,
            hub_kwargs=hub_kwargs,
            stays_on_host=weight_offload.is_offloaded_weight if offload_weights else None,
        )
        if offload_weights:
            weight_offload.offload_block_weights(model)
        return model

    def save_pretrained(
        self,
        folder: PathLike,
        dtype: torch.dtype | None = None,
        *,
        max_shard_size: int | str | None = None,
    ) -> None:
        """Save config.json and the weights as safetensors, atomically.

        Args:
            folder: The output directory.
            dtype: The dtype to store the weights in. By default, their current one.
            max_shard_size: In bytes, or a string such as "2GB". By default there is one file.
        """
        self.check_saveable(dtype)
        serialization.write_transformer(
            to_local_path(folder), self.config, self.state_dict(), dtype, max_shard_size
        )

    def check_saveable(self, dtype: torch.dtype | None = None) -> None:
        """Raise an InputError if the config and the state dict would not load as this model."""
        serialization.check_saveable(
            self,
            layer_spec=self._layer_spec,
            expected_tensors=OpticaTransformer.create_on_meta(self.config).state_dict(),
            dtype=self.dtype if dtype is None else dtype,
        )


def _check_conditioning(
    config: ModelConfig, noisy: Tensor, *, sigma: Tensor, clean: Tensor | None, image: Tensor | None
) -> None:
    """Raise a ConfigError unless the other inputs of `forward` match the shape of `noisy`."""
    batch_size, channel_count, frame_count, height, width = noisy.shape
    sigma_shape = (batch_size, frame_count // config.temporal_patch)
    if sigma.shape != sigma_shape:
        raise ConfigError(
            f"sigma must be (batch, positions) = {sigma_shape}, not {tuple(sigma.shape)}"
        )
    if clean is not None and clean.shape != noisy.shape:
        raise ConfigError(
            f"clean must have the shape of noisy, {tuple(noisy.shape)}, not {tuple(clean.shape)}"
        )
    if image is None:
        return
    image_shape = (batch_size, channel_count, 1, height, width)
    if image.shape != image_shape:
        raise ConfigError(f"image must be {image_shape}, not {tuple(image.shape)}")
    if config.chunk_size is None:
        raise ConfigError(
            "image requires a chunk_size: a bidirectional model has no history for an image"
        )
