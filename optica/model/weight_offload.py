"""Weight offloading: the weights that an FP8 pass reads only to quantize them stay in host memory.

Each `model` is an `OpticaTransformer`. It is offloaded if `model.shared_constants` is not None.
"""

import logging
import re
from typing import Any

import torch
from torch import nn

from optica.model.context import ForwardMode, LayerModifications
from optica.model.shared_constants import SharedConstantCache

# Cross attention's other weights stay on the device, because every prompt is folded with them.
_OFFLOADED_WEIGHT_NAME = re.compile(
    r"transformer_blocks\.\d+\."
    r"(attn1\.to_(q|k|v|out\.0)|attn2\.to_q|ff\.conv_(inverted|point|temp))\.weight"
)

log = logging.getLogger(__name__)


def is_offloaded_weight(name: str) -> bool:
    """Return whether offloading moves the parameter with the state dict key `name` to the host."""
    return _OFFLOADED_WEIGHT_NAME.fullmatch(name) is not None


def offload_block_weights(model: Any) -> None:
    """Move the weights of the blocks' FP8 layers to host memory, except those of modified layers.

    Their FP8 copies are then shared by all videos, and recomputed only when the weights change.
    A model on the meta device gets uninitialized host tensors, so that its memory can be counted.
    """
    modified_layers = model.find_modifications().layers
    for name, weight in list(model.named_parameters()):
        if not is_offloaded_weight(name):
            continue
        layer = model.get_submodule(name.removesuffix(".weight"))
        if layer in modified_layers:
            continue
        with _match_inference_mode(layer):
            if weight.is_meta:
                host_weight = torch.empty_like(weight, device="cpu")
                layer.weight = nn.Parameter(host_weight, weight.requires_grad)
            else:
                weight.data = weight.data.cpu()
    if model.shared_constants is None:
        model.shared_constants = SharedConstantCache()


def restore_required_weights(
    model: Any, mode: ForwardMode, modifications: LayerModifications
) -> None:
    """Move the offloaded weights that a pass in `mode` reads back to the device, where they stay.

    In FP8 those are the weights of the modified layers, which are called. That includes all of an
    attention or feed-forward layer that contains one, since a wrapper may call any part of it.
    """
    cache = model.shared_constants
    if cache is None:
        return
    if mode is ForwardMode.INFERENCE_FP8:
        for layer in modifications.layers:
            with _match_inference_mode(layer):
                layer.to(model.device)
        cache.discard_unused(model)
        return
    if model.device.type != "cpu":
        log.warning(
            "offload_weights applies only to FP8 generation: moving the weights back to %s",
            model.device,
        )
    cache.clear()
    with _match_inference_mode(model):
        model.to(model.device)
    model.shared_constants = None


def release_shared_constants(model: Any) -> None:
    """Free an offloaded model's FP8 weights. The next video quantizes them again."""
    if model.shared_constants is not None:
        model.shared_constants.clear()


def _match_inference_mode(layer: nn.Module) -> torch.inference_mode:
    """Return a context in which moving the parameters of `layer` preserves `is_inference()`.

    A parameter that became an inference tensor could not be trained. One that ceased to be would
    have no version counter, and most ops on it would raise.
    """
    return torch.inference_mode(any(parameter.is_inference() for parameter in layer.parameters()))
