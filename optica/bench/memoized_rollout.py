"""A rollout on meta tensors that traces a repeated pass or block once, and repeats its launches.

Tracing costs about 20 ms for each block, and a video runs up to 20,000 of them. The launches equal
those of a full trace. The peak memory may omit the few latents that a solver keeps between steps.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optica.generation.denoiser import Denoiser, DenoiserPool, DenoiserSpec
from optica.model.context import ForwardContext
from optica.profiling.cost_counter import CountedCost, KernelLaunch

# The first trace may also build tables of the chunk's layout. Every later call equals the second.
_TRACE_COUNT = 2


class MemoizingDenoiserPool(DenoiserPool):
    """A pool whose denoisers append to `cost`. It modifies their model, which is then unusable."""

    def __init__(self, cost: CountedCost) -> None:
        super().__init__()
        self._cost = cost

    @contextmanager
    def acquire(self, spec: DenoiserSpec) -> Iterator[Denoiser]:
        """Yield a new denoiser for `spec`."""
        yield _MemoizingDenoiser(spec, self._cost)


class _MemoizingDenoiser(Denoiser):
    def __init__(self, spec: DenoiserSpec, cost: CountedCost) -> None:
        super().__init__(spec)
        self._cost = cost
        self._traces: dict[Hashable, list[list[KernelLaunch]]] = defaultdict(list)
        self._output_shapes: dict[Hashable, torch.Size] = {}
        blocks: list[Any] = list(spec.model.transformer_blocks)
        # The first block has other inputs. A hook or a new `forward` would count as a modification.
        for block in blocks[1:]:
            block._apply_layers = partial(self._run_block, block._apply_layers, type(block.attn1))

    def predict(self, chunk: range, noisy: Tensor, sigma: float, **options: Any) -> Tensor:
        key = (chunk, *options.items())
        if self._repeat_trace(key):
            return noisy.new_empty(self._output_shapes[key])
        start = len(self._cost.launches)
        output = super().predict(chunk, noisy, sigma, **options)
        self._traces[key].append(self._cost.launches[start:])
        self._output_shapes[key] = output.shape
        return output

    def _run_block(
        self, apply_layers: Callable[..., Any], attention_type: type, *inputs: Any
    ) -> Any:
        x, update, _, prompts, context = inputs
        assert isinstance(context, ForwardContext)
        key = (attention_type, context.layout, prompts)
        if self._repeat_trace(key):
            return x, update  # the outputs have the inputs' shapes
        start = len(self._cost.launches)
        constant_count = context.constants.constant_count
        outputs = apply_layers(*inputs)
        if context.constants.constant_count == constant_count:  # each block folds its own
            self._traces[key].append(self._cost.launches[start:])
        return outputs

    def _repeat_trace(self, key: Hashable) -> bool:
        """Append the launches of `key` to the cost if they are known. Return whether they were."""
        traces = self._traces[key]
        if len(traces) < _TRACE_COUNT:
            return False
        self._cost.launches += traces[-1]
        return True
