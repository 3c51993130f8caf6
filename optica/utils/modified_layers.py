"""Detection of layers that were wrapped, hooked, replaced or reconfigured after construction.

An optimized path may read a layer's weights instead of calling the layer only if calling it would
run nothing but its original forward.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint

from optica.errors import ConfigError, format_names

# Read at import, so that a class that is patched before a model is built counts as modified.
_ORIGINAL_FORWARDS: dict[type, Callable[..., Any]] = {
    layer_type: layer_type.forward for layer_type in (nn.Linear, nn.Conv2d, nn.Conv3d)
}
_FSDP_PACKAGE = "torch.distributed.fsdp"  # only gathers the weights of the module that it wraps
_MODULE_TRACKER_PACKAGE = "torch.utils.module_tracker"  # FlopCounterMode's read-only global hooks
_RUNTIME_FLAGS = ("training", "activation_checkpointing")  # a change to these is no modification
_MAX_LISTED_LAYERS = 5


class LayerSpec(NamedTuple):
    """A module as it was built, without its weights."""

    layer_type: type[nn.Module]
    forward: Callable[..., Any] | None  # recorded only for a module with no children
    settings: dict[str, Any]  # such as a conv's padding_mode
    parameter_names: set[str]
    children: dict[str, "LayerSpec"]


def record_spec(module: nn.Module) -> LayerSpec:
    """Record `module` and its descendants, for later comparison."""
    layer_type = type(module)
    children = {name: record_spec(child) for name, child in module.named_children()}
    forward = None if children else _ORIGINAL_FORWARDS.get(layer_type, layer_type.forward)
    settings = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | tuple)
        and name not in _RUNTIME_FLAGS
        and not name.startswith("_")
    }
    parameter_names = {name for name, _ in module.named_parameters(recurse=False)}
    return LayerSpec(layer_type, forward, settings, parameter_names, children)


def find_modified_layers(module: nn.Module, spec: LayerSpec) -> frozenset[nn.Module]:
    """Return each module that differs from `spec` or has a hook, and all of its ancestors.

    A global hook applies to every module, so it marks all of them.
    """
    if has_global_hooks():
        return frozenset(module.modules())
    modified: dict[nn.Module, bool] = {}
    _collect_modified(module, spec, modified)
    return frozenset(modified)


def check_unmodified(module: nn.Module, spec: LayerSpec, action: str, hint: str = "") -> None:
    """Raise a ConfigError that names the modified layers, whose changes `action` would ignore.

    Args:
        action: A verb phrase that completes "cannot ...".
        hint: A sentence to append to the message.
    """
    modified: dict[nn.Module, bool] = {}
    if not _collect_modified(module, spec, modified):
        return
    names: list[str] = []
    for name, layer in module.named_modules():
        is_inside_listed_layer = bool(names) and name.startswith(f"{names[-1]}.")
        if modified.get(layer) and not is_inside_listed_layer:
            names.append(name or type(layer).__name__)
    raise ConfigError(
        f"cannot {action}: these layers are wrapped, hooked or replaced, and the result would "
        f"omit that: {format_names(names, _MAX_LISTED_LAYERS)}. Merge adapters and "
        f"parametrizations into the weights, and remove hooks. {hint}".strip()
    )


def has_original_forward(layer: nn.Module) -> bool:
    """Return whether `layer` is exactly a torch Linear or conv, with torch's forward."""
    forward = _ORIGINAL_FORWARDS.get(type(layer))
    return type(layer).forward is forward and not _has_replaced_forward(layer)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has hooks of its own, other than those of FSDP on a container."""
    hooks = (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    )
    return any(not (module._modules and _is_defined_in(hook, _FSDP_PACKAGE)) for hook in hooks)


def has_global_hooks() -> bool:
    """Return whether a hook applies to every module, other than those of `FlopCounterMode`."""
    hooks = (
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_backward_pre_hooks.values(),
        *torch_module._global_backward_hooks.values(),
    )
    return any(not _is_defined_in(hook, _MODULE_TRACKER_PACKAGE) for hook in hooks)


def _collect_modified(module: nn.Module, spec: LayerSpec, modified: dict[nn.Module, bool]) -> bool:
    """Map modified modules to True and their other ancestors to False. Return whether any is."""
    is_wrapper = not isinstance(module, spec.layer_type)
    is_modified = is_wrapper or _differs_from_spec(module, spec)
    has_modified_child = False
    for name, child in module._modules.items():
        if child is None:
            continue
        # The original module is somewhere inside its wrapper, and may itself be unmodified.
        child_spec = spec if is_wrapper else spec.children.get(name)
        if child_spec is None:
            modified.update(dict.fromkeys(child.modules(), True))
        elif _collect_modified(child, child_spec, modified):
            has_modified_child = True
    if is_modified or has_modified_child:
        modified[module] = is_modified
    return is_modified or has_modified_child


def _differs_from_spec(module: nn.Module, spec: LayerSpec) -> bool:
    """Return whether `module` itself, excluding its children, differs from `spec` or has a hook.

    This runs for every layer before every pass, so each check has a cheap common case.
    """
    layer_type = type(module)
    attributes = vars(module)
    if layer_type is not spec.layer_type and not _is_defined_in(layer_type, _FSDP_PACKAGE):
        return True
    if spec.forward is not None and layer_type.forward is not spec.forward:
        return True
    if "forward" in attributes and _has_replaced_forward(module):
        return True
    if (
        attributes["_forward_pre_hooks"]
        or attributes["_forward_hooks"]
        or attributes["_backward_pre_hooks"]
        or attributes["_backward_hooks"]
    ) and has_hooks(module):
        return True
    if attributes["_modules"].keys() != spec.children.keys():
        return True
    parameter_names = set()
    for name, parameter in attributes["_parameters"].items():
        if parameter is not None:
            if type(parameter) is not nn.Parameter and _is_tensor_subclass(parameter):
                return True
            parameter_names.add(name)
    return (
        parameter_names != spec.parameter_names or not spec.settings.items() <= attributes.items()
    )


def _has_replaced_forward(module: nn.Module) -> bool:
    """Return whether `forward` is replaced, other than by itself or by a checkpointed call."""
    forward: Any = module.forward
    while isinstance(forward, functools.partial) and forward.func is checkpoint:
        forward = forward.args[0]
    return forward != type(module).forward.__get__(module)


def _is_tensor_subclass(parameter: Tensor) -> bool:
    """Return whether `parameter` has custom semantics, as a quantized weight does.

    A DTensor does not count, since FSDP replaces it with a plain tensor before its use.
    """
    return type(parameter) is not Tensor and type(parameter).__name__ != "DTensor"


def _is_defined_in(value: object, package: str) -> bool:
    return str(getattr(value, "__module__", "")).startswith(package)
