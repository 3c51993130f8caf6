"""The HTTP API and the web page. docs/guides/serving.md specifies routes and wire format."""

import asyncio
import logging
import reprlib
import traceback
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from optica.config.generation import VideoShape
from optica.errors import KernelError, OpticaError, ShutdownRequested
from optica.serving.middleware import API_PREFIX, RequestValidationMiddleware
from optica.serving.ndjson_writer import NdjsonWriter
from optica.serving.scheduler import StreamEvent, StreamScheduler, StreamSession

MAX_PROMPT_CHARACTERS = 4000
SEND_TIMEOUT_SECONDS = 30.0  # a client that reads nothing for this long is evicted
_STATIC_DIRECTORY = Path(__file__).parent / "static"

logger = logging.getLogger(__name__)


class PromptBody(BaseModel, extra="forbid"):
    """The body of `PUT /v1/streams/ID/prompt`."""

    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]


class CreateStreamBody(PromptBody, extra="forbid"):
    """The body of `POST /v1/streams`."""

    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    paced: bool = False


def create_app(
    scheduler: StreamScheduler,
    max_shape: VideoShape,
    *,
    allowed_hosts: frozenset[str],
    token: str | None,
) -> FastAPI:
    """Create the ASGI application.

    Args:
        scheduler: Runs the streams.
        max_shape: The size and frame rate of every stream, and the maximum number of frames.
        allowed_hosts: Lowercase host names to accept, besides localhost and the server's address.
        token: The bearer token that API requests must send, or None for no authentication.
    """
    app = FastAPI(openapi_url=None)
    app.add_middleware(RequestValidationMiddleware, allowed_hosts=allowed_hosts, token=token)
    max_seconds = max_shape.frames / max_shape.fps

    @app.exception_handler(RequestValidationError)
    async def report_invalid_field(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        detail = f"{field_path}: {first_error['msg']}"
        if first_error["type"] not in ("missing", "json_invalid"):
            detail += f", got {reprlib.repr(first_error['input'])}"
        # A request can contain a lone surrogate, which UTF-8 cannot encode.
        return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status_code=422)

    @app.get(f"{API_PREFIX}status")
    async def get_status() -> StreamEvent:
        counts = {"running": scheduler.running_count, "waiting": scheduler.queued_count}
        return asdict(max_shape) | counts

    @app.post(f"{API_PREFIX}streams")
    async def create_stream(body: CreateStreamBody) -> Response:
        seconds = max_seconds if body.seconds is None else body.seconds
        if seconds > max_seconds:
            raise HTTPException(
                422,
                f"body.seconds must be at most {max_seconds:g} seconds on this server, "
                f"got {seconds}",
            )
        frame_count = max(1, round(seconds * max_shape.fps))
        session = StreamSession(body.prompt, frame_count, paced=body.paced, seed=body.seed)
        metadata = asdict(max_shape) | {"frames": frame_count, "id": session.id}
        return NdjsonResponse(scheduler, session, metadata)

    @app.put(f"{API_PREFIX}streams/{{stream_id}}/prompt", status_code=204)
    async def update_prompt(stream_id: str, body: PromptBody) -> None:
        if stream_id not in scheduler.sessions:
            raise HTTPException(404, "no running or queued stream has this id: it may have ended")
        scheduler.sessions[stream_id].prompt = body.prompt

    app.mount("/", StaticFiles(directory=_STATIC_DIRECTORY, html=True))
    return app


class NdjsonResponse(Response):
    """A stream's events as newline-delimited JSON. Any exit unregisters the session immediately."""

    def __init__(
        self, scheduler: StreamScheduler, session: StreamSession, metadata: StreamEvent
    ) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._session = session
        self._metadata = metadata

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # At shutdown, uvicorn cancels the streams whose clients are not reading.
        with suppress(asyncio.CancelledError):
            async with asyncio.TaskGroup() as tasks:
                send_task = tasks.create_task(self._send_response(scope, receive, send))
                disconnect_task = tasks.create_task(_call_on_disconnect(receive, send_task.cancel))
                send_task.add_done_callback(lambda _: disconnect_task.cancel())

    async def _send_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheduler = self._scheduler
        if scheduler.is_full:
            detail = (
                f"{scheduler.max_running} streams are running and {scheduler.max_queued} waiting: "
                "try later"
            )
            response = JSONResponse({"detail": detail}, 503, headers={"Retry-After": "5"})
            await response(scope, receive, send)
            return
        writer = NdjsonWriter(send, SEND_TIMEOUT_SECONDS)
        with scheduler.register_session(self._session) as queue_position:
            await writer.start_response()
            last_event = await self._write_events(writer, queue_position)
        await writer.end_response(last_event)

    async def _write_events(self, writer: NdjsonWriter, queue_position: int) -> StreamEvent:
        """Write every event but the last, which is returned."""
        try:
            await writer.write_line(self._metadata | {"queued": queue_position})
            async with aclosing(self._scheduler.generate_events(self._session)) as events:
                async for event in events:
                    await writer.write_line(event)
        except TimeoutError:
            return {"error": f"the client read nothing for {SEND_TIMEOUT_SECONDS:g} s"}
        except ShutdownRequested:
            return {"error": "the server is stopping"}
        except Exception as error:
            # Other errors are for the operator, and may reveal paths or details of the machine.
            if isinstance(error, OpticaError) and not isinstance(error, KernelError):
                return {"error": str(error)}
            logger.error("a stream failed\n%s", traceback.format_exc())
            return {"error": "the server failed: see its log"}
        return {"done": True}


async def _call_on_disconnect(receive: Receive, callback: Callable[[], object]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    callback()
