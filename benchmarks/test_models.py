"""Optica-2B against its plain baseline."""

from collections.abc import Callable

from optica.bench.cases.model import get_model_cases

get_cases = get_model_cases  # read by conftest.py


def test_model(check_and_time: Callable[[], None]) -> None:
    check_and_time()
