"""Loading from and pushing to the hub, against a local cache, mocks and a local server."""

import http.server
import shutil
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

from optica import OpticaPipeline, OpticaTransformer
from optica.errors import CheckpointError
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.encoders import RecipeEncoders
from optica.recipes.loading import load_recipe
from tests.utils import sana_fixtures
from tests.utils.common import create_random_model

PRETRAINED_MODELS_PAGE = Path(__file__).parents[2] / "docs" / "guides" / "pretrained-models.md"


class FakeRepository(NamedTuple):
    remote_directory: Path
    snapshot_directory: Path  # the files that have been downloaded


def create_cached_snapshot(cache_directory, revision):
    """Register a revision of lab/model in a hub cache, and return its snapshot directory."""
    repository_directory = cache_directory / "models--lab--model"
    commit_hash = revision.encode().hex().ljust(40, "0")
    (repository_directory / "refs").mkdir(parents=True, exist_ok=True)
    (repository_directory / "refs" / revision).write_text(commit_hash)
    return repository_directory / "snapshots" / commit_hash


@pytest.fixture
def cached_models(tmp_path):
    """The models in the subfolder `ema` of two cached revisions, by revision."""
    models = {"main": create_random_model(), "v1": create_random_model()}
    for revision, model in models.items():
        snapshot_directory = create_cached_snapshot(tmp_path, revision)
        model.save_pretrained(snapshot_directory / "ema", max_shard_size="20KB")
    return models


@pytest.fixture
def repository(sana_video, tmp_path, monkeypatch):
    """A SANA-Video repository, from which a patched `snapshot_download` copies files."""
    _, source_directory = sana_video
    remote_directory = shutil.copytree(source_directory, tmp_path / "remote")
    snapshot_directory = tmp_path / "snapshot"

    def download_snapshot(_repo_id, allow_patterns, **_hub_kwargs):
        paths = (path for path in remote_directory.rglob("*") if path.is_file())
        names = (str(path.relative_to(remote_directory)) for path in paths)
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (snapshot_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote_directory / name, snapshot_directory / name)
        return str(snapshot_directory)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return FakeRepository(remote_directory, snapshot_directory)


@pytest.fixture
def hub_api(tmp_path, monkeypatch):
    """A mock `HfApi` instance that uploads to the directory `hub`."""

    def upload_folder(folder_path, ignore_patterns, **_options):
        ignore = shutil.ignore_patterns(*ignore_patterns)
        shutil.copytree(folder_path, tmp_path / "hub", ignore=ignore)
        return SimpleNamespace(commit_url="commit-url")

    api = create_autospec(huggingface_hub.HfApi, instance=True)
    api.upload_folder.side_effect = upload_folder
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda token: api)
    return api


@pytest.mark.parametrize("revision", [None, "main", "v1"])
def test_revision_and_subfolder_load_from_offline_cache(revision, cached_models, tmp_path):
    model = OpticaTransformer.from_pretrained(
        "lab/model", subfolder="ema", revision=revision, cache_dir=tmp_path, local_files_only=True
    )
    assert torch.equal(model.proj_out.weight, cached_models[revision or "main"].proj_out.weight)


@pytest.mark.usefixtures("cached_models")
@pytest.mark.parametrize(
    "repo_id, options, expected",
    [
        ("lab/model", {"subfolder": "best"}, "lab/model has no model in best"),
        ("lab/other", {}, "lab/other is not a directory.*cached"),
        ("lab/model", {"torch_dtype": torch.bfloat16}, "unknown keyword torch_dtype: use dtype"),
        ("lab/model", {"branch": "v1"}, "unknown keyword branch: .*revision"),
    ],
)
def test_invalid_offline_load_is_rejected(repo_id, options, expected, tmp_path):
    with pytest.raises(ValueError, match=expected):
        OpticaTransformer.from_pretrained(
            repo_id, cache_dir=tmp_path, local_files_only=True, **options
        )


def test_model_card_credits_base_model_and_retains_edits(tmp_path):
    shutil.copytree(BUNDLED_MODEL, create_cached_snapshot(tmp_path, "main"))
    pipeline = OpticaPipeline.from_pretrained(
        "lab/model", cache_dir=tmp_path, local_files_only=True
    )
    output_directory = tmp_path / "saved"
    pipeline.save_pretrained(output_directory)
    model_card = huggingface_hub.ModelCard.load(output_directory / "README.md")
    assert model_card.data.base_model == "lab/model"
    assert model_card.data.pipeline_tag == "text-to-video"
    assert "32 frames at 64x64" in model_card.text
    assert OpticaPipeline.from_pretrained(output_directory).base_model == "lab/model"

    edited_content = model_card.content.replace("for Optica", "of mine")
    assert edited_content != model_card.content
    (output_directory / "README.md").write_text(edited_content)
    pipeline.save_pretrained(output_directory)
    assert (output_directory / "README.md").read_text() == edited_content


def test_unused_weights_are_not_downloaded(repository):
    remote_directory, snapshot_directory = repository
    shutil.copytree(remote_directory / "transformer", remote_directory / "longsana/transformer")
    for name in ("model.fp16", "model-00001-of-00002.fp16"):
        (remote_directory / "text_encoder" / f"{name}.safetensors").touch()
    single_file_name = "transformer/diffusion_pytorch_model.safetensors"  # beside its shards
    (remote_directory / single_file_name).touch()

    assert OpticaPipeline.from_pretrained("lab/model").base_model == "lab/model"
    assert not (snapshot_directory / "longsana").exists()
    assert list(snapshot_directory.rglob("*fp16*")) == []
    assert not (snapshot_directory / single_file_name).exists()


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_one_variant_is_downloaded_and_saved(max_shard_size, repository, sana_video, tmp_path):
    def generate_frames(pipeline):
        options = {"num_frames": 5, "height": 16, "width": 16, "num_inference_steps": 2, "seed": 0}
        return pipeline("a red ball", **options).frames

    diffusers_pipeline, source_directory = sana_video
    shutil.rmtree(repository.remote_directory)
    for variant in ("fp32", "fp16"):
        diffusers_pipeline.save_pretrained(
            tmp_path / variant, variant=variant, max_shard_size=max_shard_size
        )
        shutil.copytree(tmp_path / variant, repository.remote_directory, dirs_exist_ok=True)
    expected = generate_frames(OpticaPipeline.from_pretrained(source_directory))
    pipeline = OpticaPipeline.from_pretrained("lab/model")
    assert torch.equal(generate_frames(pipeline), expected)
    assert list(repository.snapshot_directory.rglob("*fp16*")) == []
    pipeline.save_pretrained(tmp_path / "copy")
    assert torch.equal(generate_frames(OpticaPipeline.from_pretrained(tmp_path / "copy")), expected)


def test_teacher_converted_from_revision_loads_for_align(
    repository, run_cli, sana_image, sana_video
):
    _, source_directory = sana_image
    _, vae_directory = sana_video
    shutil.rmtree(repository.remote_directory)
    shutil.copytree(source_directory, repository.remote_directory)
    result = run_cli(f"convert lab/model --revision v1 --out model --vae {vae_directory}")
    assert result.exit_code == 0, result.stderr
    recipe = load_recipe("align", {"init": "model"})
    encoders = RecipeEncoders.from_recipe(recipe, torch.device("cpu"))
    assert encoders.teacher_vae.compression.spatial_factor == 32


@pytest.mark.parametrize(
    "command, expected",
    [
        ("generate cat --model lab/model --frames 80", "try 77 or 81"),
        ("convert lab/model --out model --model.num-layers 0", "num_layers must be"),
    ],
)
def test_invalid_flag_is_rejected_before_weights_download(command, expected, repository, run_cli):
    assert expected in run_cli(command).stderr
    assert list(repository.snapshot_directory.rglob("*.safetensors")) == []


@pytest.mark.parametrize("model_class", [OpticaPipeline, OpticaTransformer])
def test_unsupported_class_is_rejected_before_weights_download(model_class, repository):
    config_path = repository.remote_directory / "transformer" / "config.json"
    sana_fixtures.update_json_file(config_path, _class_name="WanTransformer3DModel")
    with pytest.raises(ValueError, match="WanTransformer3DModel"):
        model_class.from_pretrained("lab/model")
    assert list(repository.snapshot_directory.rglob("*.safetensors")) == []


@pytest.mark.parametrize(
    "status_code, error_code, expected",
    [
        (403, "GatedRepo", "lab/model is gated: accept its terms"),
        (404, "RepoNotFound", "lab/model is not a directory, and the hub has no such repository"),
        (404, "RevisionNotFound", "lab/model has no revision v2"),
    ],
)
def test_hub_error_is_translated(status_code, error_code, expected, tmp_path, monkeypatch):
    class ErrorResponseHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status_code)
            self.send_header("X-Error-Code", error_code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), ErrorResponseHandler) as server:
        threading.Thread(
            target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download_snapshot = partial(huggingface_hub.snapshot_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            with pytest.raises(CheckpointError, match=expected):
                OpticaPipeline.from_pretrained(
                    "lab/model", revision="v2", cache_dir=tmp_path, token=False
                )
        finally:
            server.shutdown()


@pytest.mark.parametrize("has_model_card", [False, True])
def test_push_uploads_complete_pipeline_privately(has_model_card, hub_api, tmp_path):
    hub_api.file_exists.side_effect = lambda _repo_id, name: has_model_card and name == "README.md"
    assert OpticaPipeline.from_pretrained().push_to_hub("lab/model") == "commit-url"
    assert hub_api.create_repo.call_args.kwargs["private"] is True
    assert OpticaPipeline.from_pretrained(tmp_path / "hub").defaults.video.frames == 32
    assert (tmp_path / "hub" / "README.md").exists() != has_model_card
    hub_api.upload_folder.assert_called_once()


def test_private_push_to_public_repository_is_rejected(hub_api):
    hub_api.repo_info.return_value.private = False
    with pytest.raises(ValueError, match="is public"):
        OpticaPipeline.from_pretrained().push_to_hub("lab/model")
    hub_api.upload_folder.assert_not_called()


def test_push_over_other_model_class_is_rejected(hub_api):
    hub_api.repo_info.return_value.private = False
    hub_api.file_exists.return_value = True
    hub_api.hf_hub_download.return_value = BUNDLED_MODEL / "transformer" / "config.json"
    with pytest.raises(ValueError, match="holds a OpticaTransformer"):
        OpticaPipeline.from_pretrained().push_to_hub("lab/model", private=False)
    hub_api.upload_folder.assert_not_called()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_name, expected_frame_count",
    [("SANA-Video_2B_480p_diffusers", 81), ("SANA-Video_2B_480p_LongLive_diffusers", 960)],
)
def test_documented_sana_command_runs_at_small_size(
    model_name, expected_frame_count, repository, run_cli
):
    lines = PRETRAINED_MODELS_PAGE.read_text().replace("\\\n", "").splitlines()
    command = next(line for line in lines if f"--model Efficient-Large-Model/{model_name}" in line)
    if "LongLive" in model_name:
        source_directory = shutil.copytree(repository.remote_directory, "sana-video")
        sana_fixtures.copy_as_longsana(source_directory, repository.remote_directory)
    result = run_cli(f"{command.removeprefix('optica')} --height 16 --width 16")
    assert result.exit_code == 0, result.stderr
    assert f"{expected_frame_count} frames" in result.stdout
