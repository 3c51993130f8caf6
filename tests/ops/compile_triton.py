"""Compile each tile configuration of each Triton kernel for sm_90a, without a GPU.

Usage: python -m tests.ops.compile_triton OUTPUT_DIRECTORY

It runs as a separate process, because one process cannot both interpret and compile Triton kernels.
"""

import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from optica.ops import launch
from optica.ops.autotune import force_variant
from optica.ops.fp8_attention import fp8_attention
from optica.ops.op import make_sample_inputs
from optica.ops.quantized_kv import launch_dequantize_kv, quantize_kv
from optica.ops.registry import OPS
from optica.ops.sample_inputs import STEP_256P
from optica.ops.sdpa import run_triton_attention
from optica.ops.temporal_conv import temporal_conv

ATTENTION_GRID = (8, 19)  # complete tiles and 24 more tokens, like a position at 480p


class FakeHopperDriver:
    """The part of Triton's driver interface that compilation needs."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_launches(run_kernels):
    """Call `run_kernels`, compiling in place of each launch, and return the cubins."""
    cubins = []

    def compile_kernel(name, program_count, *args, flops=0, **constants):
        args = launch.create_descriptors(args)
        kernel = launch.load_triton_kernel(name).warmup(*args, grid=(1,), **constants)
        cubins.append(kernel.asm["cubin"])

    launch.launch_cuda = lambda *args, **kwargs: None
    launch.launch_triton = compile_kernel
    run_kernels()
    return list(dict.fromkeys(cubins))


def run_op(op):
    """Call each tile of `op` as Optica-2B does."""
    grid = ATTENTION_GRID if op is fp8_attention else (1, 2)
    for variant in op.variants or [None]:
        for text_length, training in ((64, False), (320, True)):
            shape = replace(STEP_256P, grid=grid, text_length=text_length)
            inputs = make_sample_inputs(op, shape, training=training)
            if op is temporal_conv and training:  # training has a shortcut, and no conv state
                activation, weight, _, *other_inputs = inputs
                inputs = (activation, weight, None, *other_inputs)
            with force_variant(variant):
                op.kernel(*inputs)


def run_bfloat16_attention():
    q = torch.empty(2, math.prod(ATTENTION_GRID), 20, 112, dtype=torch.bfloat16)
    run_triton_attention(q, q, q)


def run_dequantize_kv():
    *_, kv = make_sample_inputs(quantize_kv, replace(STEP_256P, grid=(1, 2)))
    launch_dequantize_kv(kv)


def main():
    output_directory = Path(sys.argv[1])
    triton.runtime.driver.set_active(FakeHopperDriver())
    functions = {"bf16_attention": run_bfloat16_attention, "dequantize_kv": run_dequantize_kv}
    for op in OPS:
        if op.variants or op.name in ("norm_silu", "quantize_kv", "bias_relu"):
            functions[op.name] = partial(run_op, op)
    for name, run_kernels in functions.items():
        (output_directory / name).mkdir()
        for index, cubin in enumerate(compile_launches(run_kernels)):
            (output_directory / name / f"{index}.cubin").write_bytes(cubin)


if __name__ == "__main__":
    main()
