"""The CUDA emulator: its fragment layouts, and its detection of bugs injected into the kernels."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from optica.errors import KernelError
from optica.ops import launch
from optica.ops.checks import check_kernel
from optica.ops.op import make_sample_inputs
from optica.ops.registry import format_pass_name, list_op_passes
from optica.ops.sample_inputs import OpShape
from tests import cuda_emulator
from tests.cuda_emulator.sanitizer_server import start_sanitizer_server
from tests.utils.common import require_tool

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.skipif(not shutil.which("g++"), reason="the CUDA emulator needs g++"),
]

PASSES_BY_NAME = {format_pass_name(*op_pass): op_pass for op_pass in list_op_passes()}
TRITON_PASS_PREFIXES = (
    "temporal",
    "text",
    "norm",
    "fp8_attention",
    "quantize_kv",
    "bias_relu",
    "linear_rms_fp8",
)
CUDA_PASS_NAMES = [name for name in PASSES_BY_NAME if not name.startswith(TRITON_PASS_PREFIXES)]
# Long enough to reuse every pipeline stage, and ends in the stage that the key sums then reuse.
LONG_SHAPE = OpShape(segment_lengths=(2, 2, 1), grid=(8, 13), num_heads=3)


class InjectedBug(NamedTuple):
    pass_name: str  # the op pass whose check must fail
    source_name: str  # the .cu file to recompile
    original: str
    replacement: str
    header_name: str | None = None  # the file to edit, if it is not `source_name`


NUMERICAL_BUGS = {
    "missing barrier in main loop": InjectedBug(
        pass_name="linear_state",
        source_name="linear_state.cu",
        original="__syncthreads();  // this tile",
        replacement="//",
    ),
    "missing barrier before shared memory reuse": InjectedBug(
        pass_name="linear_state",
        source_name="linear_state.cu",
        original="__syncthreads();  // the key sums",
        replacement="//",
    ),
    "wait for too few copies": InjectedBug(
        pass_name="linear_state",
        source_name="linear_state.cu",
        original="<NUM_STAGES - 2>",
        replacement="<NUM_STAGES - 1>",
    ),
    "stage refilled too early": InjectedBug(
        pass_name="linear_state",
        source_name="linear_state.cu",
        original="prefetch_tile(tile + NUM_STAGES - 1);",
        replacement="prefetch_tile(tile + NUM_STAGES - 1); prefetch_tile(tile + NUM_STAGES);",
    ),
    "off-by-one token bound": InjectedBug(
        pass_name="linear_state",
        source_name="linear_state.cu",
        original="i) < range.end",
        replacement="i) <= range.end",
    ),
    # The forward pass shares this barrier, but a shuffle follows it, which the emulator treats as
    # another one.
    "missing warp barrier before stores": InjectedBug(
        pass_name="linear_output backward",
        source_name="linear_backward.cu",
        header_name="linear_state_gemm.cuh",
        original="__syncwarp();  // the outputs",
        replacement="//",
    ),
    "output stride used for the input": InjectedBug(
        pass_name="linear_output_scaled",
        source_name="linear_output.cu",
        original="gemm.input_stride = token_stride;",
        replacement="",
    ),
    "padding not masked after scaling": InjectedBug(
        pass_name="gated_conv_scaled",
        source_name="gated_conv.cu",
        original="inputs[half][i] = {0, 0};",
        replacement="{}",
    ),
    "history omitted": InjectedBug(
        pass_name="linear_output",
        source_name="linear_output.cu",
        header_name="linear_state_gemm.cuh",
        original="segment.history_index >= 0",
        replacement="segment.history_index > 0",
    ),
    "missing barrier in block reduction": InjectedBug(
        pass_name="dual_branch_step",
        source_name="dual_branch.cu",
        header_name="common.cuh",
        original="__syncthreads();",
        replacement="",
    ),
    "scratch shared by two reductions": InjectedBug(
        pass_name="dual_branch_step",
        source_name="dual_branch.cu",
        original="square_sums, scratch + SCRATCH_SIZE",
        replacement="square_sums, scratch",
    ),
    "zero padding before activation": InjectedBug(
        pass_name="gated_conv",
        source_name="gated_conv.cu",
        original="-2 * half_bias.x",
        replacement="0",
    ),
    "output row not written": InjectedBug(
        pass_name="gated_conv",
        source_name="gated_conv.cu",
        original="store_row(params.num_rows - 1);",
        replacement="",
    ),
    "out-of-range queries not zeroed": InjectedBug(
        pass_name="linear_output backward",
        source_name="linear_backward.cu",
        header_name="linear_state_gemm.cuh",
        original="copy_async(get_tile(stage, i)",
        replacement="if (valid) copy_async(get_tile(stage, i)",
    ),
    "RMSNorm gradient term omitted": InjectedBug(
        pass_name="linear_state backward",
        source_name="linear_backward.cu",
        original=" + k * k_projection[half]",
        replacement="",
    ),
    "scratch not double-buffered": InjectedBug(
        pass_name="softmax_inputs backward",
        source_name="softmax_inputs.cu",
        original=" + buffer * SCRATCH_SIZE",
        replacement="",
    ),
    "stage refilled during read": InjectedBug(
        pass_name="gated_conv backward",
        source_name="gated_conv_backward.cu",
        original="NUM_STAGES = PREFETCH_ROWS + 3",
        replacement="NUM_STAGES = PREFETCH_ROWS + 2",
    ),
    "padding in bias gradient": InjectedBug(
        pass_name="gated_conv backward",
        source_name="gated_conv_backward.cu",
        original="if (first_column + i < params.num_columns) d_weights",
        replacement="d_weights",
    ),
    "RoPE row and column swapped": InjectedBug(
        pass_name="softmax_inputs",
        source_name="softmax_inputs.cu",
        header_name="rope.cuh",
        original="coord.row : coord.column",
        replacement="coord.column : coord.row",
    ),
}
BANK_CONFLICT_BUG = InjectedBug(
    pass_name="linear_output",
    source_name="linear_output.cu",
    header_name="linear_attention.cuh",
    original="(unsigned(row) / (8 / PERIOD))",
    replacement="0",
)


def replace_once(text, original, replacement):
    assert text.count(original) == 1, f"expected exactly one {original!r}"
    return text.replace(original, replacement)


def build_with_bug(bug, directory, sanitized=False):
    shutil.copytree(cuda_emulator.CSRC_DIRECTORY, directory, dirs_exist_ok=True)
    path = directory / (bug.header_name or bug.source_name)
    path.write_text(replace_once(path.read_text(), bug.original, bug.replacement))
    return cuda_emulator.build_extension(
        sanitized=sanitized, modified_source=directory / bug.source_name
    )


def check_in_both_thread_orders(pass_name, extension_path, monkeypatch):
    op, gradients = PASSES_BY_NAME[pass_name]
    monkeypatch.setattr(launch, "choose_split_count", lambda *args, **kwargs: 1)

    def check_op_pass():
        inputs = make_sample_inputs(op, LONG_SHAPE, training=gradients)
        check_kernel(op, inputs, gradients=gradients)

    with cuda_emulator.use_emulated_kernels(cuda_emulator.load_extension(extension_path)):
        check_op_pass()
        monkeypatch.setenv("OPTICA_EMULATOR_REVERSED", "1")
        check_op_pass()


@pytest.mark.parametrize(
    "pass_name, source_name",
    sorted({(bug.pass_name, bug.source_name) for bug in NUMERICAL_BUGS.values()}),
)
def test_check_passes_without_injected_bug(pass_name, source_name, monkeypatch):
    source_path = cuda_emulator.CSRC_DIRECTORY / source_name
    extension_path = cuda_emulator.build_extension(modified_source=source_path)
    check_in_both_thread_orders(pass_name, extension_path, monkeypatch)


@pytest.mark.parametrize("bug", NUMERICAL_BUGS.values(), ids=NUMERICAL_BUGS)
def test_check_detects_injected_bug(bug, tmp_path, monkeypatch):
    extension_path = build_with_bug(bug, tmp_path)
    with pytest.raises(KernelError, match=r"error is|NaN"):
        check_in_both_thread_orders(bug.pass_name, extension_path, monkeypatch)


def test_emulator_detects_bank_conflict(tmp_path, monkeypatch):
    extension_path = build_with_bug(BANK_CONFLICT_BUG, tmp_path)
    with pytest.raises(RuntimeError, match="bank conflict"):
        check_in_both_thread_orders(BANK_CONFLICT_BUG.pass_name, extension_path, monkeypatch)


@pytest.fixture(scope="module")
def run_sanitized_check():
    with start_sanitizer_server() as run_check:
        yield run_check


def test_kernels_pass_sanitizers(run_sanitized_check):
    extension_path = cuda_emulator.build_extension(sanitized=True)
    result = run_sanitized_check(extension_path, CUDA_PASS_NAMES)
    assert result.exit_code == 0, result.output
    assert [
        line for line in result.output.splitlines() if line in PASSES_BY_NAME
    ] == CUDA_PASS_NAMES


@pytest.mark.parametrize(
    "original, replacement, expected_report",
    [
        pytest.param(
            "channel < params.hidden_size;\n\n",
            "channel <= params.hidden_size;\n",
            "heap-buffer-overflow",
            id="global memory overrun",
        ),
        pytest.param(
            "shared_bytes = SCRATCH_SIZE",
            "shared_bytes = MAX_TOKEN_WARPS",
            "heap-buffer-overflow",
            id="shared memory overrun",
        ),
        pytest.param(
            "load_vector(params.q + offset)",
            "load_vector(params.q + offset + 4)",
            "misaligned address",
            id="misaligned load",
        ),
    ],
)
def test_sanitizers_detect_injected_bug(
    original, replacement, expected_report, run_sanitized_check, tmp_path
):
    bug = InjectedBug("softmax_inputs", "softmax_inputs.cu", original, replacement)
    result = run_sanitized_check(build_with_bug(bug, tmp_path, sanitized=True), [bug.pass_name])
    assert result.exit_code != 0
    assert expected_report in result.output


def count_fragment_mismatches(header_directory, output_directory):
    """Return the mismatch counts of ldmatrix, transposed ldmatrix and mma against CuTe."""
    require_tool("nvcc")  # CuTe includes CUDA's headers
    cute_directory = Path(find_spec("cutlass_library").origin).parent / "source" / "include"
    source_path = cuda_emulator.EMULATOR_DIRECTORY / "check_fragments.cpp"
    program_path = output_directory / "check_fragments"
    flags = ["-std=c++17", "-w", "-I", cute_directory, "-I", header_directory]
    subprocess.run(["nvcc", *flags, source_path, "-o", program_path], check=True)
    return [int(count) for count in subprocess.check_output([program_path]).split()]


@pytest.mark.build
def test_fragment_layouts_match_cute(tmp_path):
    assert count_fragment_mismatches(cuda_emulator.EMULATOR_DIRECTORY, tmp_path) == [0, 0, 0]


@pytest.mark.build
def test_fragment_check_detects_wrong_layout(tmp_path):
    header = (cuda_emulator.EMULATOR_DIRECTORY / "fragments.h").read_text()
    header = replace_once(header, "return transposed ?", "return !transposed ?")
    header = replace_once(
        header, "[group + i % 2 * 8][pair + i / 2 * 8]", "[group + i / 2 * 8][pair + i % 2 * 8]"
    )
    (tmp_path / "fragments.h").write_text(header)
    assert min(count_fragment_mismatches(tmp_path, tmp_path)) > 100
