"""The server's settings and its listening socket. This module does not import torch."""

import socket
from dataclasses import dataclass, field
from ipaddress import ip_address

from optica.errors import ConfigError, check_range

TOKEN_VARIABLE = "OPTICA_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_PORT = 65535
MAX_RUNNING_STREAMS = 256
MAX_QUEUED_STREAMS = 4096
DEFAULT_MAX_STREAM_SECONDS = 600


@dataclass(frozen=True)
class ServerConfig:
    """The network settings and the concurrency limits of a server.

    Attributes:
        host: The address or host name to listen on.
        port: The TCP port. With 0, the operating system selects a free one.
        allowed_hosts: Accepted `Host` headers, besides localhost, `host` and the server's address.
        max_running_streams: How many streams share the model at a time.
        max_queued_streams: How many more streams may wait. Further requests get status 503.
        token: The bearer token that API requests must send. It is required with `allowed_hosts`,
            and if `host` is not a loopback address.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    allowed_hosts: tuple[str, ...] = ()
    max_running_streams: int = 2
    max_queued_streams: int = 8
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_range("port", self.port, 0, MAX_PORT)
        check_range("max_running_streams", self.max_running_streams, 1, MAX_RUNNING_STREAMS)
        check_range("max_queued_streams", self.max_queued_streams, 0, MAX_QUEUED_STREAMS)


def open_listener(config: ServerConfig) -> socket.socket:
    """Return a socket that listens on `config.host` and `config.port`.

    Raises:
        ConfigError: The token is invalid, or other machines could connect and there is no token.
        OSError: The host does not resolve, or the port is in use.
    """
    family, *_, address = socket.getaddrinfo(config.host, config.port)[0]
    accepts_remote_clients = bool(config.allowed_hosts) or not ip_address(address[0]).is_loopback
    if accepts_remote_clients or config.token is not None:
        _check_token(config.token)
    return socket.create_server(address, family=family)


def format_server_url(listener: socket.socket) -> str:
    """Return the HTTP URL of the address that `listener` is bound to."""
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def _check_token(token: str | None) -> None:
    """Raise a ConfigError unless `token` is valid. The message must not contain the token."""
    if token is None:
        problem = "a token is required with --allow-host or a --host that is not loopback"
    elif len(token) < MIN_TOKEN_LENGTH:
        problem = f"the token has only {len(token)} characters"
    elif not (token.isascii() and token.isprintable()):
        problem = "the token has a character that is not printable ASCII"
    else:
        return
    raise ConfigError(
        f"{problem}: set {TOKEN_VARIABLE} to {MIN_TOKEN_LENGTH} or more random ASCII characters"
    )
