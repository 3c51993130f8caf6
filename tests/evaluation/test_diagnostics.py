"""`diagnostics.measure` and `diagnostics.summary`, and the VAE analyses."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from optica import OpticaPipeline
from optica.config.generation import GenerationConfig
from optica.data.bounce import Bounce
from optica.encoders import load_vae
from optica.encoders.vae import IdentityVAE
from optica.errors import InputError
from optica.evaluation import diagnostics
from optica.evaluation.clips import SceneClips
from optica.evaluation.results import CORRUPTED_HISTORY, OWN_HISTORY, REAL_CLIP, REAL_HISTORY
from optica.evaluation.scorers.synthetic import SyntheticSceneScorer
from optica.evaluation.vae_analysis import analyze_clip, summarize_analyses
from tests.utils import sana_fixtures
from tests.utils.common import compute_relative_error
from tests.utils.video_fixtures import make_panning_frames


@pytest.fixture(scope="module")
def pipe():
    return OpticaPipeline.from_pretrained(device="cpu")


@pytest.fixture(scope="module")
def wan_vaes(tmp_path_factory):
    """A small Wan2.1 VAE with random weights, by mode."""
    directory = tmp_path_factory.mktemp("wan")
    sana_fixtures.create_wan_vae().save_pretrained(directory)
    return {
        mode: load_vae(str(directory), torch.float32, torch.device("cpu"), mode)
        for mode in ("image", "video")
    }


def test_history_argument_applies_teacher_forcing(pipe):
    kwargs = {"num_frames": 8, "num_inference_steps": 2, "output_type": "latent"}
    latents = pipe("a red ball", seed=0, **kwargs).frames
    self_forced = pipe("a red ball", seed=0, history=latents, **kwargs).frames
    assert compute_relative_error(self_forced, latents) < 1e-6

    other_latents = pipe("a blue box", seed=1, **kwargs).frames
    forced = pipe("a red ball", seed=0, history=other_latents, **kwargs).frames
    boundary = pipe.transformer.config.get_chunk_frame_counts(8)[0]
    assert compute_relative_error(forced[:, :, :boundary], latents[:, :, :boundary]) < 1e-6
    assert compute_relative_error(forced[:, :, boundary:], latents[:, :, boundary:]) > 0.05
    with pytest.raises(InputError, match="history must"):
        pipe("a red ball", history=latents[:, :, :4], **kwargs)


def test_measure_uses_same_noise_across_histories_and_batches(pipe):
    settings = pipe.defaults.given(frames=8, steps=2)
    clips = [SceneClips(Bounce, 2, seed=0).read(index, settings.video) for index in range(2)]
    scorer = SyntheticSceneScorer(Bounce)
    record = diagnostics.measure(pipe, clips, [5, 6], scorer, settings)[1].record
    scores = record["quality"]
    boundary = record["chunks"][1]
    assert scores[OWN_HISTORY][:boundary] == scores[REAL_HISTORY][:boundary]
    assert scores[CORRUPTED_HISTORY][:boundary] == scores[REAL_HISTORY][:boundary]
    assert scores[OWN_HISTORY][boundary:] != scores[REAL_HISTORY][boundary:]
    assert scores[CORRUPTED_HISTORY][boundary:] != scores[REAL_HISTORY][boundary:]

    [unbatched_result] = diagnostics.measure(pipe, clips[1:], [6], scorer, settings)
    for key, unbatched_scores in unbatched_result.record["quality"].items():
        assert unbatched_scores == pytest.approx(scores[key], abs=1e-3)


def test_summary_pairs_by_clip_and_excludes_first_chunk():
    def make_record(base_score, gap):
        scores = np.full(5, base_score)
        return {
            "chunks": [0, 1, 3, 5],
            "quality": {
                REAL_CLIP: scores,
                REAL_HISTORY: scores,
                OWN_HISTORY: scores - gap * np.array([0, 1, 1, 2, 4]),
                CORRUPTED_HISTORY: scores - [0, 0.01, 0.03, 0.02, 0.02],
            },
            "movement": {REAL_CLIP: [1, 2, 4], OWN_HISTORY: [2, 1, 4]},
            "psnr": 30,
        }

    records = [make_record(0.9, gap=0.01), make_record(0.5, gap=0.03)]
    metrics = diagnostics.summary([records], GenerationConfig())
    assert metrics["exposure_gap_by_chunk"] == {"mean": [0, 0.02, 0.06], "error": [0, 0.01, 0.03]}
    assert metrics["exposure_gap"] == {"mean": 0.04, "error": 0.02}
    assert metrics["corruption_loss"] == {"mean": 0.02, "error": 0}
    ratios = {name: entry["ratio"]["mean"] for name, entry in metrics["movement"].items()}
    assert ratios == {"change": 2, "motion": 0.5, "flicker": 1}


def test_video_vae_decodes_each_chunk_after_forced_history(wan_vaes):
    vae = wan_vaes["video"]
    latents, history = torch.randn(2, 16, 3, 2, 2)
    frames = diagnostics.decode_with_history(vae, list(latents.split([2, 1], 1)), history)
    unforced_frames = vae.decode(latents)
    forced_frames = vae.decode(torch.cat([history[:, :2], latents[:, 2:]], 1))
    expected = torch.cat([unforced_frames[:5], forced_frames[5:]])
    assert (frames.int() - expected.int()).abs().max() <= 1
    assert not torch.equal(forced_frames[5:], unforced_frames[5:])


def test_latent_perturbation_propagates_only_in_video_mode(wan_vaes):
    clips = [torch.from_numpy(make_panning_frames(seed, 9, (16, 16))) for seed in range(2)]
    records_by_mode = {
        mode: [analyze_clip(vae, clip, seed=0) for clip in clips] for mode, vae in wan_vaes.items()
    }
    metrics = summarize_analyses(records_by_mode, frame_count=9)
    image_mode = metrics["modes"]["image"]
    video_mode = metrics["modes"]["video"]
    assert metrics["perturbed_frames"] == [0, 2, 4]
    assert (np.array(image_mode["spread"]["high"]) > 0).tolist() == np.eye(9)[[0, 2, 4]].tolist()
    assert (np.array(video_mode["spread"]["low"]) > 0).sum(1).tolist() == [9, 8, 8]
    assert len(image_mode["kl_by_position"]) == 9
    assert len(video_mode["kl_by_position"]) == 3
    psnr_difference = image_mode["psnr"]["mean"] - video_mode["psnr"]["mean"]
    assert metrics["psnr_image_less_video"]["mean"] == pytest.approx(psnr_difference, abs=1e-5)


def test_latent_kl_matches_moment_matched_gaussian():
    clips = torch.randint(100, 256, (3, 2, 8, 8, 3), dtype=torch.uint8)
    records = [analyze_clip(IdentityVAE(), clip, seed=0) for clip in clips]
    metrics = summarize_analyses({"image": records}, frame_count=2)
    latents = torch.stack([IdentityVAE().encode(clip) for clip in clips])
    std, mean = torch.std_mean(latents, (0, 3, 4), correction=0)
    expected = kl_divergence(Normal(mean, std), Normal(0, 1)).mean(0).tolist()
    assert metrics["modes"]["image"]["kl_by_position"] == pytest.approx(expected, abs=1e-4)
