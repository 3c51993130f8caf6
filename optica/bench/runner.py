"""Case selection, and the loop that checks and times each case and continues after a failure."""

import gc
import statistics
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optica.bench import timing
from optica.bench.case import BenchmarkCase, BenchmarkConfig, BenchmarkFunction, CaseFactories
from optica.bench.cases.costs import CostFactories, get_cost_cases, summarize_cost
from optica.bench.cases.diffusers import get_diffusers_cases
from optica.bench.cases.fast import get_fast_cases, get_fast_cost_cases
from optica.bench.cases.model import get_model_cases
from optica.bench.cases.ops import get_op_cases
from optica.bench.kernel_profile import profile_kernels
from optica.bench.workloads import SCALES, BenchmarkScale
from optica.errors import ConfigError, KernelError
from optica.profiling.cost_counter import CountedCost
from optica.profiling.gpu_monitor import GpuMonitor, PeakRates, get_peak_flops

# The relative L2 distance from the baseline. Each is several times that of a correct result.
_TOLERANCE_BY_DTYPE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_FP8_TOLERANCE = 0.2
_CUDA_GRAPH_WARMUP_RUNS = 3  # the third run is the first that only replays CUDA graphs
_UINT8_MIDPOINT = 127.5

ResultRow = dict[str, Any]
BenchmarkReport = dict[str, Any]  # the contents of report.json


def get_timed_cases(config: BenchmarkConfig) -> CaseFactories:
    """Return a factory for each timed case. No model is built until its factory is called."""
    return (
        get_op_cases(config)
        | get_model_cases(config)
        | get_diffusers_cases(config)
        | get_fast_cases(config)
    )


def get_counted_cases(scale: BenchmarkScale) -> CostFactories:
    """Map the name of each counted case to a function that counts it."""
    return get_cost_cases(scale) | get_fast_cost_cases(scale)


def list_case_names(config: BenchmarkConfig) -> list[str]:
    """List the names of the timed cases, and then those of the counted cases."""
    return [*get_timed_cases(config), *get_counted_cases(_get_counted_scale(config))]


def _get_counted_scale(config: BenchmarkConfig) -> BenchmarkScale:
    """Return "full" in place of "small", since counting allocates no memory."""
    return SCALES["full"] if config.scale is SCALES["small"] else config.scale


def select_cases(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the names that match, in the order of `patterns`, or all if there are no patterns.

    A pattern is a name or its leading slash-separated components, with `*` as a wildcard.

    Raises:
        ConfigError: If a pattern matches no name.
    """
    selected_names: list[str] = []
    for pattern in patterns or ["*"]:
        matches = [name for name in names if fnmatchcase(f"{name}/", f"{pattern.rstrip('/')}/*")]
        if not matches:
            raise ConfigError(
                f"no benchmark case matches {pattern!r}: `optica bench --list` prints the names. "
                "The sizes in the names depend on --scale, and the op cases need a GPU"
            )
        selected_names += matches
    return list(dict.fromkeys(selected_names))


class ResultChecker:
    """Checks the implementations of one case, baseline first. A check also serves as warm-up."""

    def __init__(self, case: BenchmarkCase, config: BenchmarkConfig) -> None:
        self._case = case
        self._config = config
        self._baseline_result: Tensor | None = None

    def __call__(self, name: str, function: BenchmarkFunction) -> float | None:
        """Check the implementation `name`, and raise KernelError if its result is incorrect.

        Returns:
            Its relative error. None if it is the baseline, or if the baseline has failed.
        """
        if self._case.check_result:
            return self._case.check_result(name)
        implementation = self._case.implementations[name]
        uses_cuda_graphs = implementation.is_optica and self._config.device.type == "cuda"
        for _ in range(_CUDA_GRAPH_WARMUP_RUNS if uses_cuda_graphs else 1):
            result = function(**self._case.check_kwargs)
        if name == next(iter(self._case.implementations)):
            self._baseline_result = result
            return None
        if self._baseline_result is None:
            return None
        tolerance = _TOLERANCE_BY_DTYPE[self._config.dtype]
        if implementation.fp8:
            tolerance = _FP8_TOLERANCE
        return _check_against_baseline(result, self._baseline_result, tolerance)


def _check_against_baseline(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    if actual.shape != expected.shape:
        raise KernelError(
            f"the result has shape {tuple(actual.shape)}, and the baseline's has "
            f"{tuple(expected.shape)}"
        )
    actual = _to_centered_float(actual)
    expected = _to_centered_float(expected)
    relative_error = ((actual - expected).norm() / expected.norm()).item()
    if not relative_error <= tolerance:
        raise KernelError(
            f"the relative L2 distance from the baseline's result is {relative_error:.2g}, which "
            f"exceeds the tolerance of {tolerance}"
        )
    return relative_error


def _to_centered_float(tensor: Tensor) -> Tensor:
    """Convert to float32. Pixels are centered on zero, since their mean would dominate the norm."""
    if tensor.dtype == torch.uint8:
        return tensor.float() - _UINT8_MIDPOINT
    return tensor.float()


class CaseTimer:
    """Produces the result rows of one timed case."""

    def __init__(
        self,
        case: BenchmarkCase,
        config: BenchmarkConfig,
        monitor: GpuMonitor,
        peak_rates: PeakRates,
    ) -> None:
        self._case = case
        self._config = config
        self._monitor = monitor
        self._peak_rates = peak_rates
        self._checker = ResultChecker(case, config)

    def iterate_rows(self) -> Iterator[ResultRow]:
        """Check and time each implementation, and yield its row. A failure becomes a row too."""
        baseline_seconds = None
        for index, (name, implementation) in enumerate(self._case.implementations.items()):
            [measurements] = _catch_failure(partial(self._measure_implementation, name))
            seconds = measurements.get("seconds")
            if index == 0:
                baseline_seconds = seconds
            yield {
                "contender": name,
                "is_optica": implementation.is_optica,
                "variant": implementation.variant,
                "speedup": baseline_seconds / seconds if baseline_seconds and seconds else None,
                **measurements,
            }

    def _measure_implementation(self, name: str) -> list[ResultRow]:
        case = self._case
        implementation = case.implementations[name]
        if self._config.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._config.device)
        with implementation() as function:
            setup_peak_bytes = self._get_peak_bytes()
            error = self._checker(name, function)
            with self._monitor.sample_medians() as clocks_and_power:
                durations = timing.time_repeatedly(function, self._config, case.synchronize)
            profile = {}
            if self._config.profile and implementation.is_optica:
                kernel_times = profile_kernels(function, self._config.device)
                profile["kernels"] = [kernel._asdict() for kernel in kernel_times]
        # An op has already run during its setup, and its float64 check takes far more memory.
        peak_bytes = setup_peak_bytes if case.check_result else self._get_peak_bytes()
        seconds = statistics.median(durations)
        min_work = CountedCost(list(case.count_min_work(implementation)))
        roofline_seconds = min_work.estimate_roofline_seconds(self._peak_rates)
        flops_per_second = min_work.flops / seconds
        datasheet_flops = get_peak_flops(self._monitor.name)
        row = {
            "seconds": seconds,
            "runs": len(durations),
            "fastest_seconds": min(durations),
            "error": error,
            "share_of_limit": roofline_seconds / seconds if roofline_seconds else None,
            "flops_per_second": flops_per_second,
            "mfu": flops_per_second / datasheet_flops if datasheet_flops else None,
            "bytes_per_second": min_work.bytes / seconds if min_work.bytes else None,
            "frames_per_second": case.frame_count / seconds if case.frame_count else None,
            "peak_bytes": peak_bytes,
        }
        return [row | clocks_and_power | profile]

    def _get_peak_bytes(self) -> int | None:
        device = self._config.device
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def _catch_failure(measure_rows: Callable[[], list[ResultRow]]) -> list[ResultRow]:
    """Return the measured rows or one failure row, and free the memory that was used."""
    try:
        return measure_rows()
    except Exception as error:  # the driver, the compilers and diffusers raise their own types
        return [{"failure": f"{type(error).__name__}: {error}"}]
    finally:
        gc.collect()


def run_benchmarks(
    config: BenchmarkConfig, names: Sequence[str]
) -> Iterator[tuple[str, BenchmarkReport]]:
    """Run the cases `names`. A failure becomes a row with the key "failure".

    Yields:
        The name of each finished case and the report so far, which the caller can save in case the
        run is interrupted.
    """
    monitor = GpuMonitor(config.device)
    counted_scale = _get_counted_scale(config)
    timed_cases = get_timed_cases(config)
    cost_cases = get_counted_cases(counted_scale)
    report: BenchmarkReport = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": monitor.describe_device() | {"dtype": str(config.dtype).removeprefix("torch.")},
        "timed": {"models": config.scale.description, "steps": config.scale.steps, "rows": []},
        "counted": {"models": counted_scale.description, "rows": []},
    }
    if any(name in timed_cases for name in names):
        peak_rates = timing.measure_peak_rates(config)
        report["timed"]["limits_per_second"] = peak_rates._asdict()

    def measure_case(name: str) -> list[ResultRow]:
        if name in cost_cases:
            return [summarize_cost(cost_cases[name]())]
        case = timed_cases[name]()
        return list(CaseTimer(case, config, monitor, peak_rates).iterate_rows())

    for name in names:
        section = report["counted" if name in cost_cases else "timed"]
        rows = _catch_failure(partial(measure_case, name))
        section["rows"] += [{"case": name} | row for row in rows]
        yield name, report


def list_failures(report: BenchmarkReport) -> list[ResultRow]:
    """List the timed and counted rows that have failed."""
    return [row for row in report["timed"]["rows"] + report["counted"]["rows"] if "failure" in row]
