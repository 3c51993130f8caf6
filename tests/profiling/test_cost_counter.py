"""The cost counter, on single operations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from optica.ops.backend import use_backend
from optica.ops.gated_conv import gated_conv
from optica.ops.op import make_sample_inputs
from optica.ops.sample_inputs import OpShape
from optica.profiling.cost_counter import CountedCost, KernelLaunch, count_call_costs, count_costs
from optica.profiling.gpu_monitor import PeakRates


def make_meta_tensor(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_gemm_and_broadcast_are_counted_and_view_is_not(grad_mode):
    x = make_meta_tensor(2, 5, 8)
    weight = make_meta_tensor(3, 8)
    bias = make_meta_tensor(3)
    with grad_mode(), count_costs() as cost:
        (F.linear(x, weight) + bias.expand(2, 5, 3)).transpose(0, 1)
    assert cost.launches == [
        KernelLaunch(flops=480, fp8=False, bytes=2 * (80 + 24 + 30)),
        KernelLaunch(flops=0, fp8=False, bytes=2 * (30 + 3 + 30)),
    ]
    assert cost.peak_bytes == 2 * 60


def test_attention_is_one_launch():
    q = make_meta_tensor(1, 2, 64, 16)
    [launch] = count_call_costs(lambda: F.scaled_dot_product_attention(q, q, q)).launches
    assert launch.flops == 4 * 2 * 64 * 64 * 16


def test_rms_norm_is_one_launch():
    x = make_meta_tensor(4, 16)
    assert len(count_call_costs(lambda: F.rms_norm(x, [16])).launches) == 1


def test_recomputed_attention_is_one_launch():
    q = make_meta_tensor(1, 2, 64, 16).requires_grad_()

    def run_attention(q):
        return F.scaled_dot_product_attention(q, q, q).sin()

    def count_launches(function):
        q.grad = None
        return count_call_costs(lambda: function(q).sum().backward()).launches

    launches = count_launches(run_attention)
    actual = count_launches(lambda q: checkpoint(run_attention, q, use_reentrant=False))
    assert sorted(actual) == sorted([*launches, launches[0]])


def test_counting_does_not_affect_other_threads():
    x = torch.randn(4, 16) + 1
    expected = F.rms_norm(x, [16])
    with ThreadPoolExecutor(max_workers=1) as executor, count_costs():
        actual = executor.submit(lambda: F.rms_norm(x, [16])).result()
    assert torch.equal(actual, expected)


def test_depthwise_conv_backward_flops_account_for_groups():
    image = make_meta_tensor(1, 8, 5, 5).requires_grad_()
    weight = make_meta_tensor(8, 1, 3, 3).requires_grad_()
    output = F.conv2d(image, weight, padding=1, groups=8)
    cost = count_call_costs(lambda: output.backward(output.detach()))
    assert cost.flops == 2 * 18 * image.numel()


def test_copy_of_strided_kernel_input_is_counted():
    x, *rest = make_sample_inputs(gated_conv, OpShape(batch_size=2), "meta")
    with use_backend("kernels"):
        contiguous_cost = count_call_costs(lambda: gated_conv(x, *rest))
        strided_cost = count_call_costs(lambda: gated_conv(x.transpose(0, 1), *rest))
    assert len(contiguous_cost.launches) == 1
    assert strided_cost.bytes == contiguous_cost.bytes + 2 * x.nbytes


def test_roofline_uses_limiting_rate_of_each_launch():
    launches = [
        KernelLaunch(flops=100, fp8=False, bytes=1),
        KernelLaunch(flops=100, fp8=True, bytes=1),
        KernelLaunch(flops=0, fp8=False, bytes=30),
    ]
    peak_rates = PeakRates(flops=10, fp8_flops=20, bytes=3)
    assert CountedCost(launches).estimate_roofline_seconds(peak_rates) == 10 + 5 + 10
