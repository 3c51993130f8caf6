"""A transformer's directory: config.json and safetensors, sharded or not. Nothing is unpickled.

safetensors is imported on use, so that a model with random weights runs with only torch.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor, nn

from optica.config.model import ModelConfig
from optica.errors import CheckpointError, add_error_context
from optica.model.sana_config import (
    LONGSANA_CLASS,
    SANA_IMAGE_CLASS,
    SANA_VIDEO_CLASS,
    convert_sana_config,
)
from optica.utils.atomic_save import finish_interrupted_save, save_atomically
from optica.utils.filesystem import (
    PathLike,
    check_format_version,
    check_stored_class,
    find_matching_files,
    read_json,
    write_json,
)
from optica.utils.hub import HubKwargs, lock_if_local, resolve_model_directory
from optica.utils.modified_layers import LayerSpec, check_unmodified
from optica.utils.safetensors_io import (
    DIFFUSERS_WEIGHTS_NAME,
    check_dtype,
    check_tensor_shapes,
    get_shard_index_path,
    get_weight_file_patterns,
    open_safetensors,
    read_headers,
    save_tensors,
)

FORMAT_VERSION = 1
CLASS_NAME = "OpticaTransformer"
CONFIG_NAME = "config.json"
WEIGHTS_NAME = DIFFUSERS_WEIGHTS_NAME
MODEL_FILES = (CONFIG_NAME, WEIGHTS_NAME)

_LOADABLE_CLASSES = (CLASS_NAME, SANA_VIDEO_CLASS, LONGSANA_CLASS)


def load_transformer[Model: nn.Module](
    create_on_meta: Callable[[ModelConfig], Model],
    name_or_path: PathLike,
    *,
    dtype: torch.dtype,
    device: torch.device | str,
    hub_kwargs: HubKwargs,
    stays_on_host: Callable[[str], bool] | None = None,
) -> Model:
    """Build a model from the stored config with `create_on_meta`, and load its weights.

    Args:
        stays_on_host: Selects, by their keys, the tensors to load on the CPU instead of `device`.
    """
    with lock_if_local(name_or_path, hub_kwargs):
        # Validate the config before a long download.
        read_config(
            resolve_transformer_directory(name_or_path, download_weights=False, **hub_kwargs)
        )
        directory = resolve_transformer_directory(name_or_path, **hub_kwargs)
        model = create_on_meta(read_config(directory))
        expected = model.state_dict()
        state_dict = {}
        if stays_on_host is not None:
            state_dict = read_tensors(directory, expected, dtype, "cpu", stays_on_host)
        state_dict |= read_tensors(
            directory, expected, dtype, device, lambda key: key not in state_dict
        )
    model.load_state_dict(state_dict, assign=True)
    return model.eval()


def resolve_transformer_directory(
    name_or_path: PathLike, download_weights: bool = True, **hub_kwargs: Unpack[HubKwargs]
) -> Path:
    """Return the local directory of a transformer, given its path or hub id or its pipeline's."""
    files = MODEL_FILES if download_weights else (CONFIG_NAME,)
    patterns = ["model_index.json", *files, *(f"transformer/{file}" for file in files)]
    directory = resolve_model_directory(name_or_path, patterns, **hub_kwargs)
    return directory / "transformer" if (directory / "transformer").is_dir() else directory


def read_class_name(directory: Path) -> str:
    """Return the class name of the transformer in `directory`.

    LongSANA is recognized in the pipeline's model_index.json too. It has SANA-Video's tensors, so
    loading it as SANA-Video would raise no error.
    """
    class_name = str(read_json(directory / CONFIG_NAME).get("_class_name"))
    index_path = directory.parent / "model_index.json"
    is_in_pipeline = directory.name == "transformer" and index_path.is_file()
    if is_in_pipeline and read_json(index_path).get("transformer") == ["diffusers", LONGSANA_CLASS]:
        return LONGSANA_CLASS
    return class_name


def read_config(directory: Path, allow_image_model: bool = False) -> ModelConfig:
    """Read an Optica or SANA transformer's config.

    Args:
        allow_image_model: Whether to accept SANA-1.5, which must be converted before it can run.
    """
    config_path = directory / CONFIG_NAME
    class_name = read_class_name(directory)
    if class_name == SANA_IMAGE_CLASS:
        if not allow_image_model:
            raise CheckpointError(
                f"{config_path} is for a {class_name}, an image model: start from it with "
                "`optica convert`"
            )
    elif class_name not in _LOADABLE_CLASSES:
        raise CheckpointError(
            f"{config_path} is for a {class_name}, not one of {', '.join(_LOADABLE_CLASSES)}"
        )
    values = {k: v for k, v in read_json(config_path).items() if not k.startswith("_")}
    if class_name == CLASS_NAME:
        check_format_version(values, FORMAT_VERSION, config_path)
        del values["format_version"]
    with add_error_context(config_path):
        if class_name != CLASS_NAME:
            values = convert_sana_config(values, class_name)
        return ModelConfig.from_dict(values)


def read_tensors(
    directory: Path,
    expected: Mapping[str, Tensor],
    dtype: torch.dtype,
    device: torch.device | str,
    key_filter: Callable[[str], bool] = lambda key: True,
) -> dict[str, Tensor]:
    """Read the tensors whose keys pass `key_filter`, and cast them to `dtype` on `device`.

    Raises:
        InputError: `directory` does not have exactly the keys and the shapes of `expected`.
    """
    check_dtype("dtype", dtype)
    headers = read_headers(directory / WEIGHTS_NAME)
    check_tensor_shapes(directory, {key: header.shape for key, header in headers.items()}, expected)
    with ExitStack() as stack:
        paths = {header.path for header in headers.values()}
        files = {path: stack.enter_context(open_safetensors(path)) for path in paths}
        # Copy, so that the model does not stay memory-mapped to a file that may change.
        return {
            key: files[header.path].get_tensor(key).to(device, dtype, copy=True)
            for key, header in headers.items()
            if key_filter(key)
        }


def check_saveable(
    model: nn.Module,
    *,
    layer_spec: LayerSpec,
    expected_tensors: Mapping[str, Tensor],
    dtype: torch.dtype,
) -> None:
    """Raise an InputError if the state dict of `model`, stored in `dtype`, would not restore it."""
    check_dtype("dtype", dtype)
    check_unmodified(
        model,
        layer_spec,
        action="save the transformer",
        hint="To save only the weights of a hooked model, save "
        "OpticaTransformer.from_state_dict(model.config, model.state_dict()).",
    )
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    check_tensor_shapes("the transformer to save", shapes, expected_tensors)


def check_replaceable(directory: Path) -> None:
    """Raise an InputError if `directory` has weights that are not an Optica transformer's."""
    finish_interrupted_save(directory)
    check_stored_class(directory / CONFIG_NAME, CLASS_NAME)
    if (directory / CONFIG_NAME).exists():
        return
    if find_matching_files(directory, get_weight_file_patterns(WEIGHTS_NAME)):
        raise CheckpointError(
            f"{directory} has weights and no config.json, so they may not be Optica's: "
            "save to another directory"
        )


def write_transformer(
    directory: Path,
    config: ModelConfig,
    state_dict: Mapping[str, Tensor],
    dtype: torch.dtype | None,
    max_shard_size: int | str | None,
) -> None:
    """Atomically replace the config and the weights in `directory`.

    Args:
        dtype: The dtype to store the tensors in, or None for their current one.
        max_shard_size: In bytes, or a string such as "2GB". None writes one file.
    """
    check_replaceable(directory)
    tensors = {key: tensor.to("cpu", dtype).contiguous() for key, tensor in state_dict.items()}
    keys_by_file = _assign_shards(tensors, max_shard_size)
    with save_atomically(directory, get_weight_file_patterns(WEIGHTS_NAME)) as staging_directory:
        for file_name, keys in keys_by_file.items():
            save_tensors({key: tensors[key] for key in keys}, staging_directory / file_name)
        if len(keys_by_file) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {key: name for name, keys in keys_by_file.items() for key in keys},
            }
            write_json(get_shard_index_path(staging_directory / WEIGHTS_NAME), index)
        header = {"_class_name": CLASS_NAME, "format_version": FORMAT_VERSION}
        write_json(staging_directory / CONFIG_NAME, header | config.to_dict())


def _assign_shards(
    tensors: dict[str, Tensor], max_shard_size: int | str | None
) -> dict[str, list[str]]:
    """Map each file name to the keys of its tensors. An unsharded save needs no hub library."""
    if not max_shard_size:
        return {WEIGHTS_NAME: list(tensors)}
    from huggingface_hub import split_torch_state_dict_into_shards

    split = split_torch_state_dict_into_shards(
        tensors,
        filename_pattern=WEIGHTS_NAME.replace(".", "{suffix}."),
        max_shard_size=max_shard_size,
    )
    return split.filename_to_tensors
