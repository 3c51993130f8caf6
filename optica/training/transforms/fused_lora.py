"""peft's LoRA layers, with a forward that makes three fewer passes over the activations."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from optica.utils.modified_layers import has_global_hooks, has_hooks, has_original_forward

_ADAPTER_NAME = "default"


class FusedLoraLinear(lora.Linear):
    """A LoRA Linear that adds the adapter's output to the base layer's within one GEMM."""

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features), as peft's layer does."""
        if not _is_fusable(self):
            return super().forward(x)
        return _compute_fused_output(self, x, channel_dim=-1)


class FusedLoraConv2d(lora.Conv2d):
    """The equivalent of `FusedLoraLinear` for a 1x1 conv."""

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) to (N, out_channels, H, W), as peft's layer does."""
        if not _is_fusable(self):
            return super().forward(x)
        return _compute_fused_output(self, x, channel_dim=1)


def fuse_lora_layers(model: nn.Module) -> None:
    """Swap the class of each of peft's Linear and 1x1 conv layers for its fused subclass."""
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = FusedLoraLinear
        elif type(layer) is lora.Conv2d:
            layer.__class__ = FusedLoraConv2d


def _compute_fused_output(layer: Any, x: Tensor, channel_dim: int) -> Tensor:
    base_layer = layer.base_layer
    tokens = x.movedim(channel_dim, -1)
    rows = tokens.flatten(0, -2)
    if _is_unmodified(base_layer):
        base_output = F.linear(rows, base_layer.weight.flatten(1), base_layer.bias)
    else:
        base_output = base_layer(x).movedim(channel_dim, -1).flatten(0, -2)
    lora_a = layer.lora_A[_ADAPTER_NAME].weight.flatten(1)
    lora_b = layer.lora_B[_ADAPTER_NAME].weight.flatten(1)
    output = torch.addmm(base_output, rows @ lora_a.T, lora_b.T, alpha=layer.scaling[_ADAPTER_NAME])
    return output.unflatten(0, tokens.shape[:-1]).movedim(-1, channel_dim)


def _is_fusable(layer: Any) -> bool:
    """Return whether the adapter from `apply_lora` is the only active one, and is unmodified."""
    if layer.disable_adapters or layer.merged or layer.active_adapters != [_ADAPTER_NAME]:
        return False
    if _ADAPTER_NAME not in layer.lora_A:  # it was deleted
        return False
    dropout = layer.lora_dropout[_ADAPTER_NAME]
    return (
        type(dropout) is nn.Identity
        and not has_hooks(dropout)
        and _is_unmodified(layer.lora_A[_ADAPTER_NAME])
        and _is_unmodified(layer.lora_B[_ADAPTER_NAME])
    )


def _is_unmodified(layer: nn.Module) -> bool:
    return has_original_forward(layer) and not has_hooks(layer) and not has_global_hooks()
