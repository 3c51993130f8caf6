"""The paper's quality scorer: a vision-language model's expected rating, as in Q-Align."""

from typing import Any

import torch
from torch import Tensor

from optica.encoders.fingerprint import fingerprint_model
from optica.encoders.text import TOKENIZER_FILES
from optica.encoders.transformers_loader import load_model, translate_load_errors
from optica.errors import CheckpointError
from optica.evaluation.scorers.protocol import FrameScorer
from optica.utils.device import get_default_dtype
from optica.utils.fingerprints import split_hashes
from optica.utils.hub import resolve_model_directory
from optica.utils.safetensors_io import TRANSFORMERS_WEIGHTS_NAME

Q_REALIGN_REPOSITORY = "q-future/Q-ReAlign-Mini-0.8B"
RATING_SCORES = {"excellent": 1.0, "good": 0.75, "fair": 0.5, "poor": 0.25, "bad": 0.0}
_QUESTION = "How would you rate the quality of this image?"
_ANSWER_PREFIX = "The quality of the image is"
_BATCH_SIZE = 8
_FILE_PATTERNS = ("*config.json", "chat_template.*", TRANSFORMERS_WEIGHTS_NAME, *TOKENIZER_FILES)


class VlmScorer(FrameScorer):
    """The expectation of `RATING_SCORES` under the model's softmax over the rating tokens."""

    def __init__(self, name_or_path: str, device: torch.device) -> None:
        import transformers

        directory = resolve_model_directory(name_or_path, _FILE_PATTERNS)
        auto_classes: Any = transformers
        with translate_load_errors(directory):
            self._processor = auto_classes.AutoProcessor.from_pretrained(
                directory, trust_remote_code=False
            )
        model_class = auto_classes.AutoModelForImageTextToText
        self._model = load_model(model_class, directory, get_default_dtype(device)).to(device)
        content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
        question = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        self._prompt = question + _ANSWER_PREFIX
        self._rating_token_ids = [
            self._processor.tokenizer.encode(f" {rating}", add_special_tokens=False)[0]
            for rating in RATING_SCORES
        ]
        if len(set(self._rating_token_ids)) != len(RATING_SCORES):
            raise CheckpointError(
                f"the tokenizer of {name_or_path} must have a distinct first token for each "
                f"rating: {', '.join(RATING_SCORES)}"
            )
        identity = fingerprint_model(
            directory / TRANSFORMERS_WEIGHTS_NAME, context=[self._prompt, self._rating_token_ids]
        )
        self.name = f"{name_or_path} ({split_hashes(identity)[-1][:8]})"

    @torch.no_grad()
    def __call__(self, frames: Tensor, prompt: str) -> Tensor:
        """Score uint8 (F, H, W, 3) frames as (F,). `prompt` is ignored."""
        rating_logits = []
        for batch in frames.split(_BATCH_SIZE):  # all frames have one size, so nothing is padded
            inputs = self._processor(
                text=[self._prompt] * len(batch),
                images=[[frame] for frame in batch.numpy()],
                return_tensors="pt",
            )
            inputs = inputs.to(self._model.device, self._model.dtype)
            logits = self._model(**inputs, logits_to_keep=1, use_cache=False).logits
            rating_logits.append(logits[:, -1, self._rating_token_ids].float().cpu())
        return torch.cat(rating_logits).softmax(1) @ torch.tensor(list(RATING_SCORES.values()))
