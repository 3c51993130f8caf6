"""A run's encoders and datasets, loaded and checked against its recipe."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from optica.config.recipe import Recipe
from optica.data.buckets import AspectBucket
from optica.data.dataset import PreparedDataset
from optica.data.sources import ClipWindowSource, SampleSource
from optica.data.synthetic import SyntheticSource, get_scene_class
from optica.distributed.context import SINGLE_PROCESS, DistributedContext
from optica.encoders.fingerprint import fingerprint_model
from optica.encoders.text import HashTextEncoder
from optica.errors import ConfigError, DataError, add_error_context, check_extra_installed
from optica.generation.pipeline import OpticaPipeline
from optica.model.serialization import WEIGHTS_NAME, resolve_transformer_directory
from optica.model.transformer import OpticaTransformer
from optica.recipes.encoders import EMBEDDING_VARIANT_KEY, RecipeEncoders, build_generation_config
from optica.recipes.warm_start import check_init_compatibility, log_config_changes
from optica.training.dataloader import TrainingDataLoader
from optica.training.memory_planner import LatentShape
from optica.training.objectives.distillation import get_student_sampling
from optica.training.options import TrainerOptions
from optica.utils.device import check_fp8_support

_VALIDATION_SEED = 0  # independent of the run's seed, so that runs can be compared

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    """The inputs of a run, as `load_training_data` returns them.

    Attributes:
        recipe: The recipe, with its model's channel counts matched to the encoders.
        encoders: The VAE, the text encoder and, in the align stage, the teacher's VAE.
        source: The training samples, from `dataset` or synthetic.
        dataloader: The micro-batches of `source`.
        dataset: The training dataset, or None for synthetic scenes.
        validation_recipe: The recipe whose first batch is the validation set, if there is one.
        validation_dataloader: The micro-batches of the validation dataset, if there is one.
        base_model: The pretrained model that `recipe.init` derives from, for the model card.
    """

    recipe: Recipe
    encoders: RecipeEncoders
    source: SampleSource
    dataloader: TrainingDataLoader
    dataset: PreparedDataset | None = None
    validation_recipe: Recipe | None = None
    validation_dataloader: TrainingDataLoader | None = None
    base_model: str | None = None

    def compute_fingerprints(self) -> dict[str, str]:
        """Return run.json's `identities`: fingerprints of the data, the encoders and `init`."""
        fingerprints = dict(self.encoders.get_dataset_encoding(self.recipe).identities)
        fingerprints["data"] = self.dataset.read_fingerprint() if self.dataset else "scenes"
        variant = self.encoders.text_encoder.embedding_variant
        if variant and not _has_outdated_embeddings(self.dataset, variant):
            fingerprints[EMBEDDING_VARIANT_KEY] = variant
        if self.recipe.init:
            weights_path = resolve_transformer_directory(self.recipe.init) / WEIGHTS_NAME
            fingerprints["init"] = fingerprint_model(weights_path)
        if self.recipe.stage == "distill":
            fingerprints["teacher"] = fingerprints["init"]
        return fingerprints

    def get_latent_shape(self, latent_frame_count: int, bucket: AspectBucket) -> LatentShape:
        """Return the (frames, height, width) of the latents of a sample from `bucket`."""
        spatial_factor = self.encoders.vae.compression.spatial_factor
        height, width = bucket.size
        return latent_frame_count, height // spatial_factor, width // spatial_factor

    def get_largest_latent_shape(self) -> LatentShape:
        """Return the latent shape with the most elements among all buckets."""
        frame_count = self.encoders.vae.compression.count_latent_frames(self.recipe.video.frames)
        shapes = [
            self.get_latent_shape(1 if bucket.is_still else frame_count, bucket)
            for bucket in self.source.buckets
        ]
        return max(shapes, key=math.prod)

    def build_pipeline(self, model: OpticaTransformer) -> OpticaPipeline:
        """Combine `model` with the run's encoders, and the generation defaults of its data."""
        defaults = build_generation_config(self.recipe, self.encoders, self.source.buckets)
        if self.recipe.stage == "distill":
            defaults = replace(defaults, sampling=get_student_sampling(self.recipe))
        return OpticaPipeline(
            model,
            self.encoders.vae,
            self.encoders.text_encoder,
            defaults,
            base_model=self.base_model,
        )

    def close(self) -> None:
        """Stop the data loader's workers. The validation loader has none."""
        self.dataloader.close()


def load_training_data(
    recipe: Recipe,
    options: TrainerOptions,
    device: torch.device,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> TrainingData:
    """Load the recipe's encoders and the datasets in `options`, and check that they match.

    Raises:
        ConfigError: The recipe needs a dataset, an initial model or an extra that is missing.
        DataError: A dataset was prepared for other encoders or another model.
    """
    _check_requirements(recipe, options, device)
    init_metadata = check_init_compatibility(recipe)
    dataset = PreparedDataset(options.data) if options.data else None
    validation_dataset = PreparedDataset(options.validation) if options.validation else None

    # With cached latents, the encoders handle only a few prompts, so they can stay off the GPU.
    is_cached = dataset and dataset.has_latents
    if validation_dataset and not validation_dataset.has_latents:
        is_cached = False
    encoders = RecipeEncoders.from_recipe(recipe, torch.device("cpu") if is_cached else device)
    recipe = _match_encoder_channels(recipe, encoders)

    source: SampleSource
    if dataset:
        source = _create_dataset_source(recipe, dataset, encoders)
    else:
        scene_class = get_scene_class(recipe.scenes)
        source = SyntheticSource(recipe.video.size, encoders.vae.compression, scene_class)
    if isinstance(encoders.text_encoder, HashTextEncoder):
        _set_vocabulary(encoders.text_encoder, source, keep_existing=init_metadata is not None)
    dataloader = TrainingDataLoader(recipe, source, encoders, options.workers, distributed)

    validation_recipe = None
    validation_dataloader = None
    if validation_dataset:
        validation_recipe = _derive_validation_recipe(recipe)
        with add_error_context("--validation"):
            validation_source = _create_dataset_source(
                validation_recipe, validation_dataset, encoders
            )
            validation_dataloader = TrainingDataLoader(
                validation_recipe, validation_source, encoders, distributed=distributed
            )
    if init_metadata:
        log_config_changes(recipe, init_metadata)
    return TrainingData(
        recipe=recipe,
        encoders=encoders,
        source=source,
        dataloader=dataloader,
        dataset=dataset,
        validation_recipe=validation_recipe,
        validation_dataloader=validation_dataloader,
        base_model=init_metadata.pipeline_config.base_model if init_metadata else None,
    )


def _check_requirements(recipe: Recipe, options: TrainerOptions, device: torch.device) -> None:
    if not options.data and (not recipe.scenes or recipe.stage == "align"):
        raise ConfigError("this recipe needs --data: create a dataset with `optica prepare`")
    if not recipe.init:
        if recipe.stage in ("align", "adapt"):
            raise ConfigError(
                f"stage {recipe.stage} freezes the blocks, so it needs --init: see `optica convert`"
            )
        if recipe.lora_rank or recipe.stage in ("tune", "distill"):
            field = f"lora_rank {recipe.lora_rank}" if recipe.lora_rank else f"stage {recipe.stage}"
            raise ConfigError(f"fine-tuning with {field} needs --init, the model to start from")
    if recipe.lora_rank:
        check_extra_installed("lora", "peft")
    if recipe.fp8:
        check_extra_installed("fp8", "torchao")
    if options.tensorboard:
        check_extra_installed("tensorboard", "tensorboard")
    if options.wandb:
        check_extra_installed("wandb", "wandb")
    if recipe.fp8:
        check_fp8_support(device)


def _match_encoder_channels(recipe: Recipe, encoders: RecipeEncoders) -> Recipe:
    if recipe.init:
        return recipe
    config = encoders.with_encoder_channels(recipe.model)
    if config != recipe.model:
        log.warning(
            "to match its encoders, the model has %d latent channels and %d text channels",
            config.in_channels,
            config.caption_channels,
        )
    return replace(recipe, model=config)


def _set_vocabulary(
    text_encoder: HashTextEncoder, source: SampleSource, keep_existing: bool
) -> None:
    """Record the words that the model is trained on, so that generation can warn about others."""
    words = {
        word
        for caption in source.iterate_captions()
        for word in HashTextEncoder.split_words(caption)
    }
    if keep_existing:
        words.update(text_encoder.vocabulary or ())
    text_encoder.vocabulary = words


def _derive_validation_recipe(recipe: Recipe) -> Recipe:
    return replace(
        recipe,
        seed=_VALIDATION_SEED,
        prompt_dropout=0,
        windows=(),
        image_share=0,
        batch_size=recipe.validation_size,
        micro_batch_size=recipe.micro_batch_size or recipe.batch_size,
    )


def _has_outdated_embeddings(dataset: PreparedDataset | None, variant: str) -> bool:
    if dataset is None or not dataset.has_latents:
        return False
    return not dataset.has_embedding_variant(variant)


def _create_dataset_source(
    recipe: Recipe, dataset: PreparedDataset, encoders: RecipeEncoders
) -> ClipWindowSource:
    compression = encoders.vae.compression
    frame_count = recipe.video.frames
    if dataset.has_latents:
        frame_count = compression.count_latent_frames(frame_count)
    dataset.check_compatibility(encoders.get_dataset_encoding(recipe), frame_count)
    variant = encoders.text_encoder.embedding_variant
    if variant and _has_outdated_embeddings(dataset, variant):
        log.warning(
            "the captions in %s were encoded by Optica 0.5.0 or earlier, with attention "
            "soft-capping if its transformers release applied it. They are used as cached, but "
            "prompts are now encoded without it. Run `optica prepare` again to encode the "
            "captions that way too: the latents are kept",
            dataset.directory,
        )
    source = ClipWindowSource(
        dataset,
        encoders.list_bucket_sizes(recipe),
        compression,
        recipe.clips.caption_shares,
        load_teacher_latents=encoders.teacher_vae is not None,
    )
    _, patch_height, patch_width = recipe.model.patch_size
    height_multiple = patch_height * compression.spatial_factor
    width_multiple = patch_width * compression.spatial_factor
    for bucket in source.buckets:
        height, width = bucket.size
        if height % height_multiple or width % width_multiple:
            raise DataError(
                f"{dataset.directory} has clips of {height}x{width}, and this model takes "
                f"multiples of {height_multiple}x{width_multiple}: run `optica prepare` again "
                "with this recipe"
            )
    if recipe.video.frames > 1 and all(bucket.is_still for bucket in source.buckets):
        log.warning(
            "%s has only still images, so the model will learn no motion", dataset.directory
        )
    return source
