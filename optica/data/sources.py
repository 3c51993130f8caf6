"""Sources of training samples: a dataset's cached latents, or its videos.

The libraries that read them are imported on first use, so that the training loop needs only torch.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from optica.config.encoding import FrameSize, VAECompression
from optica.data.buckets import AspectBucket
from optica.data.captions.sampling import CaptionProbabilities, sample_caption_index
from optica.data.clip_table import StoredCaption, StoredClip
from optica.data.dataset import PreparedDataset
from optica.errors import DataError, InputError, add_error_context

_MAX_READ_ATTEMPTS = 20  # each on a random clip of the bucket, after the first


class SampleSpec(NamedTuple):
    """Everything that determines one training sample."""

    seed: int
    sample_index: int  # within the run
    bucket: AspectBucket
    clip_index: int
    latent_frame_count: int
    is_image_conditioned: bool = False  # equal for all samples of a step


class RawSample(NamedTuple):
    """A sample that the VAE and the text encoder have yet to encode."""

    frames: Tensor  # uint8 (F, H, W, 3)
    caption: str
    name: str  # of the clip, for messages
    read_errors: tuple[str, ...] = ()  # of the unreadable videos that this sample replaces


class EncodedSample(NamedTuple):
    """A sample as the transformer takes it."""

    latents: Tensor  # (C, latent frames, H, W)
    text_embedding: Tensor  # (tokens, channels)
    teacher_latents: Tensor | None = None  # from the teacher's VAE, for the align stage
    caption: str = ""
    name: str = ""  # of the clip, for messages


class SampleSource(Protocol):
    """The interface through which the data loader reads a dataset."""

    buckets: Sequence[AspectBucket]

    def iterate_captions(self) -> Iterable[str]:
        """Return texts that contain every word of every caption, to build a vocabulary from."""

    def read_sample(self, spec: SampleSpec) -> RawSample | EncodedSample:
        """Return a sample that depends only on `spec`. This may run in a worker process."""


def read_clip_frames(
    dataset: PreparedDataset, clip: StoredClip, size: FrameSize, start_index: int, frame_count: int
) -> Tensor:
    """Decode uint8 (F, H, W, 3) frames of the clip's video. `start_index` is within the clip."""
    from optica.data.io.window_reader import read_window

    path = Path(dataset.manifest.videos, clip.video)
    with add_error_context(path):
        if not path.is_file():
            raise DataError("there is no such file")
        # Format version 1 did not store the file size.
        if clip.bytes not in (0, path.stat().st_size):
            raise DataError("it has changed since it was prepared")
        return read_window(path, dataset.summary.fps, size, clip.start + start_index, frame_count)


class ClipWindowSource(SampleSource):
    """A source whose samples are a random window of a clip and a random one of its captions.

    Args:
        dataset: The dataset to read. Only the window and the caption of a sample are read.
        sizes: The bucket sizes, if the dataset is index-only.
        compression: The VAE's compression, which gives the pixel frames of a window.
        caption_probabilities: The probabilities of short, medium and long captions.
        load_teacher_latents: Whether to also read the teacher's cached latents.
    """

    def __init__(
        self,
        dataset: PreparedDataset,
        sizes: Sequence[FrameSize],
        compression: VAECompression,
        caption_probabilities: CaptionProbabilities,
        load_teacher_latents: bool = False,
    ) -> None:
        self.buckets = dataset.list_buckets(sizes)
        self._dataset = dataset
        self._compression = compression
        self._caption_probabilities = caption_probabilities
        self._load_teacher_latents = load_teacher_latents

    def iterate_captions(self) -> Iterator[str]:
        """Yield every caption of every clip."""
        return (caption.text for clip in self._dataset for caption in clip.captions)

    def read_sample(self, spec: SampleSpec) -> RawSample | EncodedSample:
        """Return cached tensors, or decoded frames if the dataset is index-only.

        A video that cannot be decoded is replaced by a random clip of the same bucket.
        """
        rng = np.random.default_rng([spec.seed, spec.sample_index])
        if self._dataset.has_latents:
            return self._read_cached_sample(self._dataset[spec.clip_index], spec, rng)
        clip_index = spec.clip_index
        bucket_indices = spec.bucket.clip_indices
        read_errors: list[str] = []
        for _ in range(_MAX_READ_ATTEMPTS):
            try:
                sample = self._decode_sample(self._dataset[clip_index], spec, rng)
            except (InputError, OSError) as error:
                read_errors.append(str(error))
                clip_index = bucket_indices[rng.integers(len(bucket_indices))]
            else:
                return sample._replace(read_errors=tuple(read_errors))
        raise DataError(
            f"{_MAX_READ_ATTEMPTS} consecutive videos could not be read. The first was "
            f"{read_errors[0]}. Run `optica prepare` again"
        )

    def _read_cached_sample(
        self, clip: StoredClip, spec: SampleSpec, rng: np.random.Generator
    ) -> EncodedSample:
        start_index, caption = self._sample_start_and_caption(clip, spec.latent_frame_count, rng)
        encoding = self._dataset.manifest.encoding
        if encoding is not None and encoding.vae_mode == "video":
            # A video's first latent frame encodes a single frame, and in a clip only index 0 does.
            start_index = 0
        window = slice(start_index, start_index + spec.latent_frame_count)

        def read_latents(name: str) -> Tensor:
            return self._read_tensor(clip.shard, clip.key + name, window).transpose(0, 1)

        text_embedding = self._read_tensor(caption.shard, caption.key + "text", slice(0, None))
        teacher_latents = read_latents("teacher") if self._load_teacher_latents else None
        return EncodedSample(
            latents=read_latents("latents"),
            text_embedding=text_embedding,
            teacher_latents=teacher_latents,
            caption=caption.text,
            name=self._dataset.format_clip_name(clip),
        )

    def _decode_sample(
        self, clip: StoredClip, spec: SampleSpec, rng: np.random.Generator
    ) -> RawSample:
        frame_count = self._compression.count_pixel_frames(spec.latent_frame_count)
        start_index, caption = self._sample_start_and_caption(clip, frame_count, rng)
        frames = read_clip_frames(self._dataset, clip, spec.bucket.size, start_index, frame_count)
        name = self._dataset.format_clip_name(clip)
        return RawSample(frames=frames, caption=caption.text, name=name)

    def _sample_start_and_caption(
        self, clip: StoredClip, window_length: int, rng: np.random.Generator
    ) -> tuple[int, StoredCaption]:
        start_index = int(rng.integers(clip.frames - window_length + 1))
        caption_index = sample_caption_index(len(clip.captions), self._caption_probabilities, rng)
        return start_index, clip.captions[caption_index]

    def _read_tensor(self, shard: str | None, name: str, rows: slice) -> Tensor:
        """Read `rows` of the first dimension of the tensor `name`."""
        from safetensors import SafetensorError, safe_open

        path = self._dataset.directory / str(shard)
        try:
            with safe_open(path, "pt") as file:
                mapped = file.get_slice(name)[rows]
                # Copy with NumPy to release the memory map. `clone` makes aligned allocations,
                # which fragment glibc's heap to 50 times a window's size.
                copied_bytes = mapped.view(torch.uint8).numpy().copy()
                return torch.from_numpy(copied_bytes).view(mapped.dtype)
        except (SafetensorError, OSError) as error:
            raise DataError(f"cannot read {path} ({error}): run `optica prepare` again") from None
