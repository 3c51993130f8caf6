"""A decoder that makes no progress times out, and one that is only slow does not."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from optica.data.io import video_reader
from optica.data.io.probe import probe_media
from optica.data.io.window_reader import read_window
from optica.preparation import worker_pool
from optica.preparation.worker_pool import TaskFailure, WorkerPool
from tests.utils.video_fixtures import (
    TINY_RECIPE_FLAGS,
    make_panning_frames,
    read_report_rows,
    save_video,
)

TIMEOUT_SECONDS = 1
PREPARE_WITH_SHORT_TIMEOUT = """
import sys
from optica.cli import main
from optica.preparation import worker_pool
worker_pool.STALL_TIMEOUT_SECONDS = 2
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(worker_pool, "STALL_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


def stall_with_gil_if_zero(index):
    if index == 0:
        ctypes.PyDLL(None).sleep(600)
    return index


def probe_and_decode(path):
    probe_media(path)
    return len(read_window(path, 16, (16, 24), 29, 1))


def read_without_heartbeat(path):
    with path.open("rb", buffering=0) as file:
        while file.read(1):
            time.sleep(TIMEOUT_SECONDS / 10)
        return file.tell()


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 2])
def test_prepare_reports_stalled_file_and_continues(worker_count, video_directory, tmp_path):
    # FFmpeg blocks in open(2) on the FIFO that this playlist names.
    os.mkfifo(video_directory / "fifo")
    (video_directory / "c.mp4").write_text("ffconcat version 1.0\nfile fifo\n")
    arguments = f"prepare {video_directory} --output {tmp_path}/data --workers {worker_count}"
    command = [sys.executable, "-c", PREPARE_WITH_SHORT_TIMEOUT, *arguments.split()]
    subprocess.run([*command, *TINY_RECIPE_FLAGS.split()], check=True, timeout=90)
    reasons = {
        row["file"]: row["reason"] for row in read_report_rows(tmp_path) if row["verdict"] != "kept"
    }
    assert reasons == {"c.mp4": "the decoder timed out: it made no progress for 2 s"}
    assert len(read_report_rows(tmp_path)) == 6


@pytest.mark.slow
def test_process_stalled_with_gil_is_replaced(short_timeout):
    with WorkerPool(1) as pool:
        results = dict(pool.map_unordered(stall_with_gil_if_zero, range(4)))
    failure = TaskFailure("the decoder timed out: it made no progress for 1 s")
    assert results == {0: failure, 1: 1, 2: 2, 3: 3}


def test_exit_does_not_wait_for_stalled_task():
    with WorkerPool(2) as pool:
        assert next(pool.map_unordered(stall_with_gil_if_zero, [0, 1, 0, 0])) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 1])
def test_slow_decoding_does_not_time_out(worker_count, short_timeout, tmp_path, monkeypatch):
    path = save_video(tmp_path / "a.mp4", make_panning_frames(0, 30))
    decode_packet = video_reader.VideoStreamReader.decode_packet

    def decode_packet_slowly(reader, packet):
        time.sleep(TIMEOUT_SECONDS / 10)
        return decode_packet(reader, packet)

    monkeypatch.setattr(video_reader.VideoStreamReader, "decode_packet", decode_packet_slowly)
    with WorkerPool(worker_count) as pool:
        assert list(pool.map_unordered(probe_and_decode, [path])) == [(path, 1)]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs I/O accounting")
@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 1])
def test_file_reads_count_as_progress(worker_count, short_timeout, tmp_path):
    path = tmp_path / "a.bin"
    path.write_bytes(bytes(25))
    with WorkerPool(worker_count) as pool:
        assert list(pool.map_unordered(read_without_heartbeat, [path])) == [(path, 25)]
