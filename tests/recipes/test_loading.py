"""The built-in recipes, and recipes from YAML files."""

from dataclasses import replace
from pathlib import Path

import pytest

from optica.config.parsing import apply_overrides
from optica.errors import ConfigError
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.loading import load_recipe
from optica.recipes.presets import RECIPES
from tests.utils.training_runs import read_metrics


@pytest.mark.parametrize(
    "content, expected",
    [
        ("step: 3", "unknown key step: did you mean steps"),
        ("lr: 0.1", "did you mean learning_rate, nested under optimizer"),
        ("video.height: 64", "did you mean height, nested under video"),
        ("optimizer: {lr: 0.1}", r"unknown key optimizer\.lr: did you mean learning_rate\?"),
        ("video: {zzz: 1}", "the keys are frames, height, width, fps"),
        ("model: {chunk_size: 1.5}", "model.chunk_size must be an integer or null"),
        ("optimizer: {learning_rate: .nan}", "learning_rate must be a number"),
        ("optimizer: 3", "optimizer must map"),
        ("base: huge", "base must be a built-in recipe, not huge: the built-in recipes are tiny"),
        ("base: smal", "did you mean small"),
        ("steps: [", "recipe.yaml"),
        ("steps: 1\nsteps: 2", "duplicate key steps"),
        ("", "must map"),
        ("checkpoint_blocks: some", "must be true or false or auto"),
        ("ema_decay: 1", "ema_decay must be below 1"),
        ("keep_checkpoints: 0", "keep_checkpoints must be positive"),
        ("{base: adapt, lora_rank: 4}", "LoRA trains the blocks"),
    ],
)
def test_load_recipe_rejects_invalid_file(content, expected, tmp_path):
    (tmp_path / "recipe.yaml").write_text(content)
    with pytest.raises(ConfigError, match=expected):
        load_recipe(str(tmp_path / "recipe.yaml"))


def test_yaml_file_with_bom_and_crlf_overrides_base(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(b"\xef\xbb\xbfbase: small\r\noptimizer:\r\n  eps: 1e-4\r\n")
    expected = apply_overrides(RECIPES["small"], {"optimizer": {"eps": 1e-4}})
    assert load_recipe(str(path)) == expected


def test_recipe_command_lists_built_in_recipes(run_cli):
    first_words = {line.partition(" ")[0] for line in run_cli("recipe").stdout.splitlines()}
    assert first_words >= RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_printed_recipe_round_trips(name, run_cli):
    result = run_cli(f'recipe {name} --seed 3 --sample-prompts \'["é: no", "1"]\'')
    assert result.exit_code == 0, result.stderr
    Path("recipe.yaml").write_text(result.stdout)
    expected = replace(RECIPES[name], seed=3, sample_prompts=("é: no", "1"))
    assert load_recipe("recipe.yaml") == expected


@pytest.mark.parametrize(
    "base_name, variant_name, expected",
    [
        (
            "causal",
            "bidirectional",
            {"chunk_size": None, "first_chunk_size": None, "temporal_conv": "centred"},
        ),
        ("causal", "x0", {"prediction_type": "x0"}),
        ("x0", "crp", {"free_branch": True}),
        ("crp", "image-vae", {"temporal_patch": 4, "first_chunk_size": None}),
        ("crp", "no-fusion", {"latent_fusion": False}),
        ("crp", "no-compose", {"compose": False}),
        ("no-fusion", "no-both", {"compose": False}),
        ("crp", "no-stop-gradient", {"stop_gradient": False}),
    ],
)
def test_ablation_recipe_differences_match_paper(base_name, variant_name, expected):
    base = RECIPES[f"ablation-{base_name}"]
    variant = RECIPES[f"ablation-{variant_name}"]
    assert base.steps * base.batch_size == 4_000_000
    assert variant.optimizer == base.optimizer
    actual = {
        name: value
        for name, value in vars(variant.model).items()
        if value != getattr(base.model, name)
    }
    assert actual == expected


def test_image_vae_ablation_differs_from_256p_only_in_steps():
    assert replace(RECIPES["ablation-image-vae"], steps=54_700) == RECIPES["optica-256p"]


def test_ablation_recipe_does_not_inherit_temporal_conv():
    recipe = load_recipe("ablation-bidirectional", {"init": str(BUNDLED_MODEL)})
    assert recipe.model.temporal_conv == "centred"


@pytest.mark.slow
def test_stages_chain_across_resolution_and_chunk_size(run_cli):
    def train_stage(name, init, shape_flags=""):
        result = run_cli(
            f"train {name} --init {init} --out run-{name} --scenes --steps 2 --batch-size 1 "
            + shape_flags
        )
        assert result.exit_code == 0, result.stderr
        first_step = read_metrics(Path(f"run-{name}"))[0]
        assert first_step["loss_free"] < 0.4  # an untrained model's is over 0.8
        recipe = load_recipe(f"run-{name}/recipe.yaml")
        return recipe.model.chunk_size, recipe.video.height, recipe.optimizer.learning_rate

    small_shape = "--video.frames 12 --video.height 48 --video.width 64"
    large_shape = "--video.frames 12 --video.height 64 --video.width 64"
    assert train_stage("optica-256p", BUNDLED_MODEL, small_shape) == (1, 48, 3.5e-5)
    assert train_stage("optica-480p", "run-optica-256p/model", large_shape) == (4, 64, 3.5e-5)
    assert train_stage("optica-finetune", "run-optica-480p/model") == (4, 64, 1e-5)
