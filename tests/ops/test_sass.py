"""The SASS that nvcc and Triton generate for sm_90a. No GPU is needed."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from optica.ops.registry import OPS
from tests.cuda_emulator import CSRC_DIRECTORY, REPOSITORY_ROOT
from tests.utils.common import require_tool

# The instructions that must appear in at least one kernel of each source file.
CUDA_INSTRUCTIONS = {
    "linear_state": ["HMMA.16816.F32.BF16", "LDSM", "LDGSTS.E.BYPASS.128", "STG.E.128"],
    "linear_output": ["HMMA.16816.F32.BF16", "LDSM", "LDGSTS.E.BYPASS.128", "STG.E.128"],
    "linear_backward": ["HMMA.16816.F32.BF16", "LDSM", "LDGSTS.E.BYPASS.128", "STG.E.128"],
    "token_scales": ["LDG.E.128", "STG.E.128", "E4M3"],
    "gated_conv_backward": ["LDGSTS.E.BYPASS.128", "STG.E.128", "MUFU.TANH"],
    "softmax_inputs": ["LDG.E.128", "STG.E.128"],
    "gated_conv": ["LDGSTS.E.BYPASS.128", "STG.E.128", "MUFU.TANH"],
    "dual_branch": ["LDG.E.128", "STG.E.128", "E4M3"],
}
# The only global stores of less than 16 bytes. None of them stores an activation.
NARROW_STORES = {
    "linear_state": {"STG.E"},  # key sums
    "linear_backward": {"STG.E", "STG.E.64"},  # per-token factors, and the weight gradient
    "token_scales": {"STG.E", "STG.E.64"},
    "gated_conv_backward": {"STG.E"},  # weight gradients
    "dual_branch": {"STG.E"},  # FP8 scales
}
# The gated conv's backward kernel loads each lane's 22 weights individually, once.
NARROW_LOAD_COUNTS = {"gated_conv_backward": 22}
TRITON_INSTRUCTIONS = {
    "temporal_conv": ["HGMMA", "LDGSTS.E.BYPASS.128"],
    "temporal_conv_fp8": ["QGMMA", "LDGSTS.E.BYPASS.128"],
    "text_attention": ["HGMMA", "MUFU.EX2"],
    "norm_silu": ["LDG.E.128"],
    "bias_relu": ["LDG.E.128"],
    "linear_rms": ["HGMMA", "UTMALDG"],
    "linear_rms_fp8": ["QGMMA", "UTMALDG"],
    "fp8_attention": ["QGMMA.64x128x32.F32.E4M3.E4M3", "MUFU.EX2", "UTMALDG", "UTMASTG"],
    "bf16_attention": ["HGMMA", "MUFU.EX2", "UTMALDG", "UTMASTG"],
    "quantize_kv": ["LDG.E.128", "E4M3"],
    "dequantize_kv": ["LDG.E.128", "E4M3"],
}
TRITON_NARROW_STORES = {
    "quantize_kv": {"STG.E"},  # scales
    "linear_rms": {"STG.E"},  # sums of squares
    "linear_rms_fp8": {"STG.E"},
}


def disassemble_cubin(cubin_path):
    cuobjdump = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    environment = os.environ | {"NVDISASM_PATH": str(cuobjdump.parent)}
    return subprocess.check_output([cuobjdump, "-sass", cubin_path], text=True, env=environment)


def check_sass(sass, label, required_instructions, narrow_stores=()):
    assert "sm_90" in sass, label
    spills_and_atomics = re.findall(r"\b(?:STL|LDL|ATOM\w?|RED\w?\.E)\b.*", sass)
    assert spills_and_atomics == [], label
    missing_instructions = [name for name in required_instructions if name not in sass]
    assert missing_instructions == [], label
    expected_stores = set() if "UTMASTG" in required_instructions else {"STG.E.128"}
    assert set(re.findall(r"\bSTG\S+", sass)) == {*expected_stores, *narrow_stores}, label


def check_attention_weights_stay_in_registers(sass):
    """Between a tile's two GEMMs, threads exchange only each row's maximum and sum."""
    sections = [section for section in sass.split("QGMMA")[1:-1] if "MUFU.EX2" in section]
    assert sections
    for section in sections:
        assert len(re.findall(r"\bSHFL", section)) <= 8
        assert not re.findall(r"\bSTS", section)


def test_every_cuda_source_has_expected_instructions():
    assert {path.stem for path in CSRC_DIRECTORY.glob("*.cu")} == set(CUDA_INSTRUCTIONS)


@pytest.mark.build
@pytest.mark.parametrize("source_name", CUDA_INSTRUCTIONS)
def test_cuda_kernel_sass(source_name, tmp_path):
    require_tool("nvcc")
    source_path = CSRC_DIRECTORY / f"{source_name}.cu"
    cubin_path = tmp_path / "kernel.cubin"
    flags = ["-std=c++17", "-O3", "-arch=sm_90a", "-Xptxas=-warn-spills,-Werror", "-cubin"]
    subprocess.run(
        ["nvcc", *flags, "-I", CSRC_DIRECTORY, source_path, "-o", cubin_path], check=True
    )
    sass = disassemble_cubin(cubin_path)
    check_sass(
        sass, source_name, CUDA_INSTRUCTIONS[source_name], NARROW_STORES.get(source_name, ())
    )
    narrow_loads = re.findall(r"\bLDG\.E\.[US](?:8|16)\b", sass)
    assert len(narrow_loads) == NARROW_LOAD_COUNTS.get(source_name, 0)


@pytest.mark.build
def test_triton_kernel_sass(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_triton", tmp_path]
    subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, check=True)
    assert {directory.name for directory in tmp_path.iterdir()} == set(TRITON_INSTRUCTIONS)
    variant_counts = {op.name: len(op.variants) for op in OPS}
    for op_name, required_instructions in TRITON_INSTRUCTIONS.items():
        cubin_paths = list(tmp_path.glob(f"{op_name}/*.cubin"))
        assert len(cubin_paths) >= max(1, variant_counts.get(op_name, 0)), op_name
        for cubin_path in cubin_paths:
            sass = disassemble_cubin(cubin_path)
            narrow_stores = TRITON_NARROW_STORES.get(op_name, ())
            check_sass(sass, cubin_path, required_instructions, narrow_stores)
            if op_name == "fp8_attention":
                check_attention_weights_stay_in_registers(sass)
