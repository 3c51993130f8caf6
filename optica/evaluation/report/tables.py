"""The report's tables as text, for both the HTML page and the terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from optica.evaluation.report import definitions
from optica.evaluation.report.definitions import MetricDefinition
from optica.evaluation.results import OWN_HISTORY, REAL_CLIP, REAL_HISTORY
from optica.evaluation.statistics import Metrics

# Ratios to the real clips, beyond which the report warns.
_MIN_MOTION_RATIO = 0.5
_MAX_FLICKER_RATIO = 2.0

_MODEL_METRICS = (
    definitions.QUALITY,
    definitions.TEACHER_FORCED_QUALITY,
    definitions.EXPOSURE_GAP,
    definitions.CORRUPTION_LOSS,
    definitions.MOTION,
    definitions.CHANGE,
    definitions.FLICKER,
    definitions.PSNR,
)
_VAE_METRICS = (
    definitions.VAE_PSNR,
    definitions.VAE_FIRST_KL,
    definitions.VAE_LAST_KL,
    definitions.VAE_SPREAD,
)
_VBENCH_METRICS = (
    definitions.VBENCH_TOTAL,
    definitions.VBENCH_QUALITY,
    definitions.VBENCH_SEMANTIC,
)


class ReportTable(NamedTuple):
    """A table of formatted cells. The fields are the positional arguments of `print_table`."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


class ReportSection(NamedTuple):
    """A table, with warnings about its values and the definitions of its metrics."""

    table: ReportTable
    warnings: Sequence[str] = ()
    definitions: Sequence[MetricDefinition] = ()


def build_sections(metrics: Metrics) -> list[ReportSection]:
    """Return the sections for which `metrics`, the content of report.json, has values."""
    sections = []
    models = metrics.get("models")
    if models:
        sections.append(ReportSection(_build_settings_table(models)))
        sections.append(
            ReportSection(_build_model_table(models), _list_warnings(models), _MODEL_METRICS)
        )
        if any(model.get("corruption_loss_by_kind") for model in models.values()):
            sections.append(ReportSection(_build_corruption_table(models)))
    if metrics.get("vae"):
        sections.append(ReportSection(_build_vae_table(metrics["vae"]), definitions=_VAE_METRICS))
    if metrics.get("vbench"):
        table = build_vbench_table(metrics["vbench"])
        sections.append(ReportSection(table, definitions=_VBENCH_METRICS))
    return sections


def build_vbench_table(results: Metrics) -> ReportTable:
    """Return a table with one column for each named result of `vbench.read_results`."""
    columns = [
        {key: result[key] for key in ("total", "quality", "semantic")} | result["dimensions"]
        for result in results.values()
    ]
    rows = [
        [key.replace("_", " ").capitalize(), *(f"{column[key]:.2f}" for column in columns)]
        for key in columns[0]
    ]
    note = "All scores are percentages, and higher is better."
    return ReportTable("VBench", ["Score", *results], rows, [note])


def format_estimate(estimate: Metrics | None, digits: int = 3) -> str:
    """Format a result of `estimate_mean` as "mean ± error", or None as a dash."""
    if not estimate:
        return "-"
    return f"{estimate['mean']:z.{digits}f} ± {estimate['error']:.{digits}f}"


def _build_settings_table(models: Metrics) -> ReportTable:
    header = ["Model", "Frames", "Height x width", "FPS", "Steps", "Guidance scale", "Flow shift"]
    rows = []
    for name, model in models.items():
        video = model["video"]
        sampling = model["sampling"]
        rows.append(
            [
                name,
                str(video["frames"]),
                f"{video['height']}x{video['width']}",
                str(video["fps"]),
                str(sampling["steps"]),
                f"{sampling['guidance']:g}",
                "-" if sampling["sigmas"] else f"{sampling['shift']:g}",  # distilled: no shift
            ]
        )
    for key, title in (("step_cache", "Step cache"), ("guidance_reuse", "Guidance reuse")):
        values = [model["sampling"].get(key) for model in models.values()]
        if any(value is not None for value in values):
            header.append(title)
            for row, value in zip(rows, values, strict=True):
                row.append("-" if value is None else f"{value:g}")
    return ReportTable("Generation settings", header, rows, [])


def _build_model_table(models: Metrics) -> ReportTable:
    has_several_seeds = any(model["seeds"] > 1 for model in models.values())
    header = ["Model", "Seeds"] if has_several_seeds else ["Model"]
    header += [metric.name for metric in _MODEL_METRICS]
    rows = []
    for name, model in models.items():
        row = [name, str(model["seeds"])] if has_several_seeds else [name]
        row += [
            format_estimate(model["quality"][OWN_HISTORY]),
            format_estimate(model["quality"].get(REAL_HISTORY)),
            format_estimate(model.get("exposure_gap")),
            format_estimate(model.get("corruption_loss")),
            format_estimate(model["movement"]["motion"]["ratio"], digits=2),
            format_estimate(model["movement"]["change"]["ratio"], digits=2),
            format_estimate(model["movement"]["flicker"]["ratio"], digits=2),
            format_estimate(model.get("psnr"), digits=1),
        ]
        rows.append(row)
    sampling_units = "clips and training seeds" if has_several_seeds else "clips"
    real_quality = format_estimate(list(models.values())[-1]["quality"][REAL_CLIP])
    notes = [
        f"Each value is a mean ± its standard error over {sampling_units}. "
        f"The real clips' quality is {real_quality}.",
        "Motion, change and flicker are ratios to the real clips.",
    ]
    if any(REAL_HISTORY not in model["quality"] for model in models.values()):
        notes.append("A model that generates one chunk has no history, so some metrics are a dash.")
    return ReportTable("Metrics", header, rows, notes)


def _list_warnings(models: Metrics) -> list[str]:
    warnings = []
    for name, model in models.items():
        motion = model["movement"]["motion"]["ratio"]
        if motion and motion["mean"] < _MIN_MOTION_RATIO:
            warnings.append(
                f"{name} has less than half of the real clips' motion, which can make its other "
                "metrics look better."
            )
        flicker = model["movement"]["flicker"]["ratio"]
        if flicker and flicker["mean"] > _MAX_FLICKER_RATIO:
            warnings.append(f"{name} has more than twice the real clips' flicker.")
    return warnings


def _build_corruption_table(models: Metrics) -> ReportTable:
    losses_by_model = {
        name: model["corruption_loss_by_kind"]
        for name, model in models.items()
        if model.get("corruption_loss_by_kind")
    }
    corruption_names = next(iter(losses_by_model.values()))
    header = ["Model", *(name.capitalize() for name in corruption_names)]
    rows = [
        [name, *map(format_estimate, losses.values())] for name, losses in losses_by_model.items()
    ]
    note = "The corruption loss when only that corruption is applied. Lower is better."
    return ReportTable("Corruption loss by type", header, rows, [note])


def _build_vae_table(vae: Metrics) -> ReportTable:
    rows = [
        [
            mode,
            format_estimate(metrics["psnr"], digits=2),
            f"{metrics['kl_by_position'][0]:.3f}",
            f"{metrics['kl_by_position'][-1]:.3f}",
            f"{metrics['spread']['mean'][0][-1]:.3f}",
        ]
        for mode, metrics in vae["modes"].items()
    ]
    video = vae["video"]
    notes = [f"Measured on {video['frames']} frames at {video['height']}x{video['width']}."]
    if vae.get("psnr_image_less_video"):
        difference = format_estimate(vae["psnr_image_less_video"], digits=2)
        notes.append(f"PSNR in image mode minus video mode, paired by clip: {difference} dB.")
    header = ["Mode", *(metric.name for metric in _VAE_METRICS)]
    return ReportTable(f"The VAE of {vae['name']}", header, rows, notes)
