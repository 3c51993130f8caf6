"""The argument parser: flag spellings, suggestions, help text and error reporting."""

import subprocess
import sys

import pytest
import yaml

from optica import errors
from optica.cli.parser import build_parser
from optica.config.fields import iterate_fields
from optica.config.parsing import flatten_dict
from optica.config.recipe import Recipe

RECIPE_FIELDS = [field for field in iterate_fields(Recipe) if not field.is_section]


@pytest.fixture(scope="module")
def parser():
    return build_parser()


@pytest.mark.parametrize(
    "arguments, field_name, expected",
    [
        ("--lr 1e-4", "optimizer.learning_rate", 1e-4),
        ("--learning_rate=1e-4", "optimizer.learning_rate", 1e-4),
        ("--optimizer.learning-rate 1e-4", "optimizer.learning_rate", 1e-4),
        ("--lr 1 --optimizer.learning_rate 2", "optimizer.learning_rate", 2),
        ("--weight-decay 0.2", "optimizer.weight_decay", 0.2),
        ("--max-grad-norm 2", "optimizer.max_gradient_norm", 2),
        ("--warmup-steps 7", "optimizer.warmup_steps", 7),
        ("--max-steps 5", "steps", 5),
        ("--num-frames 16", "video.frames", 16),
        ("--guidance-scale 4", "sampling.guidance", 4),
        ("--gradient-checkpointing", "checkpoint_blocks", True),
        ("--activation-checkpointing auto", "checkpoint_blocks", "auto"),
        ("--model.softmax-layers [0,2]", "model.softmax_layers", [0, 2]),
        ("--muon-lr null", "optimizer.muon_learning_rate", None),
    ],
)
def test_recipe_flag_sets_field(arguments, field_name, expected, run_cli):
    result = run_cli(f"recipe tiny {arguments}")
    assert flatten_dict(yaml.safe_load(result.stdout))[field_name] == expected


def test_every_field_name_is_flag_with_dashes_and_underscores(parser):
    for field in RECIPE_FIELDS:
        for flag in (field.name, field.name.replace("_", "-")):
            arguments = parser.parse_args(["recipe", f"--{flag}", "value"])
            assert getattr(arguments, field.name) == "value"


@pytest.mark.parametrize(
    "flag, destination",
    [
        ("--num-inference-steps", "steps"),
        ("--steps", "steps"),
        ("--guidance-scale", "guidance"),
        ("--guidance", "guidance"),
        ("--flow-shift", "shift"),
        ("--shift", "shift"),
    ],
)
def test_sampling_flag_spellings(flag, destination, parser):
    assert getattr(parser.parse_args(["generate", "ball", flag, "3"]), destination) == 3


@pytest.mark.parametrize(
    "command, expected",
    [
        ("trian tiny", "invalid choice 'trian': did you mean train?"),
        ("xyz", "choose from generate, serve"),
        ("vbench generat", "did you mean generate?"),
        ("--verison", "did you mean --version?"),
        ("train tiny --stpes 3", "Instead of --stpes, did you mean --steps?"),
        ("train tiny --weight-decy=0.1", "did you mean --weight-decay?"),
        ("train tiny --softmax_layers [1]", "did you mean --model.softmax-layers?"),
        ("convert . --ouptut model", "did you mean --output?"),
        ("generate ball --guidance_scale 3", "did you mean --guidance-scale?"),
        ("generate ball --vae-dtype bfloat", "did you mean bfloat16?"),
        ("train optica-480", "did you mean optica-480p?"),
    ],
)
def test_misspelling_gets_suggestion(command, expected, run_cli):
    result = run_cli(command)
    assert result.exit_code == 1
    assert expected in result.stderr


@pytest.mark.parametrize(
    "command", ["train tiny --zzzzzz", "generate ball --seed -1 --height tall", "xyz --revision v1"]
)
def test_unrelated_error_gets_no_suggestion(command, run_cli):
    result = run_cli(command)
    assert result.exit_code == 1
    assert "did you mean" not in result.stderr


def test_help_shows_field_description_type_and_default(parser, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000")
    help_text = parser.subcommands["train"].format_help()
    for field in RECIPE_FIELDS:
        assert field.description.removesuffix(".") in help_text
    assert "(an integer or null; default: 2000)" in help_text


def test_help_does_not_import_torch():
    program = (
        "import sys; from optica.cli.parser import build_parser;"
        "[command.format_help() for command in build_parser().subcommands.values()];"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize(
    "error_class", errors.OpticaError.__subclasses__(), ids=lambda error_class: error_class.__name__
)
def test_optica_error_is_reported_in_one_line(error_class, run_cli, monkeypatch):
    def raise_error(_arguments):
        raise error_class("first line\nsecond line")

    monkeypatch.setattr("optica.cli.recipe.run", raise_error)
    result = run_cli("recipe")
    assert result.exit_code == 1
    assert result.stderr == "optica: error: first line second line\n"
