"""The `optica` command. Each subcommand imports torch only when it runs."""

import logging
import signal
import sys
from collections.abc import Sequence

from optica.cli.parser import build_parser
from optica.errors import OpticaError, ShutdownRequested

_SIGNAL_EXIT_CODE_BASE = 128  # plus the signal's number, as a shell reports it


class _StderrHandler(logging.Handler):
    """A handler that looks up sys.stderr for each record, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"optica: {record.getMessage()}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, which defaults to `sys.argv[1:]`.

    Returns:
        The exit code: 0 on success, 1 after an `OpticaError` or an `OSError`, which is printed as
        one line, and 128 plus the signal's number after a stop signal.
    """
    logger = logging.getLogger("optica")
    handler = _StderrHandler()
    logger.addHandler(handler)
    fast_logger = logging.getLogger("optica.generation.fast")  # it reports what --fast selects
    previous_level = fast_logger.level
    fast_logger.setLevel(logging.INFO)
    try:
        arguments = build_parser().parse_args(argv)
        arguments.run(arguments)
    except (OpticaError, OSError) as error:
        print("optica: error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("optica: stopped", file=sys.stderr)
        return _SIGNAL_EXIT_CODE_BASE + signal.SIGINT
    except ShutdownRequested as shutdown:
        return _SIGNAL_EXIT_CODE_BASE + shutdown.args[0]
    finally:
        logger.removeHandler(handler)
        fast_logger.setLevel(previous_level)
    return 0
