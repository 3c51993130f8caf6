"""Process-group setup, the control-plane collectives and coordinated shutdown."""

import multiprocessing
import os
import signal
import socket
import time
import warnings
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from optica.distributed.context import SINGLE_PROCESS, init_distributed, init_guidance_parallel
from optica.distributed.shutdown import ShutdownCoordinator
from optica.errors import DataError, DiskFullError, ShutdownRequested, WorkerError

RANK_TIMEOUT_SECONDS = 120


def get_torchrun_environment(rank):
    return {"TORCHELASTIC_RUN_ID": "test", "RANK": str(rank), "WORLD_SIZE": "2"}


@pytest.fixture
def mock_dist(monkeypatch):
    """A mock of torch.distributed's process-group functions, as seen by rank 0 of 2."""
    for name, value in get_torchrun_environment(rank=0).items():
        monkeypatch.setenv(name, value)
    mock = Mock()
    for name in ("init_process_group", "new_group", "destroy_process_group"):
        monkeypatch.setattr(dist, name, getattr(mock, name))
    return mock


@pytest.mark.parametrize(
    "use_nccl, backend, timeout",
    [(True, "nccl", timedelta(hours=1)), (False, "gloo", timedelta(days=7))],
)
def test_init_distributed_backend_and_timeout(use_nccl, backend, timeout, mock_dist):
    expected_filters = list(warnings.filters)
    with init_distributed(use_nccl):
        mock_dist.destroy_process_group.assert_not_called()
    mock_dist.init_process_group.assert_called_once_with(backend, timeout=timeout)
    mock_dist.new_group.assert_called_once_with(backend="gloo", timeout=timeout)
    mock_dist.destroy_process_group.assert_called_once()
    assert warnings.filters == expected_filters


def test_init_distributed_keeps_process_group_after_error(mock_dist):
    with pytest.raises(DataError), init_distributed():
        raise DataError("unreadable")
    mock_dist.destroy_process_group.assert_not_called()


def test_init_guidance_parallel_destroys_process_group_after_error(mock_dist):
    with pytest.raises(DataError), init_guidance_parallel("cpu"):
        raise DataError("unreadable")
    mock_dist.init_process_group.assert_called_once_with("gloo", timeout=None)
    mock_dist.destroy_process_group.assert_called_once()


def test_shutdown_coordinator_defers_signal_until_check():
    shutdown = ShutdownCoordinator(SINGLE_PROCESS)
    items = shutdown.iterate_with_checks(["first", "second"])
    with shutdown.capture_signals():
        assert next(items) == "first"
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(ShutdownRequested) as raised:
            next(items)
    assert raised.value.args == (signal.SIGTERM,)
    assert shutdown.raised_on_all_ranks


def check_collectives(rank, port, marker_path):
    os.environ.update(get_torchrun_environment(rank))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)

    def raise_on_rank_one(error):
        if rank == 1:
            raise error

    with init_distributed() as context:
        if rank == 1:
            time.sleep(0.2)
            marker_path.touch()
        assert context.run_on_rank_zero(marker_path.exists)
        assert context.run_and_all_gather(lambda: rank) == [0, 1]
        assert context.all_reduce_any(rank == 1)
        with pytest.raises(DiskFullError, match="quota"):
            context.run_and_all_gather(lambda: raise_on_rank_one(DiskFullError("quota")))

        shutdown = ShutdownCoordinator(context)
        with shutdown.capture_errors():
            raise_on_rank_one(WorkerError("worker exited"))
        with pytest.raises(WorkerError, match="worker exited"):
            shutdown.check_all_ranks()


@pytest.mark.distributed
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_collectives_synchronize_and_propagate_errors_on_two_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    fork_context = multiprocessing.get_context("fork")
    processes = [
        fork_context.Process(target=check_collectives, args=(rank, port, tmp_path / "marker"))
        for rank in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(RANK_TIMEOUT_SECONDS)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
