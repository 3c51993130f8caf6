"""Literal parsing of recipe values, and errors that name a value outside its limits."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from optica.recipes.loading import format_recipe_yaml, load_recipe
from optica.recipes.presets import RECIPES

MEMORY_CAP_BYTES = 2**30
ALIAS_BOMB = "sample_prompts:\n  - &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"  - &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]\n" for level in range(1, 10)
)
INVALID_RECIPES = {
    "nested aliases": (ALIAS_BOMB, "line 4: the alias *a0 is inside an anchor"),
    "repeated alias": (f"vae: &a {'x' * 10_000}\nwindows: [{'*a, ' * 200}]", "1,048,576 char"),
    "recursive alias": ("windows: &a [*a]", "inside an anchor"),
    "deep": ("model: " + "[" * 5000 + "]" * 5000, "limit of 16 levels"),
    "large": ("# comment\n" * 100_000, "limit of 524,288 bytes"),
    "date": ("seed: 2024-13-45", "seed must be an integer, not '2024-13-45'"),
    "base 60": ("save_minutes: 1:30", "save_minutes must be a number, not '1:30'"),
    "wrong tag": ("seed: !!bool maybe", "maybe"),
    "long integer": ("sigma_shift: 1" + "0" * 400, "sigma_shift must be a number"),
}


@pytest.mark.parametrize("case", INVALID_RECIPES)
def test_invalid_recipe_is_rejected_under_memory_cap(case, tmp_path):
    content, expected = INVALID_RECIPES[case]
    (tmp_path / "recipe.yaml").write_text(f"base: small\n{content}\n")
    program = (
        "import resource, sys; from optica.cli import main;"
        f"resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP_BYTES},) * 2);"
        "sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", program, "recipe", tmp_path / "recipe.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stderr.startswith("optica: error:")
    assert expected in result.stderr


@pytest.mark.parametrize(
    "arguments", ["recipe.yaml", "small --steps 0100 --seed 010 --windows [010,016]"]
)
def test_leading_zeros_are_decimal(arguments, run_cli):
    Path("recipe.yaml").write_text("base: small\nsteps: 0100\nseed: 010\nwindows: [010, 016]\n")
    fields = yaml.safe_load(run_cli(f"recipe {arguments}").stdout)
    assert fields["steps"] == 100
    assert fields["seed"] == 10
    assert fields["windows"] == [10, 16]


def test_aliases_and_yaml_booleans_are_read(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "curate: yes\nsteps: 10_000\n"
        "optimizer: {learning_rate: &rate 1e-3, muon_learning_rate: *rate}"
    )
    recipe = load_recipe(str(tmp_path / "recipe.yaml"))
    assert recipe.curate is True
    assert recipe.steps == 10_000
    assert recipe.optimizer.muon_learning_rate == 1e-3


def test_recipe_yaml_round_trips_ambiguous_strings(tmp_path):
    generator = random.Random(0)
    fragments = [
        "0",
        "8",
        "1",
        "-",
        "+",
        ":",
        ".",
        "_",
        "e",
        "x",
        " ",
        "#",
        "no",
        "'",
        "2024-01-02",
    ]
    prompts = [
        "".join(generator.choices(fragments, k=generator.randint(1, 4))) for _ in range(1000)
    ]
    expected = replace(RECIPES["small"], sample_prompts=tuple(prompts))
    (tmp_path / "recipe.yaml").write_text(format_recipe_yaml(expected))
    assert load_recipe(str(tmp_path / "recipe.yaml")) == expected


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("generate ball --steps 1000000000", "steps must be from 1 to 10,000, not 1000000000"),
        ("generate ball --shift 1e20", "shift must be from 0.001 to 1,000, not 1e+20"),
        ("generate ball --guidance 1e300", "guidance must be from 0 to 1,000, not 1e+300"),
        ("generate ball --height 8 --width 32768", "width must be from 1 to 16,384, not 32768"),
        ("generate ball --height 16000 --width 16000", "height x width must be from 1 to"),
        ("recipe tiny --batch-size 1000000000", "batch_size must be from 1 to 65,536, not 1000"),
        ("recipe tiny --validation-size 1000000000", "validation_size must be from 1 to 65,536"),
        ("recipe tiny --video.frames 1000000000", "video.frames must be from 1 to 100,000"),
        ("recipe tiny --video.frames 100000 --batch-size 60000", "the clips in a step"),
        ("recipe tiny --video.fps 1000000000", "fps must be from 1 to 1,000"),
        ("recipe lora --lora-rank 1000000000", "lora_rank must be from 1 to 4,096"),
        ("recipe distill --student-steps 1000000000", "student_steps must be from 1 to 1,000"),
        (f"recipe tiny --seed {2**64}", "seed must be from 0 to"),
        (
            "train tiny --workers 1000000",
            "--workers: the value must be from 0 to 1,024, not 1000000",
        ),
        ("recipe tiny --optimizer.learning-rate 1e300", "learning_rate must be from 0 to 1e+30"),
        ("evaluate --frames 1000000000", "--num-frames, --height, --width or --clips-at-once"),
        ("evaluate --clips 1000000000", "--clips: the value must be from 1 to 100,000"),
    ],
)
def test_value_past_limit_is_rejected(arguments, expected, run_cli, monkeypatch):
    def fail_on_load(*_args, **_options):
        pytest.fail("the model was loaded before the value was rejected")

    monkeypatch.setattr("optica.OpticaPipeline.from_pretrained", fail_on_load)
    assert expected in run_cli(arguments).stderr


def test_model_larger_than_memory_is_rejected(run_cli, monkeypatch):
    monkeypatch.setattr(
        "optica.training.memory_planner.get_total_memory_bytes", lambda _device: 10**7
    )
    assert "gradients and optimizer state take" in run_cli("train tiny --out run --steps 1").stderr
