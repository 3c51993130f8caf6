"""CUDA graph capture and replay, which remove the Python and launch overhead of a forward pass."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ReplayFunction = Callable[[], None]

# cuBLAS keeps a workspace for each stream, and graphs hold its address. So each capturer has
# exclusive use of a stream, which it returns here for reuse when it is garbage collected.
_free_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class GraphCapturer:
    """A capture stream and a memory pool. Its graphs together use the memory of the largest one."""

    def __init__(self, device: torch.device) -> None:
        free_streams = _free_streams[device]
        self.stream = free_streams.pop() if free_streams else torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        weakref.finalize(self, free_streams.append, self.stream)

    def capture[Result](self, function: Callable[[], Result]) -> tuple[ReplayFunction, Result]:
        """Capture the kernels that `function` launches, without running them.

        This avoids `torch.cuda.graph`, which first synchronizes with a device that is still busy
        with the previous step.

        Returns:
            A function that replays the graph, and the result that each replay overwrites.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream), _disable_gc():
            # Other threads, such as NCCL's watchdog, may use CUDA during the capture.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return graph.replay, function()
            finally:
                graph.capture_end()


def create_graph_capturer(device: torch.device) -> GraphCapturer | None:
    """Return a capturer, or None if CUDA graphs cannot be used on `device` now."""
    # Autocast frees its copies of the weights when it exits, and a graph would still read them.
    if device.type != "cuda" or torch.is_autocast_enabled("cuda"):
        return None
    return GraphCapturer(device)


class GraphedCallable:
    """One forward pass, which runs eagerly once, is captured at its second call, and is replayed.

    The eager call compiles and autotunes the kernels and computes the folded constants. After the
    capture, every tensor that the pass reads, apart from its inputs, must keep its address.

    Args:
        capturer: With None, every call runs eagerly.
    """

    def __init__(self, capturer: GraphCapturer | None) -> None:
        self._capturer = capturer
        self._is_warm = False
        self._graph: tuple[ReplayFunction, Tensor] | None = None
        self._static_inputs: list[Tensor] = []

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. Every call must pass an equivalent function and shapes."""
        if self._capturer is None or not self._is_warm:
            output = function(*inputs)
            self._is_warm = True
            return output
        if self._graph is None:
            self._static_inputs = [torch.empty_like(tensor) for tensor in inputs]
            self._graph = self._capturer.capture(lambda: function(*self._static_inputs))
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        replay, static_output = self._graph
        replay()
        return static_output.clone()  # any other graph in the pool may overwrite it


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection: destroying an old graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
