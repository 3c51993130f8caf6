"""One video's output file. Neither the generated frames nor an existing file may be lost."""

import os
import signal
from itertools import islice
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageSequence

from optica import OpticaPipeline
from optica.data import read_video, write_video
from optica.errors import ConfigError
from optica.generation.request import GenerationOptions, GenerationRequest
from optica.generation.single_video import generate_video
from tests.utils.video_fixtures import make_panning_frames

COMMAND = "generate 'a red ball' --steps 1 --height 16 --width 16"
INTERRUPTED_EXIT_CODE = 130


def run_after_chunks(monkeypatch, chunk_count, action):
    """Call `action` once, when the next stream has yielded `chunk_count` items."""
    stream = OpticaPipeline.stream

    def stream_with_action(*args, **kwargs):
        monkeypatch.setattr(OpticaPipeline, "stream", stream)
        for index, chunk in enumerate(stream(*args, **kwargs), start=1):
            yield chunk
            if index == chunk_count:
                action()

    monkeypatch.setattr(OpticaPipeline, "stream", stream_with_action)


@pytest.fixture
def set_signal_handler():
    """Return `signal.signal`, and restore the handlers of SIGHUP and SIGINT after the test."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGINT)}
    yield signal.signal
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_generate_video_from_python_trims_to_seconds(tmp_path):
    options = GenerationOptions(seconds=0.2, height=16, width=16, num_inference_steps=1)
    result = generate_video(GenerationRequest(options), "a red ball", tmp_path / "out.mp4")
    assert result.path == tmp_path / "out.mp4"
    assert read_video(result.path).shape == (3, 16, 16, 3)  # the model generates 4 frames


def test_request_rejects_num_frames_with_seconds():
    with pytest.raises(ConfigError, match="num_frames or seconds, not both"):
        GenerationRequest(GenerationOptions(num_frames=4, seconds=1))


def test_standard_flag_spellings_match_original_ones(run_cli):
    command = "generate 'a red ball' --height 16 --width 16"
    run_cli(f"{command} --out a.mp4 --frames 2 --steps 2 --guidance 2 --shift 3 --negative blue")
    run_cli(
        f"{command} --output b.mp4 --num-frames 2 --num-inference-steps 2 --guidance-scale 2 "
        "--flow-shift 3 --negative-prompt blue"
    )
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()


def test_overlapping_commands_write_two_default_files(run_cli, monkeypatch):
    run_after_chunks(monkeypatch, 1, lambda: run_cli(f"{COMMAND} --frames 2"))
    assert run_cli(f"{COMMAND} --frames 4").exit_code == 0
    frame_counts = {path.name: len(read_video(path)) for path in Path().iterdir()}
    assert frame_counts == {"video-1.mp4": 2, "video-2.mp4": 4}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_partial_video_is_playable_and_replaces_no_file(
    signal_number, run_cli, monkeypatch, set_signal_handler
):
    # A shell's background job starts with SIGINT ignored.
    set_signal_handler(signal.SIGINT, signal.default_int_handler)
    stream = OpticaPipeline.stream

    def stream_then_signal(*args, **kwargs):
        yield from islice(stream(*args, **kwargs), 4)
        signal.raise_signal(signal_number)

    monkeypatch.setattr(OpticaPipeline, "stream", stream_then_signal)
    for expected_name in ("out.mp4", "out-part.mp4"):
        result = run_cli(f"{COMMAND} --seconds 1e9 --out out.mp4")
        assert result.exit_code == INTERRUPTED_EXIT_CODE
        assert f"to {expected_name}" in result.stdout
        assert len(read_video(expected_name)) == 6
    assert len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_repeated_stop_signal_keeps_partial_video(
    signal_number, run_cli, monkeypatch, set_signal_handler
):
    def send_signal_twice():
        os.kill(os.getpid(), signal_number)
        os.kill(os.getpid(), signal_number)

    set_signal_handler(signal.SIGHUP, lambda *_: pytest.fail("SIGHUP was not handled"))
    Path("out.mp4").write_text("earlier video")
    run_after_chunks(monkeypatch, 3, send_signal_twice)
    assert run_cli(f"{COMMAND} --frames 32 --out out.mp4").exit_code == INTERRUPTED_EXIT_CODE
    assert 4 <= len(read_video("out-part.mp4")) < 32
    assert Path("out.mp4").read_text() == "earlier video"


def test_hangup_stays_ignored_under_nohup(run_cli, monkeypatch, set_signal_handler):
    set_signal_handler(signal.SIGHUP, signal.SIG_IGN)
    run_after_chunks(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGHUP))
    assert run_cli(f"{COMMAND} --frames 8 --out out.mp4").exit_code == 0
    assert len(read_video("out.mp4")) == 8


def test_error_during_generation_keeps_partial_video(run_cli, monkeypatch):
    def raise_out_of_memory():
        raise torch.OutOfMemoryError

    run_after_chunks(monkeypatch, 3, raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        run_cli(f"{COMMAND} --frames 32 --out out.mp4")
    assert len(read_video("out.mp4")) == 4


@pytest.mark.parametrize("target_exists", [True, False])
def test_symlink_target_is_written(target_exists, run_cli):
    Path("store").mkdir()
    if target_exists:
        Path("store/latest.mp4").write_text("earlier video")
    Path("out.mp4").symlink_to("store/latest.mp4")
    assert run_cli(f"{COMMAND} --frames 2 --out out.mp4").exit_code == 0
    assert Path("out.mp4").is_symlink()
    assert len(read_video("store/latest.mp4")) == 2


def test_read_only_file_is_not_replaced(run_cli):
    Path("out.mp4").write_text("earlier video")
    Path("out.mp4").chmod(0o400)
    assert "out.mp4 is read-only" in run_cli(f"{COMMAND} --frames 2 --out out.mp4").stderr
    with pytest.raises(ValueError, match="is read-only"):
        write_video("out.mp4", torch.zeros(1, 16, 16, 3, dtype=torch.uint8))
    assert Path("out.mp4").read_text() == "earlier video"


def test_replaced_file_keeps_private_permissions(run_cli):
    Path("out.mp4").touch(0o600)
    assert run_cli(f"{COMMAND} --frames 2 --out out.mp4").exit_code == 0
    assert Path("out.mp4").stat().st_mode & 0o777 == 0o600


def test_gif_preserves_frames_that_differ_only_in_palette(tmp_path):
    gray_levels = [0, 255, 0, 0, 90]
    frames = torch.tensor(gray_levels, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 8, 8, 3)
    write_video(tmp_path / "a.gif", frames)
    with Image.open(tmp_path / "a.gif") as gif:
        extrema = [frame.convert("L").getextrema() for frame in ImageSequence.Iterator(gif)]
    assert extrema == [(level, level) for level in gray_levels]


def test_gif_preserves_pixels_and_duration(tmp_path):
    frames = make_panning_frames(0, 16, (31, 45))
    write_video(tmp_path / "a.gif", torch.from_numpy(frames))
    decoded_frames = []
    duration_milliseconds = 0
    with Image.open(tmp_path / "a.gif") as gif:
        for frame in ImageSequence.Iterator(gif):
            decoded_frames.append(frame.convert("RGB").tobytes())
            duration_milliseconds += frame.info["duration"]
        assert gif.info["loop"] == 0
    assert decoded_frames == [frame.tobytes() for frame in frames]
    assert duration_milliseconds == pytest.approx(1000, abs=10)
