"""The evaluation report's files: report.json, the plots, and a self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from optica import __version__
from optica.evaluation import diagnostics
from optica.evaluation.clips import ReferenceClips
from optica.evaluation.report.definitions import describe_scorer
from optica.evaluation.report.plots import plot_models, plot_vae
from optica.evaluation.report.tables import build_sections
from optica.evaluation.results import SAMPLE_VIDEO_COUNT, ModelResult, get_sample_video_path
from optica.evaluation.statistics import Metrics
from optica.utils.filesystem import write_atomically, write_json
from optica.utils.html import write_html_page

HTML_REPORT_FILE = "report.html"
JSON_REPORT_FILE = "report.json"


class EvaluationReport(NamedTuple):
    """The content of a report."""

    metrics: Metrics  # the content of report.json
    sample_results: dict[str, ModelResult]  # each model's first seed, whose videos are shown


class _VideoComparison(NamedTuple):
    prompt: str
    labeled_videos: list[tuple[str, bytes]]  # the real clip's MP4, and then each model's


def build_report(
    clips: ReferenceClips,
    scorer_name: str | None,
    results: Mapping[str, Sequence[ModelResult]],
    **extra_sections: Metrics | None,
) -> EvaluationReport:
    """Aggregate the models' results.

    Args:
        clips: The reference clips.
        scorer_name: The scorer's name, or None if there are no models.
        results: By model name, one result for each training seed.
        **extra_sections: The "vae" and "vbench" sections of report.json.
    """
    models = {
        name: diagnostics.summary(
            [result.records for result in seed_results], seed_results[0].generation_config
        )
        for name, seed_results in results.items()
    }
    for name, seed_results in results.items():
        models[name]["sampling"] |= seed_results[0].reuse.to_pipeline_kwargs()
    metrics = {
        "optica": __version__,
        "source": clips.name,
        "clips": clips.count,
        "scorer": scorer_name,
        "models": models,
        **extra_sections,
    }
    sample_results = {name: seed_results[0] for name, seed_results in results.items()}
    return EvaluationReport(metrics, sample_results)


def write_report(report: EvaluationReport, output_directory: Path) -> None:
    """Write report.json, models.png, vae.png and report.html, each atomically."""
    metrics = report.metrics
    write_json(output_directory / JSON_REPORT_FILE, metrics)
    plots = {}
    for key, plot_function in (("models", plot_models), ("vae", plot_vae)):
        path = output_directory / f"{key}.png"
        if metrics.get(key):
            plots[key] = plot_function(metrics[key])
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(plots[key])
        else:
            path.unlink(missing_ok=True)  # of an earlier evaluation
    write_html_page(
        output_directory / HTML_REPORT_FILE,
        package="optica.evaluation.report",
        template_name="evaluation_report.html",
        metrics=metrics,
        scorer_description=describe_scorer(metrics["scorer"]) if metrics["scorer"] else None,
        sections=build_sections(metrics),
        plots=plots,
        comparisons=_load_video_comparisons(report.sample_results),
    )


def _load_video_comparisons(results: Mapping[str, ModelResult]) -> list[_VideoComparison]:
    if not results:
        return []
    first_result = next(iter(results.values()))
    comparisons = []
    for index, record in enumerate(first_result.records[:SAMPLE_VIDEO_COUNT]):
        real_path = get_sample_video_path(first_result.directory, index, is_real=True)
        labeled_videos = [(f"Real: {record['name']}", real_path.read_bytes())]
        for name, result in results.items():
            path = get_sample_video_path(result.directory, index, is_real=False)
            labeled_videos.append((name, path.read_bytes()))
        comparisons.append(_VideoComparison(record["prompt"], labeled_videos))
    return comparisons
