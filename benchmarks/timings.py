"""`optica bench` for GPU validation. It writes only the JSON report, so it needs few packages."""

import argparse
import gc
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.device import use_kernel_device
from optica.utils.filesystem import write_json


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report_path", type=Path, help="path of the JSON report")
    parser.add_argument("cases", nargs="+", help="case patterns, as in `optica bench`")
    parser.add_argument(
        "--emulate", action="store_true", help="use the CUDA emulator and toy sizes"
    )
    arguments = parser.parse_args()
    with use_kernel_device(arguments.emulate) as device:
        # These import Triton, so with --emulate its interpreter must be enabled first.
        from optica.bench.case import BenchmarkConfig
        from optica.bench.runner import list_case_names, list_failures, run_benchmarks, select_cases

        if arguments.emulate:
            config = BenchmarkConfig.for_device(device, "smoke")
            config = replace(config, dtype=torch.bfloat16, max_runs=1)
        else:
            config = BenchmarkConfig.for_device(device, "full", compile=False)
        case_names = select_cases(list_case_names(config), arguments.cases)
        for case_name, report in run_benchmarks(config, case_names):
            write_json(arguments.report_path, report)
            print(case_name, flush=True)
            if arguments.emulate:
                # Otherwise most of the time goes to the runner's gc.collect() scanning torch's
                # modules. On a GPU, a frozen reference cycle could leak device memory.
                gc.freeze()
    failures = list_failures(report)
    print(*failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
