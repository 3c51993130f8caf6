"""The send timeout, on a simulated clock."""

import pytest

from optica.serving.ndjson_writer import SendTimeout


@pytest.mark.parametrize(
    "bytes_per_second, expected_seconds",
    [(2**17, 29), (2**14, 22), (2**10, 10)],
    ids=["buffer fills in 1 s", "buffer fills in 8 s", "lower bound"],
)
def test_send_timeout_subtracts_the_time_to_fill_the_buffer(bytes_per_second, expected_seconds):
    timeout = SendTimeout(30)
    assert timeout.get_remaining_seconds(now=0) == 30
    for second in range(200):
        timeout.record_send(bytes_per_second, now=second)
    assert timeout.get_remaining_seconds(now=200) == expected_seconds
