"""SANA-Video and the Wan VAE against diffusers."""

from collections.abc import Callable

from optica.bench.cases.diffusers import get_diffusers_cases

get_cases = get_diffusers_cases  # read by conftest.py


def test_against_diffusers(check_and_time: Callable[[], None]) -> None:
    check_and_time()
