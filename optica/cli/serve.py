"""Stream video to a browser or a program, with a prompt that can change as it plays."""

import os
from argparse import ArgumentParser, Namespace

from optica.cli.arguments import make_integer_parser
from optica.cli.generation_arguments import add_generation_arguments, get_generation_options
from optica.errors import check_extra_installed
from optica.serving.listener import (
    DEFAULT_MAX_STREAM_SECONDS,
    MAX_PORT,
    MAX_QUEUED_STREAMS,
    MAX_RUNNING_STREAMS,
    TOKEN_VARIABLE,
    ServerConfig,
    format_server_url,
    open_listener,
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `optica serve`."""
    parser.epilog = (
        f"--seconds is the maximum length of a stream (default: {DEFAULT_MAX_STREAM_SECONDS}). The "
        "default model is the bundled distilled one. To accept other machines, set "
        f"${TOKEN_VARIABLE} to the bearer token that clients must send."
    )
    defaults = ServerConfig()
    parser.add_argument(
        "--host",
        default=defaults.host,
        help="address or host name to listen on (default: %(default)s)",
    )
    parser.add_argument(
        "--port",
        type=make_integer_parser(0, MAX_PORT),
        default=defaults.port,
        help="TCP port to listen on, or 0 for any free port (default: %(default)s)",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="also accept requests whose Host header is NAME. It can be repeated",
    )
    parser.add_argument(
        "--streams",
        type=make_integer_parser(1, MAX_RUNNING_STREAMS),
        default=defaults.max_running_streams,
        metavar="N",
        help="maximum number of concurrently running streams (default: %(default)s)",
    )
    parser.add_argument(
        "--queue",
        type=make_integer_parser(0, MAX_QUEUED_STREAMS),
        default=defaults.max_queued_streams,
        metavar="N",
        help="maximum number of waiting streams; further requests get 503 (default: %(default)s)",
    )
    add_generation_arguments(parser)


def run(arguments: Namespace) -> None:
    """Serve until SIGINT or SIGTERM, and print the URL when the model is ready."""
    check_extra_installed("serve", "fastapi", "uvicorn")
    config = ServerConfig(
        host=arguments.host,
        port=arguments.port,
        allowed_hosts=tuple(arguments.allow_host),
        max_running_streams=arguments.streams,
        max_queued_streams=arguments.queue,
        # Not a flag, because every user of the machine can read a process's command line.
        token=os.environ.get(TOKEN_VARIABLE),
    )
    with open_listener(config) as listener:
        from optica.serving.server import serve_model

        def print_url() -> None:
            print(f"Serving at {format_server_url(listener)}", flush=True)

        serve_model(get_generation_options(arguments), config, listener, on_ready=print_url)
