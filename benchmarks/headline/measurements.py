"""The jobs that time the cases of `optica bench`, the saved pipelines and `optica generate`."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from benchmarks.headline.context import JobContext
from benchmarks.headline.inputs import PROMPT, TINY_VAE_FILE
from optica import OpticaPipeline
from optica.bench import timing
from optica.bench.runner import CaseTimer, get_timed_cases, select_cases
from optica.profiling.gpu_monitor import GpuMonitor

Mode = Literal["default", "fp8", "fast"]

_WARMUP_RUNS = 2  # the third run is the first that replays every CUDA graph
_MAX_PROFILED_KERNELS = 40

# Runs `optica generate`, and exits as soon as the first denoising step has finished.
_EXIT_AFTER_FIRST_STEP = """
import os, sys
from optica.cli import main
from optica.generation.denoiser import Denoiser
predict = Denoiser.predict
def predict_and_exit(*args, **kwargs):
    predict(*args, **kwargs).cpu()
    os._exit(0)
Denoiser.predict = predict_and_exit
main(sys.argv[1:])
sys.exit("the command ended before its first step")
"""


def _import_libraries() -> None:
    """Run the slow imports while the GPU is busy with another job."""
    with suppress(ImportError):  # a row that needs the library reports the error
        from transformers import Gemma2Model  # noqa: F401
    with suppress(ImportError):
        from diffusers import AutoencoderKLWan, SanaVideoTransformer3DModel  # noqa: F401
    gc.freeze()  # or the collection after each row would scan their objects


def compile_baseline(context: JobContext, case_name: str, implementation_name: str) -> None:
    """Run a compiled baseline once, so that the job that times it finds it in Inductor's cache."""
    case = get_timed_cases(replace(context.config, compile=True))[case_name]()
    with case.implementations[implementation_name]() as function:
        function(**case.check_kwargs)


def measure_cases(
    context: JobContext, pattern: str, implementation_names: list[str], profile: bool = False
) -> None:
    """Time cases of `optica bench`, and report a row named `CASE/IMPLEMENTATION` for each.

    Args:
        context: The job's settings.
        pattern: Selects the cases, as in `optica bench`.
        implementation_names: Those to time, in order, of the ones that a case has on this device.
            The others' results are checked against the first's.
        profile: Whether the rows are profiles by kernel, whose names start with "profile/".
    """
    _import_libraries()
    context.acquire_gpu_lock()
    has_compiled = any("compiled" in name for name in implementation_names)
    config = replace(context.config, compile=has_compiled, profile=profile)
    if profile:
        config = replace(config, max_runs=1)
    monitor = GpuMonitor(config.device)
    peak_rates = timing.measure_peak_rates(config)
    context.write_row("peak_rates", peak_rates._asdict())
    factories = get_timed_cases(config)
    row_prefix = "profile/" if profile else ""

    def measure_case(case_name: str) -> None:
        case = factories[case_name]()
        case.implementations = {
            name: case.implementations[name]
            for name in implementation_names
            if name in case.implementations
        }
        if not case_name.startswith("op/"):  # an op's count is one launch, and a model's is slow
            case.count_min_work = lambda implementation: []
        for row in CaseTimer(case, config, monitor, peak_rates).iterate_rows():
            if kernels := row.get("kernels"):
                row["kernel_seconds"] = sum(kernel["seconds"] for kernel in kernels)
                row["kernels"] = kernels[:_MAX_PROFILED_KERNELS]
            context.write_row(f"{row_prefix}{case_name}/{row['contender']}", row)

    for case_name in select_cases(list(factories), [pattern]):
        with context.report_failure(f"{row_prefix}{case_name}"):
            measure_case(case_name)


def _load_pipeline(context: JobContext, model: str, mode: Mode, **options: Any) -> OpticaPipeline:
    if mode == "fp8":
        options["fp8"] = True
    if mode == "fast":  # the file replaces the download
        options |= {"fast": True, "vae": context.input_directory / TINY_VAE_FILE}
    directory = context.input_directory / model
    return OpticaPipeline.from_pretrained(directory, device=context.config.device, **options)


def measure_generation(context: JobContext, model: str, mode: Mode) -> None:
    """Time a saved pipeline from the prompt to frames on the host, and to the first frame."""
    _import_libraries()
    context.acquire_gpu_lock()
    pipeline = _load_pipeline(context, model, mode)
    frame_count = pipeline.defaults.video.frames

    def generate_video(step_count: int) -> None:
        pipeline(PROMPT, seed=0, num_inference_steps=step_count)

    def generate_first_frame() -> None:
        next(pipeline.stream(PROMPT, seed=0))

    def time_function(function: Callable[[], None]) -> dict[str, Any]:
        durations = timing.time_repeatedly(function, context.config, wait_for_device=False)
        return {"seconds": statistics.median(durations), "durations": durations}

    def time_video(step_count: int) -> dict[str, Any]:
        row = time_function(partial(generate_video, step_count))
        return row | {"frames": frame_count, "frames_per_second": frame_count / row["seconds"]}

    for _ in range(_WARMUP_RUNS):
        generate_video(step_count=2)  # the graphs do not depend on the number of steps
    prefix = f"generation/{model}/{mode}"
    context.measure_row(f"{prefix}/4-steps", partial(time_video, step_count=4))
    context.measure_row(f"{prefix}/2-steps", partial(time_video, step_count=2))
    context.measure_row(f"{prefix}/first-frame", partial(time_function, generate_first_frame))


def measure_startup(context: JobContext, mode: Literal["default", "fast"]) -> None:
    """Time `optica generate` from process start to the end of its first step.

    The first run has empty Triton and autotuning caches, and the later run has what it stored.
    """
    context.acquire_gpu_lock()
    inputs = context.input_directory
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-c", _EXIT_AFTER_FIRST_STEP, "generate", PROMPT]
        command += ["--model", str(inputs / "optica"), "--device", context.device_name]
        command += ["--output", f"{directory}/video.mp4"]
        if mode == "fast":
            command += ["--fast", "--vae", str(inputs / TINY_VAE_FILE)]
        caches = {"TRITON_CACHE_DIR": f"{directory}/triton", "OPTICA_CACHE": f"{directory}/optica"}

        def time_command() -> dict[str, Any]:
            start_time = time.perf_counter()
            exit_code = subprocess.run(command, env=os.environ | caches).returncode
            if exit_code:
                return {"failure": f"optica generate exited with {exit_code}"}
            return {"seconds": time.perf_counter() - start_time}

        for run_name in ("first", "later"):
            context.measure_row(f"startup/{mode}/{run_name}", time_command)


def measure_memory(context: JobContext, model: str, mode: Mode) -> None:
    """Report the peak GPU memory of loading and two videos, with the text encoder offloaded.

    The second video captures the remaining CUDA graphs. A CPU has no such statistics.
    """
    _import_libraries()
    context.acquire_gpu_lock()
    device = context.config.device
    is_gpu = device.type == "cuda"
    pipeline = _load_pipeline(context, model, mode, offload_text_encoder=is_gpu)
    for _ in range(_WARMUP_RUNS):
        pipeline(PROMPT, seed=0)
    row = {
        "allocated_bytes": torch.cuda.max_memory_allocated(device) if is_gpu else None,
        "reserved_bytes": torch.cuda.max_memory_reserved(device) if is_gpu else None,
    }
    context.write_row(f"memory/{model}/{mode}", row)
