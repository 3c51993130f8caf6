"""Strict loading of transformers models: a tensor is used as it was saved, or it is an error."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from optica.errors import CheckpointError, InputError, check_state_dict_keys, format_names
from optica.utils.safetensors_io import (
    TRANSFORMERS_WEIGHTS_NAME,
    UNQUANTIZED_DTYPES,
    find_variant,
    iterate_stored_tensors,
)

# Top-level modules that read the base model's output, and so cannot change it.
_HEAD_NAMES = frozenset(
    {"lm_head", "cls", "classifier", "score", "pooler", "decoder", "text_projection"}
)
# Constants that old transformers releases saved, and that current ones compute.
_CONSTANT_BUFFER = re.compile(
    r"(^|\.)(position_ids|rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias)$"
)
# Whether these apply their `attn_logit_softcapping` by default depends on the transformers release:
# 4.57 to 5.17 select SDPA, which ignores it, and 5.27 selects eager attention, which applies it.
_SOFTCAPPED_MODEL_TYPES = ("gemma2", "t5_gemma_module", "vaultgemma")


@contextmanager
def translate_load_errors(directory: Path) -> Iterator[None]:
    """Raise transformers' errors about the files in `directory` as a one-line CheckpointError."""
    from safetensors import SafetensorError

    try:
        yield
    except InputError:
        raise
    except (ImportError, OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(f"cannot load {directory}: {' '.join(str(error).split())}") from error


def load_config(directory: Path) -> Any:
    """Load the transformers config in `directory`, without running remote code."""
    from transformers import AutoConfig

    with translate_load_errors(directory):
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def find_softcapped_configs(config: Any) -> list[Any]:
    """Return those of `config` and its sub-configs whose soft-capping `load_model` turns off."""
    candidates = [config, *vars(config).values()]
    return [
        candidate
        for candidate in candidates
        if getattr(candidate, "model_type", None) in _SOFTCAPPED_MODEL_TYPES
        and candidate.attn_logit_softcapping is not None
    ]


def load_model(
    auto_class: Any, directory: Path, dtype: torch.dtype, optional_prefixes: tuple[str, ...] = ()
) -> Any:
    """Load the model in `directory` on the CPU, in evaluation mode.

    Gemma 2 runs without attention soft-capping, as it did when SANA was trained.

    Args:
        auto_class: A transformers auto class, such as `AutoModel`.
        optional_prefixes: The name prefixes of tensors that may be missing, since the caller
            ignores their output.

    Raises:
        CheckpointError: A tensor is missing, has the wrong shape, would be dropped, or is
            quantized and would be cast without its scale. A head may be left unused.
    """
    if (directory / "adapter_config.json").exists():
        raise CheckpointError(
            f"{directory} has a PEFT adapter (adapter_config.json), which the model's "
            "fingerprint and its copies would omit: save the result of merge_and_unload() instead"
        )
    config = load_config(directory)
    for softcapped_config in find_softcapped_configs(config):
        softcapped_config.attn_logit_softcapping = None
    with translate_load_errors(directory), _suppress_load_report():
        has_quantizer = _has_supported_quantizer(config)
        model, report = auto_class.from_pretrained(
            directory,
            config=config,
            dtype=dtype,
            variant=find_variant(directory / TRANSFORMERS_WEIGHTS_NAME),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # transformers' own error does not name the tensors
        )
    check_state_dict_keys(
        directory,
        missing=(name for name in report["missing_keys"] if not name.startswith(optional_prefixes)),
        unused=_exclude_inert_tensors(model, report["unexpected_keys"]),
        misshapen=(name for name, *_ in report["mismatched_keys"]),
    )
    stored_tensors = iterate_stored_tensors(directory / TRANSFORMERS_WEIGHTS_NAME)
    dtypes_by_name = {name: tensor.dtype for name, tensor in stored_tensors}
    if has_quantizer:
        cast_names = _find_unscaled_fp8_tensors(dtypes_by_name)
    else:
        cast_names = _find_quantized_tensors(model, dtypes_by_name)
    cast_tensors = [
        f"{name} ({dtypes_by_name[name]})"
        for name in sorted(_exclude_inert_tensors(model, cast_names))
    ]
    if cast_tensors:
        raise CheckpointError(
            f"{directory} has quantized weights that transformers would cast without a scale: "
            f"{format_names(cast_tensors, 5)}. Use weights in one of "
            f"{', '.join(UNQUANTIZED_DTYPES)}, or a checkpoint with its scales and a "
            "quantization_config that transformers supports"
        )
    return model.eval()


def _has_supported_quantizer(config: Any) -> bool:
    from transformers.quantizers import AutoHfQuantizer

    quantization = getattr(config, "quantization_config", None)
    return quantization is not None and AutoHfQuantizer.supports_quant_method(quantization)


def _find_quantized_tensors(model: Any, dtypes_by_name: dict[str, str]) -> list[str]:
    """Return the FP8 and integer tensors, other than buffers that `model` holds as integers."""
    # transformers renames modules as it loads, so a buffer is matched by its last component.
    integer_buffers = {
        name.rpartition(".")[2]
        for name, buffer in model.named_buffers()
        if not buffer.is_floating_point()
    }
    return [
        name
        for name, dtype in dtypes_by_name.items()
        if dtype not in UNQUANTIZED_DTYPES and name.rpartition(".")[2] not in integer_buffers
    ]


def _find_unscaled_fp8_tensors(dtypes_by_name: dict[str, str]) -> list[str]:
    """Return the FP8 tensors with no scale, which transformers' FP8 quantizer does not report."""
    scaled_modules = {name.rpartition(".")[0] for name in dtypes_by_name if "scale" in name}
    return [
        name
        for name, dtype in dtypes_by_name.items()
        if dtype.startswith("F8") and name.rpartition(".")[0] not in scaled_modules
    ]


def _exclude_inert_tensors(model: Any, names: Iterable[str]) -> list[str]:
    """Drop from `names` the tensors that cannot affect the output of `model`."""
    remaining = [name for name in names if not _CONSTANT_BUFFER.search(name)]
    if not remaining:
        return []
    prefix = f"{model.base_model_prefix}."
    used_modules = _list_top_level_names(model) | _list_top_level_names(model.base_model)
    heads = (_HEAD_NAMES | _list_saved_head_names(model.config)) - used_modules
    return [name for name in remaining if name.removeprefix(prefix).split(".")[0] not in heads]


def _list_saved_head_names(config: Any) -> set[str]:
    """Return the top-level modules that the class which saved the model adds to its base model."""
    import transformers

    names: set[str] = set()
    for architecture in config.architectures or ():
        saved_class: Any = getattr(transformers, architecture, None)
        if getattr(saved_class, "config_class", None) is type(config):
            with torch.device("meta"):
                saved_model = saved_class(copy.deepcopy(config))
            names |= _list_top_level_names(saved_model) - {saved_model.base_model_prefix}
    return names


def _list_top_level_names(model: Any) -> set[str]:
    return {name.split(".")[0] for name in model.state_dict()}


@contextmanager
def _suppress_load_report() -> Iterator[None]:
    """Silence transformers' table of unused and missing tensors, which `load_model` checks."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
