"""A request's prompts or negative prompts: as text, or as embeddings with an attention mask."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from optica.config.encoding import MAX_PROMPT_CHARACTERS
from optica.encoders import TextEncoder
from optica.errors import ConfigError, check_range
from optica.model.transformer import OpticaTransformer

PromptText = str | Sequence[str] | None


@dataclass(frozen=True)
class PromptInput:
    """The values of `prompt`, `prompt_embeds` and `prompt_attention_mask`, or of their negatives.

    Creating one validates it. An absent negative prompt is the empty string.
    """

    text: PromptText
    embeds: Tensor | None = None  # (prompts, L, channels)
    attention_mask: Tensor | None = None  # (prompts, L)
    is_negative: bool = False

    def __post_init__(self) -> None:
        name = "negative_prompt" if self.is_negative else "prompt"
        if self.embeds is not None:
            if self.text:
                raise ConfigError(f"pass {name} or {name}_embeds, not both")
            # Without the mask, padding would be attended to as text.
            if self.attention_mask is None:
                raise ConfigError(f"{name}_embeds requires {name}_attention_mask")
            return
        if self.attention_mask is not None:
            raise ConfigError(f"{name}_attention_mask requires {name}_embeds")
        if self.text is None and not self.is_negative:
            raise ConfigError("either prompt or prompt_embeds is required")
        texts = self._get_texts()
        is_nonempty_list = isinstance(texts, Sequence) and len(texts) > 0
        if not is_nonempty_list or not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"{name} must be a str or a list of them, not {self.text!r:.60}")
        check_range(f"the length of {name}", max(map(len, texts)), 0, MAX_PROMPT_CHARACTERS)

    @property
    def prompt_count(self) -> int:
        """The number of prompts, before each is repeated for its videos."""
        return len(self._get_texts() if self.embeds is None else self.embeds)

    def encode(
        self, text_encoder: TextEncoder, model: OpticaTransformer, batch_size: int
    ) -> list[Tensor]:
        """Return an unpadded (L, channels) embedding for each of `batch_size` videos.

        The videos of one prompt are adjacent. A repeated text is encoded once.
        """
        if self.embeds is not None and self.attention_mask is not None:
            embeddings = model.unpad_text(self.embeds, self.attention_mask, len(self.embeds))
        else:
            encode_text = functools.cache(text_encoder.encode)
            embeddings = [encode_text(text, self.is_negative) for text in self._get_texts()]
        repeat_count = batch_size // len(embeddings)
        return [embedding for embedding in embeddings for _ in range(repeat_count)]

    def _get_texts(self) -> Sequence[str]:
        if self.text is None:
            return [""]
        return [self.text] if isinstance(self.text, str) else self.text


def check_prompt_count(name: str, prompts: PromptInput, prompt_count: int) -> None:
    """Raise a ConfigError unless `prompts` broadcasts over a batch of `prompt_count` prompts."""
    if prompts.prompt_count not in (1, prompt_count):
        raise ConfigError(
            f"{name} must have one entry, or one for each prompt ({prompt_count}), "
            f"not {prompts.prompt_count}"
        )


def pad_embeddings(embeddings: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad (L, channels) embeddings to (B, L, channels), and return that with its (B, L) mask."""
    masks = [embedding.new_ones(len(embedding), dtype=torch.bool) for embedding in embeddings]
    return pad_sequence(embeddings, batch_first=True), pad_sequence(masks, batch_first=True)
