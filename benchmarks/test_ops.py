"""Each op, forward and backward, against its eager and compiled reference."""

from collections.abc import Callable

from optica.bench.cases.ops import get_op_cases

get_cases = get_op_cases  # read by conftest.py


def test_op(check_and_time: Callable[[], None]) -> None:
    check_and_time()
