"""The training loop, which is the same on one CPU as on many GPUs.

`Trainer.train_step` is one step. Its path goes through four other files:

    dataloader.py                 reads this rank's micro-batches
    objectives/flow_matching.py   builds the batch and runs the model
    ../flow/loss.py               samples noise levels, adds the noise and computes the loss
    optimizer.py                  gradient clipping, AdamW and Muon, the learning rate, and the EMA
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from optica.config.recipe import SKIP_WINDOW_STEPS, Recipe
from optica.distributed.context import SINGLE_PROCESS, DistributedContext, get_local_world_size
from optica.distributed.fsdp import resolve_shard_count, set_gradient_sync
from optica.distributed.shutdown import ShutdownCoordinator
from optica.errors import OpticaError, ShutdownRequested, TrainingDivergedError, format_names
from optica.training.checkpoint.export import PipelineExporter, is_export_current
from optica.training.checkpoint.manager import (
    CheckpointManager,
    check_disk_space,
    suppress_single_process_warning,
)
from optica.training.checkpoint.run_manifest import (
    RunManifest,
    check_changes_accepted,
    check_sources_not_overwritten,
    describe_command,
)
from optica.training.checkpoint.train_state import (
    collect_checkpoint_tensors,
    export_state_dict,
    get_named_parameters,
)
from optica.training.dataloader import translate_worker_exit
from optica.training.loggers import open_loggers
from optica.training.memory_planner import (
    TrainingCostModel,
    plan_activation_checkpointing,
    translate_out_of_memory,
)
from optica.training.metrics import LossAccumulator, MetricsCallback, StepMetrics
from optica.training.model_setup import build_model
from optica.training.objectives.factory import build_objective, load_teacher
from optica.training.optimizer import ExponentialMovingAverage, TrainingOptimizer
from optica.training.options import TrainerOptions
from optica.training.sample_videos import select_sample_prompts, write_sample_videos
from optica.training.throughput import ThroughputMonitor
from optica.training.training_data import TrainingData, load_training_data
from optica.utils.output_directory import RUN_OUTPUT, claim_output_directory, lock_against_pruning

if TYPE_CHECKING:
    from optica.recipes.loading import RecipeSource

_MAX_LISTED_CLIPS = 4

log = logging.getLogger(__name__)


@contextmanager
def create_trainer(
    recipe: Recipe,
    output_directory: Path,
    device: torch.device,
    options: TrainerOptions,
    distributed: DistributedContext = SINGLE_PROCESS,
    recipe_source: "RecipeSource | None" = None,
) -> Iterator["Trainer"]:
    """Lock `output_directory`, load the data and the model, and yield a trainer.

    Every rank must call this with the same arguments, apart from `device`.

    Args:
        recipe: The run's settings.
        output_directory: A new or empty directory, or one that holds a run to resume.
        device: This rank's device.
        options: The datasets, the data loader's workers and the loggers.
        distributed: The ranks that train together.
        recipe_source: The recipe's name and the fields of its file. It is stored, so that a resume
            can tell which fields of the file were edited.

    Yields:
        A trainer at the step of the latest valid checkpoint, or at step 0.
    """
    resolve_shard_count(recipe.shard_ranks, distributed.world_size)  # fail before loading anything
    with ExitStack() as stack:
        directory_lock = claim_output_directory(output_directory, RUN_OUTPUT)
        stack.enter_context(distributed.enter_on_rank_zero(directory_lock))
        distributed.run_on_rank_zero(
            partial(check_sources_not_overwritten, recipe, output_directory)
        )
        distributed.run_and_all_gather(
            lambda: stack.enter_context(lock_against_pruning(options.data, options.validation))
        )
        stack.enter_context(suppress_single_process_warning())
        with distributed.suppress_nonzero_rank_warnings(), translate_out_of_memory():
            data = load_training_data(recipe, options, device, distributed)
            stack.callback(data.close)
            trainer = Trainer(data, output_directory, device, options, distributed, recipe_source)
        yield trainer


class Trainer:
    """The model, its optimizer and its checkpoints. Use `create_trainer` to construct one.

    Every rank has its own trainer, and every method is a collective. Under FSDP2, the parameters,
    the optimizer state and the EMA are this rank's shards.

    Attributes:
        recipe: The run's recipe, whose model has the channel counts of its encoders.
        model: The model being trained.
        progress: The completed steps and the elapsed time, including those before a resume.
    """

    def __init__(
        self,
        data: TrainingData,
        output_directory: Path,
        device: torch.device,
        options: TrainerOptions,
        distributed: DistributedContext = SINGLE_PROCESS,
        recipe_source: "RecipeSource | None" = None,
    ) -> None:
        self.recipe = recipe = data.recipe
        self._data = data
        self._dataloader = data.dataloader
        self._validation_dataloader = data.validation_dataloader
        self._output_directory = output_directory
        self._device = device
        self._options = options
        self._distributed = distributed
        self._shutdown = ShutdownCoordinator(distributed)
        self._throughput = ThroughputMonitor(device, distributed)

        # Reject a changed recipe or dataset before the model, which is slow to load.
        stored_manifest, manifest = self._load_manifests(recipe_source)

        teacher = load_teacher(recipe, device)
        self._objective = build_objective(recipe, data.encoders, device, teacher)
        self._validation_objective = None
        if data.validation_recipe is not None:
            self._validation_objective = build_objective(
                data.validation_recipe, data.encoders, device, teacher
            )

        self._cost_model = TrainingCostModel.for_device(device, recipe, distributed.world_size)
        self.model = build_model(recipe, device, distributed.world_size, self._plan_memory())
        self._parameters = get_named_parameters(self.model)
        trainable = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._optimizer = TrainingOptimizer(trainable, recipe.optimizer, recipe.steps)
        self._ema = ExponentialMovingAverage(trainable, recipe.ema_decay)

        self._checkpoint_manager = CheckpointManager(
            output_directory / "checkpoints", recipe.keep_checkpoints, distributed
        )
        self.progress = self._checkpoint_manager.load_latest(self._collect_checkpoint_tensors())
        step = self.progress.step
        if stored_manifest is not None:
            manifest = stored_manifest.resume_with(
                manifest, step, output_directory, accept_changes=options.accept_changes
            )
        self._manifest = manifest
        distributed.run_on_rank_zero(partial(manifest.write, output_directory))
        self._exporter = PipelineExporter(
            output_directory,
            manifest,
            data.build_pipeline,
            is_current=is_export_current(stored_manifest, manifest, step),
        )
        self._restore_exported_pipeline()
        if step < recipe.steps:
            distributed.run_on_rank_zero(self._check_disk_space)

    def train(self, on_step: MetricsCallback | None = None) -> None:
        """Train up to `recipe.steps`, with logging, validation, checkpoints and sample videos.

        Args:
            on_step: Called on every rank with the metrics of each step.

        Raises:
            ShutdownRequested: A rank received a stop signal. The completed steps are saved.
            DataError: A rank could not read a sample. The completed steps are saved.
            WorkerError: A data loader worker failed. The completed steps are saved if that was
                detected while waiting for a micro-batch, and not in the middle of a pass.
            DiskFullError: A checkpoint could not be written, after one retry where steps remain.
            TrainingDivergedError: Too many steps had non-finite gradients. Nothing more is saved.
            OutOfMemoryError: This rank's GPU is full. Nothing more is saved, and unlike the other
                errors it is not raised on the other ranks, which may be inside a collective.
        """
        with (
            self._shutdown.capture_signals(),
            translate_out_of_memory(),
            translate_worker_exit(),
            ExitStack() as stack,
        ):
            callbacks: list[MetricsCallback] = []
            if self._distributed.rank == 0:
                loggers = open_loggers(
                    self._output_directory, self._manifest, self.progress.step, self._options
                )
                with self._shutdown.capture_errors():
                    callbacks += stack.enter_context(loggers)
            if on_step is not None:
                callbacks.append(on_step)
            try:
                self._run_training_loop(callbacks)
            except (ShutdownRequested, OpticaError, OSError, torch.OutOfMemoryError):
                self._save_emergency_checkpoint()
                raise

    def train_step(self) -> StepMetrics:
        """Accumulate gradients over the next step's micro-batches, and update the weights.

        A step with a non-finite gradient norm is counted but skipped. If a shutdown is requested
        between micro-batches, the weights and `progress` are left as they were.

        Returns:
            The step's number (from 1), losses, gradient norm and learning rate. A skipped step also
            has "skipped", the names of the clips that may have caused it.
        """
        step_index = self.progress.step
        losses = LossAccumulator(self._distributed)
        micro_batches = self._dataloader.iter_micro_batches(step_index)
        for micro_batch in self._shutdown.iterate_with_checks(micro_batches):
            set_gradient_sync(self.model, micro_batch.is_last)
            output = self._objective(self.model, micro_batch.samples)
            # FSDP2 averages gradients over the ranks, whereas the loss weights sum to 1 over them.
            loss_scale = micro_batch.loss_weight * self._distributed.world_size
            (loss_scale * output.compute_total_loss()).backward()
            losses.add_micro_batch(output, micro_batch)

        gradient_norm = self._optimizer.clip_gradients()
        is_finite = bool(gradient_norm.isfinite())
        self.progress.step += 1
        if is_finite:
            self._optimizer.apply_gradients(step_index)
            self._ema.update_averages(update_count=self.progress.step - len(self.progress.skipped))
        else:
            self.progress.skipped.append(self.progress.step)
        self._optimizer.zero_gradients()

        metrics = {
            "step": self.progress.step,
            **losses.compute_means(),
            "gradient_norm": gradient_norm.item(),
            "learning_rate": self._optimizer.get_learning_rate(step_index),
        }
        if not is_finite:
            metrics["skipped"] = losses.find_nonfinite_clips()
        return metrics

    @torch.no_grad()
    def validate(self) -> StepMetrics:
        """Return the validation losses, on the same clips, sigmas and noise at every call.

        The result is empty if the run has no validation dataset.
        """
        if self._validation_dataloader is None or self._validation_objective is None:
            return {}
        losses = LossAccumulator(self._distributed)
        micro_batches = self._validation_dataloader.iter_micro_batches(0)
        try:
            for micro_batch in self._shutdown.iterate_with_checks(micro_batches):
                output = self._validation_objective(self.model, micro_batch.samples)
                losses.add_micro_batch(output, micro_batch)
        finally:
            if isinstance(self.model, FSDPModule):
                self.model.reshard()  # in training, the backward pass does this
        return {f"validation_{name}": value for name, value in losses.compute_means().items()}

    def save_checkpoint(self, blocking: bool) -> None:
        """Save a checkpoint and then export the pipeline, unless this step is already saved.

        Args:
            blocking: Whether to wait for the files. Otherwise they are written in the background.
        """
        manager = self._checkpoint_manager
        manager.wait_for_save()  # so that host memory holds one copy of the state at a time
        step = self.progress.step
        if step > manager.last_saved_step:
            state_dict = self._export_state_dict(is_receiver=self._distributed.rank == 0)
            manager.save_async(
                self._collect_checkpoint_tensors(),
                self.progress,
                on_commit=partial(self._exporter.export_pipeline, state_dict, step),
            )
        if blocking:
            manager.wait_for_save()

    def _run_training_loop(self, callbacks: list[MetricsCallback]) -> None:
        recipe = self.recipe
        start_time = time.monotonic() - self.progress.seconds
        last_save_time = time.monotonic()
        save_is_due = False
        while self.progress.step < recipe.steps:
            metrics = self._run_timed_step()
            step = self.progress.step
            is_last_step = step == recipe.steps
            # These can fail on one rank alone. All ranks raise the error at their next check.
            if is_last_step or step % recipe.validate_every == 0:
                with self._shutdown.capture_errors():
                    metrics |= self.validate()
            self.progress.seconds = round(time.monotonic() - start_time, 3)
            metrics["seconds"] = self.progress.seconds
            with self._shutdown.capture_errors():
                for callback in callbacks:
                    callback(metrics)
                self._checkpoint_manager.raise_if_save_failed()

            was_skipped = "skipped" in metrics
            if was_skipped:
                self._check_divergence(clip_names=metrics["skipped"])

            interval_elapsed = time.monotonic() - last_save_time > 60 * recipe.save_minutes
            save_is_due = self._distributed.all_reduce_any(
                save_is_due or interval_elapsed or step % recipe.save_every == 0
            )
            # Defer the save after a skipped step: diverged weights must not replace good ones.
            if is_last_step or (save_is_due and not was_skipped):
                with self._shutdown.capture_errors():
                    self.save_checkpoint(blocking=is_last_step)
                last_save_time = time.monotonic()
                save_is_due = False
            if recipe.sample_every and step % recipe.sample_every == 0:
                self._generate_sample_videos()
        self._shutdown.check_all_ranks()

    def _run_timed_step(self) -> StepMetrics:
        specs = self._dataloader.get_batch_specs(self.progress.step)
        shape = self._data.get_latent_shape(specs[0].latent_frame_count, specs[0].bucket)
        count_sample_flops = partial(self._cost_model.count_sample_flops, shape)
        with self._throughput.measure_step(len(specs), count_sample_flops) as throughput_metrics:
            metrics = self.train_step()
        return metrics | throughput_metrics

    def _check_divergence(self, clip_names: list[str]) -> None:
        """Log a skipped step, and end the run on every rank if too many were skipped recently."""
        step = self.progress.step
        if self._distributed.rank == 0:
            names = format_names([repr(name) for name in clip_names], _MAX_LISTED_CLIPS)
            log.warning("step %d is skipped: its gradient is not finite, on %s", step, names)
        recent_count = sum(skipped > step - SKIP_WINDOW_STEPS for skipped in self.progress.skipped)
        if recent_count >= min(self.recipe.max_skipped, self.recipe.steps):
            raise TrainingDivergedError(
                f"{recent_count} of the last {min(step, SKIP_WINDOW_STEPS)} steps had gradients "
                f"that were not finite, and max_skipped is {self.recipe.max_skipped}: check the "
                "clips that metrics.jsonl names, or lower the learning rate. Then resume from the "
                "last checkpoint with --accept-changes"
            )

    def _save_emergency_checkpoint(self) -> None:
        with suppress(OpticaError, OSError):  # a failed save is retried once, below
            self._checkpoint_manager.wait_for_save()
        # Saving is a collective, so it would hang after an error that only this rank has raised.
        # Divergence also bypasses the coordinator, so that diverged weights are never saved.
        if self._shutdown.raised_on_all_ranks:
            self.save_checkpoint(blocking=True)

    def _generate_sample_videos(self) -> None:
        """Divide the sample prompts among the ranks, and generate with the exported weights."""
        prompts_by_index: dict[int, str] = {}
        with self._shutdown.capture_errors():
            prompts_by_index = select_sample_prompts(self._data, self._distributed)
        state_dict = self._export_state_dict(is_receiver=bool(prompts_by_index))
        if not prompts_by_index:
            return
        with self._shutdown.capture_errors():
            write_sample_videos(
                self._data,
                state_dict,
                prompts_by_index,
                path_prefix=self._output_directory / "samples" / f"{self.progress.step:06}",
                device=self._device,
                on_step=self._shutdown.check_local_rank,
            )

    def _load_manifests(
        self, recipe_source: "RecipeSource | None"
    ) -> tuple[RunManifest | None, RunManifest]:
        """Return the stored manifest, if any, and this command's. Reject unaccepted changes."""
        manifest = self._distributed.run_on_rank_zero(
            lambda: RunManifest(self.recipe, identities=self._data.compute_fingerprints())
        )
        if recipe_source is not None:
            manifest = replace(manifest, source=describe_command(recipe_source, self._options))
        stored = self._distributed.run_on_rank_zero(
            partial(RunManifest.read, self._output_directory)
        )
        if stored is not None:
            changes = stored.find_changes(manifest)
            check_changes_accepted(changes, self._output_directory, self._options.accept_changes)
        return stored, manifest

    def _plan_memory(self) -> int:
        """Return the number of blocks that use activation checkpointing."""
        idle_ranks_warning = self._cost_model.describe_idle_ranks()
        if idle_ranks_warning and self._distributed.rank == 0:
            log.warning("%s", idle_ranks_warning)
        return plan_activation_checkpointing(
            self._cost_model,
            self._data.get_largest_latent_shape(),
            self._device,
            local_world_size=get_local_world_size(),
        )

    def _restore_exported_pipeline(self) -> None:
        """Export the loaded checkpoint if the pipeline on disk is missing or out of date."""
        step = self.progress.step
        # The initial weights are never exported, since they could be mistaken for a trained model.
        if step > 0 and self._distributed.run_on_rank_zero(self._exporter.needs_full_export):
            state_dict = self._export_state_dict(is_receiver=self._distributed.rank == 0)
            self._distributed.run_on_rank_zero(
                partial(self._exporter.export_pipeline, state_dict, step)
            )

    def _check_disk_space(self) -> None:
        """Fail before the first step, rather than when the first checkpoint is due."""
        tensors = self._collect_checkpoint_tensors().values()
        checkpoint_bytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        # The exported model is written beside the previous one, so its size counts in full.
        parameter_count = sum(parameter.numel() for parameter in self._parameters.values())
        export_bytes = parameter_count * getattr(torch, self.recipe.stored_dtype).itemsize
        check_disk_space(self._output_directory, checkpoint_bytes + export_bytes)

    def _collect_checkpoint_tensors(self) -> dict[str, Tensor]:
        return collect_checkpoint_tensors(self._parameters, self._optimizer, self._ema)

    def _export_state_dict(self, is_receiver: bool) -> dict[str, Tensor]:
        return export_state_dict(self._parameters, self._ema, is_receiver)
