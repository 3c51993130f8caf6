"""The text-to-video pipeline: a text encoder, a transformer and a VAE."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, get_args

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from optica.config.generation import (
    MAX_VIDEO_BATCH_SIZE,
    FixedStepSchedule,
    GenerationConfig,
    VideoShape,
)
from optica.encoders import VAE, TextEncoder, load_text_encoder, load_vae
from optica.encoders.text import import_transformers_in_background
from optica.encoders.vae_loading import has_wan_latents
from optica.errors import ConfigError, check_range
from optica.generation.conditioning import create_conditioning_prefix
from optica.generation.denoiser import DenoiserPool
from optica.generation.fast import (
    STORED_VAE_NAME,
    log_fast_settings,
    resolve_load_settings,
    resolve_step_settings,
)
from optica.generation.memory_check import check_memory_capacity
from optica.generation.model_card import MODEL_CARD_FILE, is_user_written, write_model_card
from optica.generation.noise import Generators, NoiseSampler, Seeds, split_into_chunks
from optica.generation.outputs import (
    OutputType,
    PipelineOutput,
    compute_output_bytes,
    concatenate_chunks,
    iterate_output_chunks,
)
from optica.generation.prompt_schedule import PromptCallback, PromptSchedule
from optica.generation.prompts import PromptInput, PromptText, check_prompt_count, pad_embeddings
from optica.generation.rollout import RolloutRequest, iterate_rollout_events
from optica.generation.serialization import (
    CONVERSION_FILE,
    PIPELINE_CLASS_NAME,
    PipelineConfig,
    download_pipeline,
    read_pipeline_metadata,
    stage_pipeline_directory,
)
from optica.generation.timeline import Timeline
from optica.generation.vae_replacement import check_vae_replacement, select_access_kwargs
from optica.model.kv_cache import compute_kv_cache_bytes
from optica.model.transformer import OpticaTransformer
from optica.model.weight_offload import release_shared_constants
from optica.utils.device import get_default_dtype, resolve_device
from optica.utils.filesystem import PathLike, to_local_path
from optica.utils.hub import HubKwargs, lock_if_local, upload_pipeline
from optica.utils.safetensors_io import check_dtype

log = logging.getLogger(__name__)


# With slots, diffusers' idiom `pipe.scheduler = ...` raises instead of being ignored.
@dataclass(slots=True, weakref_slot=True)
class OpticaPipeline:
    """A text-to-video pipeline, with the keyword arguments of diffusers' pipelines.

    Call it for complete videos, or use `stream` to get frames while later ones are generated:

        pipe = OpticaPipeline.from_pretrained()
        video = pipe("a red ball bounces on black", seed=0).frames[0]
        for frames in pipe.stream("a blue box bounces on white", num_frames=64):
            ...

    Attributes:
        transformer: The denoising model.
        vae: Converts between frames and latents.
        text_encoder: Converts prompts to embeddings.
        defaults: The video shape and the sampling settings that a request does not specify.
        fp8: Whether the GEMMs of the transformer's blocks run in FP8.
        base_model: The hub id that the model card credits as the origin of the weights.
        fp8_attention: Whether softmax attention and its KV cache are in FP8.
        fast: Whether a request's `step_cache` defaults to the value that suits the model and the
            sampler, instead of being off.

    Raises:
        ConfigError: The channel counts of the three models do not match.
    """

    transformer: OpticaTransformer
    vae: VAE
    text_encoder: TextEncoder
    defaults: GenerationConfig
    fp8: bool = False
    base_model: str | None = None
    fp8_attention: bool = False
    fast: bool = False
    _denoiser_pool: DenoiserPool = field(
        default_factory=DenoiserPool, init=False, repr=False, compare=False
    )
    _warned_shapes: set[VideoShape] = field(
        default_factory=set, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        config = self.transformer.config
        if not config.in_channels == config.out_channels == self.vae.channels:
            raise ConfigError(
                f"the transformer has in_channels={config.in_channels} and "
                f"out_channels={config.out_channels}, but the VAE has {self.vae.channels} channels"
            )
        if config.caption_channels != self.text_encoder.channels:
            raise ConfigError(
                f"the transformer has caption_channels={config.caption_channels}, but the text "
                f"encoder has {self.text_encoder.channels} channels"
            )

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        fast: bool = False,
        vae: PathLike | None = None,
        vae_dtype: torch.dtype | None = None,
        fp8: bool | None = None,
        fp8_attention: bool | None = None,
        offload_weights: bool | None = None,
        offload_text_encoder: bool = False,
        **hub_kwargs: Unpack[HubKwargs],
    ) -> Self:
        """Load an Optica, SANA-Video or LongSANA pipeline.

        Args:
            name: A local directory or a Hugging Face Hub id. None loads the small bundled model.
            dtype: The dtype of the transformer and the text encoder. The default is bf16 on a GPU
                and fp32 on the CPU.
            device: The default is a GPU if there is one, and otherwise the CPU.
            fast: Whether to turn on the approximations that suit the model and the device: the next
                five arguments, and `step_cache` in `stream`. They change the video, and are
                logged at the INFO level. An argument that is not None overrides it.
            vae: Another VAE for the same latents: "tiny", or a file, a directory or a hub id, as in
                `load_vae`. The stored VAE is then neither downloaded nor loaded, and
                `save_pretrained` writes this one. "stored" selects the pipeline's own.
            vae_dtype: The dtype of the VAE, by default fp32. bf16 decodes faster on a GPU, and
                changes the pixels slightly.
            fp8: Whether the GEMMs of the transformer's blocks run in FP8. On a GPU, this requires
                compute capability 8.9 or later.
            fp8_attention: Whether softmax attention and its KV cache are in FP8. It has the same
                requirement, and is independent of `fp8`.
            offload_weights: Whether the weights that `fp8` quantizes stay in host memory, so that
                the GPU holds only their FP8 copies. It does not change the video.
            offload_text_encoder: Whether the text encoder stays in host memory, and moves to the
                GPU one layer at a time.
            **hub_kwargs: `subfolder`, and for a hub id `revision`, `cache_dir`, `token` and
                `local_files_only`.

        Raises:
            InputError: An argument is invalid, the model is missing, damaged or of an
                unsupported class, or `vae` is for other latents. It is a `ValueError`.
        """
        device = resolve_device(device)
        dtype = dtype or get_default_dtype(device)
        check_dtype("dtype", dtype)
        if vae_dtype is not None:
            check_dtype("vae_dtype", vae_dtype)
        with lock_if_local(name, hub_kwargs):
            metadata = read_pipeline_metadata(name, **hub_kwargs)
            settings = resolve_load_settings(
                metadata.model_config,
                device,
                dtype,
                fast=fast,
                has_wan_latents=has_wan_latents(metadata.directory),
                vae=vae,
                vae_dtype=vae_dtype,
                fp8=fp8,
                fp8_attention=fp8_attention,
                offload_weights=offload_weights,
            )
            settings = check_vae_replacement(
                settings, metadata.directory, hub_kwargs, is_explicit=vae is not None
            )
            uses_stored_vae = settings.vae == STORED_VAE_NAME
            metadata = download_pipeline(name, uses_stored_vae, **hub_kwargs)
            directory = metadata.directory
            config = metadata.pipeline_config
            if (directory / CONVERSION_FILE).exists():
                log.warning("%s is converted and not yet trained, so its videos will be poor", name)
            if fast:
                log_fast_settings(
                    settings,
                    resolve_step_settings(metadata.model_config, config.sampling, fast=True),
                )
            loaded_vae = load_vae(
                directory if uses_stored_vae else settings.vae,
                settings.vae_dtype,
                device,
                config.vae_mode,
                **select_access_kwargs(hub_kwargs),
            )
            with import_transformers_in_background(directory):
                transformer = OpticaTransformer.from_pretrained(
                    directory, dtype=dtype, device=device, offload_weights=settings.offload_weights
                )
            text_encoder = load_text_encoder(
                directory, dtype, device, offload_text_encoder, config.wording
            )
        return cls(
            transformer=transformer,
            vae=loaded_vae,
            text_encoder=text_encoder,
            defaults=config.defaults,
            fp8=settings.fp8,
            base_model=config.base_model,
            fp8_attention=settings.fp8_attention,
            fast=fast,
        )

    def save_pretrained(
        self,
        folder: PathLike,
        dtype: torch.dtype | None = None,
        *,
        max_shard_size: int | str | None = None,
    ) -> None:
        """Write a self-contained pipeline directory, with a model card.

        A save that fails leaves an earlier pipeline in the directory intact. A README.md that a
        user wrote or edited is preserved. The VAE that is saved is `self.vae`, even if `vae` or
        `fast` replaced the stored one. No other argument of `from_pretrained` is saved.

        Args:
            folder: The output directory, which is created if necessary.
            dtype: The dtype of the transformer's stored weights. The default is its current one.
            max_shard_size: Splits the transformer's weights into files of at most this size, in
                bytes or as a string such as "5GB". By default there is one file.

        Raises:
            InputError: The transformer cannot be saved in `dtype`, or the save would replace
                another library's model. It is a `ValueError`.
        """
        self.transformer.check_saveable(dtype)  # before the slow copy of the encoders
        directory = to_local_path(folder)
        config = PipelineConfig(
            **vars(self.defaults),
            vae_mode=self.vae.compression.mode,
            wording=self.text_encoder.prompt_config,
            base_model=self.base_model,
        )
        with stage_pipeline_directory(directory, config) as staging_directory:
            self.vae.save(staging_directory)
            self.text_encoder.save(staging_directory)
            self.transformer.save_pretrained(
                staging_directory / "transformer", dtype, max_shard_size=max_shard_size
            )
            if not is_user_written(directory / MODEL_CARD_FILE):
                write_model_card(staging_directory / MODEL_CARD_FILE, self.transformer, config)

    def push_to_hub(
        self, repo_id: str, *, private: bool = True, token: str | None = None, **save_kwargs: Any
    ) -> str:
        """Upload the files that `save_pretrained` writes to the Hugging Face Hub.

        Args:
            repo_id: The repository, as "owner/name". It is created if necessary.
            private: Whether the repository is private. Uploading to a public one requires False.
            token: The default is the token that huggingface_hub has stored.
            **save_kwargs: `dtype` and `max_shard_size`, as in `save_pretrained`.

        Returns:
            The URL of the commit.
        """
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory, **save_kwargs)
            return upload_pipeline(Path(directory), repo_id, private, token, PIPELINE_CLASS_NAME)

    def encode_prompt(
        self, prompt: PromptText, *, negative_prompt: PromptText = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run the text encoder, so that its results can be reused or edited.

        Args:
            prompt: A string, or a list of B strings.
            negative_prompt: One string for all prompts, or one for each. None is the empty string.

        Returns:
            The values of `prompt_embeds` (B, L, channels), `prompt_attention_mask` (B, L),
            `negative_prompt_embeds` and `negative_prompt_attention_mask`. The masks are boolean.

        Raises:
            ConfigError: A prompt is not a string, or the two lists differ in length.
        """
        prompts = PromptInput(prompt)
        negatives = PromptInput(negative_prompt, is_negative=True)
        check_prompt_count("negative_prompt", negatives, prompts.prompt_count)
        embeds, mask = pad_embeddings(self._encode(prompts, prompts.prompt_count))
        negative_embeds, negative_mask = pad_embeddings(
            self._encode(negatives, prompts.prompt_count)
        )
        return embeds, mask, negative_embeds, negative_mask

    def __call__(
        self,
        prompt: PromptText = None,
        *,
        output_type: OutputType = "uint8",
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Generate a batch of complete videos.

        Args:
            prompt: A string or a list of strings. Omit it to pass `prompt_embeds`.
            output_type: "uint8", "pil", "np", "pt" or "latent". See `PipelineOutput`.
            return_dict: False returns the tuple `(frames,)`.
            **kwargs: Any other argument of `stream`, such as `negative_prompt`, `num_frames`,
                `num_inference_steps`, `guidance_scale` and `seed`.

        Returns:
            A `PipelineOutput`. Its `frames` always have a batch axis, and are by default a
            (B, F, H, W, 3) uint8 tensor on the CPU.

        Raises:
            ConfigError: As in `stream`, or the videos cannot fit in host memory.
            NonFiniteOutputError: As in `stream`.
        """
        prompts = [prompt] if isinstance(prompt, str) else prompt  # so that chunks are batched
        chunks = self.stream(prompts, output_type=output_type, **kwargs)

        shape = self.defaults.given(
            frames=kwargs.get("num_frames"), height=kwargs.get("height"), width=kwargs.get("width")
        ).video
        prompt_count = len(kwargs["prompt_embeds"] if prompts is None else prompts)
        batch_size = prompt_count * kwargs.get("num_videos_per_prompt", 1)
        output_bytes = batch_size * compute_output_bytes(shape, self.vae, output_type)
        check_memory_capacity(
            2 * output_bytes,  # the chunks, and their concatenation
            torch.device("cpu"),
            purpose=f"the output of {batch_size} x {shape}",
            hint="Reduce the batch size, num_frames, height or width, or use `stream`",
        )
        frames = concatenate_chunks(list(chunks), output_type)
        return PipelineOutput(frames, self.defaults.video.fps) if return_dict else (frames,)

    def stream(
        self,
        prompt: PromptText = None,
        *,
        negative_prompt: PromptText = None,
        num_videos_per_prompt: int = 1,
        prompt_embeds: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        negative_prompt_attention_mask: Tensor | None = None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        flow_shift: float | None = None,
        step_cache: float | FixedStepSchedule | None = None,
        guidance_reuse: float | None = None,
        seed: Seeds = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        history: Tensor | None = None,
        image: Any = None,
        video: Any = None,
        steer: Mapping[int, PromptText] | PromptCallback | None = None,
        window: int | None = None,
        anchor: bool = False,
        output_type: OutputType = "uint8",
        on_step: Callable[[], None] | None = None,
        group: ProcessGroup | None = None,
    ) -> Iterator[Any]:
        """Generate videos, and yield their frames as soon as they are decoded.

        This call validates the arguments and encodes the prompts. Denoising runs only as far as
        the iterator is consumed. Below, the batch size B is the number of prompts times
        `num_videos_per_prompt`. The shape and the sampling settings default to `self.defaults`.

        Args:
            prompt: A string or a list of strings. Omit it to pass `prompt_embeds`.
            negative_prompt: The prompt that classifier-free guidance moves away from: one for all
                prompts, or one for each. None is the empty string.
            num_videos_per_prompt: The videos of one prompt are adjacent in the batch.
            prompt_embeds: (prompts, L, channels), in place of `prompt`. See `encode_prompt`.
            prompt_attention_mask: (prompts, L), nonzero for tokens. Required with `prompt_embeds`.
            negative_prompt_embeds: The same, in place of `negative_prompt`.
            negative_prompt_attention_mask: Required with `negative_prompt_embeds`.
            num_frames: The length in pixel frames. An invalid length, height or width is rejected
                with the nearest valid ones.
            height: In pixels.
            width: In pixels.
            num_inference_steps: Denoising steps per chunk.
            guidance_scale: The classifier-free guidance scale. 1 skips the negative prompt.
            flow_shift: The shift of the noise schedule. A higher one spends more steps at high
                noise. A distilled model does not accept it.
            step_cache: A step reuses an earlier prediction while the estimated relative change
                since then is below this threshold, such as 0.1. 0 computes every step, which is the
                default unless `self.fast` is set.
            guidance_reuse: The fraction of the steps after which the negative prompts no longer
                run, and their last effect is reused. 1, the default, runs them at every step.
            seed: A seed for each video, or the first video's, from which the others count up.
            generator: In place of `seed`: one `torch.Generator` for the batch, or one for each
                video. With neither, the noise comes from torch's global generator.
            latents: (B, C, latent frames, latent height, latent width), the initial noise.
            history: Clean latents of that shape, for teacher forcing. Each chunk is conditioned on
                their earlier chunks instead of the generated ones.
            image: The first frame: a PIL image, which is resized and cropped, or a (H, W, 3) uint8
                tensor or array. A list has one for each video.
            video: A video to continue: a (F, H, W, 3) uint8 tensor or array at the model's frame
                rate, or a list with one for each video. The output has only the new frames.
            steer: Prompt changes. A mapping's keys are frame indices, and each prompt applies from
                the first chunk that starts at or after its frame. A function is called before each
                chunk with the index of its first frame, and returns a new prompt or None.
            window: The maximum number of frames that a chunk and its history cover. The default is
                the length that the model was trained on.
            anchor: Whether the first chunk stays in the window.
            output_type: "uint8", "pil", "np", "pt" or "latent". See `PipelineOutput`.
            on_step: Called after each denoising step is queued on the device.
            group: A process group of two ranks that both make this call with the same seed. Rank 0
                runs the prompts and rank 1 the negative prompts. Both get the frames.

        Returns:
            An iterator that yields the first frame, then the rest of its chunk, and then each later
            chunk. By default each item is a (B, F, H, W, 3) uint8 tensor on the CPU. Latents come
            a complete chunk at a time. If `prompt` is a string and B is 1, there is no batch axis.

        Raises:
            ConfigError: An argument is invalid, or the KV cache cannot fit in the device's memory.
                It is a `ValueError`.
            NonFiniteOutputError: During iteration, if the decoded frames have NaN or infinity.
        """
        model = self.transformer
        compression = self.vae.compression
        if output_type not in get_args(OutputType):
            raise ConfigError(
                f"output_type must be one of {get_args(OutputType)}, not {output_type!r}"
            )
        check_range("num_videos_per_prompt", num_videos_per_prompt, 1, MAX_VIDEO_BATCH_SIZE)
        prompts = PromptInput(prompt, prompt_embeds, prompt_attention_mask)
        negatives = PromptInput(
            negative_prompt,
            negative_prompt_embeds,
            negative_prompt_attention_mask,
            is_negative=True,
        )
        check_prompt_count("negative_prompt", negatives, prompts.prompt_count)
        batch_size = prompts.prompt_count * num_videos_per_prompt
        settings = self.defaults.given(
            frames=num_frames,
            height=height,
            width=width,
            steps=num_inference_steps,
            guidance=guidance_scale,
            shift=flow_shift,
        )
        shape = settings.video
        sampling = settings.sampling
        reuse = resolve_step_settings(
            model.config,
            sampling,
            fast=self.fast,
            step_cache=step_cache,
            guidance_reuse=guidance_reuse,
        )
        shape.check_divisibility(model.config, compression)
        self._check_causal_arguments(image=image, video=video, steer=steer, window=window)

        # The chunks, their conditioning and their prompt changes.
        prefix = create_conditioning_prefix(
            image=image,
            video=video,
            window=window,
            anchor=anchor,
            batch_size=batch_size,
            shape=shape,
            model_config=model.config,
            vae=self.vae,
            defaults=self.defaults,
        )
        timeline = prefix.timeline
        schedule = PromptSchedule(
            steer or {},
            last_chunk_frame=prefix.get_output_frame_index(timeline.last_chunk_start, compression),
            prompt_count=prompts.prompt_count,
        )

        def get_new_embeddings(position: int) -> list[Tensor] | None:
            frame = prefix.get_output_frame_index(position, compression)
            new_prompts = schedule.get_new_prompts(frame)
            return None if new_prompts is None else self._encode(new_prompts, batch_size)

        self._check_device_memory(shape, timeline, batch_size)
        self._warn_if_untrained_shape(shape, timeline)
        if negative_prompt and sampling.guidance == 1:
            log.warning("the negative prompt has no effect at guidance scale 1: raise the scale")

        # The initial noise.
        _, *latent_size = shape.get_latent_shape(compression)
        latent_shape = (batch_size, self.vae.channels, timeline.generated_frame_count, *latent_size)
        _check_latent_shape("history", history, latent_shape)
        _check_latent_shape("latents", latents, latent_shape)
        noise_sampler = NoiseSampler(batch_size, seed=seed, generator=generator)
        noise_chunks: Iterable[Tensor]
        if latents is None:
            noise_chunks = noise_sampler.sample_chunks(timeline, latent_shape)
        else:
            noise_chunks = split_into_chunks(latents, timeline)
        if seed is None and not sampling.sigmas and timeline.window is None:
            noise_chunks = list(noise_chunks)  # sample now, before other code uses the generator

        request = RolloutRequest.build(
            model,
            latent_shape,
            partial(self._encode, prompts, batch_size),
            partial(self._encode, negatives, batch_size),
            sampling,
            fp8=self.fp8,
            fp8_attention=self.fp8_attention,
            step_cache=reuse.step_cache,
            guidance_reuse=reuse.guidance_reuse,
            group=group,
            noise_sampler=noise_sampler,
            timeline=timeline,
        )
        events = iterate_rollout_events(
            request,
            noise_chunks,
            self._denoiser_pool,
            on_step=on_step,
            history=history,
            prefix_latents=prefix.latents,
            get_new_embeddings=get_new_embeddings,
        )
        chunks = iterate_output_chunks(
            events,
            prefix=prefix,
            frame_count=shape.frames,
            vae=self.vae,
            device=model.device,
            output_type=output_type,
        )
        if isinstance(prompt, str) and batch_size == 1:
            return (chunk[0] for chunk in chunks)
        return chunks

    def release(self) -> None:
        """Free the KV cache, folded constants and CUDA graphs that are retained between videos.

        The weights stay loaded. The next video allocates and captures the rest again.
        """
        self._denoiser_pool.clear()
        release_shared_constants(self.transformer)

    def _encode(self, prompts: PromptInput, batch_size: int) -> list[Tensor]:
        return prompts.encode(self.text_encoder, self.transformer, batch_size)

    def _check_causal_arguments(self, **arguments: object) -> None:
        """Reject each of `arguments` that is not None if the model is bidirectional."""
        if self.transformer.config.chunk_size is not None:
            return
        for name, value in arguments.items():
            if value is not None:
                raise ConfigError(
                    f"{name} requires a causal model, but this one is bidirectional: it generates "
                    "a video as one chunk"
                )

    def _get_attended_shape(self, shape: VideoShape, timeline: Timeline) -> VideoShape:
        """Return `shape` with the maximum length that a chunk and its history cover."""
        latent_frame_count = timeline.max_attended_length * self.transformer.config.temporal_patch
        return replace(shape, frames=self.vae.compression.count_pixel_frames(latent_frame_count))

    def _check_device_memory(self, shape: VideoShape, timeline: Timeline, batch_size: int) -> None:
        """Reject a request whose KV cache and noise alone exceed the device's memory."""
        model = self.transformer
        attended_shape = self._get_attended_shape(shape, timeline)
        latent_shape = attended_shape.get_latent_shape(self.vae.compression)
        _, latent_height, latent_width = latent_shape
        kv_cache_bytes = compute_kv_cache_bytes(
            model.config,
            batch_size=2 * batch_size,  # rows for the prompts and the negative prompts
            position_count=timeline.max_attended_length,
            token_count=latent_height * latent_width // math.prod(model.config.patch_size),
            dtype=model.dtype,
            fp8=self.fp8_attention,
        )
        noise_element_count = batch_size * self.vae.channels * math.prod(latent_shape)
        check_memory_capacity(
            kv_cache_bytes + noise_element_count * torch.float32.itemsize,
            model.device,
            purpose=f"storing the KV cache and noise of {batch_size} x {attended_shape}",
            hint="Reduce the batch size, num_frames, window, height or width",
        )

    def _warn_if_untrained_shape(self, shape: VideoShape, timeline: Timeline) -> None:
        """Warn once per shape if its size or its attended length is not one seen in training."""
        attended_shape = self._get_attended_shape(shape, timeline)
        trained_shape = self.defaults.get_nearest_trained_shape(shape)
        is_trained = (
            attended_shape.size == trained_shape.size
            and attended_shape.frames <= trained_shape.frames
        )
        if is_trained or attended_shape in self._warned_shapes:
            return
        self._warned_shapes.add(attended_shape)
        log.warning(
            "this model was trained on %s%s: expect lower quality from %s",
            trained_shape,
            ", among other sizes" if self.defaults.other_sizes else "",
            attended_shape,
        )


def _check_latent_shape(name: str, latents: Tensor | None, expected: tuple[int, ...]) -> None:
    if latents is not None and latents.shape != expected:
        raise ConfigError(
            f"{name} must be {expected} for this batch size, num_frames, height and width, "
            f"not {tuple(latents.shape)}"
        )
