"""The occupancy query, and the number of splits that each kernel derives from it."""

import pytest
import torch

from optica.generation.cuda_graphs import GraphCapturer
from optica.ops import launch
from optica.ops.backend import use_backend
from optica.ops.checks import check_kernel, make_grad_outputs, run_op_pass
from optica.ops.dual_branch import dual_branch_step
from optica.ops.linear_attention import linear_output, linear_state
from optica.ops.nested import map_tensors
from optica.ops.op import make_sample_inputs
from optica.ops.qk_norm_rope import softmax_inputs
from optica.ops.sample_inputs import STEP_480P, OpShape
from tests.utils.common import parametrize_op_passes

CPU = torch.device("cpu")
META = torch.device("meta")
SPLIT_OPS = [linear_state, linear_output, softmax_inputs, dual_branch_step]
SPLIT_SHAPE = OpShape(batch_size=2, grid=(8, 13))
# Each kernel with the parameters of its occupancy query at Optica-2B's size.
FULL_SIZE_QUERIES = [
    ("linear_state", 112, False),
    ("linear_state", 112, True),
    ("linear_output", 112),
    ("linear_queries_backward", 112),
    ("linear_values_backward", 112),
    ("linear_keys_backward", 112),
    ("softmax_inputs_backward", 2240),
    ("dual_branch_backward", 2240),
]


def get_full_size_occupancies(device):
    return [launch.get_occupancy(name, device, *rest) for name, *rest in FULL_SIZE_QUERIES]


@pytest.mark.parametrize("occupancy", [1, 2, 3])
def test_split_count_fills_waves(occupancy):
    def choose_split_count(range_count, token_count):
        return launch.choose_split_count(
            range_count, token_count, overhead_tokens=128, device=CPU, occupancy=occupancy
        )

    blocks_per_wave = occupancy * launch.get_sm_count(CPU)
    block_count = 80 * choose_split_count(range_count=80, token_count=6240)
    idle_blocks = -block_count % blocks_per_wave
    assert idle_blocks < 0.2 * blocks_per_wave
    assert choose_split_count(range_count=blocks_per_wave, token_count=6240) == 1
    assert choose_split_count(range_count=1, token_count=1) == 1


def test_occupancy_follows_shared_memory_and_threads_on_emulated_sm_89(emulate_kernels):
    with emulate_kernels():
        assert get_full_size_occupancies(CPU) == [1, 1, 1, 1, 1, 1, 5, 5]
        assert launch.get_occupancy("linear_state", CPU, 32, False) == 4


def test_linear_attention_launches_one_wave_at_occupancy_one(emulate_kernels, monkeypatch):
    split_counts = {}

    def record_launch(name, *args, flops=0):
        structs = [argument for argument in args if isinstance(argument, tuple)]
        if structs:
            _head_sizes, (_segment_count, split_count) = structs
            split_counts[name] = split_count

    monkeypatch.setattr(launch, "get_sm_count", lambda device: 4)
    monkeypatch.setattr(launch, "choose_split_count", launch.choose_split_count.__wrapped__)
    monkeypatch.setattr(launch, "launch_cuda", record_launch)
    shape = OpShape(segment_lengths=(1,), grid=(32, 32), num_heads=1)
    with emulate_kernels():
        for op in (linear_state, linear_output):
            args = make_sample_inputs(op, shape)
            run_op_pass(op.kernel, args, make_grad_outputs(run_op_pass(op.kernel, args)))
    assert split_counts == {name: 4 for name, *_ in FULL_SIZE_QUERIES if "linear" in name}


@parametrize_op_passes([linear_state, linear_output])
def test_linear_attention_with_different_split_counts(op, gradients, device, monkeypatch):
    occupancies = {"linear_state": 2, "linear_values_backward": 3}

    def use_occupancy_as_split_count(range_count, token_count, overhead_tokens, device, occupancy):
        return occupancy

    monkeypatch.setattr(launch, "get_occupancy", lambda name, *_: occupancies.get(name, 4))
    monkeypatch.setattr(launch, "choose_split_count", use_occupancy_as_split_count)
    check_kernel(op, make_sample_inputs(op, SPLIT_SHAPE, device), gradients=gradients)


@parametrize_op_passes(SPLIT_OPS)
def test_meta_tensors_need_no_extension(op, gradients):
    launch.get_occupancy.cache_clear()
    args = make_sample_inputs(op, STEP_480P, META, training=gradients)
    with use_backend("kernels"):
        grad_outputs = make_grad_outputs(run_op_pass(op, args)) if gradients else None
        assert run_op_pass(op, args, grad_outputs)[0].is_meta


@pytest.mark.gpu
def test_meta_occupancy_matches_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is not sm_90")
    assert get_full_size_occupancies(torch.device("cuda")) == get_full_size_occupancies(META)


@pytest.mark.gpu
@parametrize_op_passes(SPLIT_OPS)
def test_first_occupancy_query_during_graph_capture(op, gradients, device):
    args = make_sample_inputs(op, SPLIT_SHAPE, device, training=gradients)
    grad_outputs = make_grad_outputs(run_op_pass(op, args)) if gradients else None

    def run_pass():
        launch.get_occupancy.cache_clear()
        return run_op_pass(op, map_tensors(args, torch.Tensor.detach), grad_outputs)[0]

    expected = run_pass()
    replay, actual = GraphCapturer(device).capture(run_pass)
    replay()
    assert torch.equal(actual, expected)
