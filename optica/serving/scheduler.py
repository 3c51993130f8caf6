"""Scheduling of several streams on one model: round-robin on one thread, a chunk at a time."""

import asyncio
import io
import secrets
import time
from base64 import b64encode
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from optica.errors import ShutdownRequested

StreamEvent = dict[str, Any]  # one line of a stream's response
StreamFunction = Callable[..., Iterator[Tensor]]  # `OpticaPipeline.stream` with bound settings

# The video that a paced client still has buffered when its next chunk is due.
_PACING_BUFFER_SECONDS = 0.2


@dataclass
class StreamSession:
    """The state of one client's stream, shared by the event loop and the model thread."""

    prompt: str  # the most recent one that the client sent
    frame_count: int
    paced: bool
    seed: int | None  # None selects the server's seed
    id: str = field(default_factory=lambda: secrets.token_urlsafe(16))
    is_closed: bool = False


class _GeneratedChunk(NamedTuple):
    frames: Tensor  # (frames, height, width, 3), uint8
    first_frame_index: int
    prompt: str
    generation_seconds: float


class StreamScheduler:
    """A bounded queue of streams, of which up to `max_running` share the model thread.

    Args:
        stream_function: Starts one video, given a prompt, `steer`, `on_step` and optionally `seed`.
        fps: The playback rate of paced streams.
        max_running: How many streams generate at a time.
        max_queued: How many more streams may wait.
        should_stop: Polled at each denoising step. Once it is true, every stream raises
            `ShutdownRequested`.
    """

    def __init__(
        self,
        stream_function: StreamFunction,
        *,
        fps: int,
        max_running: int,
        max_queued: int,
        should_stop: Callable[[], bool],
    ) -> None:
        self.max_running = max_running
        self.max_queued = max_queued
        self.sessions: dict[str, StreamSession] = {}  # running or queued, by id
        self._stream_function = stream_function
        self._fps = fps
        self._should_stop = should_stop
        self._model_thread = ThreadPoolExecutor(max_workers=1)
        self._running_semaphore = asyncio.Semaphore(max_running)

    @property
    def running_count(self) -> int:
        return min(len(self.sessions), self.max_running)

    @property
    def queued_count(self) -> int:
        return len(self.sessions) - self.running_count

    @property
    def is_full(self) -> bool:
        return len(self.sessions) >= self.max_running + self.max_queued

    @contextmanager
    def register_session(self, session: StreamSession) -> Iterator[int]:
        """Add `session` for the duration of the block, and yield its queue position, or 0."""
        self.sessions[session.id] = session
        try:
            yield self.queued_count
        finally:
            del self.sessions[session.id]

    async def generate_events(self, session: StreamSession) -> AsyncGenerator[StreamEvent, None]:
        """Wait until `session` may run, then yield one event for each chunk of its video.

        A chunk is generated only when its event is requested, so a slow client delays no other.
        """
        chunks = self._generate_chunks(session)
        playback_end_time = 0.0  # when the client will have played the frames that it has
        async with self._running_semaphore:
            try:
                while True:
                    chunk = await asyncio.wrap_future(self._model_thread.submit(next, chunks, None))
                    if chunk is None:
                        return
                    yield {
                        "frame": chunk.first_frame_index,
                        "prompt": chunk.prompt,
                        "seconds": chunk.generation_seconds,
                        "images": await asyncio.to_thread(_encode_jpegs, chunk.frames),
                    }
                    # Without pacing, a new prompt would appear only after all buffered frames.
                    if session.paced:
                        now = time.monotonic()
                        chunk_duration = len(chunk.frames) / self._fps
                        playback_end_time = max(playback_end_time, now) + chunk_duration
                        lead_seconds = chunk.generation_seconds + _PACING_BUFFER_SECONDS
                        await asyncio.sleep(playback_end_time - now - lead_seconds)
            finally:
                session.is_closed = True
                self._model_thread.submit(chunks.close)

    def _generate_chunks(self, session: StreamSession) -> Generator[_GeneratedChunk, None, None]:
        """Generate the session's video. Advance this generator only on the model thread."""
        # On a GPU, denoising runs ahead of decoding, so several prompts can be in flight.
        prompts_by_first_frame = {0: session.prompt}

        def get_new_prompt(frame_index: int) -> str | None:
            prompt = session.prompt  # read once, because the event loop may replace it
            if prompt == prompts_by_first_frame[max(prompts_by_first_frame)]:
                return None
            prompts_by_first_frame[frame_index] = prompt
            return prompt

        def raise_if_stopped() -> None:
            if session.is_closed or self._should_stop():
                raise ShutdownRequested

        seed_kwargs = {} if session.seed is None else {"seed": session.seed}
        frame_index = 0
        start_time = time.monotonic()
        for frames in self._stream_function(
            prompts_by_first_frame[0], steer=get_new_prompt, on_step=raise_if_stopped, **seed_kwargs
        ):
            started = sorted(index for index in prompts_by_first_frame if index <= frame_index)
            for superseded_index in started[:-1]:
                del prompts_by_first_frame[superseded_index]
            yield _GeneratedChunk(
                frames=frames[: session.frame_count - frame_index],
                first_frame_index=frame_index,
                prompt=prompts_by_first_frame[started[-1]],
                generation_seconds=round(time.monotonic() - start_time, 4),
            )
            frame_index += len(frames)
            start_time = time.monotonic()
            if frame_index >= session.frame_count:
                return


def _encode_jpegs(frames: Tensor) -> list[str]:
    """Return each frame of a (frames, height, width, 3) uint8 tensor as a JPEG in base64."""
    images = []
    for frame in frames.numpy():
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "JPEG", quality=90, subsampling=0)
        images.append(b64encode(buffer.getvalue()).decode())
    return images
