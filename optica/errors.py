"""Optica's exception hierarchy, and the input checks that several packages share.

The command line reports an `OpticaError` in one line, with no traceback. Only bad input is a
`ValueError`: the other errors can occur with valid input, and a retry may succeed.
"""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

_MAX_LISTED_TENSORS = 5


class OpticaError(Exception):
    """The base class of the errors that Optica raises."""


class InputError(OpticaError, ValueError):
    """Invalid input. The message names the parameter or file, its value and what is accepted."""


class ConfigError(InputError):
    """An invalid argument, flag, recipe or config."""


class DataError(InputError):
    """A video, image, caption table, prompt file or dataset that cannot be used."""


class CheckpointError(InputError):
    """A stored model or training run that is missing, damaged or incompatible."""


class DiskFullError(OpticaError, OSError):
    """A write failed, or would fail, for lack of disk space or quota."""


class OutOfMemoryError(OpticaError, RuntimeError):
    """The device ran out of memory during training."""


class TrainingDivergedError(OpticaError, RuntimeError):
    """Too many training steps had a non-finite gradient norm."""


class NonFiniteOutputError(OpticaError, RuntimeError):
    """The model or the VAE produced NaN or infinity."""


class WorkerError(OpticaError, RuntimeError):
    """A worker process or another rank exited or stopped responding."""


class KernelError(OpticaError, RuntimeError):
    """A kernel could not run, or its result differs from its reference's."""


class ShutdownRequested(Exception):
    """Work stopped on request. If a signal made the request, its number is the argument."""


def check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise a ConfigError unless `minimum <= value <= maximum`, which also rejects NaN."""
    if not minimum <= value <= maximum:
        raise ConfigError(
            f"{name} must be from {minimum:,} to {maximum:,}, not {reprlib.repr(value)}"
        )


def check_multiple(name: str, value: int, step: int, offset: int = 0) -> None:
    """Raise a ConfigError with the nearest valid values unless `value + offset` is a multiple.

    Args:
        name: The parameter's name, for the message.
        value: The parameter's value, which must be positive.
        step: `value + offset` must be a multiple of this.
        offset: With `step=4` and `offset=3`, the valid values are 1, 5, 9 and so on.
    """
    rounded_down = (value + offset) // step * step - offset
    if value > 0 and value == rounded_down:
        return
    smallest = step - offset
    nearest = f"{rounded_down} or {rounded_down + step}" if rounded_down > 0 else f"{smallest}"
    rule = f"{smallest} more than a multiple" if offset else "a positive multiple"
    raise ConfigError(f"{name} must be {rule} of {step}, not {value}: try {nearest}")


def check_extra_installed(extra: str, *modules: str) -> None:
    """Raise a ConfigError that names the pip `extra` if one of its `modules` is not installed."""
    if not all(map(find_spec, modules)):
        raise ConfigError(
            f'this needs the extra `{extra}`: in Optica\'s checkout, run pip install ".[{extra}]"'
        )


def check_state_dict_keys(
    source: object, missing: Iterable[str], unused: Iterable[str], misshapen: Iterable[str] = ()
) -> None:
    """Raise a CheckpointError that names the tensors of `source` that do not match its config.

    Missing and unused tensors are reported together, which shows both names of a renamed tensor.
    """
    problems = []
    if missing := sorted(missing):
        problems.append(f"lacks {format_names(missing, _MAX_LISTED_TENSORS)}")
    if unused := sorted(unused):
        names = format_names(unused, _MAX_LISTED_TENSORS)
        problems.append(f"has tensors that its config does not: {names}")
    if problems:
        raise CheckpointError(f"{source} {', and '.join(problems)}")
    if misshapen := sorted(misshapen):
        names = format_names(misshapen, _MAX_LISTED_TENSORS)
        raise CheckpointError(f"{source} has the wrong shape for {names}")


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix an InputError's message with `context`, such as a file or a field. Keep its class."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{context}: {error}") from error.__cause__


def format_names(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` names with commas, and append the count of the others."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text
