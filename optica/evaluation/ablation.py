"""The paper's ablation: variants of a recipe, trained for equal steps and evaluated identically."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from optica.config.generation import GenerationConfig
from optica.config.parsing import apply_overrides
from optica.config.recipe import Recipe
from optica.data.synthetic import get_scene_class
from optica.distributed.context import DistributedContext, init_distributed
from optica.errors import ConfigError, add_error_context
from optica.evaluation.evaluator import EvaluationOptions, Evaluator
from optica.evaluation.report.html import EvaluationReport, build_report, write_report
from optica.evaluation.result_cache import ResultCache
from optica.evaluation.results import ModelResult
from optica.recipes.presets import ABLATION_VARIANTS, COMPONENT_ABLATIONS
from optica.training.options import TrainerOptions
from optica.training.trainer import create_trainer
from optica.utils.output_directory import ABLATION_OUTPUT, lock_against_pruning
from optica.utils.progress import ProgressFactory, ignore_progress

_EVALUATION_SEED = 0  # of the clips and the noise, for every training seed
_CRP_FIELDS = ("chunk_size", "free_branch", "latent_fusion", "compose", "stop_gradient")


def run_ablation(
    recipe: Recipe,
    output_directory: Path,
    *,
    variants: Sequence[str],
    seed_count: int,
    trainer_options: TrainerOptions,
    evaluation_options: EvaluationOptions,
    device: torch.device,
    progress: ProgressFactory = ignore_progress,
) -> EvaluationReport:
    """Train and evaluate each variant, and rewrite the report after each run.

    Completed runs and cached results are reused. Under torchrun, every rank must call this.

    Args:
        recipe: A recipe of a CRP model. Its seed is the first training seed.
        output_directory: Receives the report, and the runs in runs/VARIANT-SEED.
        variants: Keys of `ABLATION_VARIANTS`.
        seed_count: The number of training seeds. `COMPONENT_ABLATIONS` get only the first.
        trainer_options: The options of each run. `validation` is the evaluation's dataset.
        evaluation_options: The clip count, the scorer and the batch size.
        device: This rank's device.
        progress: Creates the progress bars.

    Returns:
        The final report.

    Raises:
        ConfigError: The recipe has no CRP model, or a dataset is missing.
        ShutdownRequested: A signal stopped a run. The same call resumes it.
    """
    _check_ablation_inputs(recipe, trainer_options)
    runs = _list_runs(variants, recipe.seed, seed_count)
    generation_config = GenerationConfig(recipe.video, recipe.sampling)
    with (
        init_distributed(use_nccl=device.type == "cuda") as distributed,
        lock_against_pruning(trainer_options.data, trainer_options.validation),
    ):
        cache = ResultCache(output_directory, distributed, progress)
        with cache.claim_directory(ABLATION_OUTPUT):
            evaluator = Evaluator(
                trainer_options.validation or get_scene_class(recipe.scenes),
                [recipe.video],
                seed=_EVALUATION_SEED,
                options=evaluation_options,
                cache=cache,
                device=device,
            )
            scorer_name = evaluator.scorer.name  # rejects an invalid scorer before any training
            results: dict[str, list[ModelResult]] = {}
            for variant, seed in runs:
                run_name = f"{variant}-{seed}"
                run_directory = output_directory / "runs" / run_name
                model_config = apply_overrides(recipe.model, ABLATION_VARIANTS[variant])
                with add_error_context(run_name):
                    _train_variant(
                        replace(recipe, model=model_config, seed=seed),
                        run_directory,
                        options=trainer_options,
                        device=device,
                        distributed=distributed,
                        progress=progress,
                    )
                result = evaluator.evaluate_model(
                    run_directory / "model", generation_config, f"Evaluating {run_name}"
                )
                results.setdefault(variant, []).append(result)
                report = build_report(evaluator.clips, scorer_name, results)
                distributed.run_on_rank_zero(partial(write_report, report, output_directory))
    return report


def _check_ablation_inputs(recipe: Recipe, options: TrainerOptions) -> None:
    if bool(options.data) != bool(options.validation):
        raise ConfigError(
            "pass both --data and --validation, the held-out dataset to evaluate on, or neither"
        )
    if not options.data and not recipe.scenes:
        raise ConfigError("the recipe has no built-in scenes, so it needs --data and --validation")
    model = recipe.model
    invalid_fields = [name for name in _CRP_FIELDS if not getattr(model, name)]
    if model.prediction_type != "x0":
        invalid_fields.insert(0, "prediction_type")
    if invalid_fields:
        name = invalid_fields[0]
        raise ConfigError(
            f"model.{name} is {getattr(model, name)}, but each row changes a CRP model: the recipe "
            f"must predict x0, and set {', '.join(_CRP_FIELDS)}"
        )


def _list_runs(variants: Sequence[str], first_seed: int, seed_count: int) -> list[tuple[str, int]]:
    """Return (variant, seed) pairs in seed-major order, so that an early report has every row."""
    if not variants or seed_count < 1 or not set(variants) <= ABLATION_VARIANTS.keys():
        raise ConfigError(
            f"variants must be some of {', '.join(ABLATION_VARIANTS)} and seed_count at least 1, "
            f"not {list(variants)} and {seed_count}"
        )
    return [
        (variant, seed)
        for seed in range(first_seed, first_seed + seed_count)
        for variant in dict.fromkeys(variants)
        if seed == first_seed or variant not in COMPONENT_ABLATIONS
    ]


def _train_variant(
    recipe: Recipe,
    run_directory: Path,
    *,
    options: TrainerOptions,
    device: torch.device,
    distributed: DistributedContext,
    progress: ProgressFactory,
) -> None:
    with create_trainer(recipe, run_directory, device, options, distributed) as trainer:
        completed_step_count = trainer.progress.step
        if completed_step_count < recipe.steps:
            with progress(
                f"Training {run_directory.name}",
                recipe.steps,
                visible=distributed.rank == 0,
                completed=completed_step_count,
            ) as advance:
                trainer.train(on_step=lambda _: advance())
