"""A dataset's directory admits one writer at a time, with the videos and encoders that made it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from optica.data.clip_table import CLIP_TABLE_FILE
from optica.data.dataset import PreparedDataset
from optica.data.manifest import MANIFEST_FILE, DatasetEncoding, DatasetManifest
from optica.errors import DataError, format_names
from optica.preparation.context import PreparationContext
from optica.preparation.database import PreparationDatabase
from optica.preparation.migration import back_up_v1_manifest, has_v1_latents
from optica.utils.output_directory import DATASET_OUTPUT, claim_output_directory, lock_for_pruning

_CHECKED_CLIP_COUNT = 1000  # when the video directory has moved


@contextmanager
def open_dataset_directory(
    directory: Path, video_directory: Path, prune: bool
) -> Iterator[tuple[PreparationDatabase, DatasetManifest]]:
    """Claim `directory` for `optica prepare`, and yield its database and its manifest.

    With `prune`, raise an `InputError` if a training run or an evaluation is reading it.
    """
    with ExitStack() as stack:
        stack.enter_context(claim_output_directory(directory, DATASET_OUTPUT))
        if prune:
            stack.enter_context(lock_for_pruning(directory))
        if not (directory / MANIFEST_FILE).exists():
            DatasetManifest(str(video_directory.resolve())).write(directory)
        manifest = DatasetManifest.read(directory)
        if manifest.format_version == 1:
            back_up_v1_manifest(directory)
        yield stack.enter_context(closing(PreparationDatabase(directory))), manifest


def check_same_videos(directory: Path, video_directory: Path, manifest: DatasetManifest) -> None:
    """Accept a moved video directory, but reject another one, which would replace every clip."""
    is_complete = manifest.format_version == 1 or (directory / CLIP_TABLE_FILE).exists()
    if not is_complete or manifest.videos == str(video_directory.resolve()):
        return
    clips = PreparedDataset(directory).iterate_evenly_spaced(_CHECKED_CLIP_COUNT)
    names = {clip.video for clip in clips}
    missing_names = sorted(name for name in names if not (video_directory / name).exists())
    if 2 * len(missing_names) > len(names):
        raise DataError(
            f"{directory} was prepared from {manifest.videos}, and {video_directory} lacks most of "
            f"its files ({format_names(missing_names, 2)}): choose another --output"
        )


def check_same_encoding(
    context: PreparationContext, manifest: DatasetManifest, encoding: DatasetEncoding
) -> None:
    """Reject an `encoding` other than the one that produced the cached tensors, if any exist."""
    has_tensors = has_v1_latents(context.output_directory) or context.database.count_shards() > 0
    if manifest.encoding and has_tensors:
        encoding.check_matches_stored(manifest.encoding, context.output_directory)
