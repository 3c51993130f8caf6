"""run.json, which ensures that only the run that started in a directory resumes in it."""

import logging
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optica.config.parsing import apply_overrides, flatten_dict
from optica.config.recipe import RESUME_MUTABLE_FIELDS, Recipe
from optica.errors import CheckpointError, ConfigError, add_error_context, format_names
from optica.recipes.encoders import EMBEDDING_VARIANT_KEY
from optica.recipes.presets import RECIPES
from optica.recipes.warm_start import describe_changes
from optica.training.optimizer import get_lr_multiplier
from optica.training.options import DATASET_OPTIONS, TrainerOptions
from optica.utils.filesystem import (
    check_format_version,
    read_json,
    to_local_path,
    write_atomically,
    write_json,
)
from optica.utils.fingerprints import fingerprints_match
from optica.utils.hub import canonicalize_model_name

if TYPE_CHECKING:
    from optica.recipes.loading import RecipeSource

RUN_FORMAT_VERSION = 1
RUN_MANIFEST_FILE = "run.json"
RECIPE_FILE = "recipe.yaml"
_MAX_LISTED_CHANGES = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunManifest:
    """The contents of run.json. The field names are stored keys.

    Attributes:
        recipe: The recipe of the last command.
        identities: Fingerprints of `data`, and of the model that each recipe field names.
        id: The run's id in Weights & Biases.
        model_step: The step of the weights in `model/`, or 0 if none were exported.
        accepted: The changes that `--accept-changes` allowed, each with its step.
        source: The last command's recipe file and datasets, from `describe_command`.
    """

    recipe: Recipe
    identities: dict[str, str]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    model_step: int = 0
    accepted: list[str] = field(default_factory=list)
    source: dict[str, Any] | None = None

    @classmethod
    def read(cls, run_directory: Path) -> "RunManifest | None":
        """Return the manifest in `run_directory`, or None if it has none."""
        path = run_directory / RUN_MANIFEST_FILE
        if not path.exists():
            return None
        fields = read_json(path)
        check_format_version(fields, RUN_FORMAT_VERSION, path)
        del fields["format_version"]
        try:
            with add_error_context(path):
                recipe = apply_overrides(Recipe(), fields.pop("recipe"))
                return cls(recipe, **fields)
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None

    def write(self, run_directory: Path) -> None:
        """Write run.json, and its recipe as recipe.yaml, each atomically."""
        # It imports PyYAML, and GPU validation runs `Trainer.train_step` with only torch installed.
        from optica.recipes.loading import format_recipe_yaml

        fields = {"format_version": RUN_FORMAT_VERSION, **asdict(self)}
        write_json(run_directory / RUN_MANIFEST_FILE, fields)
        with write_atomically(run_directory / RECIPE_FILE) as temporary_path:
            temporary_path.write_text(format_recipe_yaml(self.recipe), encoding="utf-8")

    def find_changes(self, new: "RunManifest") -> dict[str, str]:
        """Return "<old> to <new>" by field name, for each change that affects the weights.

        A dataset or a model that has moved but has the same fingerprint is unchanged.
        """
        old_settings = _flatten_fixed_settings(self.recipe)
        new_settings = _flatten_fixed_settings(new.recipe)
        for name in self.identities.keys() | new.identities.keys():
            old_fingerprint = self.identities.get(name)
            new_fingerprint = new.identities.get(name)
            if name == EMBEDDING_VARIANT_KEY and old_fingerprint is None:
                continue  # an upgrade made this change, not the user: `resume_with` records it
            has_same_path = old_settings.get(name) == new_settings.get(name)
            # A checkpoint has every weight, so `init` may have been trained further since.
            is_same_init = name == "init" and has_same_path
            if is_same_init or fingerprints_match(old_fingerprint, new_fingerprint):
                old_settings[name] = None
                new_settings[name] = None
            elif has_same_path:
                old_settings[name] = f"fingerprint {old_fingerprint}"
                new_settings[name] = new_fingerprint
        return describe_changes(old_settings, new_settings)

    def resume_with(
        self, new: "RunManifest", step: int, run_directory: Path, accept_changes: bool
    ) -> "RunManifest":
        """Check that this stored run can resume as `new` describes it, and return its manifest.

        Args:
            new: The manifest of the current command.
            step: The step of the loaded checkpoint, or 0 if there is none.
            run_directory: The run's directory, for messages.
            accept_changes: Whether to record changes that affect the weights, or reject them.

        Returns:
            `new`, with this run's id, exported step and accepted changes.
        """
        if step == 0 and self.model_step:
            raise CheckpointError(
                f"{run_directory} holds a trained model, and no checkpoint to resume from: "
                "choose another --output"
            )
        if step > new.recipe.steps:
            raise ConfigError(
                f"steps is {new.recipe.steps}, but {run_directory} is at step {step}: "
                f"use --steps {step} or more"
            )
        changes = self.find_changes(new)
        if _changes_past_learning_rates(self.recipe, new.recipe.steps, step):
            changes["steps"] = (
                f"{self.recipe.steps} to {new.recipe.steps}, over which the learning rate decays"
            )
        check_changes_accepted(changes, run_directory, accept_changes)
        if step and EMBEDDING_VARIANT_KEY in new.identities.keys() - self.identities.keys():
            changes["the text encoder's attention soft-capping"] = "transformers' default to off"
        notes = [f"after step {step}, {name} from {change}" for name, change in changes.items()]
        for note in notes:
            log.warning("this run changes, %s", note)
        return replace(new, id=self.id, model_step=self.model_step, accepted=self.accepted + notes)


def describe_command(source: "RecipeSource", options: TrainerOptions) -> dict[str, Any]:
    """Return the `source` of run.json, with which the next command is compared."""
    description: dict[str, Any] = {
        "name": identify_recipe_source(source),
        "base": source.base,
        "fields": source.fields,
    }
    for option in DATASET_OPTIONS:
        path = getattr(options, option)
        description[option] = canonicalize_model_name(path) if path else None
    return description


def identify_recipe_source(source: "RecipeSource") -> str:
    """Return a built-in recipe's name, or the absolute path of a recipe file."""
    return source.name if source.name in RECIPES else str(to_local_path(source.name).resolve())


def check_changes_accepted(
    changes: Mapping[str, str], run_directory: Path, accept_changes: bool
) -> None:
    """Raise a ConfigError that lists `changes`, unless there are none or they are accepted."""
    if not changes or accept_changes:
        return
    descriptions = [f"{name} from {change}" for name, change in changes.items()]
    raise ConfigError(
        f"{run_directory} is not empty: it holds a run, and this would change its "
        f"{format_names(descriptions, _MAX_LISTED_CHANGES)}. "
        "Choose another --output, or resume with --accept-changes"
    )


def check_sources_not_overwritten(recipe: Recipe, run_directory: Path) -> None:
    """Reject a run that would overwrite a model that it reads, even with `--accept-changes`."""
    stored = RunManifest.read(run_directory)
    is_distillation = recipe.stage == "distill"
    for name in ("init", "teacher"):
        source = getattr(recipe, name)
        if not source:
            continue
        if not Path(canonicalize_model_name(source)).is_relative_to(run_directory.resolve()):
            continue
        # A run that has a checkpoint reads only the config and the encoders of `init`. A
        # distillation also reads its weights, as the teacher.
        is_resumed = stored is not None and getattr(stored.recipe, name) == source
        if is_distillation or not is_resumed:
            raise ConfigError(
                f"{name} {source} is inside --output {run_directory}, so this run would overwrite "
                "the model that it starts from: choose another --output"
            )
    if stored is not None and (stored.recipe.stage == "distill") != is_distillation:
        raise ConfigError(
            f"stage is {recipe.stage}, but {run_directory} holds a run of stage "
            f"{stored.recipe.stage}, and a student cannot share a directory with a teacher: "
            "choose another --output"
        )


def _changes_past_learning_rates(
    recipe: Recipe, new_total_steps: int, completed_steps: int
) -> bool:
    """Return whether `new_total_steps` would have given a completed step another learning rate."""
    return any(
        get_lr_multiplier(recipe.optimizer, step_index, recipe.steps)
        != get_lr_multiplier(recipe.optimizer, step_index, new_total_steps)
        for step_index in range(completed_steps)
    )


def _flatten_fixed_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that a resumed run must not change, by dotted name."""
    fields = asdict(recipe)
    return flatten_dict(
        {name: fields[name] for name in fields if name not in RESUME_MUTABLE_FIELDS}
    )
