"""The tiny autoencoder as a recipe's `vae`, through the commands."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from optica import OpticaPipeline, OpticaTransformer
from optica.data import read_video
from optica.data.dataset import PreparedDataset
from optica.encoders import load_vae, tiny_weights
from optica.encoders.vae import TinyVAE
from optica.errors import ConfigError
from optica.recipes.loading import load_recipe
from optica.recipes.warm_start import check_init_compatibility
from tests.utils.video_fixtures import make_panning_frames, save_video

pytestmark = pytest.mark.slow

RECIPE = """
base: small
vae: tiny
vae_mode: video
model:
  {num_layers: 1, num_attention_heads: 1, softmax_layers: [], patch_size: [1, 1, 1]}
video: {frames: 5, height: 16, width: 16}
windows: []
steps: 1
batch_size: 1
"""


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "taew2_1.safetensors"
    weights = tiny_weights.create_random_weights()
    save_file({name: weight.half() for name, weight in weights.items()}, path)
    return path


def test_prepare_train_generate_and_evaluate(weights_path, run_cli, monkeypatch):
    def run_checked(command):
        result = run_cli(command)
        assert result.exit_code == 0, result.stderr

    monkeypatch.setattr(tiny_weights, "download_released_weights", lambda: weights_path)
    save_video(Path("videos/a.mp4"), make_panning_frames(seed=0, frame_count=12))
    Path("recipe.yaml").write_text(RECIPE)
    run_checked("prepare videos --out data --recipe recipe.yaml --workers 0")
    encoding = PreparedDataset(Path("data")).manifest.encoding
    assert encoding.vae == "tiny"
    run_checked("evaluate --vae tiny --data data --num-frames 5 --height 16 --width 16")
    report = json.loads(Path("evaluation/report.json").read_text())
    assert list(report["vae"]["modes"]) == ["image", "video"]

    # The dataset's fingerprint accepts the same weights under another name, and the trained model
    # holds a copy of them.
    monkeypatch.delattr(tiny_weights, "download_released_weights")
    run_checked(f"train recipe.yaml --data data --out run --vae {weights_path}")
    run_checked("generate a --model run/model --steps 1 --out video.mp4")
    assert read_video("video.mp4").shape == (5, 16, 16, 3)
    assert load_vae("run/model").identity == encoding.identities["vae"]


def test_tiny_vae_replaces_only_wan_vae_of_source_model(weights_path, sana_video, run_cli):
    _, source_directory = sana_video
    result = run_cli(f"convert {source_directory} --out model --vae {weights_path}")
    assert result.exit_code == 0, result.stderr
    pipeline = OpticaPipeline.from_pretrained("model", device="cpu")
    assert isinstance(pipeline.vae, TinyVAE)
    source_bias = OpticaTransformer.from_pretrained(source_directory).proj_out.bias
    assert torch.allclose(pipeline.transformer.proj_out.bias, source_bias, rtol=2**-8)

    overrides = {"init": str(source_directory), "vae": str(weights_path)}
    assert check_init_compatibility(load_recipe("optica-finetune", overrides)) is not None
    with pytest.raises(ConfigError, match="differs from the recipe's, pixels"):
        check_init_compatibility(load_recipe("optica-finetune", {"init": "model", "vae": "pixels"}))
