"""The pipeline directory: reading its configs, downloading its weights and replacing it.

Optica's format is described by model_index.json. SANA-Video and LongSANA directories load as they
are.
"""

import filecmp
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple, Unpack

from optica.config.encoding import PromptConfig, VAECompression, VAEMode
from optica.config.generation import GenerationConfig
from optica.config.model import ModelConfig
from optica.config.parsing import apply_overrides
from optica.encoders import text, vae
from optica.errors import CheckpointError, ConfigError
from optica.generation import sana_pipelines
from optica.model import serialization as model_serialization
from optica.model.sana_config import LONGSANA_CLASS
from optica.utils.atomic_save import finish_interrupted_save, save_atomically
from optica.utils.filesystem import (
    PathLike,
    check_format_version,
    check_stored_class,
    find_matching_files,
    read_json,
    write_json,
)
from optica.utils.hub import HubKwargs, is_local_directory, resolve_model_directory
from optica.utils.safetensors_io import get_weight_file_patterns

FORMAT_VERSION = 1
PIPELINE_CLASS_NAME = "OpticaPipeline"
MODEL_INDEX_FILE = "model_index.json"
CONVERSION_FILE = "conversion.json"  # present only in a converted model that is not yet trained
BUNDLED_MODEL = Path(__file__).parents[1] / "bundled"
DISTILLED_SUBFOLDER = "distilled"  # the bundled model's 4-step student

_CONFIG_FILES = (
    MODEL_INDEX_FILE,
    CONVERSION_FILE,
    "transformer/config.json",
    "vae/config.json",
    sana_pipelines.SCHEDULER_CONFIG_FILE,
)
_COMPONENT_FILES = (
    *(f"transformer/{name}" for name in model_serialization.MODEL_FILES),
    *vae.PIPELINE_FILES,
    *text.PIPELINE_FILES,
)


@dataclass(frozen=True)
class PipelineConfig(GenerationConfig):
    """The content of model_index.json. The field names are its keys."""

    vae_mode: VAEMode = "image"
    wording: PromptConfig = PromptConfig()  # the prompt preprocessing
    base_model: str | None = None  # the hub id from which the weights descend

    @property
    def defaults(self) -> GenerationConfig:
        """The fields that are a pipeline's `defaults`."""
        names = [field.name for field in fields(GenerationConfig)]
        return GenerationConfig(**{name: getattr(self, name) for name in names})


class PipelineMetadata(NamedTuple):
    """What a pipeline's config files say about it, without its weights."""

    directory: Path  # a local directory, or a snapshot in the hub's cache
    pipeline_config: PipelineConfig
    model_config: ModelConfig
    compression: VAECompression


def read_pipeline_metadata(
    name: PathLike | None, **hub_kwargs: Unpack[HubKwargs]
) -> PipelineMetadata:
    """Read a pipeline's configs. No weights are downloaded, so invalid input fails quickly.

    Args:
        name: A directory or a hub id. None is the bundled model.
        **hub_kwargs: As in `OpticaPipeline.from_pretrained`.
    """
    source = BUNDLED_MODEL if name is None else name
    directory = resolve_model_directory(source, _CONFIG_FILES, **hub_kwargs)
    pipeline_config = _read_pipeline_config(directory)
    if name is not None and not is_local_directory(name):
        pipeline_config = apply_overrides(pipeline_config, {"base_model": str(name)})
    return PipelineMetadata(
        directory=directory,
        pipeline_config=pipeline_config,
        model_config=model_serialization.read_config(directory / "transformer"),
        compression=vae.read_compression(directory / "vae", pipeline_config.vae_mode),
    )


def download_pipeline(
    name: PathLike | None, include_vae: bool = True, **hub_kwargs: Unpack[HubKwargs]
) -> PipelineMetadata:
    """Do `read_pipeline_metadata`, and then download the weights if `name` is a hub id.

    Without `include_vae`, only the config of the VAE is downloaded.
    """
    metadata = read_pipeline_metadata(name, **hub_kwargs)
    if name is None:
        return metadata
    files = [file for file in _COMPONENT_FILES if include_vae or file not in vae.PIPELINE_FILES]
    directory = resolve_model_directory(name, [*_CONFIG_FILES, *files], **hub_kwargs)
    return metadata._replace(directory=directory)


@contextmanager
def stage_pipeline_directory(directory: Path, config: PipelineConfig) -> Iterator[Path]:
    """Yield a staging directory for the components, and move it into `directory` afterward.

    model_index.json is written from `config`. On an error, an earlier pipeline stays intact.
    """
    finish_interrupted_save(directory)
    check_stored_class(directory / MODEL_INDEX_FILE, PIPELINE_CLASS_NAME)
    model_serialization.check_replaceable(directory / "transformer")
    is_pipeline = (directory / MODEL_INDEX_FILE).exists()
    # In a directory that is not yet a pipeline, files with those names belong to the user.
    stale_patterns = _list_stale_patterns() if is_pipeline else []
    with save_atomically(directory, stale_patterns) as staging_directory:
        yield staging_directory
        if not is_pipeline:
            _check_no_foreign_files(staging_directory, directory)
        header = {"_class_name": PIPELINE_CLASS_NAME, "format_version": FORMAT_VERSION}
        write_json(staging_directory / MODEL_INDEX_FILE, header | asdict(config))


def _read_pipeline_config(directory: Path) -> PipelineConfig:
    if (directory / "model" / MODEL_INDEX_FILE).exists():
        raise CheckpointError(f"{directory} is a training run: its model is {directory / 'model'}")
    path = directory / MODEL_INDEX_FILE
    content = read_json(path)
    class_name = content.pop("_class_name", None)
    if class_name in sana_pipelines.VIDEO_PIPELINE_CLASSES:
        if model_serialization.read_class_name(directory / "transformer") == LONGSANA_CLASS:
            return apply_overrides(PipelineConfig(), sana_pipelines.get_longsana_settings())
        return apply_overrides(PipelineConfig(), sana_pipelines.read_sana_video_settings(directory))
    if class_name == sana_pipelines.IMAGE_PIPELINE_CLASS:
        raise CheckpointError(
            f"{path} is for a {class_name}, an image model: start from it with `optica convert`"
        )
    if class_name != PIPELINE_CLASS_NAME:
        raise CheckpointError(
            f"{path} is for a {class_name}, not an {PIPELINE_CLASS_NAME} or a "
            f"{sana_pipelines.VIDEO_PIPELINE_CLASSES[0]}"
        )
    check_format_version(content, FORMAT_VERSION, path)
    del content["format_version"]
    return apply_overrides(PipelineConfig(), content)


def _list_stale_patterns() -> list[str]:
    """Return globs for an earlier pipeline's files, which a new save may not overwrite by name."""
    patterns = [CONVERSION_FILE]
    for name in _COMPONENT_FILES:
        if name.endswith(".safetensors"):
            patterns += get_weight_file_patterns(name)
    patterns += [f"tokenizer/{pattern}" for pattern in text.TOKENIZER_FILES]
    return patterns


def _check_no_foreign_files(staging_directory: Path, directory: Path) -> None:
    """Reject a save that would replace encoder files that Optica did not write."""
    patterns = ["vae/*", "text_encoder/*", "tokenizer/*"]
    for path in sorted(find_matching_files(staging_directory, patterns)):
        target = directory / path.relative_to(staging_directory)
        if target.exists() and not filecmp.cmp(path, target, shallow=False):
            raise ConfigError(
                f"{directory} is not an Optica pipeline, and the save would replace {target}: "
                "save to another directory"
            )
