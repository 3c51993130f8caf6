"""The state that a forward pass carries through the blocks, besides the activations."""

from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

from optica.model.embeddings import EmbeddedPrompts
from optica.model.history import History
from optica.model.layout import PassLayout
from optica.model.shared_constants import SharedConstant, copy_tensors, list_parameters
from optica.ops.backend import is_plain_backend


class ForwardMode(Enum):
    """The order of the arithmetic in a pass. All modes compute the same function.

    Select the mode once per video: `BASELINE` stores the temporal conv's state in another format.
    """

    BASELINE = auto()  # no optimizations, for OPTICA_BACKEND=plain: see baseline.py
    TRAIN = auto()  # caches nothing, since the weights change at every step
    INFERENCE = auto()  # with constant folding: see inference.py
    INFERENCE_FP8 = auto()  # with constant folding, and the blocks' GEMMs in FP8

    @classmethod
    def for_training(cls) -> "ForwardMode":
        """Return the mode of a teacher-forced pass on the current backend."""
        return cls.BASELINE if is_plain_backend() else cls.TRAIN

    @classmethod
    def for_inference(cls, fp8: bool = False) -> "ForwardMode":
        """Return the mode of a streaming pass on the current backend. `plain` ignores `fp8`."""
        if is_plain_backend():
            return cls.BASELINE
        return cls.INFERENCE_FP8 if fp8 else cls.INFERENCE


class LayerModifications(NamedTuple):
    """The layers of a transformer that are wrapped, hooked or replaced.

    Attributes:
        layers: The modified layers and their ancestors, excluding the blocks themselves. A compiled
            block then sees an empty set, and torch.compile shares its graph with the other blocks.
        affects_first_block: Whether the first block or the timestep embedding is modified.
        affects_model: Whether any module is modified.
    """

    layers: frozenset[nn.Module]
    affects_first_block: bool
    affects_model: bool


class FoldedConstants:
    """A cache of the tensors that inference precomputes from the weights and the prompts.

    Args:
        model: The transformer. If its weights are offloaded, the constants that are folded from
            them come from its `shared_constants`.
    """

    def __init__(self, model: Any = None) -> None:
        self.prompts: tuple[EmbeddedPrompts, ...] = ()  # those whose constants are up to date
        self._model = model
        self._values: dict[tuple[Any, ...], Any] = {}
        self._shared: dict[tuple[Any, ...], SharedConstant] = {}

    @property
    def constant_count(self) -> int:
        """The number of constants that have been computed."""
        return len(self._values)

    def get_or_compute[Value](self, compute: Callable[..., Value], *arguments: Hashable) -> Value:
        """Return `compute(*arguments)`, which is evaluated only at its first use.

        `compute` must return a new tensor or a tuple of them, since `refresh` overwrites them. It
        gets a copy on the device of each offloaded layer in `arguments`, unless they also have
        prompts: a prompt's constants must not read an offloaded weight.
        """
        key = (compute, *arguments)
        if key in self._values:
            return self._values[key]
        if self._is_shared(arguments):
            cache = self._model.shared_constants
            self._shared[key] = cache.get_or_compute(compute, arguments, self._model.device)
            self._values[key] = self._shared[key].value
        else:
            self._values[key] = compute(*arguments)
        return self._values[key]

    def refresh(self, *prompts: EmbeddedPrompts) -> None:
        """Recompute the constants of the weights and of `prompts`, and any stale shared ones.

        The update is in place, because captured CUDA graphs hold the tensors' addresses.
        """
        self.prompts = prompts
        for key, value in self._values.items():
            compute, *arguments = key
            if key in self._shared:
                self._shared[key].refresh()
            elif not any(isinstance(x, EmbeddedPrompts) and x not in prompts for x in arguments):
                copy_tensors(value, compute(*arguments))

    def clear(self) -> None:
        """Discard every constant, after a change to the model's layers."""
        self._values.clear()
        self._shared.clear()

    def _is_shared(self, arguments: tuple[Hashable, ...]) -> bool:
        if self._model is None or self._model.shared_constants is None:
            return False
        has_prompts = any(isinstance(x, EmbeddedPrompts) for x in arguments)
        return not has_prompts and any(x.is_cpu for x in list_parameters(arguments))


class ForwardContext:
    """One block's view of a forward pass. Only `history` differs between the blocks.

    This is not a dataclass or a tuple, because FSDP and activation checkpointing would traverse
    one in search of tensors at every call.

    Attributes:
        is_inference: Whether `mode` uses constant folding.
    """

    def __init__(
        self,
        layout: PassLayout,
        history: History,
        *,
        mode: ForwardMode,
        constants: FoldedConstants,
        modifications: LayerModifications,
    ) -> None:
        self.layout = layout
        self.history = history
        self.mode = mode
        self.constants = constants
        self.modifications = modifications
        self.is_inference = mode in (ForwardMode.INFERENCE, ForwardMode.INFERENCE_FP8)

    def is_modified(self, *layers: nn.Module) -> bool:
        """Return whether any of `layers` is wrapped, hooked or replaced, and so is not folded."""
        modified_layers = self.modifications.layers
        return bool(modified_layers) and any(layer in modified_layers for layer in layers)

    def can_optimize(self, layer: nn.Module) -> bool:
        """Return whether the pass may reorder the arithmetic of `layer`."""
        return self.mode is not ForwardMode.BASELINE and not self.is_modified(layer)
