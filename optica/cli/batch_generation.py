"""The console front end of batch generation, for `optica generate --prompts` and `optica vbench`.

This module imports torch, so a command imports it only when it runs.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence

from optica.cli.console import show_progress_bar
from optica.cli.generation_arguments import get_generation_options
from optica.distributed.context import init_distributed
from optica.generation.batch import generate_batch
from optica.generation.prompt_file import PlannedVideo
from optica.generation.request import GenerationRequest


def run_batch_generation(
    arguments: Namespace, videos: Sequence[PlannedVideo], **extra_settings: str
) -> None:
    """Call `generate_batch` on torchrun's ranks with a progress bar, and print each one's result.

    Args:
        arguments: The flags of `add_generation_arguments`, and `out` and `batch_size`.
        videos: The videos of all ranks.
        **extra_settings: More values that must be unchanged on a resume.
    """
    request = GenerationRequest(get_generation_options(arguments))
    with init_distributed() as distributed:
        result = generate_batch(
            request,
            videos,
            arguments.out,
            batch_size=arguments.batch_size,
            extra_settings=extra_settings,
            distributed=distributed,
            show_progress=show_progress_bar,
        )
    prefix = f"Rank {distributed.rank}: wrote" if distributed.world_size > 1 else "Wrote"
    # The ranks finish together. One write per line keeps their output from interleaving.
    sys.stdout.write(
        f"{prefix} {result.written_count} videos to {arguments.out}, in "
        f"{result.elapsed_seconds:.1f} s on {result.device}. "
        f"{result.skipped_count} already existed\n"
    )
