"""Generate a video from a prompt, or one from each prompt in a file."""

import math
import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from optica.cli.arguments import make_integer_parser, parse_batch_size, parse_local_path
from optica.cli.console import show_progress_bar
from optica.cli.generation_arguments import add_generation_arguments, get_generation_options
from optica.config.generation import VideoShape
from optica.errors import ConfigError
from optica.generation.output_path import validate_output_path
from optica.utils.output_directory import VIDEOS_OUTPUT, validate_output_directory


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `optica generate`."""
    parser.epilog = (
        "The size, the steps and the guidance scale default to the model's. Under "
        "`torchrun -m optica`, the ranks divide the videos of --prompts. With one prompt, two "
        "ranks run the prompt and the negative prompt in parallel."
    )
    prompt_group = parser.add_mutually_exclusive_group(required=True)
    prompt_group.add_argument("prompt", nargs="?", help="the text that describes the video")
    prompt_group.add_argument(
        "--prompts",
        type=parse_local_path,
        metavar="FILE",
        help="a UTF-8 text file with a prompt on each line. Repeating the command resumes it",
    )
    parser.add_argument(
        "--output",
        "--out",
        dest="out",
        type=parse_local_path,
        metavar="PATH",
        help="an .mp4 or a .gif (default: the first unused video-N.mp4). With --prompts, a "
        "directory, which is required",
    )
    add_generation_arguments(parser)

    single_group = parser.add_argument_group("with one prompt")
    single_group.add_argument(
        "--then",
        nargs=2,
        action="append",
        default=[],
        metavar=("SECONDS", "PROMPT"),
        help="change the prompt from the first chunk that starts at or after this time. "
        "It can be repeated",
    )
    conditioning_group = single_group.add_mutually_exclusive_group()
    conditioning_group.add_argument(
        "--image",
        type=parse_local_path,
        metavar="FILE",
        help="an image to use as the first frame (image-to-video)",
    )
    conditioning_group.add_argument(
        "--video",
        type=parse_local_path,
        metavar="FILE",
        help="a video to continue. The output has only the new frames",
    )

    batch_group = parser.add_argument_group("with --prompts")
    batch_group.add_argument(
        "--num-videos-per-prompt",
        "--videos-per-prompt",
        dest="videos_per_prompt",
        type=make_integer_parser(1, 1_000_000),
        default=1,
        metavar="N",
        help="the number of videos for each line, with consecutive seeds (default: 1)",
    )
    batch_group.add_argument(
        "--batch-size",
        type=parse_batch_size,
        default=1,
        metavar="N",
        help="the number of videos that each rank generates together (default: 1)",
    )


def run(arguments: Namespace) -> None:
    """Run `optica generate`. Flags and paths are checked before the slow import of torch."""
    if arguments.prompts:
        _run_with_prompt_file(arguments)
    else:
        _run_with_one_prompt(arguments)


def _run_with_prompt_file(arguments: Namespace) -> None:
    if arguments.then or arguments.image or arguments.video:
        raise ConfigError("--then, --image and --video take one prompt, and not --prompts")
    if arguments.out is None:
        raise ConfigError("--prompts needs --output, a directory for the videos")
    if arguments.out.suffix.lower() == ".mp4":
        raise ConfigError(f"with --prompts, --output must be a directory, not {arguments.out}")
    validate_output_directory(arguments.out, VIDEOS_OUTPUT)

    from optica.cli.batch_generation import run_batch_generation
    from optica.generation.prompt_file import plan_videos

    videos = plan_videos(arguments.prompts, arguments.seed, arguments.videos_per_prompt)
    run_batch_generation(arguments, videos)


def _run_with_one_prompt(arguments: Namespace) -> None:
    if arguments.videos_per_prompt != 1 or arguments.batch_size != 1:
        raise ConfigError("--num-videos-per-prompt and --batch-size need --prompts")
    # Unlike `Path.is_file`, this does not raise for a prompt that is too long to be a path.
    if arguments.prompt.endswith(".txt") and os.path.isfile(arguments.prompt):  # noqa: PTH113
        raise ConfigError(f"{arguments.prompt} is a file: pass it as --prompts")
    validate_output_path(arguments.out, arguments.image, arguments.video)

    from optica.distributed.context import init_guidance_parallel
    from optica.generation.request import GenerationRequest
    from optica.generation.single_video import generate_video

    request = GenerationRequest(get_generation_options(arguments))
    shape = request.output_shape
    steer = _parse_prompt_changes(arguments.then, shape)

    def print_partial_video(path: Path, frame_count: int) -> None:
        print(f"Wrote the first {frame_count / shape.fps:.1f} s to {path}")

    with init_guidance_parallel(arguments.device) as (_, group):
        result = generate_video(
            request,
            arguments.prompt,
            arguments.out,
            image_path=arguments.image,
            video_path=arguments.video,
            steer=steer,
            group=group,
            show_progress=show_progress_bar,
            on_partial_video=print_partial_video,
        )
    if result is not None:
        print(f"Wrote {result.path}: {shape}, in {result.elapsed_seconds:.1f} s on {result.device}")


def _parse_prompt_changes(changes: list[list[str]], shape: VideoShape) -> dict[int, str]:
    """Convert the (seconds, prompt) pairs of --then to prompts by frame index."""
    prompt_by_frame = {}
    for seconds, prompt in changes:
        frame = _parse_frame_index(seconds, shape)
        if frame in prompt_by_frame:
            raise ConfigError(f"--then {seconds} is on the same frame, {frame}, as another --then")
        prompt_by_frame[frame] = prompt
    return prompt_by_frame


def _parse_frame_index(seconds: str, shape: VideoShape) -> int:
    """Return the first frame at or after `seconds`."""
    with suppress(ValueError, OverflowError):
        frame = math.ceil(round(float(seconds) * shape.fps, 6))  # ignores floating-point error
        if 0 < frame < shape.frames:
            return frame
    raise ConfigError(
        f"--then takes a time within the video's {shape.frames / shape.fps:g} seconds, "
        f"and then a prompt, not {seconds!r}"
    )
