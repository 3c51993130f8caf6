"""Evaluate models or a VAE on real clips, and write a report. The same command resumes."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from optica.cli.arguments import (
    add_reuse_arguments,
    add_video_arguments,
    make_integer_parser,
    parse_local_path,
)
from optica.cli.console import show_progress_bar
from optica.cli.evaluation_arguments import (
    add_evaluation_arguments,
    get_evaluation_options,
    print_evaluation_report,
)
from optica.config.generation import ReuseConfig
from optica.errors import check_extra_installed

_GENERATION_OVERRIDES = ("frames", "height", "width", "steps", "guidance", "shift")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `optica evaluate`."""
    parser.epilog = (
        "The size, steps and guidance scale default to each model's. Under `torchrun -m optica`, "
        "the clips are partitioned across ranks."
    )
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="the models' directories or hub ids (default: the bundled model)",
    )
    parser.add_argument(
        "--data",
        type=parse_local_path,
        help="a held-out dataset from `optica prepare` (default: the model's built-in scenes)",
    )
    parser.add_argument(
        "--output",
        "--out",
        dest="out",
        type=parse_local_path,
        default="evaluation",
        metavar="DIRECTORY",
        help="the directory for the report and the cached results (default: evaluation)",
    )
    parser.add_argument(
        "--vae", help="also analyze this VAE, or this pipeline's. With no MODEL, analyze only that"
    )
    parser.add_argument(
        "--vbench",
        type=parse_local_path,
        nargs="+",
        default=[],
        metavar="RESULTS",
        help="VBench result files or directories, one for each model, to include in the report",
    )
    parser.add_argument(
        "--seed",
        type=make_integer_parser(0, 2**32 - 1),
        default=0,
        help="the seed that selects the clips and the noise (default: 0)",
    )
    parser.add_argument(
        "--num-frames",
        "--frames",
        dest="frames",
        type=int,
        metavar="N",
        help="the number of frames in each clip (default: the model's)",
    )
    add_video_arguments(parser)
    add_reuse_arguments(parser)
    add_evaluation_arguments(parser)


def run(arguments: Namespace) -> None:
    """Run the evaluation, and print its tables on rank 0."""
    check_extra_installed("evaluation", "cv2")
    reuse = ReuseConfig(arguments.step_cache, arguments.guidance_reuse)
    from optica.evaluation.evaluator import run_evaluation

    report = run_evaluation(
        arguments.models,
        arguments.out,
        dataset_directory=arguments.data,
        vae_name=arguments.vae,
        vbench_paths=arguments.vbench,
        generation_overrides={name: getattr(arguments, name) for name in _GENERATION_OVERRIDES},
        options=replace(get_evaluation_options(arguments), reuse=reuse),
        seed=arguments.seed,
        device_name=arguments.device,
        progress=show_progress_bar,
    )
    if report is not None:
        print_evaluation_report(report, arguments.out)
