"""Loading a model, warming it up and serving it. `optica serve` calls `serve_model`."""

import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import uvicorn

from optica.config.generation import VideoShape
from optica.errors import ConfigError
from optica.generation.pipeline import OpticaPipeline
from optica.generation.request import GenerationOptions, GenerationRequest
from optica.generation.serialization import DISTILLED_SUBFOLDER
from optica.serving.connections import create_uvicorn_server
from optica.serving.listener import DEFAULT_MAX_STREAM_SECONDS, ServerConfig
from optica.serving.routes import create_app
from optica.serving.scheduler import StreamFunction, StreamScheduler
from optica.utils.device import resolve_device

_WARMUP_PROMPT_TOKENS = 16  # a prompt of one token would skip some kernels
_WARMUP_CHUNKS = 4


def serve_model(
    options: GenerationOptions,
    config: ServerConfig,
    listener: socket.socket,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Load a causal model and serve it until SIGINT or SIGTERM.

    Args:
        options: The model and the sampling settings of all streams. `num_frames` or `seconds` is
            the maximum length of a stream, 600 seconds by default. The default model is the
            bundled distilled one.
        config: The accepted hosts, the token and the concurrency limits.
        listener: The result of `open_listener(config)`. The caller opens it, so that a port in use
            is reported before the model loads.
        on_ready: Called after the warm-up, just before the first request is accepted.
    """
    if options.num_frames is None and options.seconds is None:
        options = replace(options, seconds=DEFAULT_MAX_STREAM_SECONDS)
    if options.model is None and options.subfolder is None:
        options = replace(options, subfolder=DISTILLED_SUBFOLDER)
    request = GenerationRequest(options)
    if not request.is_causal:
        raise ConfigError(
            f"the model {options.model} is bidirectional (chunk_size is null), so it cannot "
            "stream: serve a causal model"
        )
    pipeline = request.load_pipeline(resolve_device(options.device), offload_text_encoder=False)
    stream_function = partial(pipeline.stream, seed=options.seed, **request.pipeline_kwargs)
    _warm_up_pipeline(pipeline, stream_function)
    server = create_server(stream_function, request.output_shape, config)
    if on_ready is not None:
        on_ready()
    server.run([listener])


def create_server(
    stream_function: StreamFunction, max_shape: VideoShape, config: ServerConfig
) -> uvicorn.Server:
    """Create a server for a loaded model. Start it with `server.run([listener])`.

    Args:
        stream_function: `OpticaPipeline.stream`, with the server's sampling settings bound.
        max_shape: The size and frame rate of every stream, and the maximum number of frames.
        config: The accepted hosts, the token and the concurrency limits.
    """
    scheduler = StreamScheduler(
        stream_function,
        fps=max_shape.fps,
        max_running=config.max_running_streams,
        max_queued=config.max_queued_streams,
        should_stop=lambda: server.should_exit,
    )
    allowed_hosts = frozenset(name.lower() for name in (config.host, *config.allowed_hosts))
    app = create_app(scheduler, max_shape, allowed_hosts=allowed_hosts, token=config.token)
    max_streams = config.max_running_streams + config.max_queued_streams
    server: uvicorn.Server = create_uvicorn_server(app, max_streams=max_streams)
    return server


def _warm_up_pipeline(pipeline: OpticaPipeline, stream_function: StreamFunction) -> None:
    """Generate a few chunks, so that no client waits for kernel checks and autotuning."""
    empty_prompt_embeds = pipeline.encode_prompt("")[0]
    prompt_embeds = empty_prompt_embeds[:, :1].expand(-1, _WARMUP_PROMPT_TOKENS, -1)
    attention_mask = prompt_embeds.new_ones(prompt_embeds.shape[:2])
    chunks = stream_function(prompt_embeds=prompt_embeds, prompt_attention_mask=attention_mask)
    for _ in islice(chunks, _WARMUP_CHUNKS):
        pass
