"""Newline-delimited JSON responses, with a timeout for a client that stops reading."""

import asyncio
import json
import time
from collections import deque

from starlette.types import Send

from optica.serving.scheduler import StreamEvent

# A line is sent in segments, each with its own timeout, so that a slow client is not evicted.
_SEGMENT_BYTES = 2**16
_RECEIVE_BUFFER_BYTES = 2**17  # the default on Linux and macOS
_MIN_TIMEOUT_FRACTION = 1 / 3


class SendTimeout:
    """The time that a send may block before the client has read nothing for `seconds`.

    A send blocks only when the client's receive buffer is full, which takes many seconds for a
    small video. So the timeout counts from the oldest send whose data that buffer would hold.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._recent_sends: deque[tuple[float, int]] = deque()  # (time, byte count)
        self._recent_bytes = 0

    def record_send(self, byte_count: int, now: float) -> None:
        """Record that a send of `byte_count` bytes completed at the time `now`."""
        self._recent_sends.append((now, byte_count))
        self._recent_bytes += byte_count
        while self._recent_bytes > _RECEIVE_BUFFER_BYTES:
            self._recent_bytes -= self._recent_sends.popleft()[1]

    def get_remaining_seconds(self, now: float) -> float:
        """Return the timeout of a send that starts at the time `now`."""
        start = self._recent_sends[0][0] if self._recent_sends else now
        # The lower bound covers a send that blocks on a slow network while the client is reading.
        return max(self._seconds - (now - start), _MIN_TIMEOUT_FRACTION * self._seconds)


class NdjsonWriter:
    """The writer of one ASGI response, with one JSON object on each line."""

    def __init__(self, send: Send, timeout_seconds: float) -> None:
        self._send = send
        self._timeout = SendTimeout(timeout_seconds)
        self._unsent = bytearray()

    async def start_response(self) -> None:
        """Send status 200 and the headers."""
        # x-accel-buffering stops a proxy such as nginx from buffering the lines.
        headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write_line(self, event: StreamEvent) -> None:
        """Send `event`. Raise TimeoutError if the client reads nothing for `timeout_seconds`."""
        self._append_line(event)
        while self._unsent:
            segment = self._unsent[:_SEGMENT_BYTES]
            async with asyncio.timeout(self._timeout.get_remaining_seconds(time.monotonic())):
                await self._send_body(segment, more_body=True)
            self._timeout.record_send(len(segment), time.monotonic())
            del self._unsent[:_SEGMENT_BYTES]

    async def end_response(self, event: StreamEvent) -> None:
        """Send the rest of a line that timed out, then `event`. The connection bounds the wait."""
        self._append_line(event)
        await self._send_body(self._unsent, more_body=False)

    def _append_line(self, event: StreamEvent) -> None:
        self._unsent += f"{json.dumps(event)}\n".encode()

    async def _send_body(self, body: bytearray, more_body: bool) -> None:
        message = {"type": "http.response.body", "body": bytes(body), "more_body": more_body}
        await self._send(message)
