"""A CUDA emulator: the unmodified sources of csrc/, built for the CPU with the headers here."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pybind11
import torch

from optica.ops import launch
from optica.ops.backend import use_backend

EMULATOR_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = EMULATOR_DIRECTORY.parents[1]
CSRC_DIRECTORY = REPOSITORY_ROOT / "csrc"
# Outputs are named by a hash of their inputs, so a copy of the checkout can share this directory.
BUILD_DIRECTORY = Path(
    os.environ.get("OPTICA_EMULATOR_CACHE") or REPOSITORY_ROOT / "build" / "cuda_emulator"
)

_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w")
_SANITIZER_FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def _run_compiler(arguments, *, inputs, suffix):
    """Run g++ unless its output is cached, and return the output's path.

    The cache key is the `str` arguments and the contents of `inputs`. It omits `Path` arguments.
    """
    flags = [argument for argument in arguments if isinstance(argument, str)]
    digest = hashlib.sha256(repr([*_COMMON_FLAGS, *flags]).encode())
    digest.update(_get_compiler_version())
    for path in inputs:
        digest.update(path.read_bytes())
    output_path = BUILD_DIRECTORY / f"{digest.hexdigest()[:20]}{suffix}"
    if output_path.exists():
        return output_path
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with output_path.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # pytest-xdist workers must not repeat a compilation
        if not output_path.exists():
            temporary_path = output_path.with_suffix(".partial")
            subprocess.run(["g++", *_COMMON_FLAGS, *arguments, "-o", temporary_path], check=True)
            temporary_path.replace(output_path)
    return output_path


@functools.cache
def _get_compiler_version():
    return subprocess.check_output(["g++", "--version"])


def _list_included_files(path):
    """Return `path` and the files that it includes with quotes, recursively."""
    paths = [path]
    for name in re.findall(r'#include "(.+)"', path.read_text()):
        paths += _list_included_files(path.parent / name)
    return paths


def _compile_kernel(source_path, flags):
    emulator_headers = sorted(EMULATOR_DIRECTORY.glob("*.*h"))
    flags = [*flags, "-I", EMULATOR_DIRECTORY]
    precompiled_header = _run_compiler(
        [*flags, "-x", "c++-header", EMULATOR_DIRECTORY / "precompiled.h"],
        inputs=emulator_headers,
        suffix=".gch",
    )
    return _run_compiler(
        [*flags, "-include", precompiled_header.with_suffix(""), "-c", "-x", "c++", source_path],
        inputs=[*_list_included_files(source_path), *emulator_headers],
        suffix=".o",
    )


def _compile_bindings():
    source_path = CSRC_DIRECTORY / "bindings.cpp"
    include_flags = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    return _run_compiler(
        [*include_flags, '-DOPTICA_CUDA_VERSION="none"', "-c", source_path],
        inputs=_list_included_files(source_path),
        suffix=".o",
    )


def build_extension(*, sanitized=False, modified_source=None):
    """Build csrc/ into a Python extension module for the CPU.

    Args:
        sanitized: Whether to build with AddressSanitizer and UndefinedBehaviorSanitizer.
        modified_source: A .cu file in a modified copy of csrc/, to use in place of the file with
            the same name. It is compiled without optimization, which takes a third of the time.

    Returns:
        The path of the shared library.
    """
    sanitizer_flags = _SANITIZER_FLAGS if sanitized else ()
    source_paths = sorted(CSRC_DIRECTORY.glob("*.cu"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = []
        if modified_source is not None:
            source_paths.remove(CSRC_DIRECTORY / modified_source.name)
            # It is linked first, because the linker keeps an inline function's first definition.
            futures.append(pool.submit(_compile_kernel, modified_source, ["-O0", *sanitizer_flags]))
        futures.append(pool.submit(_compile_bindings))
        flags = ["-O0" if sanitized else "-O2", *sanitizer_flags]
        futures += [pool.submit(_compile_kernel, path, flags) for path in source_paths]
    object_paths = [future.result() for future in futures]
    return _run_compiler(
        ["-shared", *sanitizer_flags, *object_paths], inputs=object_paths, suffix=".so"
    )


def load_extension(path):
    """Import the result of `build_extension`. Several builds can be loaded in one process."""
    spec = importlib.util.spec_from_file_location(f"cuda_emulator_{Path(path).stem}._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _emulate_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum):
    """Replace `torch._scaled_mm` in a torch without row-wise scales on the CPU, such as 2.11."""
    if not a.is_cpu:
        return torch.ops.aten._scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, True)
    output = a.float() @ b.float() * scale_a * scale_b
    if bias is not None:
        output = output + bias
    return output.to(out_dtype)


if torch.__version__ < "2.14" and not torch.cuda.is_available():
    torch._scaled_mm = _emulate_scaled_mm


@contextmanager
def use_emulated_kernels(module):
    """Run every op on CPU tensors with its kernel, and fill uninitialized tensors with NaN."""
    launch.emulated_extension = module
    # This enables the NaN fill. torch's public function also imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        with use_backend("kernels"), torch.no_grad():
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        launch.emulated_extension = None
