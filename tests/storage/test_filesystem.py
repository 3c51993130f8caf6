"""Atomic writes that fail for lack of disk space."""

import errno
import os
import pickle
import resource

import pytest
import safetensors.torch
import torch
from safetensors import SafetensorError

from optica.errors import DiskFullError
from optica.utils.atomic_save import save_atomically
from optica.utils.filesystem import write_atomically
from optica.utils.safetensors_io import save_tensors


def make_os_error(error_number):
    return OSError(error_number, os.strerror(error_number))


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
def test_write_atomically_raises_disk_full_error_and_keeps_old_file(error_number, tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    with pytest.raises(DiskFullError) as raised, write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise make_os_error(error_number)
    assert raised.value.errno == error_number
    assert str(path) in str(raised.value)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_write_atomically_does_not_translate_other_errors(tmp_path):
    with pytest.raises(OSError) as raised, write_atomically(tmp_path / "report.json"):
        raise make_os_error(errno.EIO)
    assert not isinstance(raised.value, DiskFullError)


def test_save_atomically_names_model_directory_in_disk_full_error(tmp_path):
    with (
        pytest.raises(DiskFullError) as raised,
        save_atomically(tmp_path, stale_patterns=()) as staging_directory,
        write_atomically(staging_directory / "config.json"),
    ):
        raise make_os_error(errno.ENOSPC)
    assert raised.value.filename == str(tmp_path)
    assert list(tmp_path.iterdir()) == []
    # The error is sent to other ranks.
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_save_tensors_raises_disk_full_error(tmp_path, monkeypatch):
    def fail_save(*_arguments):
        raise SafetensorError(f"I/O error: No space left on device (os error {errno.ENOSPC})")

    monkeypatch.setattr(safetensors.torch, "save_file", fail_save)
    with pytest.raises(DiskFullError, match="No space left on device"):
        save_tensors({}, tmp_path / "model.safetensors")


def test_save_tensors_recovers_errno_from_safetensors_error(tmp_path):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, previous_limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            save_tensors({"weight": torch.zeros(4096)}, tmp_path / "model.safetensors")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
    assert raised.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == []
