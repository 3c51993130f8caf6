"""`optica evaluate` and `optica ablate`, from the command line to the report."""

import json
import shlex
from pathlib import Path

import pytest

from optica import OpticaPipeline
from optica.evaluation import diagnostics
from optica.recipes.presets import ABLATION_VARIANTS, COMPONENT_ABLATIONS
from tests.utils import sana_fixtures
from tests.utils.common import run_torchrun
from tests.utils.html_pages import ParsedPage
from tests.utils.video_fixtures import make_panning_frames, make_prepared_dataset, save_video

EVALUATE_FLAGS = "--num-frames 8 --height 16 --width 16 --steps 1 --device cpu"
ABLATE_FLAGS = (
    "--steps 2 --video.frames 3 --windows [] --batch-size 2 --sampling.steps 1 --clips 2 "
    "--model.num-layers 2 --model.softmax-layers [1] --model.num-attention-heads 1 --device cpu"
)
MARKUP_PROMPT = '<script>alert("a red ball")</script> & é'


def read_metrics(directory):
    return json.loads(Path(directory, "report.json").read_text())


def read_cache_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory, "measured").rglob("*.*")}


@pytest.fixture
def markup_dataset(tmp_path):
    """tmp_path/data, with two clips whose captions and one of whose names contain HTML."""
    for seed, name in enumerate(("<img src=x onerror=alert(1)>", "plain")):
        frames = make_panning_frames(seed, 10)
        save_video(tmp_path / "videos" / f"{name}.mp4", frames, caption=MARKUP_PROMPT)
    return make_prepared_dataset(tmp_path)


@pytest.mark.slow
def test_ablate_evaluates_every_variant_and_resumes(run_cli):
    assert run_cli(f"ablate --output out --seeds 2 {ABLATE_FLAGS}").exit_code == 0
    models = read_metrics("out")["models"]
    seed_counts = {variant: model["seeds"] for variant, model in models.items()}
    assert seed_counts == dict.fromkeys(ABLATION_VARIANTS, 2) | dict.fromkeys(
        COMPONENT_ABLATIONS, 1
    )
    variants_without_gap = [name for name, model in models.items() if "exposure_gap" not in model]
    assert variants_without_gap == ["bidirectional"]
    changes = {name: model["movement"]["change"]["own_history"] for name, model in models.items()}
    assert len({change["mean"] for change in changes.values()}) > 5
    assert len(set(changes["crp"]["seeds"])) == 2
    config_paths = Path("out/runs").glob("*-0/model/transformer/config.json")
    assert len({path.read_text() for path in config_paths}) == len(ABLATION_VARIANTS)
    assert ParsedPage("out/report.html").tags.count("video") == 2 * (1 + len(ABLATION_VARIANTS))

    expected_mtimes = read_cache_mtimes("out")
    assert run_cli(f"ablate --out out --rows crp --seeds 2 {ABLATE_FLAGS}").exit_code == 0
    assert read_metrics("out")["models"] == {"crp": models["crp"]}
    assert read_cache_mtimes("out") == expected_mtimes


@pytest.mark.slow
def test_evaluate_measures_only_uncached_clips(run_cli, monkeypatch):
    batch_sizes = []
    measure_clips = diagnostics.measure

    def record_batch_size(pipe, clips, *args, **kwargs):
        batch_sizes.append(len(clips))
        return measure_clips(pipe, clips, *args, **kwargs)

    monkeypatch.setattr(diagnostics, "measure", record_batch_size)
    for flags in ("--clips 2", "--clips 3", "--clips 3", "--clips 3 --each-corruption"):
        result = run_cli(f"evaluate {EVALUATE_FLAGS} {flags}")
        assert result.exit_code == 0
    assert batch_sizes == [2, 1, 3]
    assert "Exposure gap" in result.stdout
    assert "Elastic" in result.stdout


@pytest.mark.slow
def test_evaluate_applies_and_reports_step_cache(run_cli):
    command = f"evaluate {EVALUATE_FLAGS} --num-frames 4 --clips 2 --steps 4 --output out"
    assert "Step cache" not in run_cli(command).stdout
    exact = read_metrics("out")["models"]["the bundled model"]
    assert "Step cache" in run_cli(f"{command} --step-cache 10").stdout
    cached = read_metrics("out")["models"]["the bundled model"]
    assert cached["sampling"] == exact["sampling"] | {"step_cache": 10}
    assert cached["psnr"] != exact["psnr"]


@pytest.mark.distributed
def test_two_ranks_match_single_process(run_cli, tmp_path):
    command = f"evaluate {EVALUATE_FLAGS} --clips 3 --clips-at-once 1"
    run_torchrun("-m", "optica", *command.split(), "--output", str(tmp_path / "distributed"))
    assert run_cli(f"{command} --out single").exit_code == 0
    actual = read_metrics("distributed")["models"]["the bundled model"]
    expected = read_metrics("single")["models"]["the bundled model"]
    for key in ("exposure_gap", "corruption_loss", "psnr"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-3)


@pytest.mark.slow
def test_dataset_report_is_self_contained_and_escapes_text(markup_dataset, run_cli):
    model_name = "<b>$\\frac$ [bold]"
    OpticaPipeline.from_pretrained().save_pretrained(model_name)
    sana_fixtures.create_wan_vae().save_pretrained("vae")
    result = run_cli(f"evaluate {shlex.quote(model_name)} --data data --vae vae {EVALUATE_FLAGS}")
    assert result.exit_code == 0
    assert model_name in result.stdout

    page = ParsedPage("evaluation/report.html")
    assert MARKUP_PROMPT in page.texts
    assert model_name in page.texts
    assert "<img src=x" in page.text
    assert not {"script", "b"} & set(page.tags)
    assert page.tags.count("img") == 2
    assert page.tags.count("video") == 4
    assert all(url.startswith("data:") for url in page.urls)
    metrics = read_metrics("evaluation")
    assert metrics["scorer"] == "statistics"
    assert metrics["clips"] == 2
    assert set(metrics["vae"]["modes"]) == {"image", "video"}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--frames 16", "requires 2 clips of 16 frames"),
        ("--scorer scene", "is for the built-in scenes"),
        ("--output videos", "`optica evaluate` did not write it"),
    ],
)
def test_invalid_dataset_evaluation_is_rejected(flags, message, markup_dataset, run_cli):
    result = run_cli(f"evaluate --data data {EVALUATE_FLAGS} {flags}")
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    "command, message",
    [
        ("evaluate --clips 1", "at least 2 clips"),
        ("evaluate --frames 7", "frames must be a positive multiple of 2, not 7"),
        ("evaluate --vae x", "--vae needs --data"),
        ("evaluate --vbench nowhere", "nowhere is not"),
        ("ablate small --output out", "needs --data and --validation"),
        ("ablate --output out --model.compose false", "model.compose is False"),
        ("ablate --output out --clips 1", "at least 2 clips"),
    ],
)
def test_invalid_arguments_write_nothing(command, message, run_cli):
    result = run_cli(command)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not list(Path().iterdir())
