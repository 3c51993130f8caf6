"""The kernel tests that need a real GPU. The other kernel tests also run on one if it exists."""

import json
from dataclasses import replace

import pytest
import torch

from optica.generation.cuda_graphs import GraphCapturer
from optica.ops import autotune
from optica.ops.checks import check_kernel, make_grad_outputs, run_op_pass
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.op import make_sample_inputs
from optica.ops.registry import OPS
from optica.ops.sample_inputs import CHECKED_SHAPES, STEP_256P, STEP_480P
from optica.ops.temporal_conv import temporal_conv
from tests.utils.common import parametrize_op_passes

pytestmark = pytest.mark.gpu
parametrize_all_passes = parametrize_op_passes(OPS)


def prepare_pass(op, gradients, device):
    """Return the pass's first input, and a function that returns its first result."""
    args = make_sample_inputs(op, CHECKED_SHAPES[1], device, training=gradients)
    grad_outputs = make_grad_outputs(run_op_pass(op, args)) if gradients else None

    def run_pass():
        return run_op_pass(op, map_tensors(args, torch.Tensor.detach), grad_outputs)[0]

    inputs = grad_outputs if gradients else list_tensors(args)
    return inputs[0], run_pass


@parametrize_all_passes
@pytest.mark.parametrize("shape", [STEP_256P, STEP_480P], ids=["256p", "480p"])
def test_kernel_matches_reference_at_full_size(op, gradients, shape, device):
    if gradients:
        shape = replace(shape, batch_size=1)  # to fit the float64 gradients in memory
    check_kernel(op, make_sample_inputs(op, shape, device, training=gradients), gradients=gradients)


@parametrize_all_passes
def test_kernel_runs_on_current_stream(op, gradients, device):
    first_input, run_pass = prepare_pass(op, gradients, device)
    expected = run_pass().clone()
    input_values = first_input.clone()
    first_input.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
        first_input.copy_(input_values)
        actual = run_pass()
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


@parametrize_all_passes
def test_cuda_graph_replay_reads_new_input(op, gradients, device):
    first_input, run_pass = prepare_pass(op, gradients, device)
    run_pass()
    replay, actual = GraphCapturer(device).capture(run_pass)
    first_input.neg_()
    replay()
    assert torch.equal(actual, run_pass())


def test_temporal_conv_is_autotuned_against_cublas(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTICA_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "_tuned_variants", {})
    check_kernel(temporal_conv, make_sample_inputs(temporal_conv, STEP_256P, "cuda"))
    [cache_file] = tmp_path.iterdir()
    timed_variants = json.loads(cache_file.read_text())["milliseconds"].keys()
    assert timed_variants >= {"cuBLAS", temporal_conv.variants[0]}
