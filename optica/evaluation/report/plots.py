"""The report's plots, as PNG images."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from optica.evaluation.report import definitions
from optica.evaluation.report.definitions import MetricDefinition
from optica.evaluation.results import OWN_HISTORY, REAL_CLIP
from optica.evaluation.statistics import Metrics

STANDARD_ERROR_LABEL = "bands and bars: ±1 standard error"
BOOTSTRAP_INTERVAL_LABEL = "bands: 95% bootstrap interval"

_STYLE: Any = {
    "text.parse_math": False,  # a model's name may contain dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "font.size": 9,
}
_FIGURE_WIDTH_INCHES = 12
_ROW_HEIGHT_INCHES = 0.22  # for each model in the ratio plots
_BAND_ALPHA = 0.2
_MAX_LABEL_LENGTH = 32
# By their keys in report.json.
_CHUNK_METRICS = {
    "exposure_gap_by_chunk": definitions.EXPOSURE_GAP,
    "corruption_loss_by_chunk": definitions.CORRUPTION_LOSS,
}
_RATIO_METRICS = {
    "motion": definitions.MOTION,
    "change": definitions.CHANGE,
    "flicker": definitions.FLICKER,
}


@matplotlib.rc_context(_STYLE)
def plot_models(models: Metrics) -> bytes:
    """Plot the "models" section of report.json: curves along the rollout, and motion ratios."""
    curve_height = 3.6
    ratio_height = 1 + _ROW_HEIGHT_INCHES * len(models)
    figure = Figure((_FIGURE_WIDTH_INCHES, curve_height + ratio_height), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[curve_height, ratio_height])
    quality_axes, *chunk_axes = figure.add_subfigure(grid[0]).subplots(1, 3)
    ratio_axes = figure.add_subfigure(grid[1]).subplots(1, 3, sharey=True)

    _plot_quality(quality_axes, models)
    for axes, (key, definition) in zip(chunk_axes, _CHUNK_METRICS.items(), strict=True):
        _plot_chunk_metric(axes, models, key, definition)
    for axes, (key, definition) in zip(ratio_axes, _RATIO_METRICS.items(), strict=True):
        _plot_ratio(axes, models, key, definition)

    labels = [_truncate_label(name) for name in models]
    ratio_axes[0].set_yticks(range(len(models)), labels)
    ratio_axes[0].set_ylim(len(models) - 0.5, -0.5)
    handles: list[Artist] = [Line2D([], [], color=f"C{index}") for index in range(len(models))]
    handles += [Line2D([], [], color="black", linestyle=":"), _create_band_handle()]
    labels += ["real clips", STANDARD_ERROR_LABEL]
    figure.legend(handles, labels, loc="outside upper center", ncols=5, frameon=False)
    return _encode_png(figure)


@matplotlib.rc_context(_STYLE)
def plot_vae(vae: Metrics) -> bytes:
    """Plot the "vae" section of report.json: each mode's spread, and the KL by latent frame."""
    modes = vae["modes"]
    figure = Figure((_FIGURE_WIDTH_INCHES, 3.4), layout="constrained")
    *spread_axes, kl_axes = figure.subplots(1, len(modes) + 1)
    for axes, (mode, metrics) in zip(spread_axes, modes.items(), strict=True):
        _label_axes(axes, f"Spread (RMS change) in {mode} mode", "Frame")
        axes.sharey(spread_axes[0])
        spread = metrics["spread"]
        for index, frame_index in enumerate(vae["perturbed_frames"]):
            mean = spread["mean"][index]
            axes.plot(mean, label=f"noise on the latent of frame {frame_index}")
            axes.fill_between(
                range(len(mean)),
                spread["low"][index],
                spread["high"][index],
                alpha=_BAND_ALPHA,
                linewidth=0,
            )
        kl_axes.plot(metrics["kl_by_position"], ".-", label=f"{mode} mode")
    handles, labels = spread_axes[0].get_legend_handles_labels()
    figure.legend(
        [*handles, _create_band_handle()],
        [*labels, BOOTSTRAP_INTERVAL_LABEL],
        loc="outside upper left",
        ncols=4,
        frameon=False,
    )
    _label_axes(kl_axes, "KL from N(0, I), in nats per dimension", "Latent frame")
    kl_axes.set_ylim(0, 1.1 * kl_axes.get_ylim()[1])
    kl_axes.legend(frameon=False)
    return _encode_png(figure)


def _plot_quality(axes: Axes, models: Metrics) -> None:
    _label_axes(axes, f"Quality with own history ({definitions.QUALITY.direction})", "Frame")
    for index, model in enumerate(models.values()):
        estimate = model["quality_by_frame"][OWN_HISTORY]
        _plot_with_error_band(axes, range(len(estimate["mean"])), estimate, f"C{index}")
    last_model = list(models.values())[-1]
    axes.plot(last_model["quality_by_frame"][REAL_CLIP]["mean"], "k:")


def _plot_chunk_metric(axes: Axes, models: Metrics, key: str, definition: MetricDefinition) -> None:
    _label_axes(axes, f"{definition.name} ({definition.direction})", "First frame of the chunk")
    axes.axhline(0, color="black", linewidth=0.5)
    for index, model in enumerate(models.values()):
        if key in model:
            _plot_with_error_band(axes, model["chunk_starts"], model[key], f"C{index}")


def _plot_ratio(axes: Axes, models: Metrics, key: str, definition: MetricDefinition) -> None:
    for index, model in enumerate(models.values()):
        ratio = model["movement"][key]["ratio"]
        if ratio:
            axes.errorbar(ratio["mean"], index, xerr=ratio["error"], fmt="o", color=f"C{index}")
    axes.axvline(1, color="black", linestyle=":")
    axes.set_title(f"{definition.name} ratio to real clips ({definition.direction})")
    axes.set_xlim(0, 1.1 * axes.get_xlim()[1])


def _plot_with_error_band(axes: Axes, x: Sequence[int], estimate: Metrics, color: str) -> None:
    mean = np.array(estimate["mean"])
    error = np.array(estimate["error"])
    axes.plot(x, mean, color=color)
    axes.fill_between(x, mean - error, mean + error, color=color, alpha=_BAND_ALPHA, linewidth=0)


def _label_axes(axes: Axes, title: str, x_label: str) -> None:
    axes.set(title=title, xlabel=x_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _create_band_handle() -> Patch:
    return Patch(color="black", alpha=_BAND_ALPHA, linewidth=0)


def _truncate_label(name: str) -> str:
    """Keep the end of a long name, since paths usually differ there."""
    if len(name) <= _MAX_LABEL_LENGTH:
        return name
    return f"…{name[1 - _MAX_LABEL_LENGTH :]}"


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
