"""Locate, validate, copy and save the safetensors files of a model.

A model's weights are a single file or the shards of an index, under plain names or the names of a
precision variant. `weights_path` is always the plain name of the single file, such as
transformer/model.safetensors, whether or not that file exists. safetensors is imported on use, so
that a model with random weights needs only torch.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optica.errors import CheckpointError, ConfigError, check_state_dict_keys, format_names
from optica.utils.filesystem import copy_files, read_json, write_atomically, write_json

DIFFUSERS_WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
TRANSFORMERS_WEIGHTS_NAME = "model.safetensors"
# In order of preference, where None means the plain names. These differ only in precision. Any
# other variant, such as `ema`, is a different model.
WEIGHT_VARIANTS = (None, "fp32", "bf16", "fp16")

UNQUANTIZED_DTYPES = ("F64", "F32", "BF16", "F16")  # as safetensors names them
_TORCH_DTYPE_NAMES = ("torch.float64", "torch.float32", "torch.bfloat16", "torch.float16")
_BATCH_NORM_COUNTER_SUFFIX = ".num_batches_tracked"  # the only accepted integer tensor
_SCALE_SUFFIXES = ("scale", "scale_inv", "scale_weight")
_COMPILE_PREFIX = "_orig_mod."
_MAX_LISTED_NAMES = 5
_OS_ERROR_PATTERN = re.compile(r"\(os error (\d+)\)")  # how Rust formats an errno


class TensorHeader(NamedTuple):
    """The file, shape and safetensors dtype of a stored tensor."""

    path: Path
    shape: tuple[int, ...]
    dtype: str


def get_shard_index_path(weights_path: Path, variant: str | None = None) -> Path:
    """Return the path of the shard index, such as model.safetensors.index.fp16.json."""
    return _add_variant(weights_path.with_name(f"{weights_path.name}.index.json"), variant)


def get_weight_file_patterns(weights_name: str) -> tuple[str, ...]:
    """Return globs of the single file, the index and the shards, which a new save replaces."""
    shard_pattern = weights_name.replace(".safetensors", "-*-of-*.safetensors")
    return weights_name, f"{weights_name}.index.json", shard_pattern


def find_variant(weights_path: Path) -> str | None:
    """Return the first of `WEIGHT_VARIANTS` that exists, or None if there are no weights."""
    for variant in WEIGHT_VARIANTS:
        if _has_variant(weights_path, variant):
            return variant
    return None


def list_weight_files(weights_path: Path) -> list[Path]:
    """Return the safetensors files of the variant that `find_variant` selects."""
    return _list_variant_files(weights_path, find_variant(weights_path))


def list_model_files(weights_path: Path) -> list[Path]:
    """Return the paths of the config, the weights and, if they are shards, their index."""
    variant = find_variant(weights_path)
    weight_files = _list_variant_files(weights_path, variant)
    paths = [weights_path.with_name("config.json"), *weight_files]
    if weight_files != [_add_variant(weights_path, variant)]:
        paths.append(get_shard_index_path(weights_path, variant))
    return paths


def is_saved_by_diffusers(directory: Path) -> bool:
    """Return whether diffusers wrote the config.json in `directory`."""
    config_path = directory / "config.json"
    return config_path.is_file() and "_diffusers_version" in read_json(config_path)


def download_weights(
    root: Path, weights_paths: Sequence[Path], download: Callable[[list[Path]], object]
) -> None:
    """Download exactly one variant of each model that a repository has.

    Args:
        root: The local snapshot, which already has the configs and the plain shard indexes.
        weights_paths: The `weights_path` of each model, relative to `root`.
        download: A function that adds files to the snapshot, and ignores those that the repository
            does not have. Its paths are relative to `root`.
    """
    missing_paths = list(weights_paths)
    for variant in WEIGHT_VARIANTS:
        if not missing_paths:
            return
        if variant is not None:
            download([get_shard_index_path(path, variant) for path in missing_paths])
        files = set()
        for path in missing_paths:
            files.update(_list_variant_files(root / path, variant))
            # transformers reads the single file in preference to the shards.
            if not is_saved_by_diffusers(root / path.parent):
                files.add(_add_variant(root / path, variant))
        download(sorted(file.relative_to(root) for file in files))
        missing_paths = [
            path
            for path in missing_paths
            if (root / path.parent / "config.json").is_file()
            and not _has_variant(root / path, variant)
        ]


def copy_model(weights_path: Path, output_directory: Path) -> None:
    """Copy a model's config and weights under plain names, which precede any stale variant."""
    variant = find_variant(weights_path)
    if variant is None:
        copy_files(output_directory, list_model_files(weights_path))
        return
    source_files = _list_variant_files(weights_path, variant)
    copy_files(output_directory, [weights_path.with_name("config.json")])
    plain_names = {path.name: path.name.replace(f".{variant}", "") for path in source_files}
    for source_file in source_files:
        with write_atomically(output_directory / plain_names[source_file.name]) as temporary_path:
            shutil.copyfile(source_file, temporary_path)
    if source_files != [_add_variant(weights_path, variant)]:
        index = read_json(get_shard_index_path(weights_path, variant))
        index["weight_map"] = {key: plain_names[name] for key, name in index["weight_map"].items()}
        write_json(get_shard_index_path(output_directory / weights_path.name), index)


def iterate_stored_tensors(weights_path: Path) -> Iterator[tuple[str, TensorHeader]]:
    """Yield each tensor's name and header, without reading or validating its values."""
    for path in list_weight_files(weights_path):
        with open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                yield name, TensorHeader(path, tuple(header.get_shape()), header.get_dtype())


def read_headers(weights_path: Path) -> dict[str, TensorHeader]:
    """Return every tensor's header by name.

    Raises:
        CheckpointError: A loader would skip or cast a tensor silently, because it is stored twice,
            has torch.compile's prefix, or is quantized.
    """
    headers: dict[str, TensorHeader] = {}
    for name, header in iterate_stored_tensors(weights_path):
        if name in headers:
            raise CheckpointError(f"{name} is in both {headers[name].path} and {header.path}")
        headers[name] = header
    _check_no_compile_prefix(headers, weights_path.parent)
    _check_unquantized(headers, weights_path.parent)
    return headers


def check_tensor_shapes(
    source: object, shapes: Mapping[str, Sequence[int]], expected: Mapping[str, Any]
) -> None:
    """Raise a CheckpointError unless `shapes` has exactly the names and shapes of `expected`.

    Args:
        source: The origin of the tensors, for the error message.
        shapes: The actual shapes by tensor name.
        expected: A state dict, which may be on the meta device.
    """
    misshapen = (
        f"{name} {tuple(shapes[name])}, expected {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in shapes and tuple(shapes[name]) != tuple(tensor.shape)
    )
    check_state_dict_keys(
        source,
        missing=expected.keys() - shapes,
        unused=shapes.keys() - expected,
        misshapen=misshapen,
    )


def check_dtype(parameter_name: str, dtype: object) -> None:
    """Raise a ConfigError unless weights can be cast to `dtype` without a scale."""
    if isinstance(dtype, str) or str(dtype) not in _TORCH_DTYPE_NAMES:
        raise ConfigError(
            f"{parameter_name} must be one of {', '.join(_TORCH_DTYPE_NAMES)}, not {dtype!r}"
        )


def open_safetensors(path: Path) -> Any:
    """Return `safetensors.safe_open(path)`. Raise a CheckpointError if it is missing or damaged."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        message = f"{path.parent} has no {path.name}"
        variant_files = sorted(file.name for file in path.parent.glob(f"{path.stem}.*.safetensors"))
        if variant_files:
            names = format_names(variant_files, _MAX_LISTED_NAMES)
            message += f". Of {names}, rename the one to load"
        raise CheckpointError(message)
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def save_tensors(tensors: dict[str, Any], path: Path) -> None:
    """Write a safetensors file atomically.

    Raises:
        OSError: The write failed. For a full disk or quota it is a DiskFullError.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with write_atomically(path) as temporary_path:
        try:
            save_file(tensors, temporary_path)
        except SafetensorError as error:  # it wraps I/O errors, and has their errno only as text
            match = _OS_ERROR_PATTERN.search(str(error))
            if match is None:
                raise OSError(f"cannot write {path}: {error}") from None
            error_number = int(match[1])
            raise OSError(error_number, os.strerror(error_number), os.fspath(path)) from None


def _check_no_compile_prefix(headers: Mapping[str, TensorHeader], directory: Path) -> None:
    prefixed_names = sorted(name for name in headers if _COMPILE_PREFIX in name)
    if prefixed_names:
        raise CheckpointError(
            f"{directory} has tensor names with the prefix {_COMPILE_PREFIX!r}, which "
            f"torch.compile adds: {format_names(prefixed_names, _MAX_LISTED_NAMES)}. Remove the "
            "prefix, or save the model that was compiled instead of its wrapper"
        )


def _check_unquantized(headers: Mapping[str, TensorHeader], directory: Path) -> None:
    quantized_tensors = sorted(
        f"{name} ({header.dtype})"
        for name, header in headers.items()
        if header.dtype not in UNQUANTIZED_DTYPES and not name.endswith(_BATCH_NORM_COUNTER_SUFFIX)
    )
    if not quantized_tensors:
        return
    details = format_names(quantized_tensors, _MAX_LISTED_NAMES)
    scale_names = sorted(name for name in headers if name.endswith(_SCALE_SUFFIXES))
    if scale_names:
        details += f", with the scales {format_names(scale_names, _MAX_LISTED_NAMES)}"
    raise CheckpointError(
        f"{directory} has quantized or integer weights: {details}. "
        f"Dequantize them to one of {', '.join(UNQUANTIZED_DTYPES)}"
    )


def _add_variant(path: Path, variant: str | None) -> Path:
    return path if variant is None else path.with_suffix(f".{variant}{path.suffix}")


def _has_variant(weights_path: Path, variant: str | None) -> bool:
    single_file = _add_variant(weights_path, variant)
    return single_file.is_file() or get_shard_index_path(weights_path, variant).is_file()


def _list_variant_files(weights_path: Path, variant: str | None) -> list[Path]:
    """Return the files that the model's own library would read.

    If both layouts exist, diffusers reads the shards, and transformers reads the single file.
    """
    single_file = _add_variant(weights_path, variant)
    index_path = get_shard_index_path(weights_path, variant)
    if not index_path.is_file():
        return [single_file]
    if single_file.is_file() and not is_saved_by_diffusers(weights_path.parent):
        return [single_file]
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index_path} has no weight_map")
    for shard_name in weight_map.values():
        if not isinstance(shard_name, str) or Path(shard_name).name != shard_name:
            raise CheckpointError(
                f"{index_path} names files outside its directory: {shard_name!r:.200}"
            )
    return [weights_path.with_name(name) for name in sorted(set(weight_map.values()))]
