"""Validation of a request's headers before its body is read: size, host, origin and token."""

import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

API_PREFIX = "/v1/"
MAX_BODY_BYTES = 2**15
MAX_HEADER_BYTES = 2**16  # of the URL and all headers together


@dataclass
class RequestValidationMiddleware:
    """ASGI middleware that rejects a request with a JSON error, or passes it to `app`."""

    app: ASGIApp
    allowed_hosts: frozenset[str]  # lowercase, besides localhost and the server's address
    token: str | None  # required for the API, but not for the web page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                _check_header_size(scope, headers)
                self._check_host(scope, headers)
                _check_origin(headers)
                self._check_authorization(scope, headers)
                _check_body_size(headers)
            except HTTPException as error:
                await _reject_request(error.status_code, error.detail, receive, send)
                return
        await self.app(scope, receive, send)

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        """Prevent DNS rebinding, in which a site resolves its own name to this server's address."""
        host = headers.get("host", "").lower()
        host_without_port, _, port = host.rpartition(":")
        host_name = (host_without_port if port.isdecimal() else host).strip("[]")
        server_address = scope["server"][0]
        if host_name not in {"localhost", server_address, *self.allowed_hosts}:
            raise HTTPException(403, "the Host header is not an allowed host: see --allow-host")

    def _check_authorization(self, scope: Scope, headers: Headers) -> None:
        if not self.token or not scope["path"].startswith(API_PREFIX):
            return
        provided = headers.get("authorization", "").encode()
        expected = f"Bearer {self.token}".encode()
        if not secrets.compare_digest(provided, expected):
            raise HTTPException(401, "send the server's token as `Authorization: Bearer TOKEN`")


def _check_header_size(scope: Scope, headers: Headers) -> None:
    header_bytes = len(scope["raw_path"]) + len(scope["query_string"])
    header_bytes += sum(len(name) + len(value) for name, value in headers.raw)
    if header_bytes > MAX_HEADER_BYTES:
        raise HTTPException(
            431,
            f"the URL and headers must be at most {MAX_HEADER_BYTES:,} bytes, got {header_bytes:,}",
        )


def _check_origin(headers: Headers) -> None:
    host = headers.get("host", "").lower()
    origin = headers.get("origin")
    if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "the Origin header must match Host: other origins are rejected")


def _check_body_size(headers: Headers) -> None:
    if "transfer-encoding" in headers:
        raise HTTPException(411, "send a Content-Length header, not Transfer-Encoding")
    body_bytes = int(headers.get("content-length", 0))
    if body_bytes > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"the body must be at most {MAX_BODY_BYTES:,} bytes, got {body_bytes:,}"
        )


async def _reject_request(status_code: int, detail: str, receive: Receive, send: Send) -> None:
    """Send an error response, discard the request's body, and close the connection.

    Closing a socket that has unread input resets the connection, and the client then loses the
    response (RFC 9112, section 9.6). The connection's request timeout bounds the wait.
    """
    response = JSONResponse({"detail": detail}, status_code, {"Connection": "close"})
    headers = response.raw_headers
    await send({"type": "http.response.start", "status": status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.body"})
