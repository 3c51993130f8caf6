"""The entry point of a job's process. The scheduler starts it, with a command from plan.py."""

import argparse
import json
import os
import pkgutil
import sys
from pathlib import Path

from benchmarks.headline.context import JobContext
from benchmarks.headline.scheduler import ROWS_VARIABLE


def run_job(argv: list[str]) -> None:
    """Call the function that `argv` names, with a `JobContext` and its keyword arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", help="module:function, within this package")
    parser.add_argument("keywords", type=json.loads, help="its keyword arguments, as JSON")
    parser.add_argument("--device", required=True)
    parser.add_argument("--scale", required=True)
    parser.add_argument("--inputs", type=Path, required=True)
    arguments = parser.parse_args(argv)
    context = JobContext(
        device_name=arguments.device,
        scale_name=arguments.scale,
        input_directory=arguments.inputs,
        rows_path=Path(os.environ[ROWS_VARIABLE]),
    )
    function = pkgutil.resolve_name(f"benchmarks.headline.{arguments.function}")
    function(context, **arguments.keywords)


if __name__ == "__main__":
    run_job(sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # the interpreter's teardown takes seconds, during which the GPU would be idle
