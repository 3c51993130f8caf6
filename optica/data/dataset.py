"""Read access to a dataset that `optica prepare` wrote."""

import math
import os
import sqlite3
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optica.config.encoding import FrameSize, find_nearest_size
from optica.data.buckets import AspectBucket
from optica.data.clip_table import (
    CLIP_TABLE_FILE,
    StoredClip,
    count_clips,
    format_key_suffix,
    load_v1_clip_table,
    read_clip,
    read_summary,
    read_table_fingerprint,
)
from optica.data.manifest import DatasetEncoding, DatasetManifest
from optica.errors import DataError


class PreparedDataset:
    """A sequence of `StoredClip`s, each of which is read from SQLite on access.

    A dataset either has cached latents and text embeddings, or is index-only: it then lists the
    clips of its source videos, which training decodes and encodes. An instance can be pickled and
    can be used after a fork.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = DatasetManifest.read(directory)
        self._connection: sqlite3.Connection | None = None
        self._connection_pid: int | None = None
        self._table_mtime_ns: int | None = None  # at the first connection
        with self._use_connection() as connection:
            self.summary = read_summary(connection)
            self._clip_count = count_clips(connection)
        if self._clip_count == 0:
            raise self._build_no_clips_error()

    @property
    def has_latents(self) -> bool:
        """Whether the latents and text embeddings are cached. If not, the dataset is index-only."""
        return self.summary.sizes is not None

    def __len__(self) -> int:
        return self._clip_count

    def __getitem__(self, clip_index: int) -> StoredClip:
        with self._use_connection() as connection:
            return read_clip(connection, clip_index)

    def __iter__(self) -> Iterator[StoredClip]:
        return (self[clip_index] for clip_index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def iterate_evenly_spaced(self, max_count: int) -> Iterator[StoredClip]:
        """Yield at most `max_count` clips, at a constant stride from the first."""
        stride = math.ceil(len(self) / max_count)
        return (self[clip_index] for clip_index in range(0, len(self), stride))

    def format_clip_name(self, clip: StoredClip) -> str:
        """Return the clip's video and start time, for messages."""
        if clip.start == 0:
            return clip.video
        return f"{clip.video} from {clip.start / self.summary.fps:.1f} s"

    def read_fingerprint(self) -> str:
        """Return a hash of all clips, which moving the dataset or preparing it again preserves."""
        with self._use_connection() as connection:
            return read_table_fingerprint(connection)

    def has_embedding_variant(self, variant: str) -> bool:
        """Return whether the cached text embeddings have `variant`. All have the same one."""
        return self[0].captions[0].key.endswith(format_key_suffix(variant))

    def list_buckets(self, sizes: Sequence[FrameSize]) -> list[AspectBucket]:
        """Return the non-empty aspect ratio buckets, in the order of their clips.

        `sizes` applies to an index-only dataset. Cached latents have the sizes of `summary`.
        """
        sizes = [(height, width) for height, width in self.summary.sizes or sizes]

        def get_bucket_key(clip_index: int) -> tuple[bool, float, FrameSize]:
            """Return a key that does not decrease with `clip_index`, and is equal in a bucket."""
            clip = self[clip_index]
            height, width = find_nearest_size(sizes, clip.aspect)
            return bool(clip.still), width / height, (height, width)

        buckets = []
        start = 0
        while start < len(self):
            key = get_bucket_key(start)
            stop = bisect_right(range(len(self)), key, lo=start, key=get_bucket_key)
            is_still, _, size = key
            buckets.append(AspectBucket(size, clip_indices=range(start, stop), is_still=is_still))
            start = stop
        return buckets

    def check_compatibility(self, encoding: DatasetEncoding, frame_count: int) -> None:
        """Raise a `DataError` unless a recipe can train on every clip.

        Args:
            encoding: The recipe's encoders, frame size and frame rate.
            frame_count: The recipe's longest window, in latent frames if `has_latents`, and
                otherwise in pixel frames.
        """
        if self.has_latents:
            ignored_fields = []
            if frame_count == 1:
                ignored_fields += ["fps", "vae_mode"]
            if encoding.teacher is None:
                ignored_fields.append("teacher")
            assert self.manifest.encoding is not None
            encoding.check_matches_stored(self.manifest.encoding, self.directory, ignored_fields)
        else:
            if frame_count != 1 and self.summary.fps != encoding.fps:
                raise DataError(
                    f"{self.directory} was prepared with fps {self.summary.fps}, and the recipe "
                    f"has {encoding.fps}: prepare it again with this recipe"
                )
            self.check_videos_exist()
        self._check_clip_lengths(frame_count)

    def check_videos_exist(self) -> None:
        """Raise a `DataError` if the directory of the source videos does not exist."""
        if not Path(self.manifest.videos).is_dir():
            raise DataError(
                f"{self.directory} was prepared from {self.manifest.videos}, which does not exist: "
                "run `optica prepare` on the videos at their current path"
            )

    def _check_clip_lengths(self, frame_count: int) -> None:
        if self.summary.shortest is None:  # all clips are still images
            return
        clip = self[self.summary.shortest]
        if clip.frames < frame_count:
            unit = "latent frames" if self.has_latents else "frames"
            raise DataError(
                f"a clip of {clip.video} has {clip.frames} {unit}, and the recipe requires "
                f"{frame_count}: prepare again with this recipe, which excludes shorter videos"
            )

    @contextmanager
    def _use_connection(self) -> Iterator[sqlite3.Connection]:
        """Yield this process's connection, and convert SQLite errors to `DataError`."""
        try:
            # A connection must not be used after a fork.
            if self._connection is None or self._connection_pid != os.getpid():
                self._connection = self._open_connection()
                self._connection_pid = os.getpid()
            yield self._connection
        except sqlite3.Error as error:
            raise DataError(
                f"cannot read {self.directory / CLIP_TABLE_FILE} ({error}): "
                "run `optica prepare` again"
            ) from None

    def _open_connection(self) -> sqlite3.Connection:
        if self.manifest.format_version == 1:
            assert self.manifest.encoding is not None
            return load_v1_clip_table(self.directory, self.manifest.encoding)
        path = self.directory / CLIP_TABLE_FILE
        if not path.is_file():
            raise self._build_no_clips_error()
        mtime_ns = path.stat().st_mtime_ns
        if self._table_mtime_ns is None:
            self._table_mtime_ns = mtime_ns
        elif mtime_ns != self._table_mtime_ns:
            raise DataError(
                f"{self.directory} was prepared again while this run began: restart the run"
            )
        # The file is replaced but never modified, so it needs no lock. Some network file systems
        # do not support locks.
        uri = f"{path.absolute().as_uri()}?immutable=1"
        return sqlite3.connect(uri, uri=True, check_same_thread=False)

    def _build_no_clips_error(self) -> DataError:
        return DataError(f"{self.directory} has no clips: run `optica prepare` to completion")
