"""Conversion of a table cell or a sidecar's text into captions."""

import ast
import json
import re
import unicodedata
from typing import NamedTuple

from optica.config.encoding import MAX_PROMPT_CHARACTERS
from optica.data.captions.text_input import validate_no_nul
from optica.errors import DataError

MAX_LIST_ITEM_COUNT = 10_000

# What pandas, databases, scripts and spreadsheets write in place of a missing value.
_PLACEHOLDER = re.compile(
    r"(?i:-?nan|none|null|undefined|na|n/a|<na>)|\\N|#N/A|#[A-Z0-9/_]+[!?]|Err:\d{3}"
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_BRACKET_PAIRS = ("[]", "()", "{}")
_QUOTE = "['\"\u2018\u2019\u201c\u201d]"  # a word processor replaces straight quotes
_LIST_START = re.compile(rf"\[\s*(?:{_QUOTE}|np\.str_\()")
_ITEM_BOUNDARY = re.compile(rf"{_QUOTE},\s*{_QUOTE}")
_LIST_ITEM = re.compile(
    r"""
    \s*+(?:
        (?P<numpy>np\.str_\()?
        (?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
        (?(numpy)\))
        |None|null|nan|NaN
    )(?:\s*+(?P<comma>,)\s*+|\s++|\Z)
    """,
    re.VERBOSE,
)
_PYTHON_STRING = re.compile(r"""(?:[^\\]++|\\[\\'"nrtxuU])*+""")


class ParsedCell(NamedTuple):
    """The normalized captions of a cell, and notes on the values that were skipped."""

    captions: list[str]
    placeholder_notes: list[str]  # the location and value of each missing-value placeholder


def parse_cell(value: object, location: str) -> ParsedCell:
    """Parse text, a list of texts, or such a list serialized as text."""
    if isinstance(value, list):
        return parse_texts(value, location)
    items = _parse_serialized_list(value, location) if isinstance(value, str) else None
    return parse_texts([value] if items is None else items, location)


def parse_texts(texts: list[object], location: str) -> ParsedCell:
    """Validate and normalize `texts`, and drop blanks, nulls and placeholders."""
    _validate_item_count(len(texts), location)
    cell = ParsedCell(captions=[], placeholder_notes=[])
    for text in texts:
        if text is None:
            continue
        if not isinstance(text, str):
            raise DataError(
                f"{location}: a caption must be text or a list of texts, not {text!r:.60}"
            )
        validate_no_nul(text, location)
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise DataError(
                f"{location}: a caption may have at most {MAX_PROMPT_CHARACTERS:,} characters"
            )
        surrogate = None if text.isascii() else _SURROGATE.search(text)
        if surrogate:
            raise DataError(
                f"{location}: a caption has the unpaired surrogate {surrogate[0]!r}. Remove it"
            )
        caption = normalize_caption(text)
        if _PLACEHOLDER.fullmatch(caption):
            note = f"{location}: {caption!r} is a missing-value placeholder, not a caption"
            cell.placeholder_notes.append(note)
        elif caption:
            cell.captions.append(caption)
    return cell


def normalize_caption(caption: str) -> str:
    """Convert `caption` to NFC, strip it, and replace each run of whitespace with one space."""
    return " ".join(unicodedata.normalize("NFC", caption).split())


def _parse_serialized_list(text: str, location: str) -> list[object] | None:
    """Parse a list in JSON, Python or NumPy notation. Return None if `text` is plain text."""
    text = text.strip()
    if text[:1] + text[-1:] in _BRACKET_PAIRS:
        items = _parse_list_items(text[1:-1].strip(), location)
        # ("Go") is prose, whereas Python writes a tuple of one item as ('Go',).
        is_prose = text[0] == "(" and len(items or []) < 2 and not text.endswith(",)")
        if items is not None and not is_prose:
            return items
    if not _LIST_START.match(text):
        return None
    bracketed_text, _, remainder = text.partition("]")
    # A bracketed title before prose, as in ["Title"] A dog runs, is not a list.
    if not remainder or remainder.endswith("]") or _ITEM_BOUNDARY.search(bracketed_text):
        raise DataError(
            f"{location}: {text[:60]!r} may be one caption or a malformed list of captions. "
            "Write it as a JSON list"
        )
    return None


def _parse_list_items(text: str, location: str) -> list[object] | None:
    """Return None unless `text` is string literals and nulls with one kind of separator."""
    items: list[object] = []
    separators = set()
    position = 0
    while position < len(text):
        match = _LIST_ITEM.match(text, position)
        if match is None:
            return None
        position = match.end()
        if position < len(text):
            separators.add(match["comma"])
        literal = match["string"]
        try:
            items.append(None if literal is None else _decode_string_literal(literal))
        except (SyntaxError, ValueError):
            return None
        _validate_item_count(len(items), location)
    return items if len(separators) <= 1 else None


def _decode_string_literal(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    # JSON comes first: Python neither joins surrogate pairs nor unescapes "\/".
    try:
        return json.loads(literal)
    except ValueError:
        if not _PYTHON_STRING.fullmatch(literal):
            raise
    return ast.literal_eval(literal)


def _validate_item_count(item_count: int, location: str) -> None:
    if item_count > MAX_LIST_ITEM_COUNT:
        raise DataError(f"{location}: a list may have at most {MAX_LIST_ITEM_COUNT:,} captions")
