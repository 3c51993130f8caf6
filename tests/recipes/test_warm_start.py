"""The paper's warm start through the commands: convert, align, adapt, and train on video."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from optica import OpticaPipeline, OpticaTransformer
from optica.config.encoding import PromptConfig
from optica.config.recipe import Recipe
from optica.data import read_video
from optica.data.dataset import PreparedDataset
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.loading import load_recipe
from optica.recipes.warm_start import collect_model_settings, describe_changes
from tests.utils import sana_fixtures
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.training_runs import read_metrics

SIZE_FLAGS = "--video.height 32 --video.width 64"
TRAINING_FLAGS = f"{SIZE_FLAGS} --batch-size 4 --warmup-steps 1 --lr 0.003"
EMBEDDING_TENSORS = {"patch_embedding.weight", "patch_embedding.bias"}
OUTPUT_TENSORS = {"scale_shift_table", "proj_out.weight", "proj_out.bias"}


@pytest.fixture
def run_checked(run_cli):
    """A function that runs a command, asserts that it succeeds, and returns its stdout."""

    def run_command(command):
        result = run_cli(command)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run_command


@pytest.fixture(autouse=True)
def _media_directory(tmp_path):
    """Two videos and six images with captions, in `media`."""
    directory = tmp_path / "media"
    directory.mkdir()
    for name in ("bt709", "rot90"):
        shutil.copy(FIXTURES_DIRECTORY / "video_edge_cases" / f"{name}.mp4", directory)
        (directory / f"{name}.txt").write_text("a yellow disc")
    for index in range(6):
        pixels = torch.randint(256, (1, 2, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).resize((80, 40)).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text("the grass")


@pytest.fixture
def sana_image_directory(sana_image):
    _, directory = sana_image
    return directory


@pytest.fixture
def sana_video_directory(sana_video):
    _, directory = sana_video
    return directory


@pytest.fixture
def converted_model(run_checked, sana_image_directory, sana_video_directory):
    """SANA-1.5 with SANA-Video's VAE, converted into the directory `converted`."""
    run_checked(f"convert {sana_image_directory} --out converted --vae {sana_video_directory}")


def read_metric(run_directory, name):
    return [record[name] for record in read_metrics(Path(run_directory))]


def load_weights(model_directory):
    return OpticaTransformer.from_pretrained(model_directory).state_dict()


def find_changed_tensors(old_directory, new_directory):
    old_weights = load_weights(old_directory)
    new_weights = load_weights(new_directory)
    return {name for name in old_weights if not torch.equal(old_weights[name], new_weights[name])}


@pytest.mark.slow
@pytest.mark.usefixtures("converted_model")
def test_sana_image_trains_through_all_stages(run_checked, run_cli, sana_image_directory):
    stdout = run_checked(f"prepare media --out images --recipe align --init converted {SIZE_FLAGS}")
    assert "8 of 8 files, 10 images" in stdout

    run_checked(
        f"train align --init converted --data images --out align {SIZE_FLAGS} "
        "--steps 100 --batch-size 16 --lr 0.05"
    )
    cosines = read_metric("align", "cosine")
    assert abs(cosines[0]) < 0.3
    assert cosines[0] < cosines[10] < cosines[-1]
    assert cosines[-1] > 0.7
    assert find_changed_tensors("converted", "align/model") == EMBEDDING_TENSORS

    adapt_command = f"train adapt --init align/model {TRAINING_FLAGS}"
    run_checked(f"{adapt_command} --data images --out adapt --steps 30")
    assert find_changed_tensors("align/model", "adapt/model") == EMBEDDING_TENSORS | OUTPUT_TENSORS
    adapt_losses = read_metric("adapt", "loss")
    assert sum(adapt_losses[-3:]) < 0.5 * sum(adapt_losses[:3])

    # The videos can be prepared before the first stage, since every model has the same encoders.
    stdout = run_checked(
        "prepare media --out videos --recipe optica-256p --init converted "
        f"--video.frames 8 {SIZE_FLAGS}"
    )
    assert "8 of 8 files, 4 s and 6 images" in stdout
    shutil.rmtree("converted")
    run_checked(
        "train optica-256p --init adapt/model --data videos --out video --steps 3 "
        f"--video.frames 8 {TRAINING_FLAGS}"
    )
    assert find_changed_tensors("adapt/model", "video/model") == load_weights("adapt/model").keys()
    assert read_metric("video", "loss_free")[0] < 0.7 * adapt_losses[0]
    run_checked("generate 'a yellow disc' --model video/model --steps 2 --out out.mp4")
    assert read_video("out.mp4").shape == (8, 32, 64, 3)
    assert load_recipe("video/recipe.yaml").model.num_layers == 4

    # The frames of a video dataset serve as images for adapt, but align needs teacher latents.
    run_checked(f"{adapt_command} --data videos --out frames --steps 1")
    result = run_cli(
        f"train align --init align/model --teacher {sana_image_directory} --data videos "
        f"--out rejected {SIZE_FLAGS}"
    )
    assert "prepared with teacher None" in result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("converted_model")
def test_align_loss_matches_pooled_tokens_against_sana(run_checked, sana_image):
    sana_pipeline, _ = sana_image
    for path in Path("media").glob("[!0]*"):
        path.unlink()
    image = torch.randint(256, (32, 64, 3), dtype=torch.uint8)
    Image.fromarray(image.numpy()).save("media/0.png")
    run_checked(f"prepare media --out images --recipe align --init converted {SIZE_FLAGS}")
    run_checked(f"train align --init converted --data images --out align --steps 1 {SIZE_FLAGS}")

    pipeline = OpticaPipeline.from_pretrained("converted", device="cpu")
    with torch.no_grad():
        sana_latents = sana_pipeline.vae.encode(image.permute(2, 0, 1)[None] / 127.5 - 1).latent
        sana_latents = sana_latents * sana_pipeline.vae.config.scaling_factor
        target = sana_pipeline.transformer.patch_embed(sana_latents)[0].T
        tokens = pipeline.transformer.patch_embedding(pipeline.vae.encode(image[None]))[:, 0]
    pooled_tokens = torch.nn.functional.avg_pool2d(tokens, 2).flatten(1)
    expected = (pooled_tokens - target).square().mean().item()
    assert read_metric("align", "loss") == pytest.approx([expected], rel=1e-3)


@pytest.mark.slow
def test_video_vae_recipe_trains_and_streams(run_checked, run_cli, sana_video_directory):
    recipe_name = "optica-256p-video-vae"
    run_checked(f"convert {sana_video_directory} --out converted --recipe {recipe_name}")
    run_checked(
        f"prepare media --out videos --recipe {recipe_name} --init converted "
        f"--video.frames 9 {SIZE_FLAGS}"
    )
    assert [clip.frames for clip in PreparedDataset(Path("videos"))] == [3] * 6 + [1] * 6
    run_checked(
        f"train adapt --init converted --data videos --out adapt --steps 1 {TRAINING_FLAGS}"
    )

    flags = (
        "--init adapt/model --data videos --out run --steps 2 --video.frames 9 --windows [5,9] "
        + TRAINING_FLAGS
    )
    result = run_cli(f"train optica-256p {flags}")
    assert "has vae_mode video, and the recipe has image" in result.stderr
    run_checked(f"train {recipe_name} {flags}")
    chunks = OpticaPipeline.from_pretrained("run/model").stream("a disc", num_inference_steps=1)
    assert [len(frames) for frames in chunks] == [1, 4, 4]


@pytest.mark.slow
def test_fine_tuning_sana_video_inherits_prompt_config(run_checked, run_cli, sana_video_directory):
    video_flags = "--vae-mode video --video.frames 5"
    prepare_command = f"prepare media --recipe optica-256p {video_flags} {SIZE_FLAGS}"
    train_command = (
        f"train optica-256p --init {sana_video_directory} --out run --steps 1 "
        f"{video_flags} {TRAINING_FLAGS}"
    )
    run_checked(
        f"{prepare_command} --out no-instruction --vae {sana_video_directory} "
        f"--text-encoder {sana_video_directory} --model.temporal-patch 1"
    )
    assert "with another wording" in run_cli(f"{train_command} --data no-instruction").stderr

    run_checked(f"{prepare_command} --out inherited --init {sana_video_directory}")
    result = run_cli(f"{train_command} --data inherited")
    assert "prediction_type from velocity to x0" in result.stderr
    assert OpticaPipeline.from_pretrained("run/model").text_encoder.prompt_config.instruction


@pytest.mark.usefixtures("converted_model")
@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--vae other", "the vae of {converted} differs from the recipe's, other"),
        ("--teacher {sana_video}", "teacher: {sana_video} must be a SanaTransformer2DModel"),
        ("--teacher /missing", "teacher: /missing is not a directory"),
    ],
)
def test_incompatible_vae_or_teacher_is_rejected(flags, expected, run_cli, sana_video_directory):
    paths = {"converted": Path("converted").resolve(), "sana_video": sana_video_directory}
    sana_fixtures.create_wan_vae().save_pretrained("other")
    command = f"prepare media --out data --recipe align --init converted {SIZE_FLAGS} {flags}"
    assert expected.format(**paths) in run_cli(command.format(**paths)).stderr


@pytest.mark.slow
@pytest.mark.usefixtures("converted_model")
def test_reconverted_model_warns_until_trained(run_checked, run_cli, sana_video_directory):
    # The VAE is accepted under another name, since the converted model holds a copy of it.
    run_checked(
        f"prepare media --out data --recipe align --init converted {SIZE_FLAGS} "
        f"--vae {sana_video_directory}"
    )
    run_checked("convert converted --out again --model.temporal-patch 2")
    result = run_cli(f"train adapt --init again --data data --out run --steps 1 {TRAINING_FLAGS}")
    assert "the paper runs align first" in result.stderr
    result = run_cli("generate a --model again --frames 2 --steps 1 --height 16")
    assert "not yet trained" in result.stderr


def test_full_stage_inherits_only_architecture():
    overrides = {"init": str(BUNDLED_MODEL), "model": {"compose": False}}
    config = load_recipe("optica-480p", overrides).model
    assert config.num_layers == 4
    assert config.chunk_size == 4
    assert config.compose is False


def test_adapt_stage_inherits_chunk_size():
    overrides = {"init": str(BUNDLED_MODEL), "model": {"compose": False}}
    assert load_recipe("adapt", overrides).model.chunk_size == 1


def test_architecture_override_of_init_is_rejected(run_cli):
    result = run_cli(
        f"train tiny --init {BUNDLED_MODEL} --out run --steps 1 --video.frames 4 "
        "--model.temporal-conv centred"
    )
    assert "has temporal_conv causal" in result.stderr


@pytest.mark.slow
def test_warm_start_extends_vocabulary(run_checked):
    run_checked("prepare media --out data --recipe small --video.frames 4")
    run_checked(
        f"train small --data data --init {BUNDLED_MODEL} --out run --steps 1 --video.frames 4"
    )
    assert OpticaPipeline.from_pretrained("run/model").text_encoder.vocabulary > {"ball", "disc"}


@pytest.mark.network
@pytest.mark.skipif(not os.environ.get("OPTICA_TEST_EVERYTHING"), reason="it downloads 650 MB")
def test_training_with_released_vae_and_text_encoder(run_checked):
    flags = (
        "--vae stabilityai/sd-vae-ft-mse --text-encoder google/flan-t5-small "
        "--model.patch-size [1,2,2] --windows [] "
        "--video.frames 2 --video.fps 1 --video.height 32 --video.width 48"
    )
    for path in [Path("media/rot90.mp4"), *Path("media").glob("*.png")]:
        path.unlink()
    run_checked(f"prepare media --out data --recipe small {flags}")
    run_checked(f"train small --data data --out run --steps 250 --warmup-steps 5 {flags}")
    actual = OpticaPipeline.from_pretrained("run/model")("a yellow disc", seed=0).frames[0].float()
    expected = read_video("media/bt709.mp4", fps=1, size=(32, 48)).float()
    flipped_error = (actual - expected.flip(1, 2)).abs().mean()
    assert (actual - expected).abs().mean() < 0.5 * flipped_error


def test_describe_changes_detects_change_at_end_of_long_instruction():
    def collect_settings(suffix):
        recipe = Recipe(wording=PromptConfig(instruction="Describe it. " * 20 + suffix))
        return collect_model_settings(recipe.model, recipe)

    changes = describe_changes(collect_settings("Image:"), collect_settings("Video:"))
    assert changes.keys() == {"wording.instruction"}
