"""Fingerprints of datasets and models, which runs, caches and output directories store.

A fingerprint is a sequence of hashes joined by hyphens. Each hash covers more than the one before
it. Release 0.5.0 stored only the first, which covers a sample, so its definition must not change.
"""

import hashlib
import json
from collections.abc import Iterable

_SEPARATOR = "-"
_HASH_LENGTH = 20  # hexadecimal digits


def hash_json(value: object) -> str:
    """Return a truncated SHA-256 of `value` as JSON with sorted keys."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_HASH_LENGTH]


def hash_json_stream(values: Iterable[object]) -> str:
    """Hash a sequence of any length in constant memory."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(f"{json.dumps(value, sort_keys=True)}\n".encode())
    return digest.hexdigest()[:_HASH_LENGTH]


def join_hashes(*hashes: str) -> str:
    """Return the fingerprint of `hashes`, ordered from the least to the most complete."""
    return _SEPARATOR.join(hashes)


def split_hashes(fingerprint: str) -> list[str]:
    """Return the hashes that `join_hashes` combined."""
    return fingerprint.split(_SEPARATOR)


def fingerprints_match(first: object, second: object) -> bool:
    """Compare the hashes that both fingerprints have. A missing one matches only a missing one."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return first == second
    pairs = zip(split_hashes(first), split_hashes(second), strict=False)
    return all(first_hash == second_hash for first_hash, second_hash in pairs)
