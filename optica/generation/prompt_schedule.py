"""Prompt changes between chunks: the pipeline's `steer` argument."""

import logging
from collections import deque
from collections.abc import Callable, Mapping

from optica.errors import ConfigError
from optica.generation.prompts import PromptInput, PromptText, check_prompt_count

# Takes the index of a chunk's first frame. Returns a new prompt, or None to keep the current one.
PromptCallback = Callable[[int], PromptText]

log = logging.getLogger(__name__)


class PromptSchedule:
    """The prompt changes of one video.

    A mapping is validated here, so that an invalid entry fails before any frame is generated.

    Args:
        steer: A mapping from frame indices to prompts, or a callback.
        last_chunk_frame: The index of the last chunk's first frame.
        prompt_count: The number of prompts in the batch. A change has 1 prompt, or this many.
    """

    def __init__(
        self,
        steer: Mapping[int, PromptText] | PromptCallback,
        *,
        last_chunk_frame: int,
        prompt_count: int,
    ) -> None:
        self._prompt_count = prompt_count
        self._pending_changes: deque[tuple[int, PromptText]] = deque()
        self._callback = steer if callable(steer) else None
        if callable(steer):
            return
        if not isinstance(steer, Mapping):
            raise ConfigError(
                f"steer must map frames to prompts, or be a function, not {steer!r:.60}"
            )
        for frame, text in steer.items():
            if not isinstance(frame, int) or not 0 < frame <= last_chunk_frame:
                raise ConfigError(
                    f"a new prompt (steer or --then) must start at a frame from 1 to "
                    f"{last_chunk_frame}, where the last chunk starts, not {frame!r}"
                )
            self._validate_text(text)
        self._pending_changes.extend(sorted(steer.items()))

    def get_new_prompts(self, frame: int) -> PromptInput | None:
        """Return the prompts of the chunk that starts at `frame`, or None if they are unchanged."""
        text = self._pop_due_text(frame) if self._callback is None else self._callback(frame)
        return self._validate_text(text)

    def _pop_due_text(self, frame: int) -> PromptText:
        text = None
        while self._pending_changes and self._pending_changes[0][0] <= frame:
            if text is not None:
                log.warning("the prompt %r is skipped: no chunk starts before the next one", text)
            _, text = self._pending_changes.popleft()
        return text

    def _validate_text(self, text: PromptText) -> PromptInput | None:
        if text is None:
            return None
        prompts = PromptInput(text)
        check_prompt_count("a new prompt in steer", prompts, self._prompt_count)
        return prompts
