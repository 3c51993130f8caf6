"""Content fingerprints of stored models, since each pipeline holds a copy under its own path."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optica.utils.filesystem import find_matching_files, read_json
from optica.utils.fingerprints import hash_json, join_hashes
from optica.utils.safetensors_io import (
    DIFFUSERS_WEIGHTS_NAME,
    TRANSFORMERS_WEIGHTS_NAME,
    list_weight_files,
    open_safetensors,
)

_SAMPLED_VALUE_COUNT = 256  # from the first row of each tensor
_CHUNK_VALUE_COUNT = 2**22  # bounds the memory that a thread takes to convert a tensor
_THREAD_COUNT = 8
# Suffixes of the config keys that describe how a model was saved, and not what it computes.
_IGNORED_CONFIG_KEYS = ("_version", "dtype", "_name_or_path", "architectures", "use_cache")


class _TensorSummary(NamedTuple):
    sample: str  # JSON: the shape and the first values
    digest: str  # SHA-256 of every value


def fingerprint_model(weights_path: Path, *extra_values: object, context: object = None) -> str:
    """Hash a stored model's config and every value of its weights.

    Values are rounded to bf16 and tensors are taken in the order of their names, so sharding, a
    conversion to bf16 and a prefix common to all names do not change the result.

    Args:
        weights_path: The path that the weights would have if they were not sharded.
        extra_values: JSON values that both the sampled hash and the full hash depend on.
        context: A JSON value that only the full hash depends on. Unlike `extra_values`, a caller
            can add it without invalidating the fingerprints that release 0.5.0 stored.

    Returns:
        The hash of a sample of each tensor, which release 0.5.0 stored, joined to the full hash.
    """
    summaries = _summarize_tensors(weights_path)
    return _hash_summaries(summaries, _read_config(weights_path), extra_values, context)


def fingerprint_state_dict(state_dict: Mapping[str, Tensor], config: Mapping[str, Any]) -> str:
    """Return what `fingerprint_model` would for these tensors, stored with `config`."""
    summaries = [_summarize_tensor(state_dict[name].cpu()) for name in sorted(state_dict)]
    return _hash_summaries(summaries, config, extra_values=(), context=None)


def fingerprint_pipeline(directory: Path, include_vae: bool = True) -> str:
    """Fingerprint all that a pipeline's videos depend on, without loading it.

    The first of the two hashes depends only on the transformer.

    Args:
        include_vae: False if another VAE replaces the stored one, whose weights may be absent.
    """
    index = read_json(directory / "model_index.json")
    tokenizer_files = sorted(find_matching_files(directory, ["tokenizer/[!.]*"]))
    context = [
        index.get("wording"),
        index.get("vae_mode"),
        _describe_encoder(directory / "vae" / DIFFUSERS_WEIGHTS_NAME) if include_vae else None,
        _describe_encoder(directory / "text_encoder" / TRANSFORMERS_WEIGHTS_NAME),
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in tokenizer_files],
    ]
    return fingerprint_model(directory / "transformer" / DIFFUSERS_WEIGHTS_NAME, context=context)


def _hash_summaries(
    summaries: list[_TensorSummary],
    config: Mapping[str, Any],
    extra_values: tuple[object, ...],
    context: object,
) -> str:
    samples = [summary.sample for summary in summaries]
    sampled_hash = hash_json([sorted(samples), config, extra_values])
    return join_hashes(sampled_hash, hash_json([sampled_hash, summaries, context]))


def _describe_encoder(weights_path: Path) -> object:
    """Return the encoder's fingerprint, or the config of a built-in one, which has no weights."""
    has_weights = any(weights_path.parent.glob("*.safetensors"))
    return fingerprint_model(weights_path) if has_weights else _read_config(weights_path)


def _read_config(weights_path: Path) -> dict[str, Any]:
    config = read_json(weights_path.with_name("config.json"))
    return {key: value for key, value in config.items() if not key.endswith(_IGNORED_CONFIG_KEYS)}


def _summarize_tensors(weights_path: Path) -> list[_TensorSummary]:
    paths_by_name: dict[str, Path] = {}
    for path in list_weight_files(weights_path):
        with open_safetensors(path) as file:
            paths_by_name |= dict.fromkeys(file.keys(), path)

    def summarize_stored_tensor(name: str) -> _TensorSummary:
        with open_safetensors(paths_by_name[name]) as file:
            return _summarize_tensor(file.get_tensor(name))

    # Both torch and hashlib release the GIL.
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return list(executor.map(summarize_stored_tensor, sorted(paths_by_name)))


def _summarize_tensor(tensor: Tensor) -> _TensorSummary:
    first_row = tensor[:1] if tensor.ndim else tensor
    first_values = first_row.flatten()[:_SAMPLED_VALUE_COUNT].to(torch.bfloat16).tolist()
    dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
    digest = hashlib.sha256()
    for chunk in tensor.flatten().split(_CHUNK_VALUE_COUNT):
        digest.update(chunk.to(dtype).view(torch.uint8).numpy().data)
    return _TensorSummary(json.dumps([tensor.shape, first_values]), digest.hexdigest())
