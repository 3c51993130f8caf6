"""A hash of each kernel's sources, which shows whether a measurement is still current."""

import hashlib
import re
from pathlib import Path

_TRITON_DIRECTORY = "optica/ops/triton"
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_TRITON_IMPORT = re.compile(r"^from optica\.ops\.triton\.(\w+) import", re.MULTILINE)
_HASH_LENGTH = 16


def hash_kernel_sources(root: Path) -> dict[str, str]:
    """Map the name of each CUDA and Triton file in the checkout `root` to a hash.

    The hash covers the file, and the project's headers or Triton modules that it depends on.
    """
    paths = [*root.glob("csrc/*.cu"), *root.glob(f"{_TRITON_DIRECTORY}/[!_]*.py")]
    return {path.name: _hash_with_dependencies(path) for path in sorted(paths)}


def list_changed_kernels(measured: dict[str, str], current: dict[str, str]) -> list[str]:
    """List the files that were edited, added or removed between two `hash_kernel_sources`."""
    return sorted(name for name in measured | current if measured.get(name) != current.get(name))


def _hash_with_dependencies(path: Path) -> str:
    digest = hashlib.sha256()
    paths = [path]
    for source_path in paths:  # grows as dependencies are found
        text = source_path.read_text()
        digest.update(text.encode())
        names = _LOCAL_INCLUDE.findall(text)
        names += [f"{module}.py" for module in _TRITON_IMPORT.findall(text)]
        for name in names:
            if path.with_name(name) not in paths:
                paths.append(path.with_name(name))
    return digest.hexdigest()[:_HASH_LENGTH]
