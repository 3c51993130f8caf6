"""Launch every kernel at shapes that end inside a tile, as a workload for compute-sanitizer."""

import argparse
from typing import Any

import torch

from benchmarks.device import use_kernel_device
from optica.ops.autotune import force_variant
from optica.ops.checks import make_grad_outputs, run_op_pass
from optica.ops.fp8 import fp8_linear, fp8_linear_unscaled
from optica.ops.launch import get_unavailable_reason
from optica.ops.op import Op, make_sample_inputs
from optica.ops.registry import format_pass_name, list_op_passes
from optica.ops.sample_inputs import CHECKED_SHAPES, OpShape

# The sanitizers slow a kernel by hundreds of times, so the full hidden size gets few tokens.
SHAPES = (*CHECKED_SHAPES[:2], OpShape(grid=(2, 9), num_heads=20, hidden_size=5600))


def launch_all_variants(
    op: Op[..., Any], shape: OpShape, device: torch.device, *, gradients: bool
) -> None:
    """Run each tile configuration of `op` once, and its backward pass too with `gradients`."""
    for variant in op.variants or [None]:
        with force_variant(variant):
            inputs = make_sample_inputs(op, shape, device, training=gradients)
            outputs = run_op_pass(op.kernel, inputs)
            if gradients:
                run_op_pass(op.kernel, inputs, make_grad_outputs(outputs))
    torch.get_device_module(device).synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--emulate", action="store_true", help="use the CUDA emulator and one shape"
    )
    arguments = parser.parse_args()
    shapes = (OpShape(),) if arguments.emulate else SHAPES
    with use_kernel_device(arguments.emulate) as device:
        for op, gradients in list_op_passes():
            # racecheck crashes in a cuBLAS GEMM if --kernel-name excludes it.
            is_cublas_gemm = op in (fp8_linear, fp8_linear_unscaled)
            if is_cublas_gemm or get_unavailable_reason(device, op.capability):
                continue
            for shape in shapes:
                launch_all_variants(op, shape, device, gradients=gradients)
                print(format_pass_name(op, gradients), shape, flush=True)


if __name__ == "__main__":
    main()
