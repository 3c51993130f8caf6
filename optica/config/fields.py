"""Config field descriptions, which `--help` and docs/reference/recipe-fields.md share."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, get_type_hints


class FieldSpec(NamedTuple):
    """One field of a config dataclass."""

    name: str  # dotted if the field is nested, such as optimizer.learning_rate
    type_hint: Any
    default: Any
    description: str
    flags: tuple[str, ...]  # the standard spellings of its command-line flag
    group: str | None  # its heading, for a top-level field of `Recipe`

    @property
    def all_flags(self) -> list[str]:
        """The standard spellings, and then the field's name as a flag, without duplicates."""
        name_flag = f"--{self.name.replace('_', '-')}"
        return list(dict.fromkeys([*self.flags, name_flag]))

    @property
    def is_section(self) -> bool:
        """Whether the field is itself a config dataclass."""
        return dataclasses.is_dataclass(self.type_hint)


def define_field[Value](
    default: Value, description: str, *, flags: tuple[str, ...] = (), group: str | None = None
) -> Value:
    """Declare a dataclass field with a description.

    Args:
        default: The default value, which must be immutable.
        description: Complete sentences, with code in backticks and no other Markdown.
        flags: Standard spellings, such as `--lr`, that are accepted in addition to the field name.
        group: The heading under which a top-level field is listed.
    """
    metadata = {"description": description, "flags": flags, "group": group}
    return dataclasses.field(default=default, metadata=metadata)


def iterate_fields(config_class: Any, prefix: str = "") -> Iterator[FieldSpec]:
    """Yield the fields of a dataclass in order, each nested dataclass followed by its fields."""
    type_hints = get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        spec = FieldSpec(
            name=prefix + field.name,
            type_hint=type_hints[field.name],
            default=field.default,
            description=field.metadata.get("description", ""),
            flags=field.metadata.get("flags", ()),
            group=field.metadata.get("group"),
        )
        yield spec
        if spec.is_section:
            yield from iterate_fields(spec.type_hint, prefix=f"{spec.name}.")
