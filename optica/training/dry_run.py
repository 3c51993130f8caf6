"""The report of `optica train --dry-run`, which loads no weights or data and needs no GPU."""

from dataclasses import dataclass

from optica.config.encoding import WAN_VIDEO_COMPRESSION, VAECompression
from optica.config.recipe import WAN_VAE_REPOSITORY, Recipe
from optica.encoders.vae_loading import get_vae_compression
from optica.errors import add_error_context, check_extra_installed
from optica.profiling.gpu_monitor import PLANNING_GPUS
from optica.recipes.encoders import check_recipe_shapes
from optica.training.memory_advice import list_fitting_flags
from optica.training.memory_planner import (
    MEMORY_FRACTION,
    LatentShape,
    MemoryEstimate,
    TrainingCostModel,
)

_TIME_UNITS = (("days", 86400), ("hours", 3600), ("min", 60))
_DISCLAIMER = (
    "These are counts in bf16, not measurements. Times assume the GPU's peak rates, with no",
    "waiting for data or other ranks. Training from an index alone also runs the encoders.",
)


@dataclass(frozen=True)
class GpuEstimate:
    """The predicted memory and time of one rank on one kind of GPU.

    Attributes:
        gpu_name: A key of `PLANNING_GPUS`.
        checkpointed_block_count: The number of blocks that use activation checkpointing.
        memory: The rank's peak memory.
        budget_bytes: The memory that the rank may use.
        step_seconds: The roofline lower bound on the time of a step.
    """

    gpu_name: str
    checkpointed_block_count: int
    memory: MemoryEstimate
    budget_bytes: float
    step_seconds: float


@dataclass(frozen=True)
class DryRunReport:
    """The text of a dry run, ready to print.

    Attributes:
        summary: Lines about the batch, the model's size and the FLOPs.
        header: An empty cell, and then the name of each GPU.
        rows: A label, and then a value for each GPU.
        notes: The flags that fix an exceeded budget, and the limits of the estimates.
    """

    summary: list[str]
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def build_dry_run_report(recipe: Recipe, world_size: int) -> DryRunReport:
    """Estimate the memory and time of training `recipe` on `world_size` of each planning GPU."""
    if recipe.lora_rank:
        check_extra_installed("lora", "peft")
    compression = _get_compression(recipe)
    check_recipe_shapes(recipe, compression)
    shape = recipe.video.get_latent_shape(compression)
    cost_model = TrainingCostModel(recipe, world_size)
    estimates = [estimate_gpu_usage(cost_model, shape, gpu_name) for gpu_name in PLANNING_GPUS]
    columns = [_format_estimate(estimate, recipe.steps) for estimate in estimates]
    return DryRunReport(
        summary=_summarize_run(cost_model, shape),
        header=["", *PLANNING_GPUS],
        rows=[[label, *(column[label] for column in columns)] for label in columns[0]],
        notes=[*_describe_exceeded_budgets(estimates, cost_model, compression), *_DISCLAIMER],
    )


def estimate_gpu_usage(
    cost_model: TrainingCostModel, shape: LatentShape, gpu_name: str
) -> GpuEstimate:
    """Plan activation checkpointing for one of `PLANNING_GPUS`, and count the resulting costs."""
    memory_bytes, peak_rates = PLANNING_GPUS[gpu_name]
    budget_bytes = cost_model.get_budget_bytes(MEMORY_FRACTION * memory_bytes)
    block_count = cost_model.choose_checkpointed_block_count(shape, budget_bytes)
    cost = cost_model.count_micro_batch_cost(shape, block_count)
    return GpuEstimate(
        gpu_name=gpu_name,
        checkpointed_block_count=block_count,
        memory=cost_model.estimate_memory(shape, block_count),
        budget_bytes=budget_bytes,
        step_seconds=cost_model.micro_batch_count * cost.estimate_roofline_seconds(peak_rates),
    )


def _summarize_run(cost_model: TrainingCostModel, shape: LatentShape) -> list[str]:
    recipe = cost_model.recipe
    ranks = "1 rank" if cost_model.world_size == 1 else f"{cost_model.world_size} ranks"
    lines = [
        f"{recipe.steps:,} steps of {recipe.batch_size} x {recipe.video}, on {ranks}. Each rank "
        f"runs {cost_model.micro_batch_count} x {cost_model.micro_batch_size} samples per step."
    ]
    idle_ranks_warning = cost_model.describe_idle_ranks()
    if idle_ranks_warning:
        lines.append(f"{idle_ranks_warning}.")
    teraflops = float(f"{cost_model.count_sample_flops(shape) / 1e12:.3g}")
    lines.append(
        f"{cost_model.parameter_count:,} parameters, {teraflops:,g} TFLOP per sample, "
        f"{cost_model.checkpoint_bytes / 1e9:.3g} GB per checkpoint."
    )
    return lines


def _format_estimate(estimate: GpuEstimate, total_steps: int) -> dict[str, str]:
    """Return one column of the table, by row label."""
    sizes = estimate.memory._asdict()
    sizes["total"] = estimate.memory.total
    sizes["budget"] = estimate.budget_bytes
    return {
        "Checkpointed blocks": str(estimate.checkpointed_block_count),
        **{f"{name.capitalize()} (GB)": f"{size / 1e9:.1f}" for name, size in sizes.items()},
        "Step time, at least": _format_duration(estimate.step_seconds),
        "Run time, at least": _format_duration(estimate.step_seconds * total_steps),
    }


def _describe_exceeded_budgets(
    estimates: list[GpuEstimate], cost_model: TrainingCostModel, compression: VAECompression
) -> list[str]:
    gpu_names_by_budget: dict[float, list[str]] = {}
    for estimate in estimates:
        if estimate.memory.total > estimate.budget_bytes:
            gpu_names_by_budget.setdefault(estimate.budget_bytes, []).append(estimate.gpu_name)
    lines = []
    for budget_bytes, gpu_names in gpu_names_by_budget.items():
        problem = f"The run is over its budget on an {' or an '.join(gpu_names)}."
        alternatives = list_fitting_flags(cost_model, compression, budget_bytes)
        if alternatives:
            lines.append(f"{problem} It fits with any one of these lines:")
            lines += [f"  {flags}" for flags in alternatives]
        else:
            lines.append(f"{problem} No single change of the ranks, frames or resolution fits it.")
        lines.append("")
    return lines


def _get_compression(recipe: Recipe) -> VAECompression:
    if recipe.vae != WAN_VAE_REPOSITORY:
        with add_error_context("vae"):
            return get_vae_compression(recipe.vae, recipe.vae_mode)
    # Known constants, so that a dry run of the paper's recipes needs no network.
    if recipe.vae_mode == "video":
        return WAN_VIDEO_COMPRESSION
    return VAECompression(WAN_VIDEO_COMPRESSION.spatial_factor)


def _format_duration(seconds: float) -> str:
    """Use the largest unit of which the duration is at least 3."""
    for unit, unit_seconds in _TIME_UNITS:
        if seconds >= 3 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds:.3g} s"
