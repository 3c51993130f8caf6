"""The export of a run's weights to `model/`, as a pipeline that can generate."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from optica.generation.pipeline import OpticaPipeline
from optica.generation.serialization import MODEL_INDEX_FILE
from optica.model.serialization import WEIGHTS_NAME
from optica.model.transformer import OpticaTransformer
from optica.training.checkpoint.run_manifest import RunManifest


class PipelineExporter:
    """The writer of a run's `model/` directory. Only rank 0 calls its methods.

    Args:
        run_directory: The run's output directory.
        manifest: The run's manifest, which is written again with each export's `model_step`.
        build_pipeline: Combines a transformer with the run's encoders and generation defaults.
        is_current: The result of `is_export_current`.
    """

    def __init__(
        self,
        run_directory: Path,
        manifest: RunManifest,
        build_pipeline: Callable[[OpticaTransformer], OpticaPipeline],
        is_current: bool,
    ) -> None:
        self._run_directory = run_directory
        self._pipeline_directory = run_directory / "model"
        self._transformer_directory = self._pipeline_directory / "transformer"
        self._manifest = manifest
        self._build_pipeline = build_pipeline
        self._is_current = is_current

    def needs_full_export(self) -> bool:
        """Return whether the pipeline is out of date or missing. The user may have moved it."""
        return not (
            self._is_current
            and (self._pipeline_directory / MODEL_INDEX_FILE).is_file()
            and (self._transformer_directory / WEIGHTS_NAME).is_file()
        )

    def export_pipeline(self, state_dict: dict[str, Tensor], step: int) -> None:
        """Write the weights of `step`, and the rest of the pipeline if `needs_full_export`."""
        recipe = self._manifest.recipe
        model = OpticaTransformer.from_state_dict(recipe.model, state_dict)
        dtype = getattr(torch, recipe.stored_dtype)
        if self.needs_full_export():
            self._build_pipeline(model).save_pretrained(self._pipeline_directory, dtype)
        else:
            model.save_pretrained(self._transformer_directory, dtype)
        self._is_current = True
        replace(self._manifest, model_step=step).write(self._run_directory)


def is_export_current(stored: RunManifest | None, resumed: RunManifest, step: int) -> bool:
    """Return whether the pipeline that a run last exported is valid when it resumes from `step`.

    Args:
        stored: The manifest as it was read, or None for a new run.
        resumed: The manifest with which the run continues.
        step: The step of the loaded checkpoint, or 0 if there is none.
    """
    if step == 0 or stored is None or stored.accepted != resumed.accepted:
        return False
    if step == stored.model_step:
        return True
    # A model that is newer than the checkpoint is kept while the run repeats the steps between.
    return step < min(stored.model_step, resumed.recipe.steps)
