"""The commands end to end, and their one-line reports of invalid input."""

import shutil
from pathlib import Path

import av
import pytest

from optica import OpticaPipeline
from optica.cli import main
from optica.data import read_video
from tests.utils.common import FIXTURES_DIRECTORY, run_torchrun
from tests.utils.training_runs import read_metrics

SHAPE_FLAGS = "--video.frames 8 --video.height 16 --video.width 24"


def test_prepare_train_and_generate_workflow(run_cli, tmp_path):
    video_directory = tmp_path / "videos"
    video_directory.mkdir()
    for name in ("bt709.mp4", "rot90.mp4", "zero_bytes.mp4"):
        shutil.copy(FIXTURES_DIRECTORY / "video_edge_cases" / name, video_directory)
        (video_directory / name).with_suffix(".txt").write_text("a yellow disc")
    result = run_cli(f"prepare videos --out data --recipe small {SHAPE_FLAGS}")
    assert result.exit_code == 0, result.stderr
    assert "2 of 3 videos" in result.stdout
    assert "'zero_bytes.mp4': the file is empty" in result.stdout

    result = run_cli(f"train small --data data --out run --steps 3 {SHAPE_FLAGS}")
    assert result.exit_code == 0, result.stderr
    metrics = read_metrics(Path("run"))
    assert [record["step"] for record in metrics] == [1, 2, 3]
    assert metrics[0]["loss"] > 0

    written_paths = [*tmp_path.glob("data/**/*.*"), *tmp_path.glob("run/**/*.*")]
    default_file_mode = (video_directory / "bt709.txt").stat().st_mode
    assert {path.stat().st_mode for path in written_paths} == {default_file_mode}

    shutil.rmtree(tmp_path / "data")
    result = run_cli("generate 'a yellow disc' --model run/model --out out.mp4 --steps 2")
    assert result.exit_code == 0, result.stderr
    assert read_video("out.mp4").shape == (8, 16, 24, 3)
    assert f"its model is {tmp_path}/run/model" in run_cli("generate disc --model run").stderr
    assert "is not empty" in run_cli("train tiny --out run").stderr


def test_generate_converts_seconds_to_frames(run_cli):
    assert run_cli("generate ball --seconds 5 --steps 1 --height 16 --width 16").exit_code == 0
    with av.open("video-1.mp4") as container:
        assert container.streams.video[0].average_rate == 16
        assert len(list(container.decode(video=0))) == 80
        assert container.duration == 5 * av.time_base


def test_generate_output_matches_pipeline(run_cli):
    run_cli("generate 'a red ball' --frames 4 --seed 7 --out out.mp4")
    expected = OpticaPipeline.from_pretrained()("a red ball", num_frames=4, seed=7).frames[0]
    assert (read_video("out.mp4").float() - expected).abs().mean() < 3


def test_generate_default_output_skips_existing_file(run_cli, tmp_path):
    (tmp_path / "video-1.mp4").write_text("existing")
    assert "video-2.mp4" in run_cli("generate ball --frames 2 --steps 1").stdout
    assert (tmp_path / "video-1.mp4").read_text() == "existing"


def test_generate_warns_about_words_outside_vocabulary(run_cli):
    result = run_cli("generate 'a [red] giraffe' --frames 2 --steps 1")
    assert result.exit_code == 0
    for expected in ('"giraffe"', "ball", "horizontally", "--model"):
        assert expected in result.stderr


@pytest.mark.parametrize(
    "command, expected",
    [
        ("", "arguments are required: COMMAND"),
        ("generate", "one of the arguments prompt --prompts is required"),
        ("generate ball --frames 81", "try 80 or 82"),
        ("generate ball --height 250", "try 248 or 256"),
        ("generate ball --frames many", "invalid int"),
        ("generate ball --frames 8 --seconds 1", "not allowed with"),
        ("generate ball --seconds nan", "must be positive"),
        ("generate ball --out out.avi", "must be an .mp4"),
        ("generate ball --seconds 1e308", "frames must be from 1 to 1,099,511,627,776"),
        ("ablate --out run --model.compose false", "each row changes a CRP model"),
        ("generate ball --out /dev/null/out.mp4", "cannot write in /dev/null"),
        ("generate ball --prompts a.txt", "not allowed with"),
        ("generate --prompts a.txt", "needs --out"),
        ("generate --prompts a.txt --out videos", "a.txt is not a file"),
        ("generate --prompts a.txt --out a.mp4", "must be a directory"),
        ("generate --prompts a.txt --out videos --batch-size 0", "from 1 to 4,096, not 0"),
        ("generate ball --videos-per-prompt 2", "need --prompts"),
        ("generate ball --model . --revision v1", "only a hub id has revisions"),
        ("convert . --out model", "has no config.json"),
        ("train adapt --out run --data .", "needs --init"),
        ("train align --out run --video.frames 4", "video.frames must be 1"),
        ("train tiny --out run --init .", "has no model_index.json"),
        ("train tiny --out run --vae-mode video", "only Wan2.1's VAE"),
        ("train tiny --out run --windows [3]", "each of windows must be"),
        ("bench stpe", "no benchmark case matches 'stpe'"),
        ("generate ball --model .", "has no model_index.json"),
        ("generate ball --model ./no/such/directory", "is not a directory"),
        ("generate ball --device cuda:99", "cuda:99 is not available, since torch sees"),
        ("generate ball --device graphics", "is not a device"),
        ("prepare absent --out data --recipe small", "absent is not a directory"),
        ("prepare . --out data --recipe small", "has no videos"),
        ("train huge --out run", "the built-in recipes are tiny"),
        ("train small --out run", "needs --data"),
        ("train small --out run --data .", "not a prepared dataset"),
        ("train tiny --out run --steps 0", "steps must be positive"),
        ("train tiny --out run --model.num-layers 2", "softmax_layers [1, 3]"),
        ("train tiny --out run --windows [8", "windows must be a list"),
        ("train tiny --out run --stpes 3", "unrecognized arguments"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(command, expected, run_cli, tmp_path):
    result = run_cli(command)
    assert result.exit_code == 1
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert result.stderr.startswith("optica: error: ")
    assert expected in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_generate_rejects_shape_before_loading_weights(run_cli, monkeypatch):
    monkeypatch.delattr(OpticaPipeline, "from_pretrained")
    assert "try 80 or 82" in run_cli("generate ball --frames 81").stderr


@pytest.mark.distributed
def test_generate_under_torchrun_matches_single_process(tmp_path):
    arguments = ["generate", "a red ball", "--frames=4", "--guidance=2", "--device=cpu", "--out"]
    run_torchrun("-m", "optica", *arguments, tmp_path / "two_ranks.mp4")
    assert main([*arguments, str(tmp_path / "one_rank.mp4")]) == 0
    actual = read_video(tmp_path / "two_ranks.mp4").float()
    expected = read_video(tmp_path / "one_rank.mp4").float()
    assert (actual - expected).abs().mean() < 0.5
    assert len(list(tmp_path.iterdir())) == 2


def test_generate_rejects_more_than_two_ranks(run_cli, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    result = run_cli("generate ball")
    assert result.exit_code == 1
    assert "1 or 2 ranks, not 4" in result.stderr
