"""The cases of `optica bench`, under pytest-benchmark: `pytest benchmarks -k step`."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from optica.bench.case import BenchmarkCase, BenchmarkConfig
from optica.bench.runner import ResultChecker
from optica.bench.workloads import SCALES
from optica.utils.device import resolve_device

# "baseline" is a case's first implementation. The others are suffixes of implementation names.
IMPLEMENTATION_KINDS = ("baseline", "compiled", "optica", "fp8")


class PreparedCase(NamedTuple):
    name: str
    case: BenchmarkCase
    checker: ResultChecker  # holds the baseline's result


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", help="torch device (default: the GPU if there is one)")
    parser.addoption(
        "--scale", choices=SCALES, help="model size (default: full on a GPU, otherwise small)"
    )
    parser.addoption(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=None,
        help="also time the baselines under torch.compile (default: on a GPU)",
    )


def _get_benchmark_config(pytest_config: pytest.Config) -> BenchmarkConfig:
    return BenchmarkConfig.for_device(
        resolve_device(pytest_config.getoption("device")),
        scale=pytest_config.getoption("scale"),
        compile=pytest_config.getoption("compile"),
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize each test over the cases that its module's `get_cases` returns."""
    cases = metafunc.module.get_cases(_get_benchmark_config(metafunc.config))
    metafunc.parametrize("prepared_case", cases.items(), ids=cases, indirect=True, scope="module")
    metafunc.parametrize("implementation_kind", IMPLEMENTATION_KINDS)


@pytest.fixture(scope="module")
def prepared_case(request: pytest.FixtureRequest) -> PreparedCase:
    """Build a case, and run its baseline for the other implementations to be checked against."""
    name, build_case = request.param
    case = build_case()
    checker = ResultChecker(case, _get_benchmark_config(request.config))
    baseline_name, baseline = next(iter(case.implementations.items()))
    with baseline() as function:
        checker(baseline_name, function)
    return PreparedCase(name, case, checker)


@pytest.fixture
def check_and_time(
    prepared_case: PreparedCase, implementation_kind: str, request: pytest.FixtureRequest
) -> Callable[[], None]:
    """Return a function that checks one implementation of a case, and then times it."""
    case = prepared_case.case
    names = list(case.implementations)
    if implementation_kind != "baseline":
        names = [name for name in names if name.endswith(implementation_kind)]
    if not names:
        pytest.skip(f"this case has no {implementation_kind} implementation on this device")
    name = names[0]
    device = _get_benchmark_config(request.config).device
    # Requested after the skip, because pytest-benchmark warns about an unused fixture.
    benchmark = request.getfixturevalue("benchmark")
    benchmark.group = prepared_case.name

    def synchronize_device() -> None:
        torch.get_device_module(device).synchronize(device)

    def run_benchmark() -> None:
        with case.implementations[name]() as function:
            benchmark.extra_info.update(contender=name, error=prepared_case.checker(name, function))

            def run_once() -> None:
                function()
                if case.synchronize:
                    synchronize_device()

            benchmark.pedantic(run_once, setup=synchronize_device, rounds=3)

    return run_benchmark
