"""Each way to modify a layer. All have the effect of `scale_parameters`, which is the oracle."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from tests.utils.common import convert_latents_to_float64, create_random_inputs, create_random_model


def create_float64_case():
    """Return a model and inputs that use all constant folding: prompts of 18, 15 and 1 tokens."""
    torch.manual_seed(0)
    model = create_random_model(chunk_size=1, residual_head=True, attention_bias=True).double()
    inputs = create_random_inputs(model.config, position_count=3, text_length=18)
    return model, convert_latents_to_float64(inputs)


def list_weighted_layers(model):
    """Return the name of each layer that has a `weight` parameter."""
    layers = model.named_modules()
    return [name for name, layer in layers if "weight" in dict(layer.named_parameters())]


def get_gain(layer, parameter=None):
    """Return the gain of each output channel, shaped for the output or for `parameter`.

    A uniform gain on a query or a key would cancel in the norm that follows it.
    """
    if layer.weight.ndim > 2:
        return 1.5
    gain = torch.linspace(0.5, 2, len(layer.weight), dtype=layer.weight.dtype)
    return gain[:, None] if parameter is not None and parameter.ndim == 2 else gain


@torch.no_grad()
def scale_parameters(model, name):
    """Multiply the parameters of the layer `name` by its gain, in place."""
    layer = model.get_submodule(name)
    for parameter in layer.parameters():
        parameter.mul_(get_gain(layer, parameter))


class PassthroughWrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class ScalingWrapper(nn.Module):
    """A wrapper that has no `weight` attribute."""

    def __init__(self, inner, gain):
        super().__init__()
        self.inner = inner
        self.gain = gain

    def forward(self, *args):
        return self.inner(*args) * self.gain


def add_wrapper(model, name):
    layer = model.get_submodule(name)
    model.set_submodule(name, ScalingWrapper(layer, get_gain(layer)))


def add_forward_hook(model, name):
    layer = model.get_submodule(name)
    return layer.register_forward_hook(lambda layer, _, output: output * get_gain(layer))


def add_pre_hook(model, name):
    """Compute the parameters before each call, as torch's pruning does."""
    layer = model.get_submodule(name)
    originals = {key: value.detach().clone() for key, value in layer.named_parameters()}

    def set_parameters(layer, _):
        for key, value in originals.items():
            getattr(layer, key).data = value * get_gain(layer, value)

    layer.register_forward_pre_hook(set_parameters)


def replace_forward(model, name):
    layer = model.get_submodule(name)
    original_forward = layer.forward
    layer.forward = lambda x: original_forward(x) * get_gain(layer)


def replace_class(model, name):
    layer = model.get_submodule(name)

    class ScalingSubclass(type(layer)):
        def forward(self, x):
            return super().forward(x) * get_gain(self)

    layer.__class__ = ScalingSubclass


def add_parametrization(model, name):
    layer = model.get_submodule(name)
    for key, value in list(layer.named_parameters()):
        scaling = ScalingWrapper(nn.Identity(), get_gain(layer, value))
        parametrize.register_parametrization(layer, key, scaling)


MODIFIERS = [
    add_wrapper,
    add_forward_hook,
    add_pre_hook,
    replace_forward,
    replace_class,
    add_parametrization,
]
