"""Every command reopens its own output directory, and rejects any other that is not empty."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
import torch

from optica import OpticaPipeline
from optica.data import read_image, read_video, write_video
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.loading import format_recipe_yaml
from optica.utils.filesystem import create_temporary_directory
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.training_runs import call_at_step, run_training
from tests.utils.video_fixtures import make_panning_frames, make_tiny_recipe, save_video

SMALL_VIDEO_FLAGS = "--frames 4 --steps 1 --height 16 --width 16"
RESUMABLE_COMMANDS = {
    "generate": f"generate --prompts prompts.txt {SMALL_VIDEO_FLAGS}",
    "evaluate": f"evaluate --clips 2 {SMALL_VIDEO_FLAGS}",
    "prepare": "prepare videos --recipe recipe.yaml --workers 0",
    "train": "train recipe.yaml --scenes true --steps 1",
}
COMMANDS = RESUMABLE_COMMANDS | {
    "convert": f"convert {BUNDLED_MODEL} --recipe tiny",
    "bench": "bench --scale smoke load",
}
COMMON_FILE_NAMES = (
    "settings.json",
    "metadata.jsonl",
    "index.json",
    "run.json",
    "report.html",
    "measured/results.json",
)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The prompt file, the recipe and the videos that `COMMANDS` read."""
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "prompts.txt").write_text("a red ball")
    (directory / "recipe.yaml").write_text(format_recipe_yaml(make_tiny_recipe()))
    for seed, name in enumerate(("a.mp4", "b.mp4")):
        save_video(directory / "videos" / name, make_panning_frames(seed, frame_count=12))
    return directory


@pytest.fixture(autouse=True)
def _copy_inputs(input_directory, tmp_path):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_directory_with_common_file_names_is_rejected(command, run_cli):
    Path("project/measured").mkdir(parents=True)
    for name in COMMON_FILE_NAMES:
        Path("project", name).write_text(json.dumps({"file_name": "unrelated"}))
    expected = read_files("project")
    result = run_cli(f"{COMMANDS[command]} --out project")
    assert read_files("project") == expected
    assert result.exit_code == 1
    assert "project is not empty" in result.stderr
    assert "remove" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", RESUMABLE_COMMANDS)
def test_own_directory_reopens_with_and_without_marker(command, run_cli):
    command_line = f"{COMMANDS[command]} --out out"
    assert run_cli(command_line).exit_code == 0
    [marker] = Path("out").glob(".optica-*")
    for other_command in COMMANDS.keys() - {command}:
        assert "out is not empty" in run_cli(f"{COMMANDS[other_command]} --out out").stderr
    assert run_cli(command_line).exit_code == 0
    marker.unlink()  # as 0.5.0 left it
    assert run_cli(command_line).exit_code == 0
    assert marker.exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_retry_succeeds_after_kill_during_first_write(command, run_cli):
    Path("out", f".{uuid.uuid4().hex}.partial", "transformer").mkdir(parents=True)
    Path("out", f".{uuid.uuid4().hex}.partial").write_text('{"vid')
    Path("out/.download.partial").write_text("not Optica's")
    result = run_cli(f"{COMMANDS[command]} --out out")
    assert result.exit_code == 0, result.stderr
    assert [path.name for path in Path("out").glob(".*.partial")] == [".download.partial"]


@pytest.mark.slow
def test_evaluate_rejects_ablation_directory(run_cli):
    ablate_command = (
        "ablate --rows x0 --seeds 1 --steps 1 --clips 2 --video.frames 4 --windows [] --out out"
    )
    assert run_cli(ablate_command).exit_code == 0
    for _case in ("with marker", "without marker"):
        assert (
            "`optica evaluate` did not write it"
            in run_cli(f"{COMMANDS['evaluate']} --out out").stderr
        )
        Path("out/.optica-ablation").unlink(missing_ok=True)
    assert run_cli(ablate_command).exit_code == 0


def test_claim_keeps_video_that_is_being_written(run_cli):
    command_line = f"{COMMANDS['generate']} --out out"
    run_cli(command_line)

    def generate_chunks():
        yield torch.zeros(2, 16, 16, 3, dtype=torch.uint8)
        assert run_cli(command_line).exit_code == 0

    write_video("out/long.mp4", generate_chunks())
    with create_temporary_directory(Path("out")) as scratch_directory:
        write_video(scratch_directory / "long.mp4", generate_chunks())
        assert len(read_video(scratch_directory / "long.mp4")) == 2
    assert len(read_video("out/long.mp4")) == 2


def test_rejected_command_leaves_no_claim(run_cli):
    assert "needs --data" in run_cli("train small --out out").stderr
    assert not Path("out").exists()


def test_unfinished_checkpoint_of_nested_run_is_retained(run_cli):
    run_cli(f"{COMMANDS['prepare']} --out data")
    run_cli(f"{COMMANDS['train']} --out data/run")
    Path("data/run/checkpoints/.2.partial").mkdir()
    assert run_cli(f"{COMMANDS['prepare']} --out data").exit_code == 0
    assert Path("data/run/checkpoints/.2.partial").exists()


@pytest.mark.slow
@pytest.mark.parametrize("has_hidden_files", [True, False])
@pytest.mark.parametrize("role", ["data", "validation"])
def test_prune_is_rejected_while_run_reads_dataset(role, has_hidden_files, run_cli):
    prepare_command = f"{COMMANDS['prepare']} --out data"
    run_cli(prepare_command)
    shutil.copytree("data", "other")
    if not has_hidden_files:
        for path in Path("data").glob(".*"):
            path.unlink()
    Path("videos/a.mp4").unlink()
    error_messages = []

    def run_prune():
        error_messages.append(run_cli(f"{prepare_command} --prune").stderr)

    datasets = {"data": Path("other"), role: Path("data")}
    metrics = run_training(
        Path("run"), make_tiny_recipe(steps=6), call_at_step(1, run_prune), **datasets
    )
    assert len(metrics) == 6
    assert "a training run or an evaluation is reading data" in error_messages[0]
    assert "Removed as unused" in run_cli(f"{prepare_command} --prune").stdout


@pytest.mark.parametrize("command", [*COMMANDS.values(), "generate ball", "distill", "ablate"])
def test_url_is_rejected_as_output(command, run_cli):
    expected = set(Path().iterdir())
    stderr = run_cli(f"{command} --out memory://bucket/out.mp4 --no-such-flag").stderr
    assert "memory://bucket/out.mp4 is a URL" in stderr
    assert set(Path().iterdir()) == expected


@pytest.fixture(scope="module")
def functions_with_path():
    """The public functions that take a local path, by name."""
    pipeline = OpticaPipeline.from_pretrained(FIXTURES_DIRECTORY / "run-1/model")
    frames = torch.zeros(1, 16, 16, 3, dtype=torch.uint8)
    return {
        "save_pipeline": pipeline.save_pretrained,
        "save_transformer": pipeline.transformer.save_pretrained,
        "load_pipeline": OpticaPipeline.from_pretrained,
        "write_video": lambda path: write_video(path, frames),
        "read_image": lambda path: read_image(path, (16, 16)),
        "read_video": read_video,
    }


@pytest.mark.parametrize("path_type", [str, Path])
@pytest.mark.parametrize(
    "function_name",
    [
        "save_pipeline",
        "save_transformer",
        "load_pipeline",
        "write_video",
        "read_image",
        "read_video",
    ],
)
def test_url_is_rejected_by_python_api(
    function_name, path_type, functions_with_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        functions_with_path[function_name](path_type("memory://bucket/a.mp4"))
    assert not Path("memory:").exists()
