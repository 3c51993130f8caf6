"""The dataset report: a CSV row for every clip, and an HTML page with a contact sheet."""

import csv
from collections.abc import Iterator
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from optica.preparation.clip_status import ClipStatus
from optica.preparation.context import PreparationContext
from optica.preparation.schema import DatasetTotals, ReportClipRow
from optica.preparation.thumbnails import ThumbnailTask, render_thumbnail
from optica.utils.filesystem import write_atomically
from optica.utils.html import write_html_page

_CSV_COLUMNS = (
    "file",
    "verdict",
    "reason",
    "start",
    "seconds",
    "height",
    "width",
    "source",
    "captions",
    "sharpness",
    "motion",
    "quality",
)
_FORMULA_PREFIXES = tuple("=+-@\t\r\n")
_MAX_TILES_PER_STATUS = 24
_MAX_LISTED_EXCLUSIONS = 20
_MAX_CAPTION_LENGTH = 160
_STATUS_DESCRIPTIONS = {
    ClipStatus.KEPT: "Used for training.",
    ClipStatus.MISSING: "Listed, but not an existing regular file.",
    ClipStatus.UNREADABLE: "Could not be opened, decoded or encoded.",
    ClipStatus.NO_CAPTION: "No caption table or sidecar file has a caption for it.",
    ClipStatus.TOO_SHORT: "The video is shorter than the training window, video.frames.",
    ClipStatus.SHORT_SHOT: "The shot is shorter than the training window, video.frames.",
    ClipStatus.LOW_QUALITY: "Its contrast-to-noise ratio is below curation.min_quality.",
    ClipStatus.BLURRED: "Its sharpness is below curation.min_sharpness.",
    ClipStatus.TOO_STILL: "Its optical flow is below curation.min_motion.",
    ClipStatus.TOO_FAST: "Its optical flow is above curation.max_motion.",
    ClipStatus.DUPLICATE: "Its similarity to a kept clip reaches curation.duplicate_similarity.",
    ClipStatus.COMMON_CONCEPT: "Its cluster of similar clips is truncated by curation.balance.",
}


class ReportPaths(NamedTuple):
    """The two files of a dataset report, which are in the same directory."""

    csv_path: Path
    html_path: Path


class _ContactSheetTile(NamedTuple):
    name: str
    time_range: str  # empty for an image or an entire file
    text: str  # the reason for exclusion, or else the caption
    thumbnails: list[bytes]
    crop_aspect_ratio: str | None  # in CSS syntax: the crop that training sees


def write_report(context: PreparationContext, paths: ReportPaths) -> DatasetTotals:
    """Write the CSV file and the HTML page, and return the totals. This is a collective.

    A frame is decoded for each tile that no earlier pass stored a thumbnail for.
    """
    sampled_clips: dict[str, list[ReportClipRow]] = {}
    if context.distributed.rank == 0:
        sampled_clips = {
            status: context.database.sample_report_clips(status, _MAX_TILES_PER_STATUS)
            for status in ClipStatus
        }
    results = context.map_distributed(
        "Reporting",
        ThumbnailTask,
        lambda: _list_thumbnail_tasks(context, sampled_clips),
        render_thumbnail,
    )
    for task, jpeg, result_writer in results:
        result_writer.add_thumbnail(task.digest, task.frame_index / context.fps, jpeg)

    def write_files() -> DatasetTotals:
        _write_csv(context, paths.csv_path)
        totals = context.database.compute_totals(_MAX_LISTED_EXCLUSIONS)
        _write_page(context, paths, totals, sampled_clips)
        return totals

    return context.distributed.run_on_rank_zero(write_files)


def _list_thumbnail_tasks(
    context: PreparationContext, sampled_clips: dict[str, list[ReportClipRow]]
) -> Iterator[ThumbnailTask]:
    if context.recipe.curate:  # the scoring pass stored them
        return
    for status, clips in sampled_clips.items():
        if status == ClipStatus.UNREADABLE:
            continue
        for clip in clips:
            if clip.digest and clip.aspect_ratio and not _read_thumbnails(context, clip):
                yield ThumbnailTask(
                    clip.name, clip.digest, clip.aspect_ratio, clip.start_index or 0
                )


def _read_thumbnails(context: PreparationContext, clip: ReportClipRow) -> list[bytes]:
    """Return up to 3 stored thumbnails of the clip: the first, the middle and the last."""
    if clip.digest is None:
        return []
    start_index = clip.start_index or 0
    stop_index = start_index + (clip.frame_count or context.window_frame_count)
    thumbnails = context.database.read_thumbnails(
        clip.digest, start_index / context.fps, stop_index / context.fps
    )
    if len(thumbnails) <= 3:
        return thumbnails
    return [thumbnails[0], thumbnails[len(thumbnails) // 2], thumbnails[-1]]


def _write_csv(context: PreparationContext, path: Path) -> None:
    fps = context.fps
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(_CSV_COLUMNS)
        for clip in context.database.iterate_report_clips():
            values = (
                clip.name,
                clip.status,
                clip.reason,
                None if clip.start_index is None else clip.start_index / fps,
                None if clip.frame_count is None else clip.frame_count / fps,
                clip.height,
                clip.width,
                clip.source_size,
                clip.caption_count,
                clip.sharpness,
                clip.motion,
                clip.quality,
            )
            writer.writerow(map(_format_csv_cell, values))


def _format_csv_cell(value: object) -> object:
    """Round a float, and quote text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value
    return round(value, 4) if isinstance(value, float) else value


def _write_page(
    context: PreparationContext,
    paths: ReportPaths,
    totals: DatasetTotals,
    sampled_clips: dict[str, list[ReportClipRow]],
) -> None:
    write_html_page(
        paths.html_path,
        package="optica.preparation",
        template_name="dataset_report.html",
        dataset_directory=context.output_directory.resolve(),
        video_directory=context.video_directory.resolve(),
        csv_name=paths.csv_path.name,
        recipe=context.recipe,
        caches_latents=context.caches_latents,
        totals=totals,
        status_descriptions=_STATUS_DESCRIPTIONS,
        tiles_by_status={
            status: [_build_tile(context, clip) for clip in clips]
            for status, clips in sampled_clips.items()
        },
    )


def _build_tile(context: PreparationContext, clip: ReportClipRow) -> _ContactSheetTile:
    time_range = ""
    if clip.start_index is not None and clip.frame_count and clip.frame_count > 1:
        start_seconds = clip.start_index / context.fps
        end_seconds = (clip.start_index + clip.frame_count) / context.fps
        time_range = f"{start_seconds:.1f} to {end_seconds:.1f} s"
    crop_aspect_ratio = None
    if clip.status == ClipStatus.KEPT and context.caches_latents:
        crop_aspect_ratio = f"{clip.width}/{clip.height}"
    return _ContactSheetTile(
        name=clip.name,
        time_range=time_range,
        text=clip.reason or shorten(clip.shortest_caption or "", _MAX_CAPTION_LENGTH),
        thumbnails=_read_thumbnails(context, clip),
        crop_aspect_ratio=crop_aspect_ratio,
    )
