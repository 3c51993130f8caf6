"""Parse a user's YAML in bounded time and memory, with numbers read as they are written."""

import re
from collections import Counter
from typing import Any, override

import yaml

from optica.errors import ConfigError

MAX_YAML_BYTES = 2**19
MAX_DEPTH = 16
MAX_EXPANDED_CHARACTERS = 2**20  # with every alias replaced by its anchor's value

_TAG_PREFIX = "tag:yaml.org,2002:"
_INTEGER_PATTERN = re.compile(r"[-+]?[0-9][0-9_]*$")


class _RestrictedYamlLoader(yaml.SafeLoader):
    """A loader without YAML 1.1's octal numbers, base-60 numbers, dates and repeated keys."""

    @override
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:  # it is a collection, or is quoted
            return tag
        if _INTEGER_PATTERN.match(value):
            return _TAG_PREFIX + "int"
        if ":" in value or tag == _TAG_PREFIX + "timestamp":
            return _TAG_PREFIX + "str"
        return tag

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if _INTEGER_PATTERN.match(node.value):
            return int(node.value.replace("_", ""), 10)
        return self.construct_yaml_int(node)

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        key_counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in key_counts.items():
            if count != 1:
                raise ConfigError(f"duplicate key {key}")
        return super().construct_mapping(node, deep)


_RestrictedYamlLoader.add_constructor(_TAG_PREFIX + "int", _RestrictedYamlLoader.construct_integer)


def parse_yaml(document: str | bytes) -> Any:
    """Return the value of one YAML document.

    Raises:
        ConfigError: The document is invalid, or exceeds one of this module's limits.
    """
    if len(document) > MAX_YAML_BYTES:
        raise ConfigError(f"the document is larger than the limit of {MAX_YAML_BYTES:,} bytes")
    try:
        _check_document_limits(document)
        return yaml.load(document, _RestrictedYamlLoader)
    # PyYAML raises the built-in errors for a value that contradicts its tag, as in `!!int x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise ConfigError(str(error)) from None


def _check_document_limits(document: str | bytes) -> None:
    """Check the depth and the expanded size from the parser's events, before building anything."""
    expanded_size = 0
    anchor_sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # (anchor, `expanded_size` at its start)
    for event in yaml.parse(document, _RestrictedYamlLoader):
        assert event.start_mark is not None
        location = f"line {event.start_mark.line + 1}"
        if isinstance(event, yaml.ScalarEvent):
            expanded_size += len(event.value) + 1
            if event.anchor:
                anchor_sizes[event.anchor] = len(event.value) + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, expanded_size))
            expanded_size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_size = open_collections.pop()
            if anchor:
                anchor_sizes[anchor] = expanded_size - start_size
        elif isinstance(event, yaml.AliasEvent):
            if any((anchor for anchor, _ in open_collections)):
                raise ConfigError(
                    f"{location}: the alias *{event.anchor} is inside an anchor, and the limit "
                    "is one level of aliases"
                )
            expanded_size += anchor_sizes.get(str(event.anchor), 0)
        if len(open_collections) > MAX_DEPTH:
            raise ConfigError(
                f"{location}: values are nested deeper than the limit of {MAX_DEPTH} levels"
            )
        if expanded_size > MAX_EXPANDED_CHARACTERS:
            raise ConfigError(
                f"{location}: aliases expand the document past the limit of "
                f"{MAX_EXPANDED_CHARACTERS:,} characters"
            )
