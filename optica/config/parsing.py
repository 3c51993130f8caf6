"""Build typed dataclasses from JSON, YAML and flags, with the same validation for all three.

This is not pydantic or msgspec because loading a model must need only torch and safetensors.
"""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from optica.config.fields import iterate_fields
from optica.errors import ConfigError

_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    NoneType: "null",
}


def apply_overrides[Config](
    config: Config, overrides: Mapping[str, Any], prefix: str = ""
) -> Config:
    """Return a copy of a dataclass with `overrides` converted to its field types and applied.

    Args:
        config: A dataclass instance.
        overrides: Values by field name. A nested dataclass takes a nested mapping.
        prefix: The dotted path of `config` in error messages, such as "optimizer.".

    Raises:
        ConfigError: A key is unknown, or a value has the wrong type or is out of range.
    """
    if not isinstance(overrides, Mapping):
        section_name = prefix.removesuffix(".") or "the file"
        raise ConfigError(f"{section_name} must map field names to values, not {overrides!r:.200}")
    type_hints = get_type_hints(type(config))
    values = {}
    for key, value in overrides.items():
        if key not in type_hints:
            raise ConfigError(f"unknown key {prefix}{key}: {_suggest_key(str(key), type(config))}")
        if dataclasses.is_dataclass(type_hints[key]):
            values[key] = apply_overrides(getattr(config, key), value, prefix=f"{prefix}{key}.")
            continue
        try:
            values[key] = _convert_value(value, type_hints[key])
        except (TypeError, ValueError):
            expected = format_type(type_hints[key])
            raise ConfigError(f"{prefix}{key} must be {expected}, not {value!r:.200}") from None
    return dataclasses.replace(config, **values)  # type: ignore[type-var]


def merge_dicts(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two nested mappings recursively. Where both have a value, `overrides` wins."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(base.get(key), Mapping) and isinstance(value, Mapping):
            merged[key] = merge_dicts(base[key], value)
        else:
            merged[key] = value
    return merged


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_dict(value, prefix=f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unflatten_dict(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a mapping with dotted keys to nested dicts."""
    nested: dict[str, Any] = {}
    for name, value in values.items():
        *section_names, key = name.split(".")
        section = nested
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[key] = value
    return nested


def format_type(type_hint: Any) -> str:
    """Describe the values that a type accepts, such as "an integer or null"."""
    origin = get_origin(type_hint)
    type_arguments = get_args(type_hint)
    if origin is Literal:
        return " or ".join(type_arguments)
    if origin in (Union, UnionType):
        return " or ".join(map(format_type, type_arguments))
    if origin is tuple:
        element_type = type_arguments[0]
        plural_names = {int: "integers", float: "numbers", str: "strings"}
        elements = plural_names.get(element_type) or f"values, each {format_type(element_type)}"
        if type_arguments[-1] is ...:
            return f"a list of {elements}"
        return f"a list of {len(type_arguments)} {elements}"
    return _TYPE_NAMES.get(type_hint, "a mapping")


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `name` is probably a misspelling of, or None."""
    matches = difflib.get_close_matches(name, list(candidates), n=1)
    return matches[0] if matches else None


def _suggest_key(key: str, config_class: Any) -> str:
    """Match `key` against the field names, the nested field names and the standard flags."""
    field_names = [field.name for field in dataclasses.fields(config_class)]
    key_by_spelling = {name: name for name in field_names}
    for spec in iterate_fields(config_class):
        key_by_spelling.setdefault(spec.name.rpartition(".")[2], spec.name)
        for flag in spec.flags:
            key_by_spelling.setdefault(flag.removeprefix("--").replace("-", "_"), spec.name)
    spelling = find_closest_name(key.rpartition(".")[2], key_by_spelling)
    if spelling is None:
        return f"the keys are {', '.join(field_names)}"
    section_name, separator, nested_key = key_by_spelling[spelling].partition(".")
    if separator:
        return f"did you mean {nested_key}, nested under {section_name}?"
    return f"did you mean {section_name}?"


def _convert_value(value: Any, type_hint: Any) -> Any:
    """Return `value` as `type_hint`, or raise TypeError or ValueError."""
    origin = get_origin(type_hint)
    type_arguments = get_args(type_hint)
    if origin in (Union, UnionType):
        for member_type in type_arguments:
            with suppress(TypeError, ValueError):
                return _convert_value(value, member_type)
    if origin is Literal and value in type_arguments:
        return value
    if origin is tuple and isinstance(value, list | tuple):
        element_types = type_arguments
        if type_arguments[-1] is ...:
            element_types = (type_arguments[0],) * len(value)
        return tuple(
            _convert_value(element, element_type)
            for element, element_type in zip(value, element_types, strict=True)
        )
    # YAML 1.1 reads 1e-4 as a string.
    if type_hint is float and type(value) in (int, float, str):
        number = float(str(value))  # an int too large for a float becomes infinite
        if math.isfinite(number):
            return number
    if type_hint is not float and type(value) is type_hint:
        return value
    raise TypeError
