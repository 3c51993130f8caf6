"""Streaming readers of JSON and JSON Lines caption tables."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from optica.data.captions.table_columns import MissingColumnsError, RawTableRecord, select_columns
from optica.data.captions.text_input import MAX_RECORD_LENGTH, format_location, validate_no_nul
from optica.errors import DataError, InputError
from optica.utils.filesystem import open_text

log = logging.getLogger(__name__)

MAX_NESTING_DEPTH = 100  # arrays and objects in one record, including the record

_CONVENTIONAL_NAMES = ("dataset.json", "metadata.json")
_NON_WHITESPACE = re.compile(r"\S")
# An object decodes to a tuple of pairs, which keeps duplicate keys. Python writes a missing pandas
# value as NaN.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_constant=lambda constant: None)


def read_json_records(path: Path) -> Iterator[RawTableRecord]:
    """Read an array of records, or an object that maps file names to captions."""
    with open_text(path) as file:
        stream = _JsonStream(path, file)
        if stream.peek_character() == "{":
            yield from _read_mapping(stream)
        elif stream.peek_character() == "[":
            yield from _read_array(stream)
        else:
            raise stream.create_syntax_error("[", "{")
        if stream.peek_character():
            raise DataError(
                f"{stream.location}: invalid JSON (text after the top-level value). "
                "A file with one record on each line needs the suffix .jsonl"
            )


def read_jsonl_records(path: Path) -> Iterator[RawTableRecord]:
    """Read a sequence of JSON values, each of which is a record or an array of records."""
    with open_text(path) as file:
        stream = _JsonStream(path, file)
        while character := stream.peek_character():
            if character == "[":
                yield from _read_array(stream)
            else:
                yield _read_record(stream)


def is_record_array(path: Path) -> bool:
    """Return whether `path` starts with a JSON array whose first item is a caption record."""
    try:
        with open_text(path) as file:
            return any(_read_array(_JsonStream(path, file)))
    except (InputError, OSError) as error:
        # Not fatal, because other tools use these names for other data.
        if path.name.lower() in _CONVENTIONAL_NAMES:
            log.warning("%s is not read as an array of caption records: %s", path.name, error)
        return False


def _read_array(stream: "_JsonStream") -> Iterator[RawTableRecord]:
    for _ in stream.iterate_items("[", "]"):
        yield _read_record(stream)


def _read_mapping(stream: "_JsonStream") -> Iterator[RawTableRecord]:
    for _ in stream.iterate_items("{", "}"):
        file_name = stream.decode_value()
        location = stream.location
        stream.consume_character(":")
        columns = select_columns(("file_name", "text"), location)
        yield RawTableRecord(location, columns, [file_name, stream.decode_value()])


def _read_record(stream: "_JsonStream") -> RawTableRecord:
    pairs = stream.decode_value()
    if not isinstance(pairs, tuple):
        raise MissingColumnsError(
            f"{stream.location}: a record must be a JSON object with keys such as file_name and "
            f"text, not {pairs!r:.60}"
        )
    columns = select_columns(tuple(key for key, _ in pairs), stream.location)
    return RawTableRecord(stream.location, columns, [value for _, value in pairs])


class _JsonStream:
    """An incremental JSON decoder that uses bounded memory and tracks line numbers."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._buffer = ""
        self._is_at_eof = False
        # The next unread index, and the index at which the latest token starts.
        self._position = 0
        self._token_start = 0
        self._line_number = 1

    @property
    def location(self) -> str:
        """The line on which the latest token starts."""
        return format_location(self._path, self._line_number)

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            match = _NON_WHITESPACE.search(self._buffer, self._position)
            self._position = match.start() if match else len(self._buffer)
            self._line_number += self._buffer.count("\n", self._token_start, self._position)
            self._token_start = self._position
            if self._is_at_eof or len(self._buffer) - self._position > MAX_RECORD_LENGTH:
                return self._buffer[self._position : self._position + 1]
            self._fill_buffer()

    def consume_character(self, *expected: str) -> str:
        character = self.peek_character()
        if character not in expected:
            raise self.create_syntax_error(*expected)
        self._position += 1
        return character

    def create_syntax_error(self, *expected: str) -> DataError:
        character = self.peek_character()
        actual = repr(character) if character else "the end of the file"
        return DataError(
            f"{self.location}: invalid JSON "
            f"(expected {' or '.join(map(repr, expected))}, but found {actual})"
        )

    def iterate_items(self, opening: str, closing: str) -> Iterator[None]:
        """Consume the brackets and commas, and yield each time that the caller can read an item."""
        self.consume_character(opening)
        if self.peek_character() == closing:
            self.consume_character(closing)
            return
        yield
        while self.consume_character(",", closing) == ",":
            yield

    def decode_value(self) -> Any:
        self.peek_character()
        start = self._position
        try:
            value, self._position = _DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            # The decoder reports an unterminated string at its start, not where it stopped.
            is_unterminated = error.msg.startswith("Unterminated")
            self._validate_length((len(self._buffer) if is_unterminated else error.pos) - start)
            context = self._buffer[error.pos : error.pos + 40].partition("\n")[0]
            cause = f"{error.msg.removesuffix(' at')} at {context!r}"
            raise DataError(f"{self.location}: invalid JSON ({cause})") from None
        except ValueError as error:  # an integer over Python's digit limit
            raise DataError(f"{self.location}: invalid JSON ({error})") from None
        except RecursionError:
            raise self._create_depth_error() from None
        self._validate_length(self._position - start)
        if _exceeds_depth(value):
            raise self._create_depth_error()
        return value

    def _fill_buffer(self) -> None:
        chunk = self._file.read(MAX_RECORD_LENGTH)
        self._is_at_eof = len(chunk) < MAX_RECORD_LENGTH
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        self._token_start = 0
        nul_index = self._buffer.find("\0")
        if nul_index >= 0:
            line_number = self._line_number + self._buffer.count("\n", 0, nul_index)
            validate_no_nul(self._buffer, format_location(self._path, line_number))

    def _validate_length(self, length: int) -> None:
        if length > MAX_RECORD_LENGTH:
            raise DataError(
                f"{self.location}: a JSON record may have at most {MAX_RECORD_LENGTH:,} characters"
            )

    def _create_depth_error(self) -> DataError:
        return DataError(
            f"{self.location}: a JSON record may be nested at most {MAX_NESTING_DEPTH} levels deep"
        )


def _exceeds_depth(value: object) -> bool:
    containers = [value] if isinstance(value, list | tuple) else []
    for _ in range(MAX_NESTING_DEPTH):
        if not containers:
            break
        children: list[object] = []
        for container in containers:
            if isinstance(container, list):
                children += container
            else:  # an object's (key, value) pairs
                children += (child for _, child in container)
        containers = [child for child in children if isinstance(child, list | tuple)]
    return bool(containers)
