"""Convert SANA-1.5, SANA-Video or an Optica model into a model that a recipe can train."""

from argparse import ArgumentParser, Namespace

from optica.cli.arguments import (
    RECIPE_HELP,
    add_hub_arguments,
    add_recipe_arguments,
    get_hub_kwargs,
    parse_local_path,
    parse_recipe_overrides,
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `optica convert`."""
    parser.usage = "%(prog)s SOURCE --output MODEL [--recipe RECIPE] [--FIELD X ...]"
    parser.add_argument(
        "source", metavar="SOURCE", help="the directory or hub id of the pipeline to convert"
    )
    parser.add_argument(
        "--output",
        "--out",
        dest="output_directory",
        type=parse_local_path,
        required=True,
        metavar="MODEL",
        help="a new or empty directory for the converted model",
    )
    parser.add_argument(
        "--recipe",
        default="optica-256p",
        help=f"the video recipe that will train the model (default: %(default)s): {RECIPE_HELP}",
    )
    add_hub_arguments(parser)
    add_recipe_arguments(parser)


def run(arguments: Namespace) -> None:
    """Convert the model, and print each changed setting and tensor."""
    overrides = parse_recipe_overrides(arguments)

    from optica.conversion import convert_model

    report = convert_model(
        arguments.source,
        arguments.output_directory,
        recipe_name=arguments.recipe,
        overrides=overrides,
        **get_hub_kwargs(arguments),
    )
    changes_by_action = {"set": report.settings, **report.tensors._asdict()}
    for action, changes in changes_by_action.items():
        for name, detail in changes.items():
            print(f"{action:<8}{name}: {detail}")
    stage = "align" if report.teacher else "adapt"
    print(f"Wrote {arguments.output_directory}. Every other tensor was copied unchanged.")
    print(
        f"Next, pass it as --init to `optica prepare --recipe {stage}` and `optica train {stage}`."
    )
