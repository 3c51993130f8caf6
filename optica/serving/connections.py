"""The server's HTTP connections: their number, their timeouts and their send buffers."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from optica.serving.middleware import MAX_HEADER_BYTES

REQUEST_TIMEOUT_SECONDS = 10.0  # for a complete request, from the connect or the previous response
# Longer than a stream's send timeout, so that an evicted client can still read its error line.
ABORT_TIMEOUT_SECONDS = 60.0
SPARE_CONNECTIONS = 256  # beyond those of running and queued streams
_MAX_UNSENT_BYTES = 4096
# A Python that was built against old Linux headers lacks the name. 25 is from linux/tcp.h.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


def create_uvicorn_server(app: ASGIApp, max_streams: int) -> uvicorn.Server:
    """Create the server of `app`. `max_streams` counts both running and queued streams."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        http=_TimeoutProtocol,
        ws="none",
        limit_concurrency=max_streams + SPARE_CONNECTIONS,
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        timeout_graceful_shutdown=1,
    )
    return uvicorn.Server(config)


class _TimeoutProtocol(H11Protocol):
    """HTTP/1.1 with timeouts for a client that does not send its request or read the response.

    uvicorn has a timeout only between requests, but counts every connection in `limit_concurrency`.
    """

    _request_timer: asyncio.TimerHandle | None = None
    _abort_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Block sends as soon as the client's receive window is full. Otherwise the kernel buffers
        # 4 MB first, which is minutes of a small video. Bytes in flight are not limited.
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        transport.set_write_buffer_limits(high=0)
        self._restart_request_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timer(self._request_timer)
        _cancel_timer(self._abort_timer)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_request_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        # close() would wait forever for the write buffer to drain.
        self._abort_timer = self.loop.call_later(ABORT_TIMEOUT_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel_timer(self._abort_timer)
        super().resume_writing()

    def _restart_request_timer(self) -> None:
        _cancel_timer(self._request_timer)
        self._request_timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        """Close the connection unless a complete request is being answered."""
        request = self.cycle
        if request is None or request.more_body or request.response_complete:
            self.transport.close()


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
