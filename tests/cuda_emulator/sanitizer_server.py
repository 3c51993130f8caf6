"""A fork server that checks kernels under AddressSanitizer and UndefinedBehaviorSanitizer.

A sanitizer report ends its process, and importing torch under the sanitizers takes seconds. So one
process imports torch, and forks a child for each check.
"""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

from optica.ops.checks import check_kernel
from optica.ops.op import make_sample_inputs
from optica.ops.registry import format_pass_name, list_op_passes
from optica.ops.sample_inputs import OpShape
from tests.cuda_emulator import REPOSITORY_ROOT, load_extension, use_emulated_kernels

_SHAPES = (
    OpShape(grid=(1, 1), num_heads=1, head_dim=32, hidden_size=8),
    OpShape(batch_size=2, segment_lengths=(2, 1), grid=(7, 9), num_heads=1, head_dim=64),
    OpShape(grid=(5, 13), num_heads=3, hidden_size=264),
)


class SanitizerResult(NamedTuple):
    exit_code: int
    output: str  # stdout and stderr


@contextmanager
def start_sanitizer_server():
    """Yield a function that takes the path of a sanitized build, and the op passes to check."""
    # Python is not built with the sanitizers, so their runtime must be preloaded.
    library_paths = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "LD_PRELOAD": " ".join(library_paths),
        # Recording a stack trace for each allocation would slow down every import.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    with subprocess.Popen(
        [sys.executable, "-m", "tests.cuda_emulator.sanitizer_server"],
        cwd=REPOSITORY_ROOT,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run_check(extension_path, pass_names):
            print(json.dumps([str(extension_path), pass_names]), file=server.stdin, flush=True)
            return SanitizerResult(*json.loads(server.stdout.readline()))

        yield run_check


def _check_op_passes(extension_path, pass_names, output_file):
    os.dup2(output_file.fileno(), sys.stdout.fileno())
    os.dup2(output_file.fileno(), sys.stderr.fileno())
    passes_by_name = {format_pass_name(*op_pass): op_pass for op_pass in list_op_passes()}
    with use_emulated_kernels(load_extension(extension_path)):
        for pass_name in pass_names:
            op, gradients = passes_by_name[pass_name]
            for shape in _SHAPES:
                inputs = make_sample_inputs(op, shape, training=gradients)
                check_kernel(op, inputs, gradients=gradients)
            print(pass_name, flush=True)


def main():
    # A Triton kernel computes the input of the CUDA kernel in `linear_rms`.
    importlib.import_module("tests.cuda_emulator.triton_interpreter")
    for line in sys.stdin:
        extension_path, pass_names = json.loads(line)
        with tempfile.TemporaryFile("w+", errors="replace") as output_file:
            child = multiprocessing.get_context("fork").Process(
                target=_check_op_passes, args=(extension_path, pass_names, output_file)
            )
            child.start()
            child.join()
            output_file.seek(0)
            print(json.dumps([child.exitcode, output_file.read()]), flush=True)


if __name__ == "__main__":
    main()
