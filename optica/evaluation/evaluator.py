"""Evaluation of models and VAEs on shared reference clips. `run_evaluation` is the entry point."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optica.config.generation import GenerationConfig, ReuseConfig, VideoShape
from optica.data.dataset import PreparedDataset
from optica.data.io.video_writer import write_video
from optica.data.synthetic import SceneClass, detect_synthetic_dataset, get_scene_class
from optica.distributed.context import get_local_device, init_distributed
from optica.encoders import VAE, load_vae
from optica.encoders.fingerprint import fingerprint_model
from optica.encoders.vae_loading import list_vae_modes
from optica.errors import ConfigError, add_error_context, check_multiple
from optica.evaluation import diagnostics
from optica.evaluation.clips import DatasetClips, ReferenceClips, SceneClips
from optica.evaluation.report.html import EvaluationReport, build_report, write_report
from optica.evaluation.result_cache import ResultCache
from optica.evaluation.results import (
    SAMPLE_VIDEO_COUNT,
    ClipRecord,
    ModelResult,
    get_sample_video_path,
)
from optica.evaluation.scorers.natural_statistics import FITTED_FRAME_COUNT, NaturalStatisticsScorer
from optica.evaluation.scorers.protocol import FrameScorer
from optica.evaluation.scorers.synthetic import SyntheticSceneScorer
from optica.evaluation.scorers.vlm import Q_REALIGN_REPOSITORY, VlmScorer
from optica.evaluation.statistics import Metrics
from optica.evaluation.vae_analysis import analyze_clip, summarize_analyses
from optica.evaluation.vbench import read_results
from optica.generation.memory_check import check_memory_capacity
from optica.generation.pipeline import OpticaPipeline
from optica.generation.serialization import download_pipeline, read_pipeline_metadata
from optica.model.serialization import WEIGHTS_NAME
from optica.utils.output_directory import EVALUATION_OUTPUT, lock_against_pruning
from optica.utils.progress import ProgressFactory, ignore_progress

_BUNDLED_MODEL_LABEL = "the bundled model"  # a key of report.json
_PAPER_VAE_SHAPE = VideoShape(frames=81, height=192, width=336)
_MIN_SAMPLE_VIDEO_SIDE = 192  # smaller videos are upscaled, since H.264 subsamples chroma
_FLOAT_COPY_COUNT = 4  # of a clip: real, generated, and the two operands of a comparison
_DEFAULT_BATCH_PIXEL_COUNT = 2**15  # summed over one frame of each clip in a batch
_SEED_STRIDE = 1_000_003  # not a shift: a CPU generator uses only the low 32 bits of its seed


@dataclass(frozen=True)
class EvaluationOptions:
    """The options that `optica evaluate` and `optica ablate` share.

    Attributes:
        clip_count: The number of reference clips, at least 2.
        scorer: "scene", "statistics", "q-realign", or a vision-language model's directory or hub
            id. None selects "scene" for synthetic scenes, and "statistics" for a dataset.
        each_corruption: Whether to also measure each of the five corruptions separately.
        batch_size: The number of clips generated together. None batches only small clips.
        reuse: The step cache and guidance reuse with which every model generates.
    """

    clip_count: int = 64
    scorer: str | None = None
    each_corruption: bool = False
    batch_size: int | None = None
    reuse: ReuseConfig = ReuseConfig()


def run_evaluation(
    model_names: Sequence[str],
    output_directory: Path,
    *,
    dataset_directory: Path | None = None,
    vae_name: str | None = None,
    vbench_paths: Sequence[Path] = (),
    generation_overrides: Mapping[str, Any] | None = None,
    options: EvaluationOptions = EvaluationOptions(),
    seed: int = 0,
    device_name: str | None = None,
    progress: ProgressFactory = ignore_progress,
) -> EvaluationReport | None:
    """Evaluate models or a VAE, and write the report, as `optica evaluate` does.

    Cached results in `output_directory` are reused. Under torchrun, every rank must call this.

    Args:
        model_names: Directories or hub ids. With none and no `vae_name`, the bundled model.
        output_directory: A new or empty directory, or that of an earlier evaluation.
        dataset_directory: A held-out dataset. The default is the models' synthetic scenes.
        vae_name: A VAE, or a pipeline with one, to analyze too.
        vbench_paths: VBench result files or directories, to include in the report.
        generation_overrides: Arguments of `GenerationConfig.given`, which replace each model's
            defaults: frames, height, width, steps, guidance and shift.
        options: The clip count, the scorer and the batch size.
        seed: Selects the clips and the noise.
        device_name: Such as "cpu". The default is the rank's GPU if there is one.
        progress: Creates the progress bars.

    Returns:
        The report on rank 0, and None on the other ranks.

    Raises:
        InputError: The arguments are invalid, or the models cannot share reference clips.
    """
    overrides = generation_overrides or {}
    names: Sequence[str | None] = model_names
    if not model_names and not vae_name:
        names = [None]
    configs = {name: _resolve_generation_config(name, overrides) for name in names}
    for config in configs.values():
        options.reuse.check_sampler(config.sampling)
    shapes = [config.video for config in configs.values()]
    if not shapes:
        shapes = [_resolve_vae_shape(dataset_directory, overrides)]
    vbench_metrics = {str(path): read_results(path) for path in vbench_paths}
    source = dataset_directory or _detect_scene_class(names)

    device = get_local_device(device_name)
    with (
        init_distributed() as distributed,
        distributed.suppress_nonzero_rank_warnings(),
        lock_against_pruning(dataset_directory),
        ExitStack() as stack,
    ):
        cache = ResultCache(output_directory, distributed, progress)
        evaluator = Evaluator(
            source, shapes, seed=seed, options=options, cache=cache, device=device
        )
        # Load the scorer first, so that an invalid one leaves no output directory.
        scorer_name = evaluator.scorer.name if configs else None
        stack.enter_context(cache.claim_directory(EVALUATION_OUTPUT))
        vae_metrics = None
        if vae_name:
            with add_error_context("--vae"):
                vae_metrics = evaluator.evaluate_vae(vae_name, shapes[0])
        results = {}
        for name, config in configs.items():
            label = name or _BUNDLED_MODEL_LABEL
            results[label] = [evaluator.evaluate_model(name, config, label)]
        if distributed.rank != 0:
            return None
        report = build_report(
            evaluator.clips, scorer_name, results, vae=vae_metrics, vbench=vbench_metrics
        )
        write_report(report, output_directory)
        return report


class Evaluator:
    """The reference clips, seeds and scorer on which several models are compared.

    Every rank must call the same methods in the same order.
    """

    def __init__(
        self,
        source: Path | SceneClass,
        shapes: Sequence[VideoShape],
        *,
        seed: int,
        options: EvaluationOptions,
        cache: ResultCache,
        device: torch.device,
    ) -> None:
        """Select the reference clips.

        Args:
            source: A prepared dataset's directory, or a synthetic scene class.
            shapes: The shape of each model to evaluate. The clips are long enough for all.
            seed: Selects the clips and the noise.
            options: The clip count, the scorer and the batch size.
            cache: Stores each clip's results.
            device: The device of the models and of the scorer.
        """
        if options.clip_count < 2:
            raise ConfigError(
                f"--clips is {options.clip_count}, but a standard error requires at least 2 clips"
            )
        for shape in shapes:
            if shape.frames < 2:
                raise ConfigError(
                    f"the frame count is {shape.frames}, but motion requires at least 2 frames"
                )
            _check_host_memory(shape, options.batch_size or 1)
        self.clips = _select_reference_clips(source, shapes, options.clip_count, seed)
        self._seed = seed
        self._options = options
        self._cache = cache
        self._device = device
        self._scorer_frame_size = shapes[0].size

    @cached_property
    def scorer(self) -> FrameScorer:
        """The scorer. It is loaded on first use, since a VAE analysis needs none."""
        name = self._options.scorer
        if name in (None, "scene") and isinstance(self.clips, SceneClips):
            return SyntheticSceneScorer(self.clips.scene_class)
        if name == "scene":
            raise ConfigError(
                "--scorer scene is for the built-in scenes. With --data, use statistics, "
                "q-realign or a model"
            )
        if name is None or name == "statistics":
            return NaturalStatisticsScorer(
                self.clips.iterate_single_frames(FITTED_FRAME_COUNT, self._scorer_frame_size)
            )
        with add_error_context("--scorer must be scene, statistics, q-realign or a model"):
            return VlmScorer(Q_REALIGN_REPOSITORY if name == "q-realign" else name, self._device)

    def evaluate_model(
        self, name_or_path: str | Path | None, config: GenerationConfig, label: str
    ) -> ModelResult:
        """Run `diagnostics.measure` on every clip that has no cached result.

        Args:
            name_or_path: The model's directory or hub id, or None for the bundled model.
            config: The shape and the sampling settings.
            label: Names the model in the progress bar and in errors.
        """
        metadata = download_pipeline(name_or_path)
        pipe = OpticaPipeline.from_pretrained(metadata.directory, device=self._device)
        shape = config.video
        each_corruption = self._options.each_corruption
        reuse = self._options.reuse
        directory = self._get_cache_directory(
            weights=fingerprint_model(metadata.directory / "transformer" / WEIGHTS_NAME),
            encoders=(
                pipe.vae.identity,
                pipe.text_encoder.identity,
                asdict(metadata.pipeline_config),
            ),
            settings=asdict(config),
            scorer=(self.scorer.name, self._scorer_frame_size),
            each_corruption=each_corruption,
            **reuse.to_pipeline_kwargs(),
        )

        def compute_records(clip_indices: Sequence[int]) -> Iterator[ClipRecord]:
            clips = [self.clips.read(index, shape) for index in clip_indices]
            seeds = [self._get_clip_seed(index) for index in clip_indices]
            results = diagnostics.measure(
                pipe,
                clips,
                seeds,
                self.scorer,
                settings=config,
                each_corruption=each_corruption,
                reuse=reuse,
            )
            for index, clip, result in zip(clip_indices, clips, results, strict=True):
                if index < SAMPLE_VIDEO_COUNT:
                    generated_path = get_sample_video_path(directory, index, is_real=False)
                    real_path = get_sample_video_path(directory, index, is_real=True)
                    _write_sample_video(generated_path, result.video, shape.fps)
                    _write_sample_video(real_path, clip.frames, shape.fps)
                yield {"name": clip.name, "prompt": clip.caption, **result.record}

        default_batch_size = max(1, _DEFAULT_BATCH_PIXEL_COUNT // (shape.height * shape.width))
        with add_error_context(label):
            records = self._cache.load_or_compute(
                directory,
                compute_records,
                clip_count=self.clips.count,
                batch_size=self._options.batch_size or default_batch_size,
                label=label,
            )
        return ModelResult(records, config, directory, reuse)

    def evaluate_vae(self, name_or_path: str, shape: VideoShape) -> Metrics:
        """Analyze a VAE in each of its modes, and return its section of report.json.

        The frame count is rounded down to one that every mode can encode.
        """
        vaes = {
            mode: load_vae(name_or_path, device=self._device, mode=mode)
            for mode in list_vae_modes(name_or_path)
        }
        compression = max(vae.compression for vae in vaes.values())
        latent_frame_count = compression.count_latent_frames(shape.frames)
        shape = replace(shape, frames=compression.count_pixel_frames(latent_frame_count))
        check_multiple("for the VAE, height", shape.height, compression.spatial_factor)
        check_multiple("for the VAE, width", shape.width, compression.spatial_factor)
        records_by_mode = {mode: self._analyze_vae(vae, shape) for mode, vae in vaes.items()}
        return {
            "name": name_or_path,
            "video": asdict(shape),
            **summarize_analyses(records_by_mode, shape.frames),
        }

    def _analyze_vae(self, vae: VAE, shape: VideoShape) -> list[ClipRecord]:
        def compute_records(clip_indices: Sequence[int]) -> Iterator[ClipRecord]:
            for index in clip_indices:
                frames = self.clips.read(index, shape).frames
                yield analyze_clip(vae, frames, self._get_clip_seed(index))

        mode = vae.compression.mode
        return self._cache.load_or_compute(
            self._get_cache_directory(vae=vae.identity, mode=mode, shape=asdict(shape)),
            compute_records,
            clip_count=self.clips.count,
            batch_size=1,
            label=f"The VAE in {mode} mode",
        )

    def _get_cache_directory(self, **key: object) -> Path:
        common_key = {"clips": self.clips.identity, "seed": self._seed, "device": self._device.type}
        return self._cache.get_entry_directory(common_key | key)

    def _get_clip_seed(self, clip_index: int) -> int:
        return self._seed * _SEED_STRIDE + clip_index


def _resolve_generation_config(
    model_name: str | None, overrides: Mapping[str, Any]
) -> GenerationConfig:
    metadata = read_pipeline_metadata(model_name)
    with add_error_context(model_name or _BUNDLED_MODEL_LABEL):
        config = metadata.pipeline_config.defaults.given(**overrides)
        config.video.check_divisibility(metadata.model_config, metadata.compression)
    return config


def _resolve_vae_shape(dataset_directory: Path | None, overrides: Mapping[str, Any]) -> VideoShape:
    if dataset_directory is None:
        raise ConfigError("--vae needs --data, or a model whose built-in scenes provide the clips")
    shape = replace(_PAPER_VAE_SHAPE, fps=PreparedDataset(dataset_directory).summary.fps)
    return GenerationConfig(shape).given(**overrides).video


def _detect_scene_class(model_names: Sequence[str | None]) -> SceneClass:
    """Return the synthetic scene class that all of the models were trained on."""
    scene_classes = set()
    for name in model_names:
        scenes = detect_synthetic_dataset(download_pipeline(name).directory)
        if not scenes:
            raise ConfigError(f"{name} was not trained on built-in scenes, so it needs --data")
        scene_classes.add(get_scene_class(scenes))
    if len(scene_classes) > 1:
        class_names = " and ".join(sorted(item.__name__.lower() for item in scene_classes))
        raise ConfigError(
            f"the models were trained on different scenes, {class_names}: evaluate them separately"
        )
    return scene_classes.pop()


def _select_reference_clips(
    source: Path | SceneClass, shapes: Sequence[VideoShape], clip_count: int, seed: int
) -> ReferenceClips:
    if not isinstance(source, Path):
        return SceneClips(source, clip_count, seed)
    frame_rates = sorted({shape.fps for shape in shapes})
    if len(frame_rates) > 1:
        raise ConfigError(f"the models differ in fps, {frame_rates}: evaluate them separately")
    frame_count = max(shape.frames for shape in shapes)
    return DatasetClips(source, clip_count, seed, frame_count=frame_count, fps=frame_rates[0])


def _check_host_memory(shape: VideoShape, batch_size: int) -> None:
    value_count = batch_size * shape.frames * shape.height * shape.width * 3
    check_memory_capacity(
        _FLOAT_COPY_COUNT * value_count * torch.float32.itemsize,
        torch.device("cpu"),
        purpose=f"measuring {batch_size} x {shape}",
        hint="Lower --num-frames, --height, --width or --clips-at-once",
    )


def _write_sample_video(path: Path, frames: Tensor, fps: int) -> None:
    height, width = frames.shape[1:3]
    scale = math.ceil(_MIN_SAMPLE_VIDEO_SIDE / min(height, width))
    if height * scale % 2 or width * scale % 2:  # yuv420p requires even sides
        scale += 1
    write_video(path, frames.repeat_interleave(scale, 1).repeat_interleave(scale, 2), fps)
