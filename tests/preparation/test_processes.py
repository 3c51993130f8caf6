"""`optica prepare` with several processes: worker crashes, SIGKILL, locking and ranks."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from filelock import FileLock

from optica.data import read_video
from optica.data.dataset import PreparedDataset
from optica.errors import DataError, InputError, WorkerError
from optica.preparation.worker_pool import TaskFailure, WorkerPool
from tests.utils.common import run_torchrun
from tests.utils.video_fixtures import (
    TINY_RECIPE_FLAGS,
    decode_identity_latents,
    make_panning_frames,
    make_prepared_dataset,
    read_stored_latents,
    read_verdicts,
    save_video,
)

# The third clip finishes after the flush interval, so a shard is written. The fourth hangs.
PREPARE_AND_HANG = """
import sys, time
from optica.cli import main
from optica.encoders.vae import IdentityVAE

delays = iter([0, 0, 1.1, 600])
encode_frames = IdentityVAE.encode

def encode_after_delay(vae, frames):
    time.sleep(next(delays))
    return encode_frames(vae, frames)

IdentityVAE.encode = encode_after_delay
main(sys.argv[1:])
"""
PREPARE_AND_COUNT_CLIPS = """
import os, pathlib, sys
from optica.cli import main
from optica.encoders.vae import IdentityVAE

clips = []
encode_frames = IdentityVAE.encode

def record_clip(vae, frames):
    clips.append(frames)
    return encode_frames(vae, frames)

IdentityVAE.encode = record_clip
assert main(sys.argv[1:]) == 0
pathlib.Path(__file__).with_name("rank" + os.environ["RANK"]).write_text(str(len(clips)))
"""


def run_faulty_task(index):
    """Crash the process at index 3, raise an InputError at 5, and divide by zero at 7."""
    if index == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if index == 5:
        raise DataError("index 5 is invalid")
    return torch.tensor(60 // (index - 7))


def test_worker_crash_or_exception_fails_only_its_task():
    with WorkerPool(2) as pool:
        results = list(pool.map_unordered(run_faulty_task, range(12)))
    assert sorted(index for index, _ in results) == list(range(12))
    reasons = {index: result.reason for index, result in results if isinstance(result, TaskFailure)}
    assert reasons.keys() == {3, 5, 7}
    assert "crashed" in reasons[3]
    assert reasons[5] == "index 5 is invalid"
    assert "ZeroDivisionError" in reasons[7]
    for index, result in results:
        if index not in reasons:
            assert result == 60 // (index - 7)


class UnshareableResult:
    def __reduce__(self):
        raise RuntimeError("No space left on device")


def create_unshareable_result(_):
    return UnshareableResult()


def test_full_shared_memory_raises_worker_error():
    with WorkerPool(1) as pool, pytest.raises(WorkerError, match=r"No space .* enlarge /dev/shm"):
        list(pool.map_unordered(create_unshareable_result, range(4)))


@pytest.mark.slow
def test_sigkill_ends_workers_and_run_resumes(video_directory, tmp_path, pop_encoder_calls):
    command = f"prepare {video_directory} --output {tmp_path}/data {TINY_RECIPE_FLAGS} --workers 2"
    with subprocess.Popen([sys.executable, "-c", PREPARE_AND_HANG, *command.split()]) as process:
        try:
            while process.poll() is None and not any(tmp_path.glob("data/shards/*.safetensors")):
                time.sleep(0.05)
            workers = psutil.Process(process.pid).children()
        finally:
            process.kill()
    assert len(workers) == 2
    _, unreaped_workers = psutil.wait_procs(workers, timeout=5)
    for worker in unreaped_workers:
        assert worker.status() == psutil.STATUS_ZOMBIE

    save_video(video_directory / "g.mp4", make_panning_frames(7, 12))
    assert len(make_prepared_dataset(tmp_path)) == 7
    assert pop_encoder_calls().clip_count == 4
    assert not (tmp_path / "data" / "work").exists()


def test_concurrent_writer_is_rejected(video_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("optica.utils.output_directory.LOCK_TIMEOUT_SECONDS", 0)
    make_prepared_dataset(tmp_path)
    with (
        FileLock(tmp_path / "data" / ".lock"),
        pytest.raises(InputError, match="another command is writing"),
    ):
        make_prepared_dataset(tmp_path)


@pytest.mark.distributed
def test_two_ranks_partition_clips(video_directory, tmp_path):
    (video_directory / "empty.mp4").touch()
    (video_directory / "empty2.mp4").touch()
    script_path = tmp_path / "count_clips.py"
    script_path.write_text(PREPARE_AND_COUNT_CLIPS)
    command = f"prepare {video_directory} --output {tmp_path}/data {TINY_RECIPE_FLAGS}"
    run_torchrun(script_path, *command.split())

    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == ["3", "3"]
    assert list(read_verdicts(tmp_path).values()).count("unreadable") == 2
    dataset = PreparedDataset(tmp_path / "data")
    assert len(dataset) == 6
    for clip in dataset:
        frames = decode_identity_latents(read_stored_latents(dataset, clip))
        assert torch.equal(frames, read_video(video_directory / clip.video, size=(16, 24)))
        assert [caption.text for caption in clip.captions] == [clip.video.removesuffix(".mp4")]
