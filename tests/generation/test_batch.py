"""Resumable batch generation: `generate_batch` and `optica generate --prompts`."""

import json

import pytest

from optica import OpticaPipeline
from optica.data import read_video
from optica.data.captions.discovery import MediaScanner
from optica.generation.batch import generate_batch
from optica.generation.prompt_file import plan_videos
from optica.generation.request import GenerationOptions, GenerationRequest
from tests.utils.common import run_torchrun

SMALL_VIDEO_FLAGS = "--frames 2 --steps 1 --height 32 --width 32"
COMMAND = f"generate --prompts prompts.txt --out out {SMALL_VIDEO_FLAGS}"
PROMPTS = ["a red ball", "a blue square", "a red ball", "a cyan box"]


@pytest.fixture(autouse=True)
def prompt_path(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(PROMPTS))
    return path


@pytest.fixture
def output_directory(tmp_path):
    """The directory that `COMMAND` writes."""
    return tmp_path / "out"


def read_metadata(directory):
    return [json.loads(line) for line in (directory / "metadata.jsonl").read_text().splitlines()]


def get_video_mtimes(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob("*.mp4")}


def assert_metadata_lists_videos(directory):
    listed_names = {row["file_name"] for row in read_metadata(directory)}
    assert listed_names == get_video_mtimes(directory).keys()


def test_generate_batch_from_python_resumes(prompt_path, output_directory):
    options = GenerationOptions(num_frames=2, num_inference_steps=1, height=32, width=32)
    request = GenerationRequest(options)
    videos = plan_videos(prompt_path)
    assert generate_batch(request, videos[:1], output_directory).written_count == 1
    result = generate_batch(request, videos, output_directory, batch_size=2)
    assert result.written_count == 3
    assert result.skipped_count == 1
    assert_metadata_lists_videos(output_directory)


def test_batched_videos_match_single_prompt_videos(run_cli, output_directory):
    assert "Wrote 4 videos" in run_cli(f"{COMMAND} --seed 5 --batch-size 3").stdout
    rows = read_metadata(output_directory)
    assert [row["text"] for row in rows] == PROMPTS
    assert [row["seed"] for row in rows] == [5, 5, 6, 5]
    for row in rows:
        run_cli(f"generate '{row['text']}' --seed {row['seed']} --out one.mp4 {SMALL_VIDEO_FLAGS}")
        actual = read_video(output_directory / row["file_name"]).float()
        assert (actual - read_video("one.mp4").float()).abs().mean() < 0.5
    # `optica prepare` can read the directory as a dataset.
    captions = [entry.captions[0] for entry in MediaScanner(output_directory)]
    assert sorted(captions) == sorted(PROMPTS)


def test_interrupted_run_resumes_after_prompt_file_changes(
    run_cli, prompt_path, output_directory, monkeypatch
):
    stream = OpticaPipeline.stream

    def stream_until_two_videos_exist(*args, **kwargs):
        for chunk in stream(*args, **kwargs):
            yield chunk
            if len(get_video_mtimes(output_directory)) == 2:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OpticaPipeline, "stream", stream_until_two_videos_exist)
        assert run_cli(COMMAND).exit_code == 130
    first_run_mtimes = get_video_mtimes(output_directory)
    assert len(first_run_mtimes) == 2
    assert not list(output_directory.glob("*.partial"))

    prompt_path.write_text("\n".join(["a green ball", *reversed(PROMPTS[2:])]))
    assert "Wrote 2 videos" in run_cli(COMMAND).stdout
    assert get_video_mtimes(output_directory).items() > first_run_mtimes.items()
    assert_metadata_lists_videos(output_directory)

    monkeypatch.delattr(OpticaPipeline, "from_pretrained")  # a complete run loads no model
    assert "3 already existed" in run_cli(COMMAND).stdout


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--guidance 2", "have guidance_scale 1.0, not 2.0"),
        (f"--videos-per-prompt {10**12}", "from 1 to 1,000,000"),
        ("--out .", "is not empty"),
        ("--out prompts.txt", "cannot write in"),
    ],
)
def test_invalid_second_run_keeps_existing_videos(flags, message, run_cli, output_directory):
    run_cli(f"{COMMAND} --batch-size 4")
    assert message in run_cli(f"{COMMAND} {flags}").stderr
    assert len(get_video_mtimes(output_directory)) == 4


def test_resume_rejects_missing_window(run_cli):
    assert run_cli(f"{COMMAND} --batch-size 4 --window 8").exit_code == 0
    result = run_cli(COMMAND)
    assert result.exit_code == 1
    assert "have window 8, not None" in result.stderr


def test_resume_rejects_changed_weights(run_cli):
    pipeline = OpticaPipeline.from_pretrained(device="cpu")
    pipeline.save_pretrained("model")
    run_cli(f"{COMMAND} --model model")
    pipeline.transformer.proj_out.weight.data *= 1.1
    pipeline.save_pretrained("model")
    assert "have weights" in run_cli(f"{COMMAND} --model model").stderr


def test_settings_can_change_after_run_that_wrote_no_video(run_cli):
    result = run_cli(f"{COMMAND} --frames 1000000000 --window 1000000000")
    assert "Reduce the batch size, num_frames" in result.stderr
    assert "Wrote 4 videos" in run_cli(COMMAND).stdout


def test_prompt_file_as_positional_prompt_is_rejected(run_cli):
    assert "pass it as --prompts" in run_cli("generate prompts.txt").stderr


@pytest.mark.distributed
def test_ranks_divide_videos(prompt_path, output_directory, capfd):
    command = (
        f"generate --prompts {prompt_path} --output {output_directory} --num-videos-per-prompt 2 "
        f"{SMALL_VIDEO_FLAGS} --device cpu"
    )
    run_torchrun("-m", "optica", *command.split())
    assert capfd.readouterr().out.count("wrote 4 videos") == 2
    assert len(get_video_mtimes(output_directory)) == 8
    assert_metadata_lists_videos(output_directory)


def test_second_command_is_rejected_while_first_writes(run_cli, output_directory, monkeypatch):
    stream = OpticaPipeline.stream
    second_results = []

    def stream_after_second_command(*args, **kwargs):
        monkeypatch.setattr(OpticaPipeline, "stream", stream)
        second_results.append(run_cli(f"{COMMAND} --seed 9"))
        return stream(*args, **kwargs)

    monkeypatch.setattr("optica.utils.output_directory.LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(OpticaPipeline, "stream", stream_after_second_command)
    assert run_cli(COMMAND).exit_code == 0
    assert "another command is writing out" in second_results[0].stderr
    assert len(get_video_mtimes(output_directory)) == 4


def test_edited_metadata_rows_are_preserved(run_cli, prompt_path, output_directory):
    run_cli(COMMAND)
    path = output_directory / "metadata.jsonl"
    rows = read_metadata(output_directory)
    rows[0]["text"] = "une balle rouge,\u2028édité"
    rows[1]["rating"] = 5
    rows.append({"file_name": "not-copied-yet.mp4", "text": "a user's clip"})
    edited_lines = [json.dumps(row, ensure_ascii=False) for row in reversed(rows)]
    path.write_text("\r\n".join(edited_lines) + "\r\n\r\n", encoding="utf-8-sig")
    prompt_path.write_text("\n".join([*PROMPTS, "a green ball"]))

    assert "Wrote 1 videos" in run_cli(COMMAND).stdout
    *existing_lines, added_line = path.read_text(encoding="utf-8").rstrip("\n").split("\n")
    assert existing_lines == edited_lines
    assert json.loads(added_line)["text"] == "a green ball"


@pytest.mark.parametrize("line", ['{"file_name": "a.mp4", "text": "cut', '["a.mp4"]'])
def test_invalid_metadata_row_is_reported_and_preserved(line, run_cli, output_directory):
    run_cli(f"{COMMAND} --batch-size 4")
    path = output_directory / "metadata.jsonl"
    content = path.read_text() + line
    path.write_text(content)
    assert "metadata.jsonl, line 5" in run_cli(COMMAND).stderr
    assert path.read_text() == content
