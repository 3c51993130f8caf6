"""Text encoders: any transformers model, and a built-in one with no weights."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from optica.config.encoding import PromptConfig
from optica.encoders.fingerprint import fingerprint_model
from optica.encoders.transformers_loader import (
    find_softcapped_configs,
    load_config,
    load_model,
    translate_load_errors,
)
from optica.errors import CheckpointError, ConfigError, format_names
from optica.utils.filesystem import PathLike, copy_files, find_matching_files, read_json, write_json
from optica.utils.hub import resolve_model_directory
from optica.utils.safetensors_io import TRANSFORMERS_WEIGHTS_NAME, copy_model

_DEFAULT_PROMPT_CONFIG = PromptConfig()
_MODEL_FILES = ("config.json", TRANSFORMERS_WEIGHTS_NAME)
PIPELINE_FILES = (*(f"text_encoder/{file}" for file in _MODEL_FILES), "tokenizer/*")
TOKENIZER_FILES = (
    "tokenizer*",
    "*_tokens*.json",
    "spiece.model",
    "sentencepiece*.model",
    "vocab.*",
    "merges.txt",
)

# These strings are stored in models, datasets and runs, so they must not change.
HASH_ENCODER_NAME = "words"  # in recipes, and as the encoder's identity
_HASH_ENCODER_CLASS_NAME = "Words"  # the `_class_name` of its config.json
NO_SOFTCAP = "no-softcap"  # an embedding variant, in a dataset's caption keys and in run.json
_FINGERPRINT_PROMPT = "A red ball, at 16 fps."  # its token ids are part of an identity

log = logging.getLogger(__name__)


class TextEncoder(Protocol):
    """A frozen encoder from a prompt to a sequence of embeddings.

    Attributes:
        channels: The size of an embedding.
        prompt_config: The preprocessing that is applied to each prompt.
        embedding_variant: Set if release 0.5.0 may have computed different embeddings from an
            encoder with the same identity.
    """

    channels: int
    prompt_config: PromptConfig = _DEFAULT_PROMPT_CONFIG
    embedding_variant: str | None = None

    @property
    def identity(self) -> str:
        """A string that is equal for encoders with equal embeddings, given one `prompt_config`."""

    def encode(self, prompt: str, negative: bool = False) -> Tensor:
        """Return (L, channels) embeddings with no padding, for L from 1 to `max_tokens`.

        Args:
            negative: Whether this is the negative prompt of classifier-free guidance, which gets
                no instruction or motion score.
        """

    def save(self, pipeline_directory: Path) -> None:
        """Write the encoder's subdirectories in `pipeline_directory`."""


def load_text_encoder(
    name: PathLike,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    offload: bool = False,
    prompt_config: PromptConfig = _DEFAULT_PROMPT_CONFIG,
) -> TextEncoder:
    """Load a text encoder for inference.

    Args:
        name: "words", or the directory or hub id of a transformers model or of a pipeline.
        dtype: The dtype of the weights.
        device: The device that the encoder runs on.
        offload: Whether to hold the weights in host memory, and copy each layer to `device` only
            while it runs.
        prompt_config: The preprocessing to apply to each prompt.
    """
    vocabulary = None
    if name != HASH_ENCODER_NAME:
        root = resolve_model_directory(name, [*_MODEL_FILES, *TOKENIZER_FILES, *PIPELINE_FILES])
        model_directory = _find_component_directory(root, "text_encoder")
        config = read_json(model_directory / "config.json")
        if config.get("_class_name") != _HASH_ENCODER_CLASS_NAME:
            return PretrainedTextEncoder(
                model_directory,
                _find_component_directory(root, "tokenizer"),
                dtype=dtype,
                device=torch.device(device),
                offload=offload,
                prompt_config=prompt_config,
            )
        vocabulary = config["vocabulary"]
    if prompt_config != _DEFAULT_PROMPT_CONFIG:
        raise ConfigError(
            f"the text encoder `{HASH_ENCODER_NAME}` takes no wording: remove that field, or set "
            "text_encoder to a transformers model"
        )
    return HashTextEncoder(vocabulary)


@contextmanager
def import_transformers_in_background(pipeline_directory: Path) -> Iterator[None]:
    """Import transformers on another thread during the block, if the pipeline has a tokenizer.

    The import takes seconds, and copying weights to a GPU releases the GIL. The block must not
    import transformers or diffusers. A failed import is left for `load_text_encoder` to report.
    """

    def import_transformers() -> None:
        from transformers import AutoTokenizer, PreTrainedModel  # noqa: F401

    with ThreadPoolExecutor(max_workers=1) as executor:
        if (pipeline_directory / "tokenizer").is_dir():
            executor.submit(import_transformers)
        yield


def _find_component_directory(root: Path, component: str) -> Path:
    """Return a pipeline's subdirectory for `component`, or `root` if it is a bare model."""
    return root / component if (root / component).is_dir() else root


def _warn_if_truncated(token_count: int, max_token_count: int) -> None:
    if token_count > max_token_count:
        log.warning(
            "a prompt has %d tokens, and only the first %d are read", token_count, max_token_count
        )


class HashTextEncoder(TextEncoder):
    """An encoder with no weights: a start token, then a hashed vector of +-1 for each word.

    Word order is not encoded. The transformer learns what each vector means, so a word that it was
    not trained on would be noise to it.

    Args:
        vocabulary: If given, any other word is dropped, with a warning.
    """

    channels = 64
    identity = HASH_ENCODER_NAME

    def __init__(self, vocabulary: Iterable[str] | None = None) -> None:
        self.vocabulary = None if vocabulary is None else set(vocabulary)

    @staticmethod
    def split_words(text: str) -> list[str]:
        """Return the Unicode-normalized, case-folded words of `text`."""
        return re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())

    def encode(self, prompt: str, negative: bool = False) -> Tensor:
        """Return the (L, 64) hashes of the start token and of the words of `prompt`."""
        words = ["", *self._drop_unknown_words(self.split_words(prompt))]
        _warn_if_truncated(len(words), self.prompt_config.max_tokens)
        words = words[: self.prompt_config.max_tokens]
        digests = (hashlib.shake_128(word.encode()).digest(self.channels // 8) for word in words)
        bits = np.unpackbits(np.frombuffer(b"".join(digests), np.uint8))
        return torch.from_numpy(bits).view(-1, self.channels) * 2.0 - 1

    def save(self, pipeline_directory: Path) -> None:
        """Write the vocabulary to text_encoder/config.json."""
        vocabulary = None if self.vocabulary is None else sorted(self.vocabulary)
        config = {"_class_name": _HASH_ENCODER_CLASS_NAME, "vocabulary": vocabulary}
        write_json(pipeline_directory / "text_encoder" / "config.json", config)

    def _drop_unknown_words(self, words: list[str]) -> list[str]:
        vocabulary = self.vocabulary
        if vocabulary is None or vocabulary.issuperset(words):
            return words
        unknown_words = [f'"{word}"' for word in dict.fromkeys(words) if word not in vocabulary]
        log.warning(
            "this small model does not know %s, and ignores those words. It knows only: %s. "
            "For real video, train a model on your own clips (`optica prepare`, then "
            "`optica train`) and pass its directory to --model or from_pretrained.",
            format_names(unknown_words, max_count=10),
            format_names(sorted(vocabulary), max_count=100),
        )
        return [word for word in words if word in vocabulary]


class PretrainedTextEncoder(TextEncoder):
    """The final hidden states of a transformers encoder or decoder. See `load_text_encoder`."""

    def __init__(
        self,
        model_directory: Path,
        tokenizer_directory: Path,
        *,
        dtype: torch.dtype,
        device: torch.device,
        offload: bool,
        prompt_config: PromptConfig,
    ) -> None:
        self._model, self._tokenizer = _load_model_and_tokenizer(
            model_directory, tokenizer_directory, dtype
        )
        if find_softcapped_configs(load_config(model_directory)):
            self.embedding_variant = NO_SOFTCAP
        if offload:
            from accelerate import cpu_offload

            cpu_offload(self._model.eval(), device)
        else:
            self._model.to(device).eval()
        self.prompt_config = prompt_config
        self._device = device
        self._weights_path = model_directory / TRANSFORMERS_WEIGHTS_NAME
        self._tokenizer_files = find_matching_files(tokenizer_directory, TOKENIZER_FILES)
        self._empty_prompt_embedding = self._embed_text("")  # the usual negative prompt
        self.channels = self._empty_prompt_embedding.shape[1]

    @cached_property
    def identity(self) -> str:
        """The fingerprint of the weights, the config and the tokenizer."""
        token_ids = self._tokenizer.encode(_FINGERPRINT_PROMPT)
        return fingerprint_model(self._weights_path, token_ids, context=self._tokenizer.get_vocab())

    def encode(self, prompt: str, negative: bool = False) -> Tensor:
        """Return the (L, channels) hidden states of `prompt`, without those of the instruction."""
        text = self.prompt_config.preprocess_prompt(prompt, negative)
        instruction = self.prompt_config.instruction
        if instruction and not negative:
            # As in SANA, two of the instruction's tokens remain: the start token, and the last one,
            # which is a space that merges with the prompt's first word.
            skipped_count = max(0, len(self._tokenizer.encode(instruction)) - 2)
            return self._embed_text(instruction + text, skipped_count)
        return self._embed_text(text) if text else self._empty_prompt_embedding.clone()

    def save(self, pipeline_directory: Path) -> None:
        """Copy the original files to text_encoder/ and tokenizer/."""
        copy_model(self._weights_path, pipeline_directory / "text_encoder")
        copy_files(pipeline_directory / "tokenizer", self._tokenizer_files)

    @torch.no_grad()
    def _embed_text(self, text: str, skipped_count: int = 0) -> Tensor:
        """Return the hidden states, excluding those of `skipped_count` tokens after the first."""
        tokenizer = self._tokenizer
        max_count = min(self.prompt_config.max_tokens, tokenizer.model_max_length - skipped_count)
        _warn_if_truncated(len(tokenizer.encode(text, verbose=False)) - skipped_count, max_count)
        token_ids = tokenizer.encode(text, truncation=True, max_length=max_count + skipped_count)
        # Some tokenizers, such as GPT-2's, add no special token to an empty prompt.
        batch = torch.tensor([token_ids or [tokenizer.eos_token_id]], device=self._device)
        states = self._model(batch, attention_mask=torch.ones_like(batch)).last_hidden_state[0]
        return torch.cat([states[:1], states[1 + skipped_count :]])


def _load_model_and_tokenizer(
    model_directory: Path, tokenizer_directory: Path, dtype: torch.dtype
) -> tuple[Any, Any]:
    import transformers

    # With no files, transformers would create a tokenizer with an empty vocabulary.
    if not find_matching_files(tokenizer_directory, TOKENIZER_FILES):
        raise CheckpointError(
            f"{tokenizer_directory} has no tokenizer: expected a file such as tokenizer.json"
        )
    config = load_config(model_directory)
    auto_class: Any = transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        # This class omits a T5's decoder, which a checkpoint need not have.
        auto_class = transformers.AutoModelForTextEncoding
    model = load_model(auto_class, model_directory, dtype, optional_prefixes=("pooler.",))
    with translate_load_errors(tokenizer_directory):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_directory, config=config)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    return model, tokenizer
