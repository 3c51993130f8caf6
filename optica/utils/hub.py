"""Resolve a model by its local path or Hugging Face hub id, and upload one.

huggingface_hub is imported on use, so that loading a local model does not need it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypedDict, Unpack

from optica.errors import CheckpointError, ConfigError
from optica.utils.atomic_save import finish_interrupted_save, lock_for_loading
from optica.utils.filesystem import PathLike, check_stored_class, to_local_path
from optica.utils.output_directory import RUN_OUTPUT, read_manifest
from optica.utils.safetensors_io import download_weights, get_shard_index_path


class HubKwargs(TypedDict, total=False):
    """The keyword arguments of every `from_pretrained`.

    All except `subfolder` are passed to `huggingface_hub.snapshot_download`.
    """

    subfolder: str | None
    revision: str | None
    cache_dir: str | Path | None
    token: str | bool | None
    local_files_only: bool


def is_local_directory(name_or_path: PathLike) -> bool:
    """Return whether a model's name is an existing directory, which precedes an equal hub id."""
    return to_local_path(name_or_path).is_dir()


def canonicalize_model_name(name_or_path: PathLike) -> str:
    """Return a directory's absolute path without symlinks, or a hub id unchanged."""
    if is_local_directory(name_or_path):
        return str(to_local_path(name_or_path).resolve())
    return str(name_or_path)


def lock_if_local(
    name_or_path: PathLike | None, hub_kwargs: HubKwargs
) -> AbstractContextManager[None]:
    """Block saves to a local model's directory while it loads. A hub snapshot never changes."""
    if name_or_path is None:
        return nullcontext()
    directory = to_local_path(Path(name_or_path, hub_kwargs.get("subfolder") or ""))
    return lock_for_loading(directory) if directory.is_dir() else nullcontext()


def resolve_model_directory(
    name_or_path: PathLike, patterns: Sequence[str], **hub_kwargs: Unpack[HubKwargs]
) -> Path:
    """Return the local directory of a model, after downloading it if it is on the hub.

    Args:
        name_or_path: A local directory or a hub id.
        patterns: Globs of the files to download, relative to `subfolder`. The name of a
            safetensors file also selects its shards, or else one precision variant of it.
        hub_kwargs: See `HubKwargs`.

    Raises:
        ConfigError: A keyword argument is unknown, or does not apply to a local directory.
        CheckpointError: The model does not exist, or cannot be downloaded.
    """
    _check_hub_kwargs(hub_kwargs)
    subfolder = Path(hub_kwargs.pop("subfolder", None) or "")
    local_path = to_local_path(name_or_path)
    _check_run_has_trained_weights(local_path / subfolder)
    if local_path.is_dir():
        if hub_kwargs.get("revision"):
            raise ConfigError(
                f"revision={hub_kwargs['revision']!r} does not apply: {name_or_path} is a "
                "directory, and only a hub id has revisions"
            )
        root = local_path.resolve()
        finish_interrupted_save(root / subfolder)
    elif local_path.exists():
        raise CheckpointError(f"{name_or_path} is a file: pass the model's directory")
    else:
        repository_patterns = [subfolder / pattern for pattern in patterns]
        root = _download_snapshot(str(name_or_path), repository_patterns, hub_kwargs)
    if not (root / subfolder).is_dir():
        location = f" in {subfolder}" if subfolder.name else ""
        raise CheckpointError(f"{name_or_path} has no model{location}")
    return root / subfolder


def upload_pipeline(
    directory: Path, repo_id: str, private: bool, token: str | None, class_name: str
) -> str:
    """Upload a saved pipeline to the hub, replacing the repository's components.

    An existing model card is retained, since its owner may have edited it.

    Args:
        directory: The saved pipeline.
        repo_id: The repository, which is created if it does not exist.
        private: Whether the repository must be private.
        token: A hub token, or None for the one that `hf auth login` stored.
        class_name: The `_class_name` that a pipeline in the repository must have to be replaced.

    Returns:
        The URL of the commit.
    """
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    full_repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.repo_info(full_repo_id).private:
        raise ConfigError(f"{full_repo_id} is public: pass private=False to publish there")
    if api.file_exists(full_repo_id, "model_index.json"):
        check_stored_class(Path(api.hf_hub_download(full_repo_id, "model_index.json")), class_name)
    component_patterns = [f"{path.name}/*" for path in directory.iterdir() if path.is_dir()]
    has_model_card = api.file_exists(full_repo_id, "README.md")
    commit = api.upload_folder(
        repo_id=full_repo_id,
        folder_path=directory,
        delete_patterns=component_patterns,
        ignore_patterns=["README.md"] if has_model_card else [],
    )
    return commit.commit_url


def _check_hub_kwargs(hub_kwargs: HubKwargs) -> None:
    supported_names = HubKwargs.__annotations__
    unknown_names = sorted(name for name in hub_kwargs if name not in supported_names)
    if unknown_names == ["torch_dtype"]:
        raise ConfigError("unknown keyword torch_dtype: use dtype")
    if unknown_names:
        raise ConfigError(
            f"unknown keyword {', '.join(unknown_names)}: "
            f"the hub keywords are {', '.join(supported_names)}"
        )


def _check_run_has_trained_weights(directory: Path) -> None:
    """Reject the model of a run that has no checkpoint. 0.5.0 left the initial weights there."""
    directory = directory.resolve()
    if directory.name == "transformer":
        directory = directory.parent
    if directory.name != "model":
        return
    manifest = read_manifest(directory.parent, RUN_OUTPUT)
    if manifest is not None and manifest.get("model_step") == 0:
        raise CheckpointError(
            f"{directory} has no trained weights, because its run has not saved a checkpoint yet: "
            "wait for the first one, or resume the run with its `optica train` command"
        )


def _download_snapshot(repo_id: str, patterns: list[Path], hub_kwargs: HubKwargs) -> Path:
    """Download the shard indexes before the weights, which may exist in several layouts."""
    weights_paths = [path for path in patterns if path.suffix == ".safetensors"]
    metadata_patterns = [
        get_shard_index_path(path) if path in weights_paths else path for path in patterns
    ]
    root = _download_files(repo_id, metadata_patterns, hub_kwargs)
    # The snapshot directory is named after its commit. The branch may move between the downloads.
    pinned_kwargs: HubKwargs = {**hub_kwargs, "revision": root.name}
    download_weights(
        root, weights_paths, download=lambda paths: _download_files(repo_id, paths, pinned_kwargs)
    )
    return root


def _download_files(repo_id: str, patterns: list[Path], hub_kwargs: HubKwargs) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    allow_patterns = [pattern.as_posix() for pattern in patterns]
    try:
        root = huggingface_hub.snapshot_download(  # type: ignore[call-overload]
            repo_id, allow_patterns=allow_patterns, **hub_kwargs
        )
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo_id} is gated: accept its terms on the hub, and run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{repo_id} is not a directory, and the hub has no such repository. "
            "If it is private, run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repo_id} has no revision {hub_kwargs.get('revision')}") from error
    except errors.HFValidationError as error:
        raise CheckpointError(
            f"{repo_id} is not a directory, or a hub id of the form owner/name"
        ) from error
    except Exception as error:  # the hub's HTTP library has its own exception hierarchy
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"{repo_id} is not a directory, and downloading it from the hub failed: {cause}"
        ) from error
    return Path(root)
