"""The jobs of the headline table, in order of priority."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gpu_validation import REPOSITORY_ROOT, make_build_step
from benchmarks.headline.scheduler import Job, Plan

REHEARSAL_TIMEOUT_FACTOR = 6  # a rehearsal may share a few CPU cores with other work
_PREPARATION_TIMEOUT_SECONDS = 150


def create_plan(workspace: Path, *, rehearse: bool, job_prefixes: Sequence[str] = ()) -> Plan:
    """Return the jobs of a run.

    A timeout only bounds a job that hangs, so the timeouts add up to more than the run's.

    Args:
        workspace: A temporary directory, with a copy of the checkout in "checkout".
        rehearse: Whether the jobs run on the CPU with toy models, and so without the build.
        job_prefixes: If any, only the measuring jobs whose names start with one of them are kept.
    """
    checkout = workspace / "checkout"
    size = "toy" if rehearse else "480p"
    settings = ["--device", "cpu" if rehearse else "cuda", "--scale"]
    settings += ["smoke" if rehearse else "full", "--inputs", str(workspace / "inputs")]
    environment = {"OPTICA_CACHE": str(workspace / "cache")}  # the user's may be of other kernels
    if python_path := os.environ.get("PYTHONPATH"):  # the jobs have another working directory
        paths = (str(Path(path).absolute()) for path in python_path.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(paths)

    def make_job(name: str, timeout_seconds: float, function: str, **keywords: Any) -> Job:
        command = [sys.executable, "-m", "benchmarks.headline.worker", function]
        command += [json.dumps(keywords), *settings]
        if rehearse:
            timeout_seconds *= REHEARSAL_TIMEOUT_FACTOR
        return Job(name, timeout_seconds, command, checkout, environment)

    def make_preparation_job(name: str, function: str, **keywords: Any) -> Job:
        job = make_job(name, _PREPARATION_TIMEOUT_SECONDS, function, **keywords)
        return replace(job, working_directory=REPOSITORY_ROOT)  # the build rewrites `checkout`

    def make_case_job(name: str, timeout_seconds: float, pattern: str, *names: str) -> Job:
        keywords = {"implementation_names": names, "profile": name.startswith("profile/")}
        function = "measurements:measure_cases"
        return make_job(name, timeout_seconds, function, pattern=pattern, **keywords)

    def make_generation_jobs(mode: str) -> list[Job]:
        function = "measurements:measure_generation"
        return [
            make_job(f"generation/{model}/{mode}", 70, function, model=model, mode=mode)
            for model in ("optica", "longsana")
        ]

    optica = ("optica", "optica fp8")
    measurements = [
        make_case_job("sana/step", 130, "sana/step", "diffusers", *optica, "diffusers compiled"),
        make_case_job("optica/step", 60, f"step/{size}", "plain", *optica),
        *make_generation_jobs("fast"),
        make_case_job("sana/clip", 70, "fast/sana/clip", "optica"),
        *make_generation_jobs("fp8"),
        *make_generation_jobs("default"),
        make_job("training/default", 100, "training:measure_training", fp8=False),
        make_job("startup/default", 90, "measurements:measure_startup", mode="default"),
        make_job("memory", 50, "measurements:measure_memory", model="longsana", mode="fast"),
        make_case_job("profile/sana/step", 40, "sana/step", *optica),
        make_case_job("profile/optica/step", 40, f"step/{size}", *optica),
        make_case_job("profile/optica/fast", 40, f"fast/4-steps/{size}", "optica"),
        make_case_job("profile/longsana/fast", 40, "fast/longsana/4-steps", "optica"),
        make_case_job("profile/training", 60, f"training/{size}", "optica"),
        make_job("startup/fast", 90, "measurements:measure_startup", mode="fast"),
        make_job("training/fp8", 150, "training:measure_training", fp8=True),
    ]
    if not rehearse:  # the op cases need the kernels
        measurements.insert(-2, make_case_job("ops", 80, f"op/{size}", "optica"))
    if job_prefixes:
        measurements = [job for job in measurements if job.name.startswith(tuple(job_prefixes))]

    prerequisites = [make_preparation_job("inputs", "inputs:write_inputs")]
    if not rehearse:
        prerequisites.append(_make_build_job(checkout))
    compilations = []
    if any(job.name == "sana/step" for job in measurements):
        keywords = {"case_name": "sana/step", "implementation_name": "diffusers compiled"}
        compilations.append(
            make_preparation_job("compile/sana/step", "measurements:compile_baseline", **keywords)
        )
    return Plan(prerequisites, compilations, measurements)


def _make_build_job(checkout: Path) -> Job:
    """Build the kernels for the first GPU's architecture only."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    capability = subprocess.check_output(query, text=True).split()[0].replace(".", "")
    architecture = "90a" if capability == "90" else capability  # as in CMakeLists.txt
    environment = {"CUDAARCHS": f"{architecture}-real"}
    command = make_build_step().command
    return Job("build", _PREPARATION_TIMEOUT_SECONDS, command, checkout, environment)
