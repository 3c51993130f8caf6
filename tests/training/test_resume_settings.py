"""A resumed run keeps its stored settings and its model, unless the command changes them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from optica import OpticaPipeline, OpticaTransformer
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.loading import format_recipe_yaml
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.training_runs import (
    QUICK_RECIPE,
    call_at_step,
    list_checkpoint_steps,
    read_metrics,
    run_training,
)
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    save_video,
)

VIDEO_FLAGS = "--video.height 16 --video.width 16 --video.frames 4 --windows []"
MODEL_FLAGS = "--model.num-layers 1 --model.num-attention-heads 1 --model.softmax-layers []"
# With a constant learning rate, a resume can increase `steps`.
CONSTANT_LR_FLAGS = f"{VIDEO_FLAGS} --optimizer.decay-share 0"
QUICK_FLAGS = f"{CONSTANT_LR_FLAGS} {MODEL_FLAGS}"
KEEP_ALL_FLAGS = "--steps 3 --save-every 1 --keep-checkpoints null"


def read_stored_recipe():
    return yaml.safe_load(Path("run/recipe.yaml").read_text())


def remove_recipe_source():
    """Rewrite run.json as 0.5.0 wrote it."""
    manifest = json.loads(Path("run/run.json").read_text())
    manifest.pop("source", None)
    Path("run/run.json").write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("recipe_name", ["tiny", "quick.yaml"])
def test_omitted_keep_checkpoints_deletes_nothing(recipe_name, has_source, run_cli):
    Path("quick.yaml").write_text(format_recipe_yaml(QUICK_RECIPE))
    command = f"train {recipe_name} --output run {QUICK_FLAGS}"
    run_cli(f"{command} {KEEP_ALL_FLAGS}")
    if not has_source:
        remove_recipe_source()
    assert run_cli(f"{command} --steps 4").exit_code == 0
    assert list_checkpoint_steps(Path("run")) == [1, 2, 3, 4]
    assert run_cli(f"{command} --steps 5 --keep-checkpoints 2").exit_code == 0
    assert list_checkpoint_steps(Path("run")) == [4, 5]


def test_omitted_flags_keep_stored_values(run_cli):
    other_flags = "--seed 3 --optimizer.learning-rate 0.005"
    run_cli(f"train tiny --output run {QUICK_FLAGS} {KEEP_ALL_FLAGS} {other_flags}")
    expected = read_stored_recipe() | {"steps": 4}
    assert run_cli("train tiny --output run --steps 4 --accept-changes").exit_code == 0
    assert read_stored_recipe() == expected
    assert "has completed its 4 steps" in run_cli("train tiny --output run").stdout


def test_edited_recipe_file_changes_only_edited_fields(run_cli):
    Path("custom.yaml").write_text("base: tiny\nsteps: 2\nmax_skipped: 5\nkeep_checkpoints: 1\n")
    run_cli(f"train custom.yaml --output run {QUICK_FLAGS} --save-every 1 --keep-checkpoints null")
    expected = read_stored_recipe() | {"steps": 3, "max_skipped": 7}
    Path("custom.yaml").write_text("base: tiny\nsteps: 3\nmax_skipped: 7\nkeep_checkpoints: 1\n")
    assert run_cli("train custom.yaml --output run").exit_code == 0
    assert read_stored_recipe() == expected


@pytest.mark.parametrize("has_source", [True, False])
def test_recipe_file_can_raise_keep_checkpoints(has_source, run_cli):
    Path("custom.yaml").write_text("base: tiny\nsave_every: 1\n")
    run_cli(f"train custom.yaml --output run {QUICK_FLAGS} --steps 2")
    if not has_source:
        remove_recipe_source()
    Path("custom.yaml").write_text("base: tiny\nsave_every: 1\nkeep_checkpoints: null\n")
    run_cli(f"train custom.yaml --output run {QUICK_FLAGS} --steps 3")
    assert list_checkpoint_steps(Path("run")) == [1, 2, 3]


@pytest.mark.slow
def test_switching_recipe_files_deletes_no_checkpoint(run_cli):
    Path("custom.yaml").write_text("base: tiny\nkeep_checkpoints: 2\n")
    run_cli(f"train custom.yaml --output run {QUICK_FLAGS} {KEEP_ALL_FLAGS}")
    run_cli("train run/recipe.yaml --output run --steps 4")
    run_cli(f"train custom.yaml --output run {QUICK_FLAGS} --steps 5")
    assert list_checkpoint_steps(Path("run")) == [1, 2, 3, 4, 5]


def test_deleted_field_returns_to_its_default(run_cli):
    Path("custom.yaml").write_text("base: tiny\nmax_skipped: 5\n")
    run_cli(f"train custom.yaml --output run {QUICK_FLAGS} --steps 1")
    Path("custom.yaml").write_text("base: tiny\n")
    run_cli("train custom.yaml --output run --steps 2")
    assert read_stored_recipe()["max_skipped"] == 10


@pytest.mark.slow
def test_edit_of_stored_recipe_file_takes_effect(run_cli):
    run_cli(f"train tiny --output run {QUICK_FLAGS} --steps 1")
    original = Path("run/recipe.yaml").read_text()
    for _ in range(2):
        run_cli("train run/recipe.yaml --output run --max-skipped 7")
        assert read_stored_recipe()["max_skipped"] == 7
        Path("run/recipe.yaml").write_text(original)
        run_cli("train run/recipe.yaml --output run")
        assert read_stored_recipe()["max_skipped"] == 10


@pytest.mark.slow
def test_omitted_datasets_keep_stored_paths(run_cli, tmp_path):
    save_video(Path("videos/a.mp4"), make_panning_frames(0, 12))
    make_prepared_dataset(tmp_path)
    Path("custom.yaml").write_text(format_recipe_yaml(make_tiny_recipe()))
    run_cli("train custom.yaml --output run --data data --validation data --steps 1")
    assert run_cli("train custom.yaml --output run --steps 2").exit_code == 0
    assert "validation_loss" in read_metrics(Path("run"))[1]


def test_other_built_in_recipe_is_a_change(run_cli):
    run_cli(f"train tiny --output run {QUICK_FLAGS} --steps 1")
    assert "this would change its model." in run_cli("train lanes --output run").stderr


@pytest.mark.slow
def test_moved_init_brings_its_encoders(run_cli):
    shutil.copytree(BUNDLED_MODEL, "first")
    run_cli(f"train tiny --output run --init first {CONSTANT_LR_FLAGS} --steps 1")
    Path("first").rename("second")
    assert run_cli("train tiny --output run --init second --steps 2").exit_code == 0
    assert run_cli("train tiny --output run --steps 3").exit_code == 0
    assert Path(read_stored_recipe()["vae"]).name == "second"


@pytest.mark.parametrize(
    "command", ["distill run/model", "distill copy", "train tiny --init run/model"]
)
def test_run_cannot_overwrite_model_it_starts_from(command, run_cli):
    run_cli(f"train tiny --output run {QUICK_FLAGS} --steps 1")
    shutil.copytree("run/model", "copy")
    weights = next(Path("run/model").rglob("*.safetensors"))
    expected = weights.read_bytes()
    for flag in ("", "--accept-changes"):
        result = run_cli(f"{command} --output run {QUICK_FLAGS} --steps 2 {flag}")
        assert result.exit_code == 1
        assert "choose another --output" in result.stderr
        assert "--accept-changes" not in result.stderr
    assert weights.read_bytes() == expected


def test_model_is_rejected_before_first_checkpoint(run_cli, tmp_path):
    errors = []

    def try_generation():
        errors.append(run_cli("generate ball --model run/model --frames 2 --steps 1").stderr)
        assert not Path("run/model").exists()

    run_training(tmp_path / "run", on_step=call_at_step(1, try_generation))
    assert "has not saved a checkpoint yet" in errors[0]
    assert run_cli("generate ball --model run/model --frames 2 --steps 1").exit_code == 0


@pytest.mark.parametrize("model_class", [OpticaPipeline, OpticaTransformer])
def test_stored_initial_weights_are_rejected(model_class, tmp_path):
    run_directory = shutil.copytree(FIXTURES_DIRECTORY / "run-1", tmp_path / "run")
    manifest = json.loads((run_directory / "run.json").read_text())
    (run_directory / "run.json").write_text(json.dumps(manifest | {"model_step": 0}))
    with pytest.raises(ValueError, match="has no trained weights"):
        model_class.from_pretrained(run_directory / "model")
