"""The argument parser of the `optica` command, which suggests a correction for a misspelling."""

import sys
import textwrap
from argparse import PARSER, SUPPRESS, Action, ArgumentError, ArgumentParser, HelpFormatter
from collections.abc import Sequence
from typing import Any, NoReturn, override

from optica import __version__
from optica.cli import (
    ablate,
    bench,
    convert,
    distill,
    doctor,
    evaluate,
    generate,
    prepare,
    recipe,
    serve,
    train,
    vbench,
)
from optica.config.parsing import find_closest_name
from optica.errors import ConfigError

# Each module has a docstring, `add_arguments(parser)` and `run(arguments)`.
_COMMAND_MODULES = {
    "generate": generate,
    "serve": serve,
    "convert": convert,
    "prepare": prepare,
    "recipe": recipe,
    "train": train,
    "distill": distill,
    "evaluate": evaluate,
    "ablate": ablate,
    "vbench": vbench,
    "doctor": doctor,
    "bench": bench,
}


class _HyphenPreservingFormatter(HelpFormatter):
    """A formatter that does not wrap a line inside a flag or a recipe name."""

    @override
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)


class CommandParser(ArgumentParser):
    """A parser that raises ConfigError instead of exiting. Its subparsers have the same class.

    argparse's `suggest_on_error` needs Python 3.14, and covers choices but not flags.
    """

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", _HyphenPreservingFormatter)
        super().__init__(**options)
        self._argument_strings: Sequence[str] = ()

    @property
    def actions(self) -> list[Action]:
        """The arguments that `--help` lists."""
        return [action for action in self._actions if action.help != SUPPRESS]

    @property
    def subcommands(self) -> dict[str, "CommandParser"]:
        """The parser of each subcommand, by name."""
        for action in self._actions:
            if isinstance(action.choices, dict) and action.nargs == PARSER:
                return action.choices
        return {}

    @override
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse `args`, and reject an unknown one here, where the subcommand's flags are known."""
        self._argument_strings = sys.argv[1:] if args is None else args
        namespace, unrecognized = super().parse_known_args(args, namespace)
        if unrecognized:
            self.error(f"unrecognized arguments: {' '.join(unrecognized)}")
        return namespace, []

    @override
    def error(self, message: str) -> NoReturn:
        """Raise a ConfigError. A misspelled flag may be the cause of any error, so name it too."""
        raise ConfigError(f"{message}{self._suggest_flag()} (see `{self.prog} --help`)")

    @override
    def _check_value(self, action: Action, value: Any) -> None:
        if action.choices is None or value in action.choices:
            return
        choices = [str(choice) for choice in action.choices]
        closest_choice = find_closest_name(str(value), choices)
        if closest_choice is None:
            hint = f"choose from {', '.join(choices)}"
        else:
            hint = f"did you mean {closest_choice}?"
        raise ArgumentError(action, f"invalid choice {value!r}: {hint}")

    def _suggest_flag(self) -> str:
        """Return a hint for the first unknown flag that resembles a known one, or ""."""
        flag_by_spelling = {}
        for action in self.actions:
            for flag in action.option_strings:
                flag_by_spelling[flag.lstrip("-")] = flag
                # So that --softmax-layers finds --model.softmax-layers.
                flag_by_spelling.setdefault(flag.rpartition(".")[2].lstrip("-"), flag)
        for argument in self._argument_strings:
            if argument == "--" or (self.subcommands and not argument.startswith("-")):
                break  # the rest is positional, or belongs to a subcommand
            flag = argument.partition("=")[0]
            if not flag.startswith("-") or " " in flag or flag in self._option_string_actions:
                continue
            spelling = find_closest_name(flag.lstrip("-").replace("_", "-"), flag_by_spelling)
            if spelling is not None:
                return f". Instead of {flag}, did you mean {flag_by_spelling[spelling]}?"
        return ""


def build_parser() -> CommandParser:
    """Build the parser of `optica` and its subcommands, without importing torch."""
    parser = CommandParser(
        prog="optica", description="Train causal video diffusion models, and run them."
    )
    parser.add_argument("--version", action="version", version=f"optica {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMAND_MODULES.items():
        description = module.__doc__ or ""
        command_parser = subparsers.add_parser(
            name, help=description.partition("\n\n")[0], description=description, allow_abbrev=False
        )
        module.add_arguments(command_parser)
        command_parser.set_defaults(run=module.run)
    return parser
