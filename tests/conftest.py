import functools
import gc
import os
import shlex
from typing import NamedTuple

import pytest
import torch

from optica.ops.backend import use_backend
from optica.ops.op import log_fallback_once
from tests.utils.common import HAS_GPU, require_tool

if not HAS_GPU:
    import tests.cuda_emulator.triton_interpreter  # noqa: F401

SLOW_MARKERS = ("build", "emulator", "distributed", "network")
KERNEL_FIXTURES = {"device", "emulate_kernels"}
CPU_TIMES = []


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def get_cpu_seconds():
    """Return the CPU time of this process and of its finished child processes."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def pytest_configure(config):
    # Hub mirrors suggest a timeout of decades, which overflows in the hub's HTTP library.
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
    if config.getoption("numprocesses", None):  # the workers inherit this, and share the cores
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--cpu-times", action="store_true", help="print the tests' CPU times")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    """Add the implied markers, and run the builds first so that no worker ends on a long test."""
    for item in items:
        if not KERNEL_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker("emulator")
        if any(map(item.get_closest_marker, SLOW_MARKERS)):
            item.add_marker("slow")
    items.sort(key=lambda item: item.get_closest_marker("build") is None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    start_seconds = get_cpu_seconds()
    try:
        return (yield)
    finally:
        kind = "slow" if item.get_closest_marker("slow") else "unmarked"
        CPU_TIMES.append((get_cpu_seconds() - start_seconds, kind, item.nodeid))


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--cpu-times"):
        for seconds, kind, name in sorted(CPU_TIMES, reverse=True)[:30]:
            terminalreporter.line(f"{seconds:6.2f} s {kind:8} {name}")
        for kind in ("unmarked", "slow"):
            total = sum(row[0] for row in CPU_TIMES if row[1] == kind)
            terminalreporter.line(f"{kind}: {total:.1f} CPU-seconds")


def pytest_collection_finish():
    """Keep the imported libraries out of the garbage collections that some tests run often."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True, scope="session")
def _isolate_autotune_cache(tmp_path_factory):
    os.environ["OPTICA_CACHE"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture(autouse=True)
def _reset_global_state():
    torch.manual_seed(0)
    log_fallback_once.cache_clear()


@pytest.fixture(scope="session")
def emulate_kernels():
    """A context manager under which ops on CPU tensors run their kernels on the emulator."""
    require_tool("g++")
    from tests import cuda_emulator

    return functools.partial(
        cuda_emulator.use_emulated_kernels,
        cuda_emulator.load_extension(cuda_emulator.build_extension()),
    )


@pytest.fixture
def device(request):
    """The device on which every op runs its kernel: the GPU, or else the CPU with the emulator."""
    if HAS_GPU:
        with use_backend("kernels"), torch.no_grad():
            yield torch.device("cuda")
    else:
        with request.getfixturevalue("emulate_kernels")():
            yield torch.device("cpu")


@pytest.fixture(scope="session")
def sana_video(tmp_path_factory):
    """A small random SANA-Video pipeline from diffusers, and its saved directory."""
    from tests.utils import sana_fixtures

    directory = tmp_path_factory.mktemp("sana-video")
    return sana_fixtures.save_video_pipeline(directory), directory


@pytest.fixture(scope="session")
def sana_image(tmp_path_factory):
    """A small random SANA-1.5 pipeline from diffusers, and its saved directory."""
    from tests.utils import sana_fixtures

    directory = tmp_path_factory.mktemp("sana-1.5")
    return sana_fixtures.save_image_pipeline(directory), directory


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command line in an empty directory, and returns a CommandResult."""
    from optica.cli import main

    monkeypatch.chdir(tmp_path)

    def run_command(line):
        capsys.readouterr()
        exit_code = main(shlex.split(line))
        return CommandResult(exit_code, *capsys.readouterr())

    return run_command
