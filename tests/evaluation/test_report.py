"""The evaluation report, from `run_evaluation`: its stored keys, tables, plots and page."""

import copy
import json

import pytest

from optica.evaluation.evaluator import EvaluationOptions, run_evaluation
from optica.evaluation.report import plots
from optica.evaluation.report.tables import build_sections
from optica.evaluation.vbench import DIMENSION_RANGES
from tests.utils import sana_fixtures
from tests.utils.html_pages import ParsedPage, assert_fits_phone, open_on_phone
from tests.utils.video_fixtures import make_panning_frames, make_prepared_dataset, save_video

MODEL_NAME = "the bundled model"
OVERRIDES = {"frames": 8, "height": 16, "width": 24, "steps": 1, "guidance": 2.5}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """The output directory of the bundled model's evaluation, with VBench results."""
    root = tmp_path_factory.mktemp("model")
    vbench_path = root / "a_eval_results.json"
    vbench_path.write_text(json.dumps({name: [0.5, []] for name in DIMENSION_RANGES}))
    run_evaluation(
        [],
        root / "evaluation",
        vbench_paths=[vbench_path],
        generation_overrides=OVERRIDES,
        options=EvaluationOptions(clip_count=2),
        device_name="cpu",
    )
    return root / "evaluation"


@pytest.fixture(scope="module")
def vae_directory(tmp_path_factory):
    """The output directory of a VAE's evaluation, with no model."""
    root = tmp_path_factory.mktemp("vae")
    for seed in range(2):
        save_video(root / "videos" / f"{seed}.mp4", make_panning_frames(seed, 10))
    dataset = make_prepared_dataset(root)
    sana_fixtures.create_wan_vae().save_pretrained(root / "vae")
    run_evaluation(
        [],
        root / "evaluation",
        dataset_directory=dataset.directory,
        vae_name=str(root / "vae"),
        generation_overrides={"frames": 6, "height": 16, "width": 16},
        device_name="cpu",
    )
    return root / "evaluation"


def read_metrics(directory):
    return json.loads((directory / "report.json").read_text())


def get_section(metrics, title):
    return next(section for section in build_sections(metrics) if section.table.title == title)


def test_stored_keys_and_file_names(model_directory):
    metrics = read_metrics(model_directory)
    assert set(metrics) == {"optica", "source", "clips", "scorer", "models", "vae", "vbench"}
    assert metrics["source"] == "the built-in scenes `bounce`"
    assert set(metrics["models"][MODEL_NAME]) == {
        "video",
        "sampling",
        "seeds",
        "chunk_starts",
        "quality",
        "quality_by_frame",
        "quality_by_chunk",
        "movement",
        "exposure_gap",
        "exposure_gap_by_chunk",
        "corruption_loss",
        "corruption_loss_by_chunk",
        "corruption_loss_by_kind",
        "psnr",
    }
    [cache_entry] = (model_directory / "measured").iterdir()
    assert {path.name for path in cache_entry.glob("0*")} == {"0.json", "0.mp4", "0-footage.mp4"}
    record = json.loads((cache_entry / "0.json").read_text())
    assert set(record) == {"name", "prompt", "chunks", "quality", "movement", "psnr"}
    assert set(record["quality"]) == {"footage", "own_history", "real_history", "corrupted_history"}


def test_page_states_size_steps_and_guidance(model_directory):
    header = "Model Frames Height x width FPS Steps Guidance scale Flow shift"
    page = ParsedPage(model_directory / "report.html")
    assert f"{header} {MODEL_NAME} 8 16x24 16 1 2.5" in page.text


@pytest.mark.parametrize(
    "heading, direction",
    [
        ("Quality", "higher is better"),
        ("With real history", "higher is better"),
        ("Exposure gap", "lower is better"),
        ("Corruption loss", "lower is better"),
        ("Motion", "1 is best"),
        ("Change", "1 is best"),
        ("Flicker", "1 is best"),
        ("PSNR (dB)", "higher is better"),
    ],
)
def test_column_heading_states_direction(heading, direction, model_directory):
    assert f"{heading} {direction}" in ParsedPage(model_directory / "report.html").text


@pytest.mark.parametrize("fixture_name", ["model_directory", "vae_directory"])
def test_page_defines_every_metric_column(fixture_name, request):
    directory = request.getfixturevalue(fixture_name)
    page = ParsedPage(directory / "report.html")
    sections = build_sections(read_metrics(directory))
    [section] = [item for item in sections if item.table.title.startswith(("Metrics", "The VAE"))]
    assert section.table.header[1:] == [metric.name for metric in section.definitions]
    for metric in section.definitions:
        assert f"{metric.name} {metric.description}" in page.text


def test_vae_page_states_shape_and_has_no_model_sections(vae_directory):
    page = ParsedPage(vae_directory / "report.html")
    assert "Measured on 5 frames at 16x16" in page.text
    assert "Scorer" not in page.texts
    assert "video" not in page.tags
    assert not (vae_directory / "models.png").exists()


@pytest.mark.parametrize(
    "fixture_name, key, plot_function, band_meaning",
    [
        ("model_directory", "models", plots.plot_models, "±1 standard error"),
        ("vae_directory", "vae", plots.plot_vae, "95% bootstrap interval"),
    ],
)
def test_legend_and_caption_explain_bands(
    fixture_name, key, plot_function, band_meaning, request, monkeypatch
):
    directory = request.getfixturevalue(fixture_name)
    assert band_meaning in ParsedPage(directory / "report.html").text
    monkeypatch.setattr(plots, "_encode_png", lambda figure: figure)
    [legend] = plot_function(read_metrics(directory)[key]).legends
    assert band_meaning in legend.get_texts()[-1].get_text()


@pytest.mark.parametrize(
    "motion, flicker, expected_fragments",
    [(0.6, 1.9, []), (0.4, 1.9, ["less than half"]), (0.6, 2.1, ["more than twice"])],
)
def test_low_motion_and_high_flicker_warnings(motion, flicker, expected_fragments, model_directory):
    metrics = read_metrics(model_directory)
    movement = metrics["models"][MODEL_NAME]["movement"]
    movement["motion"]["ratio"] = {"mean": motion, "error": 0}
    movement["flicker"]["ratio"] = {"mean": flicker, "error": 0}
    warnings = get_section(metrics, "Metrics").warnings
    for warning, fragment in zip(warnings, expected_fragments, strict=True):
        assert fragment in warning


def test_settings_table_omits_shift_of_distilled_model(model_directory):
    metrics = read_metrics(model_directory)
    student = copy.deepcopy(metrics["models"][MODEL_NAME])
    student["sampling"]["sigmas"] = [1.0, 0.5]
    metrics["models"]["student"] = student
    teacher_row, student_row = get_section(metrics, "Generation settings").table.rows
    assert float(teacher_row[-1]) == student["sampling"]["shift"]
    assert student_row[-1] == "-"


@pytest.mark.slow
def test_page_fits_phone(model_directory):
    with open_on_phone(model_directory / "report.html") as page:
        assert_fits_phone(page)
