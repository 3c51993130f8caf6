"""FP8 training through torchao: the blocks' large GEMMs, in the forward and backward passes."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from optica.errors import ConfigError
from optica.model.transformer import OpticaTransformer
from optica.utils.modified_layers import has_original_forward

# Cross-attention's keys and values have few tokens, and the temporal conv has its own kernel.
_TARGET_SUFFIXES = (
    "attn1.to_q",
    "attn1.to_k",
    "attn1.to_v",
    "attn1.to_out.0",
    "attn2.to_q",
    "attn2.to_out.0",
    "ff.conv_inverted",
    "ff.conv_point",
)
_CHANNEL_MULTIPLE = 16
_MAX_COMPILED_SHAPES = 256

# (rows, in) input, (out, in) weight and optional (out,) bias to (rows, out), as in F.linear.
LinearFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Float8Linear(nn.Linear):
    """A Linear whose GEMMs run in FP8. `apply_float8` converts a layer to this class."""

    float8_linear: LinearFunction

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        output = self.float8_linear(x.flatten(0, -2), self.weight, self.bias)
        return output.unflatten(0, x.shape[:-1])


class Float8PointwiseConv2d(nn.Conv2d):
    """A 1x1 conv whose GEMMs run in FP8. `apply_float8` converts a layer to this class."""

    float8_linear: LinearFunction

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) to (N, out_channels, H, W)."""
        tokens = x.movedim(1, -1)
        output = self.float8_linear(tokens.flatten(0, -2), self.weight.flatten(1), self.bias)
        return output.unflatten(0, tokens.shape[:-1]).movedim(-1, 1)


def apply_float8(model: OpticaTransformer, device: torch.device) -> None:
    """Convert the blocks' large layers to `Float8Linear` and `Float8PointwiseConv2d`, in place.

    Scaling is row-wise, as in generation. A CPU emulates the rounding, and gains no speed.
    Each layer's class is swapped, as `fully_shard` does, so it keeps its parameters, state dict
    keys and hooks. A layer that is already wrapped or subclassed keeps its forward and precision.

    With LoRA, call this after `apply_lora`, since peft builds a conv's adapters from that conv's
    class. The base layers are then converted, and the adapters are not.
    """
    hidden_size = model.config.hidden_size
    feed_forward_size = model.config.feed_forward_size
    if hidden_size % _CHANNEL_MULTIPLE or feed_forward_size % _CHANNEL_MULTIPLE:
        raise ConfigError(
            f"fp8 needs hidden and feed-forward sizes that are multiples of {_CHANNEL_MULTIPLE}, "
            f"not {hidden_size} and {feed_forward_size}"
        )
    float8_linear = _create_float8_linear(device)
    for name, layer in model.named_modules():
        is_target = name.removesuffix(".base_layer").endswith(_TARGET_SUFFIXES)
        if is_target and has_original_forward(layer):
            is_conv = isinstance(layer, nn.Conv2d)
            layer.__class__ = Float8PointwiseConv2d if is_conv else Float8Linear
            layer.float8_linear = float8_linear


def compile_static_shapes(function: LinearFunction, backend: str = "inductor") -> LinearFunction:
    """Compile `function` for each input shape, raising Dynamo's limit only during its calls.

    Shapes must be static: a block that activation checkpointing recomputes has to run the same
    graph as in its first pass.
    """
    compiled = torch.compile(function, dynamic=False, backend=backend)
    return torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_SHAPES)(compiled)


def _create_float8_linear(device: torch.device) -> LinearFunction:
    """Return F.linear in FP8.

    torchao converts only Linears, and the largest layers here are convs. So one torchao layer is
    called functionally with each weight, and the model's parameters keep their stored shapes.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    is_gpu = device.type == "cuda"
    rowwise_config = Float8LinearConfig.from_recipe_name("rowwise")
    config = replace(rowwise_config, pad_inner_dim=True, emulate=not is_gpu)
    placeholder = nn.Linear(_CHANNEL_MULTIPLE, _CHANNEL_MULTIPLE, bias=False, device="meta")
    torchao_layer = convert_to_float8_training(placeholder, config=config)

    def float8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = torch.func.functional_call(torchao_layer, {"weight": weight.to(x.dtype)}, x)
        return output if bias is None else output + bias.to(output.dtype)

    # Without compilation, quantizing costs more time than the FP8 GEMM saves.
    return compile_static_shapes(float8_linear) if is_gpu else float8_linear
