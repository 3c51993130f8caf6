"""Each op against its reference, forward and backward, and each variant of softmax attention."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch import config as functorch_config

from optica.bench.case import (
    BenchmarkCase,
    BenchmarkConfig,
    BenchmarkFunction,
    CaseFactories,
    Implementation,
)
from optica.bench.workloads import VideoWorkload, sample_normal
from optica.generation.cuda_graphs import GraphCapturer
from optica.ops import autotune, sdpa
from optica.ops.backend import use_backend
from optica.ops.checks import check_kernel, compare, make_grad_outputs
from optica.ops.fp8 import fp8_linear, fp8_linear_unscaled
from optica.ops.fp8_attention import fp8_attention
from optica.ops.launch import get_unavailable_reason
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.op import Op, make_sample_inputs
from optica.ops.quantized_kv import QuantizedKV, quantize_kv
from optica.ops.registry import list_op_passes
from optica.ops.sample_inputs import OpShape
from optica.ops.temporal_conv import temporal_conv, temporal_conv_fp8
from optica.profiling.cost_counter import KernelLaunch, count_call_costs

# The reference of an FP8 GEMM multiplies in float32, so its baseline is the bfloat16 GEMM.
_BFLOAT16_BASELINES: dict[Op[..., Any], Callable[..., Any]] = {
    fp8_linear: F.linear,
    fp8_linear_unscaled: F.linear,
    temporal_conv_fp8: temporal_conv.kernel,
}
_CHECKED_QUERY_COUNT = 64


@contextmanager
def _capture_in_cuda_graph(
    build_function: Callable[[], BenchmarkFunction], device: torch.device
) -> Iterator[BenchmarkFunction]:
    """Yield a graph's replay on a GPU, where Python takes longer than most of these kernels."""
    if device.type != "cuda":
        yield build_function()
        return
    # A backward pass runs on the stream of its forward pass, so that must be the capture stream.
    capturer = GraphCapturer(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(capturer.stream):
        function = build_function()
        function()
    replay = capturer.capture(function)[0]
    yield replay


def _prepare_pass(
    function: Callable[..., Any], args: tuple[Any, ...], gradients: bool
) -> BenchmarkFunction:
    """Return a function that runs the forward pass, or with `gradients` only the backward pass."""
    args = map_tensors(args, Tensor.detach)
    if not gradients:
        return torch.no_grad()(lambda: function(*args))
    with torch.enable_grad():
        inputs = [tensor.requires_grad_() for tensor in list_tensors(args)]
        outputs = list_tensors(function(*args))
    grad_outputs = [
        grad.to(output) for grad, output in zip(make_grad_outputs(outputs), outputs, strict=True)
    ]
    return lambda: torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph=True)


def _is_kv_cache(tensor: Tensor) -> bool:
    return tensor.ndim == 5 and tensor.dtype == torch.bfloat16


def _count_min_launches(op: Op[..., Any], shape: OpShape, gradients: bool) -> list[KernelLaunch]:
    """Return one launch that reads each input once and writes each result once."""
    args = make_sample_inputs(op, shape, "meta", training=gradients)
    # A KV cache is only written, and its views are among the results.
    read_args = args[:2] if op is quantize_kv else args
    inputs = [tensor for tensor in list_tensors(read_args) if not _is_kv_cache(tensor)]
    with use_backend("kernels"):
        run_pass = _prepare_pass(op, args, gradients)
        cost = count_call_costs(run_pass)
        results = list_tensors(run_pass())
        # A backward pass also reads the outputs' gradients, which have the outputs' sizes.
        outputs = list_tensors(op(*args)) if gradients else []
    byte_count = sum(tensor.nbytes for tensor in inputs + outputs + results)
    for output in outputs:
        # An input that is returned unchanged is not read, and its gradient is not copied.
        if any(output is tensor for tensor in inputs):
            byte_count -= 3 * output.nbytes
    fp8 = any(launch.fp8 and launch.flops for launch in cost.launches)
    return [KernelLaunch(flops=cost.flops, fp8=fp8, bytes=byte_count)]


def _prepare_bfloat16_attention(kv: QuantizedKV) -> Callable[..., Tensor]:
    """Return the baseline of `fp8_attention`, which reads `kv` from a bfloat16 cache."""
    batch_size, _, num_heads, _, head_dim = kv.keys.shape
    heads_shape = (batch_size, -1, num_heads, head_dim)
    k, v = (x.bfloat16().reshape(heads_shape) for x in kv.dequantize())
    return lambda q, _: sdpa.compute_attention(q.reshape(heads_shape), k, v).reshape(q.shape)


def _build_op_case(
    op: Op[..., Any], gradients: bool, shape: OpShape, config: BenchmarkConfig
) -> BenchmarkCase:
    args = make_sample_inputs(op, shape, config.device, training=gradients)
    functions: dict[str, Callable[..., Any]] = {}
    implementations: dict[str, Implementation] = {}

    def add_implementation(
        name: str,
        function: Callable[..., Any],
        is_optica: bool = False,
        variant: str | None = None,
        open_settings: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        @contextmanager
        def open_context() -> Iterator[BenchmarkFunction]:
            build_function = partial(_prepare_pass, function, args, gradients)
            with (
                open_settings(),
                autotune.force_variant(variant),
                _capture_in_cuda_graph(build_function, config.device) as run_pass,
            ):
                yield run_pass

        functions[name] = function
        implementations[name] = Implementation(open_context, is_optica=is_optica, variant=variant)

    if op in _BFLOAT16_BASELINES:
        weight = args[1].dequantize().bfloat16()
        add_implementation("bf16", lambda x, _, *rest: _BFLOAT16_BASELINES[op](x, weight, *rest))
    elif op is fp8_attention:
        add_implementation("bf16", _prepare_bfloat16_attention(args[1]))
    else:
        add_implementation("reference", op.reference)
        if config.compile:
            torch.compiler.reset()
            add_implementation(
                "compiled",
                torch.compile(op.reference, dynamic=False),
                # A backward pass that reuses its saved tensors' memory cannot be repeated.
                open_settings=partial(functorch_config.patch, donated_buffer=False),
            )
    add_implementation("optica", op.kernel, is_optica=True)
    for variant in op.variants:
        add_implementation(f"optica {variant}", op.kernel, is_optica=True, variant=variant)

    def check_result(name: str) -> float:
        return check_kernel(op, args, kernel=functions[name], gradients=gradients).kernel

    return BenchmarkCase(
        implementations,
        count_min_work=lambda implementation: _count_min_launches(op, shape, gradients),
        check_result=check_result,
    )


def _build_attention_case(video: VideoWorkload, config: BenchmarkConfig) -> BenchmarkCase:
    """Time softmax attention of the last chunk's queries to the keys of the whole video."""
    shape = video.op_shape

    def sample_heads(position_count: int, seed: int) -> Tensor:
        token_count = position_count * shape.token_count
        size = (shape.batch_size, token_count, shape.num_heads, shape.head_dim)
        return sample_normal(size, config.device, seed).to(config.dtype)

    q = sample_heads(shape.segment_lengths[0], seed=0)
    k = sample_heads(video.position_count, seed=1)
    v = sample_heads(video.position_count, seed=2)
    functions = sdpa.get_attention_variants(
        is_short=not q.is_cuda, use_triton=sdpa.is_triton_attention_supported(q)
    )
    functions["optica"] = sdpa.compute_attention

    def check_first_queries(name: str) -> float:
        first_queries = q[:, :_CHECKED_QUERY_COUNT]
        logits = torch.einsum("bqhd,bkhd->bhqk", first_queries, k) * shape.head_dim**-0.5
        reference = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v)
        exact = sdpa.run_sdpa(first_queries.double(), k.double(), v.double())
        actual = functions[name](q, k, v)[:, :_CHECKED_QUERY_COUNT]
        return compare(actual, reference, exact).kernel

    def build_implementation(attention: sdpa.AttentionFunction) -> Implementation:
        run_attention = partial(attention, q, k, v)
        open_context = partial(_capture_in_cuda_graph, lambda: run_attention, config.device)
        return Implementation(open_context, is_optica=attention is sdpa.compute_attention)

    min_launch = KernelLaunch(
        flops=4 * q.numel() * k.shape[1], fp8=False, bytes=2 * (q.nbytes + k.nbytes)
    )
    return BenchmarkCase(
        {name: build_implementation(attention) for name, attention in functions.items()},
        count_min_work=lambda implementation: [min_launch],
        check_result=check_first_queries,
    )


def get_op_cases(config: BenchmarkConfig) -> CaseFactories:
    """Return a factory for each pass of each op whose kernel can run on the device."""
    cases: CaseFactories = {}
    if not config.has_kernels:
        return cases
    for video_name, video in config.scale.videos.items():
        for op, gradients in list_op_passes():
            if get_unavailable_reason(config.device, op.capability) is None:
                direction = "backward" if gradients else "forward"
                name = f"op/{video_name}/{op.name}/{direction}"
                cases[name] = partial(_build_op_case, op, gradients, video.op_shape, config)
        cases[f"op/{video_name}/attention/forward"] = partial(_build_attention_case, video, config)
    return cases
