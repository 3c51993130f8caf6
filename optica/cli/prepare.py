"""Create a training dataset from a directory of captioned videos and images."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from optica.cli.arguments import (
    RECIPE_HELP,
    add_device_argument,
    add_recipe_arguments,
    build_from_namespace,
    load_recipe_from_arguments,
    parse_local_path,
    parse_worker_count,
)
from optica.cli.console import print_table, show_progress_bar
from optica.config.generation import VideoShape

if TYPE_CHECKING:
    from optica.preparation.schema import DatasetTotals


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `optica prepare`."""
    parser.usage = "%(prog)s VIDEOS --output DATA --recipe RECIPE [--curate] [--FIELD X ...]"
    parser.add_argument(
        "videos",
        type=parse_local_path,
        metavar="VIDEOS",
        help="the directory of videos and images, with a caption table or a .txt beside each file",
    )
    parser.add_argument(
        "--output",
        "--out",
        dest="out",
        type=parse_local_path,
        required=True,
        metavar="DATA",
        help="the dataset's directory: a new one, or a dataset to update or resume",
    )
    parser.add_argument("--recipe", required=True, help=RECIPE_HELP)
    parser.add_argument(
        "--captions",
        type=parse_local_path,
        metavar="TABLE",
        help="the caption table. Only the files that it lists are used (default: detected)",
    )
    parser.add_argument(
        "--index-only",
        action="store_true",
        help="cache no latents or text embeddings, so that training encodes them on the fly",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the cache's size and write the report, but encode nothing",
    )
    parser.add_argument(
        "--prune",
        action="store_true",
        help="delete the cached tensors that the dataset does not use",
    )
    parser.add_argument(
        "--workers",
        type=parse_worker_count,
        metavar="N",
        help="the number of decoder processes (default: one for each CPU core, up to 16)",
    )
    add_device_argument(parser)
    add_recipe_arguments(parser)


def run(arguments: Namespace) -> None:
    """Prepare the dataset, and print its totals on rank 0."""
    recipe = load_recipe_from_arguments(arguments)

    from optica.distributed.context import get_rank_and_world_size
    from optica.preparation.pipeline import PreparationOptions, prepare_dataset

    options = build_from_namespace(PreparationOptions, arguments)
    totals = prepare_dataset(
        arguments.videos,
        arguments.out,
        recipe,
        options,
        on_message=partial(print, flush=True),
        progress=show_progress_bar,
    )
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        _print_totals(totals)
        paths = options.get_report_paths(arguments.out)
        print(f"{paths.csv_path} lists every clip, and {paths.html_path} shows a sample")
        verb = "Would write" if options.dry_run else "Wrote"
        print(f"{verb} {arguments.out}: {_format_summary(totals, recipe.video)}")


def _print_totals(totals: "DatasetTotals") -> None:
    for name, reason in totals.excluded_files.items():
        printable_reason = "".join(filter(str.isprintable, reason))
        print(f"Excluded {name!r}: {printable_reason}")
    unlisted_count = totals.file_count - totals.kept_file_count - len(totals.excluded_files)
    if unlisted_count:
        print(f"Excluded {unlisted_count:,} more")
    rows = [
        [count.status, f"{count.file_count:,}", f"{count.clip_count:,}"]
        for count in totals.status_counts
    ]
    notes = []
    if totals.clip_count_by_bucket:
        buckets = (f"{count:,} of {size}" for size, count in totals.clip_count_by_bucket.items())
        notes.append(f"Buckets: {'; '.join(buckets)}")
    print_table("Files and clips by status", ["Status", "Files", "Clips"], rows, notes)


def _format_summary(totals: "DatasetTotals", video: VideoShape) -> str:
    file_counts = f"{totals.kept_file_count} of {totals.file_count}"
    if video.frames == 1:
        image_count = totals.kept_video_frame_count + totals.kept_image_count
        return f"{file_counts} files, {image_count} images in all"
    seconds = totals.kept_video_frame_count / video.fps
    if totals.image_count:
        return f"{file_counts} files, {seconds:.0f} s and {totals.kept_image_count} images in all"
    return f"{file_counts} videos, {seconds:.0f} s in all"
