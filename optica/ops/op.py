"""The `Op` class, which dispatches to a reference or a kernel, and torch.library registration."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from optica.errors import InputError, KernelError
from optica.ops import autotune, launch
from optica.ops.backend import get_backend, should_use_kernels
from optica.ops.checks import check_kernel
from optica.ops.nested import list_tensors, needs_gradients
from optica.ops.precision import disable_autocast
from optica.ops.sample_inputs import OpShape, SampleInputFactory
from optica.ops.tracing import assume_constant_result

# The body of each torch op, by its qualified name. The cost counter runs them on meta tensors.
TORCH_OP_BODIES: dict[str, Callable[..., Any]] = {}
# Small enough that the reference runs on the CPU, so the check does not rely on GPU libraries.
_FIRST_USE_SHAPE = OpShape(head_dim=32)

log = logging.getLogger(__name__)


@functools.cache
def log_fallback_once(reason: str) -> None:
    """Warn, once for each `reason`, that an op runs its reference instead of its kernel."""
    log.warning("running on the slower reference: %s", reason)


_log_fallback_untraced = assume_constant_result(log_fallback_once)
_get_unavailable_reason_untraced = assume_constant_result(launch.get_unavailable_reason)


@dataclass(eq=False, kw_only=True)
class Op[**P, Result]:
    """An op with two implementations. Call it with positional arguments, the activation first.

    Attributes:
        name: The name in messages and benchmark cases.
        reference: The PyTorch implementation, which is the specification and the CPU path.
        kernel: The fused implementation, with the same signature.
        check_shapes: Raises InputError for a misshapen argument, before either of them runs.
        get_requirements: Maps a description of each requirement of the kernel to whether a call's
            arguments meet it.
        build_sample_inputs: Builds random arguments, for checks and benchmarks.
        get_specialization: Returns the `OpShape` fields that select the same compiled kernel as a
            call's arguments do. Each specialization is checked on its first use.
        differentiable: Whether the kernel has a backward pass.
        variants: The names of the kernel's tiles, among which `optica.ops.autotune` chooses.
        capability: The minimum CUDA compute capability of the kernel.
    """

    name: str
    reference: Callable[P, Result]
    kernel: Callable[P, Result]
    check_shapes: Callable[P, None]
    get_requirements: Callable[..., dict[str, bool]]
    build_sample_inputs: Callable[[SampleInputFactory], tuple[Any, ...]]
    get_specialization: Callable[..., dict[str, Any]] = lambda *args: {}
    differentiable: bool = True
    variants: tuple[str, ...] = ()
    capability: tuple[int, int] = launch.AMPERE
    _checked_uses: set[tuple[object, ...]] = field(default_factory=set, init=False)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result:
        assert not kwargs, "ops take positional arguments"
        try:
            self.check_shapes(*args, **kwargs)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        x = list_tensors(args[0])[0]
        if should_use_kernels(x):
            reason = self.get_unsupported_reason(x.device, args)
            if reason is None:
                self._check_first_use(x.device, args)
                return self.kernel(*args, **kwargs)
            if get_backend() == "kernels":
                raise KernelError(
                    f"{self.name} cannot run its kernel on an input of shape {tuple(x.shape)}: "
                    f"{reason}"
                )
            _log_fallback_untraced(reason)
        with disable_autocast(x.device):  # a reference sets the precision of each step itself
            return self.reference(*args, **kwargs)

    def get_unsupported_reason(self, device: torch.device, args: tuple[Any, ...]) -> str | None:
        """Return why the kernel cannot run on `device` with `args`, or None if it can."""
        if reason := _get_unavailable_reason_untraced(device, self.capability):
            return reason
        if not self.differentiable and needs_gradients(args):
            return f"the {self.name} kernel has no backward pass, and an input requires gradients"
        if args[0].dtype != torch.bfloat16:
            return f"the kernels take bfloat16, not {args[0].dtype}"
        for requirement, is_met in self.get_requirements(*args).items():
            if not is_met:
                return f"the {self.name} kernel needs {requirement}"
        return None

    def _check_first_use(self, device: torch.device, args: tuple[Any, ...]) -> None:
        """Check the kernel against the reference, once per device and specialization."""
        if torch.compiler.is_compiling() or device.type == "meta":
            return
        specialization = self.get_specialization(*args)
        gradients = needs_gradients(args)
        use_key = (device, gradients, *specialization.values())
        if use_key in self._checked_uses:
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return  # the check copies its result to the host, which graph capture forbids
        shape = replace(_FIRST_USE_SHAPE, **specialization)
        default_variant = self.variants[0] if self.variants else None
        try:
            with autotune.isolate_from_autograd(), autotune.force_variant(default_variant):
                sample_args = make_sample_inputs(self, shape, training=gradients)
                check_kernel(self, sample_args, device)
                if gradients:
                    check_kernel(self, sample_args, device, gradients=True)
        except KernelError as error:
            raise KernelError(
                f"the {self.name} kernel failed its check on {device}: {error}. Please report this "
                "with the output of `optica doctor`. OPTICA_BACKEND=reference runs without the "
                "kernels"
            ) from error
        self._checked_uses.add(use_key)


def make_sample_inputs(
    op: Op[..., Any],
    shape: OpShape,
    device: torch.device | str = "cpu",
    seed: int = 0,
    training: bool = False,
) -> tuple[Any, ...]:
    """Build random arguments for `op`.

    Activations and weights are bfloat16. Linear attention states and modulation are float32. With
    `training`, the arguments are those of a training pass, which has no KV cache, for example.
    """
    return op.build_sample_inputs(SampleInputFactory(shape, torch.device(device), seed, training))


def register_torch_op(
    name: str, fake: Callable[..., Any], mutates_args: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers a function as `torch.ops.optica.<name>`.

    Args:
        name: The name of the torch op.
        fake: A function that takes the op's arguments and returns uninitialized outputs.
        mutates_args: The names of the arguments that the op writes to.
    """

    def register_body(body: Callable[..., Any]) -> Any:
        TORCH_OP_BODIES[f"optica::{name}"] = body
        torch_op = torch.library.custom_op(f"optica::{name}", body, mutates_args=mutates_args)
        torch_op.register_fake(fake)
        return torch_op

    return register_body


def make_fake_like_inputs(output_count: int) -> Callable[..., Any]:
    """Return the `fake` of a torch op whose outputs are like its first `output_count` inputs."""

    def allocate_outputs(*args: Any) -> Any:
        outputs = tuple(tensor.new_empty(tensor.shape) for tensor in args[:output_count])
        return outputs if output_count > 1 else outputs[0]

    return allocate_outputs


def register_backward(
    torch_op: Any,
    backward: Callable[..., Sequence[Tensor | None]],
    select_saved: Callable[[Any, Any], Sequence[Any]] = lambda inputs, output: inputs,
) -> None:
    """Make a torch op differentiable.

    Args:
        torch_op: A result of `register_torch_op`.
        backward: Takes the saved values, then the gradients of the outputs. Returns the gradients
            of the op's leading inputs. The remaining inputs get None.
        select_saved: Takes the op's inputs and its output, and returns the values to save.
    """

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        saved = select_saved(inputs, output)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
        ctx.non_tensors = [None if isinstance(value, Tensor) else value for value in saved]
        ctx.input_count = len(inputs)

    def run_backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = (
            non_tensor if tensor is None else tensor
            for tensor, non_tensor in zip(ctx.saved_tensors, ctx.non_tensors, strict=True)
        )
        gradients = backward(*saved, *grad_outputs)
        padding = [None] * (ctx.input_count - len(gradients))
        return (*gradients, *padding)

    torch_op.register_autograd(run_backward, setup_context=setup_context)
