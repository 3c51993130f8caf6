"""Print the software versions, and check every kernel, forward and backward, on this GPU."""

from argparse import ArgumentParser, Namespace

from optica.cli.arguments import add_device_argument
from optica.cli.console import print_table
from optica.errors import KernelError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `optica doctor`."""
    add_device_argument(parser)


def run(arguments: Namespace) -> None:
    """Print the report, and raise KernelError if a kernel fails its check."""
    from optica.ops.launch import get_unavailable_reason
    from optica.profiling.doctor import check_all_kernels, describe_environment
    from optica.utils.device import resolve_device

    device = resolve_device(arguments.device)
    print_table(None, None, describe_environment(device), left_aligned_columns=2)
    if reason := get_unavailable_reason(device):
        print(f"No kernel was checked, and the reference ops are in use: {reason}.")
        return

    print("Checking the kernels...\n", flush=True)
    rows = []
    failure_notes = []
    failed_passes = set()
    for pass_name, shape, outcome in check_all_kernels(device):
        row = [pass_name, str(shape.num_heads), str(shape.head_dim)]
        if isinstance(outcome, Exception):
            rows.append([*row, "FAILED", "", ""])
            failure_notes.append(f"{pass_name}, head dim {shape.head_dim}, FAILED: {outcome}")
            failed_passes.add(pass_name)
        else:
            rows.append([*row, "ok", f"{outcome.kernel:.1e}", f"{outcome.reference:.1e}"])
    header = ["Op", "Heads", "Head dim", "Status", "Kernel", "Reference"]
    print_table("Relative L2 error against float64", header, rows, failure_notes)
    if failed_passes:
        raise KernelError(
            f"{', '.join(sorted(failed_passes))} failed. Please report this output. "
            "OPTICA_BACKEND=reference runs without the kernels"
        )
