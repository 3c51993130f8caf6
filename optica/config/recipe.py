"""The recipe schema: every setting that defines a training run."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from optica.config.encoding import PromptConfig, VAEDtype, VAEMode
from optica.config.fields import define_field
from optica.config.generation import MAX_FRAME_COUNT, SHIFT_RANGE, SamplingConfig, VideoShape
from optica.config.model import ModelConfig
from optica.errors import ConfigError, check_range

# These repositories hold Wan2.1's VAE and Gemma-2-2B-IT in diffusers' layout.
WAN_VAE_REPOSITORY = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
GEMMA_REPOSITORY = "Efficient-Large-Model/SANA-Video_2B_480p_diffusers"
DEFAULT_IMAGE_CONDITIONING_PROBABILITY = 0.25  # `image_share` of the image-to-video recipes
MIN_CUT_RATIO = 1.5  # `optica prepare` does not store weaker shot changes
SKIP_WINDOW_STEPS = 100  # the window in which `max_skipped` is counted
# A resumed run may change these, since its weights do not depend on them beyond rounding. `steps`
# may change only if the learning rate of every completed step stays the same.
RESUME_MUTABLE_FIELDS = (
    "steps",
    "micro_batch_size",
    "checkpoint_blocks",
    "memory_gb",
    "shard_ranks",
    "max_skipped",
    "save_every",
    "save_minutes",
    "keep_checkpoints",
    "validate_every",
    "validation_size",
    "sample_every",
    "sample_prompts",
    "curate",
    "curation",
    "vae_dtype",
)
MAX_BATCH_SIZE = 65_536
MAX_WINDOW_FRAMES = 100_000
# The inclusive ranges of the fields that cost time or memory. Other integers must fit 64 bits.
_FIELD_RANGES: dict[str, tuple[float, float]] = {
    "batch_size": (1, MAX_BATCH_SIZE),
    "validation_size": (1, MAX_BATCH_SIZE),
    "lora_rank": (1, 4096),
    "student_steps": (1, 1000),
    "sigma_shift": SHIFT_RANGE,
    "sigma_spread": (0, 100),
    "seed": (0, 2**64 - 1),
}
_PROBABILITY_FIELDS = ("prompt_dropout", "image_share")
_LORA_STAGES = ("full", "tune", "distill")
_MAX_INTEGER = 2**63 - 1
_MAX_LEARNING_RATE = 1e30  # so that the optimizer's step size fits fp32
_MAX_LIST_LENGTH = 1000


class FieldGroup(StrEnum):
    """The headings of the recipe's fields, in the order of `--help` and the reference page."""

    TRAINING = "Training"
    OPTIMIZER = "Optimizer"
    MEMORY = "Memory and parallelism"
    CHECKPOINTS = "Checkpoints and monitoring"
    INITIALIZATION = "Initialization and stage"
    DATA = "Encoders and data"
    VIDEO = "Video"
    CLIPS = "Clips"
    CURATION = "Curation"
    PROMPTS = "Prompt preprocessing"
    SAMPLING = "Sampling"
    MODEL = "Model"


def _check_positive(name: str, value: float | None) -> None:
    if value is not None and not value > 0:  # `value <= 0` would accept NaN
        raise ConfigError(f"{name} must be positive, not {value}")


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, the optional Muon, and the learning rate schedule."""

    learning_rate: float = define_field(
        3.5e-5,
        "Peak learning rate of AdamW. If `muon_learning_rate` is set, as in the small recipes, it "
        "applies only to the parameters that Muon does not train.",
        flags=("--lr", "--learning-rate"),
    )
    muon_learning_rate: float | None = define_field(
        None,
        "Peak learning rate of Muon, which then trains the weight matrices. Null trains every "
        "parameter with AdamW.",
        flags=("--muon-lr",),
    )
    betas: tuple[float, float] = define_field(
        (0.9, 0.999), "Decay rates of AdamW's two moments.", flags=("--betas",)
    )
    eps: float = define_field(1e-10, "Epsilon of AdamW.", flags=("--adam-epsilon",))
    weight_decay: float = define_field(
        0.0, "Decoupled weight decay of both AdamW and Muon.", flags=("--weight-decay",)
    )
    max_gradient_norm: float = define_field(
        0.5,
        "Gradient clipping threshold, on the global L2 norm.",
        flags=("--max-grad-norm", "--grad-clip"),
    )
    warmup_steps: int = define_field(
        500,
        "Steps of linear learning rate warmup.",
        flags=("--warmup-steps", "--lr-warmup-steps"),
    )
    decay_share: float = define_field(
        0.0,
        "Final fraction of the run, over which the learning rates decay linearly to zero. 0 keeps "
        "them constant after the warmup.",
        flags=("--lr-decay-fraction",),
    )

    def __post_init__(self) -> None:
        for name in ("learning_rate", "muon_learning_rate", "eps", "max_gradient_norm"):
            _check_positive(name, getattr(self, name))
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"betas must each be from 0 to below 1, not {list(self.betas)}")
        for name in ("learning_rate", "muon_learning_rate", "weight_decay"):
            check_range(name, getattr(self, name) or 0, 0, _MAX_LEARNING_RATE)
        check_range("warmup_steps", self.warmup_steps, 0, _MAX_INTEGER)
        check_range("decay_share", self.decay_share, 0, 1)


@dataclass(frozen=True)
class ClipConfig:
    """How videos are split into clips and aspect ratio buckets, and how captions are sampled."""

    frames: int | None = define_field(
        None,
        "Approximate length in frames of the clips into which a video is split. Null means 1.2 "
        "times `video.frames`, which gives the paper's 6 s. `small` uses 512, so that a few "
        "videos have similar weights whatever their lengths.",
    )
    aspects: tuple[float, ...] | None = define_field(
        None,
        "Aspect ratio (width / height) of each additional bucket, such as `[1.33,1,0.56]`. Null "
        "adds the transposed size and a square: for 480x832, that is 832x480 and 624x624. `[]` "
        "crops every clip to the recipe's size.",
    )
    caption_shares: tuple[float, float, float] = define_field(
        (0.1, 0.3, 0.6),
        "Probabilities with which training samples a short, a medium and a long caption. They "
        "must sum to 1.",
    )

    def __post_init__(self) -> None:
        if self.frames is not None:
            check_range("clips.frames", self.frames, 1, MAX_FRAME_COUNT)
        aspect_ratios = self.aspects or ()
        check_range("the length of clips.aspects", len(aspect_ratios), 0, _MAX_LIST_LENGTH)
        for aspect_ratio in aspect_ratios:
            check_range("each of clips.aspects (width / height)", aspect_ratio, 1 / 8, 8)
        sums_to_one = abs(sum(self.caption_shares) - 1) < 0.011  # accepts [0.33, 0.33, 0.33]
        if min(self.caption_shares) < 0 or not sums_to_one:
            raise ConfigError(
                "clips.caption_shares must be non-negative and sum to 1, "
                f"not {list(self.caption_shares)}"
            )


@dataclass(frozen=True)
class CurationConfig:
    """The thresholds of `optica prepare --curate`. None disables a step."""

    cut_ratio: float | None = define_field(
        3.0,
        "Shot detection threshold of PySceneDetect's adaptive detector: a cut is a frame "
        "difference of this many times its neighbors'. It must be at least 1.5. A shot shorter "
        "than `video.frames` is dropped.",
    )
    min_sharpness: float | None = define_field(
        0.4,
        "Blur filter: the minimum sharpness, from 0 to 1. Sharpness is the fraction of the edge "
        "gradients that further blurring removes, along the blurrier axis.",
    )
    min_motion: float | None = define_field(
        1.0,
        "Minimum motion, from OpenCV's DIS optical flow: the speed of the fastest 5% of the "
        "pixels, in percent of the shorter side per second. Images have no motion score.",
    )
    max_motion: float | None = define_field(None, "Maximum motion, in the units of `min_motion`.")
    min_quality: float | None = define_field(
        15.0, "Minimum contrast-to-noise ratio in dB. Blank, dim and grainy clips score low."
    )
    embedder: str | None = define_field(
        "facebook/dinov2-small",
        "Directory or hub id of the transformers image model that embeds clips. It is loaded "
        "strictly. A clip's embedding is the mean over one frame every 2 s. Null downloads "
        "nothing, and disables deduplication and concept balancing.",
    )
    duplicate_similarity: float | None = define_field(
        0.95,
        "Deduplication threshold. Clips are visited from the sharpest down, videos before images, "
        "and one that has this cosine similarity to a retained clip is dropped.",
    )
    concept_similarity: float = define_field(
        0.6,
        "Concept clustering threshold. In the order of deduplication, a clip joins the nearest "
        "concept whose first clip has this cosine similarity to it, or starts a new concept.",
    )
    balance: float | None = define_field(
        0.2,
        "Maximum fraction of the clips that concept balancing drops, by capping the largest "
        "concepts at one size. The cap is never below the mean size, so a dataset of one subject "
        "loses nothing.",
    )

    def __post_init__(self) -> None:
        if self.cut_ratio is not None and not self.cut_ratio >= MIN_CUT_RATIO:
            raise ConfigError(
                f"curation.cut_ratio must be at least {MIN_CUT_RATIO} or null, not {self.cut_ratio}"
            )
        min_motion = self.min_motion or 0
        if self.max_motion is not None and not self.max_motion >= min_motion:
            raise ConfigError(
                f"curation.max_motion must be at least curation.min_motion ({min_motion}) or "
                f"null, not {self.max_motion}"
            )
        for name in ("min_sharpness", "duplicate_similarity", "concept_similarity", "balance"):
            check_range(f"curation.{name}", getattr(self, name) or 0, 0, 1)


@dataclass(frozen=True)
class Recipe:
    """The settings of a training run. The defaults are the paper's at 480p: `optica-480p`."""

    model: ModelConfig = define_field(
        ModelConfig(),
        "The transformer's architecture. These are also the fields of `optica.ModelConfig`, and "
        "the keys of a model's `config.json`. The defaults are Optica-2B.",
        group=FieldGroup.MODEL,
    )
    init: str | None = define_field(
        None,
        "Directory or hub id of a pretrained pipeline to start from. Its weights are loaded, and "
        "the optimizer state is not. Null starts from random weights.",
        group=FieldGroup.INITIALIZATION,
    )
    stage: Literal["full", "align", "adapt", "tune", "distill"] = define_field(
        "full",
        "What is trained. `full` trains the entire model. `align` trains the patch embedding to "
        "match the teacher's. `adapt` trains the input and output layers. `tune` fine-tunes "
        "`init` with its own config and video shape. `distill` distills `init` into a few-step "
        "student.",
        group=FieldGroup.INITIALIZATION,
    )
    teacher: str | None = define_field(
        None,
        "Directory or hub id of the SANA-1.5 model that the `align` stage matches. Null means "
        "the model that `init` was converted from.",
        group=FieldGroup.INITIALIZATION,
    )
    vae: str = define_field(
        WAN_VAE_REPOSITORY,
        "Directory or hub id of a diffusers VAE or of a pipeline that holds one, `tiny` or the "
        "path of its file for the tiny autoencoder, or `pixels` for no VAE. The default is "
        "Wan2.1's.",
        group=FieldGroup.DATA,
    )
    vae_mode: VAEMode = define_field(
        "image",
        "`image` encodes each frame independently. `video` also compresses time, and needs "
        "Wan2.1's VAE or the tiny one.",
        group=FieldGroup.DATA,
    )
    vae_dtype: VAEDtype = define_field(
        "float32",
        "Precision in which the VAE encodes and decodes, in `optica prepare` too. `bfloat16` is "
        "faster on a GPU, and less exact.",
        group=FieldGroup.DATA,
    )
    text_encoder: str = define_field(
        GEMMA_REPOSITORY,
        "Directory or hub id of a transformers model or of a pipeline that holds one, or `words` "
        "for a fixed pseudo-random vector per word. The default is Gemma-2-2B-IT.",
        group=FieldGroup.DATA,
    )
    wording: PromptConfig = define_field(
        PromptConfig(),
        "What is done to a prompt before the text encoder reads it.",
        group=FieldGroup.PROMPTS,
    )
    video: VideoShape = define_field(
        VideoShape(),
        "The shape of a training window, which is also the trained model's default for generation.",
        group=FieldGroup.VIDEO,
    )
    clips: ClipConfig = define_field(
        ClipConfig(),
        "How videos are split into clips and aspect ratio buckets, and how captions are sampled.",
        group=FieldGroup.CLIPS,
    )
    curate: bool = define_field(
        False,
        "Make `optica prepare` split shots and drop low-quality and duplicate clips, with the "
        "thresholds under `curation`.",
        group=FieldGroup.DATA,
    )
    curation: CurationConfig = define_field(
        CurationConfig(),
        "The thresholds of `optica prepare --curate`. Null disables a step. One step has no "
        "field: a clip starts at its first frame that is 90% as sharp as the sharpest in its first "
        "second, as far as that leaves a complete window.",
        group=FieldGroup.CURATION,
    )
    sampling: SamplingConfig = define_field(
        SamplingConfig(),
        "The sampler settings that are stored as the trained model's defaults for generation.",
        group=FieldGroup.SAMPLING,
    )
    optimizer: OptimizerConfig = define_field(
        OptimizerConfig(),
        "AdamW or Muon, gradient clipping, and the learning rate schedule.",
        group=FieldGroup.OPTIMIZER,
    )
    scenes: bool | Literal["lanes"] = define_field(
        False,
        "Built-in synthetic dataset to train on when there is no `--data`: true for a bouncing "
        "shape, or `lanes` for the harder scenes of the ablation.",
        group=FieldGroup.DATA,
    )
    steps: int = define_field(
        58_600,
        "Number of optimizer steps.",
        flags=("--steps", "--max-steps", "--max-train-steps"),
        group=FieldGroup.TRAINING,
    )
    batch_size: int = define_field(
        128,
        "Global batch size: the clips of `video.frames` frames in one optimizer step, over all "
        "ranks.",
        flags=("--batch-size", "--global-batch-size"),
        group=FieldGroup.TRAINING,
    )
    micro_batch_size: int | None = define_field(
        1,
        "Clips in one forward and backward pass on each rank. Gradient accumulation makes up the "
        "rest of `batch_size`. Null runs all of a rank's clips in one pass.",
        flags=("--micro-batch-size", "--per-device-batch-size"),
        group=FieldGroup.MEMORY,
    )
    windows: tuple[int, ...] = define_field(
        (),
        "Training window lengths in frames, cycled by step. A shorter window gets more clips in "
        "its batch. An empty list means `video.frames`.",
        group=FieldGroup.TRAINING,
    )
    sigma_shift: float = define_field(
        3.0,
        "Shift of the logit-normal timestep distribution in training: each chunk's logit(sigma) "
        "is normal, with mean log(`sigma_shift`).",
        group=FieldGroup.TRAINING,
    )
    sigma_spread: float = define_field(
        1.0,
        "Standard deviation of each chunk's logit(sigma) in training.",
        group=FieldGroup.TRAINING,
    )
    prompt_dropout: float = define_field(
        0.1,
        "Probability that a caption is replaced by the empty prompt, for classifier-free guidance.",
        flags=("--prompt-dropout", "--caption-dropout"),
        group=FieldGroup.TRAINING,
    )
    image_share: float = define_field(
        0.0,
        "Fraction of the steps that train image-to-video, with the first frame as input. It is "
        "0.25 when an image-to-video model is fine-tuned or distilled.",
        flags=("--image-conditioning-fraction",),
        group=FieldGroup.TRAINING,
    )
    student_steps: int = define_field(
        4, "Denoising steps of the student in the `distill` stage.", group=FieldGroup.INITIALIZATION
    )
    seed: int = define_field(
        0, "Random seed of the initial weights and the training samples.", group=FieldGroup.TRAINING
    )
    lora_rank: int | None = define_field(
        None,
        "Train only LoRA adapters of this rank, with alpha equal to the rank. The exported model "
        "has them merged in. Null trains the weights themselves.",
        group=FieldGroup.TRAINING,
    )
    ema_decay: float | None = define_field(
        None,
        "Decay of the exponential moving average (EMA) of the weights, which the exported model "
        "and the sample videos then use. Null disables EMA.",
        group=FieldGroup.TRAINING,
    )
    fp8: bool = define_field(
        False,
        "Run the blocks' large GEMMs in FP8, forward and backward. It needs the `fp8` extra, and "
        "an Ada or Hopper GPU or later.",
        group=FieldGroup.TRAINING,
    )
    checkpoint_blocks: bool | Literal["auto"] = define_field(
        "auto",
        "Activation checkpointing (gradient checkpointing). True recomputes every block in the "
        "backward pass, to save memory. `auto` recomputes the fewest blocks that fit `memory_gb`.",
        flags=("--activation-checkpointing", "--gradient-checkpointing"),
        group=FieldGroup.MEMORY,
    )
    memory_gb: float | None = define_field(
        None,
        "Memory budget per rank in GB, for automatic activation checkpointing. Null means 85% of "
        "the GPU's memory, minus what the encoders hold.",
        group=FieldGroup.MEMORY,
    )
    shard_ranks: int | None = define_field(
        None,
        "Ranks across which FSDP2 shards one replica of the model. Fewer than all enables HSDP: "
        "for multi-node training, set it to the number of GPUs per node. Null means all ranks.",
        group=FieldGroup.MEMORY,
    )
    max_skipped: int = define_field(
        10,
        "Number of steps skipped for a non-finite gradient norm, within 100 steps, that stops the "
        "run as diverged.",
        group=FieldGroup.CHECKPOINTS,
    )
    save_every: int = define_field(
        500,
        "Maximum number of steps between checkpoints.",
        flags=("--save-every", "--save-steps", "--checkpointing-steps"),
        group=FieldGroup.CHECKPOINTS,
    )
    save_minutes: float = define_field(
        30.0, "Maximum number of minutes between checkpoints.", group=FieldGroup.CHECKPOINTS
    )
    keep_checkpoints: int | None = define_field(
        2,
        "Number of most recent checkpoints to retain. Null retains all.",
        flags=("--keep-checkpoints", "--save-total-limit"),
        group=FieldGroup.CHECKPOINTS,
    )
    stored_dtype: Literal["float32", "bfloat16", "float16"] = define_field(
        "float32", "Precision of the exported weights in `RUN/model`.", group=FieldGroup.CHECKPOINTS
    )
    validate_every: int = define_field(
        500,
        "Steps between evaluations of the validation loss, on the `--validation` dataset.",
        flags=("--validate-every", "--eval-steps"),
        group=FieldGroup.CHECKPOINTS,
    )
    validation_size: int = define_field(
        128, "Number of clips in the validation loss.", group=FieldGroup.CHECKPOINTS
    )
    sample_every: int | None = define_field(
        2000,
        "Steps between sample videos, which are written to `RUN/samples`. Null disables them.",
        group=FieldGroup.CHECKPOINTS,
    )
    sample_prompts: tuple[str, ...] = define_field(
        (),
        "Prompts of the sample videos. An empty list means the first two captions that the run "
        "samples.",
        group=FieldGroup.CHECKPOINTS,
    )

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and name not in ("seed", *_PROBABILITY_FIELDS):
                _check_positive(name, value)
        self._check_limits()
        self._check_consistency()

    @property
    def supports_image_conditioning(self) -> bool:
        """Whether training videos can start from an image, which needs a causal video model."""
        return self.model.chunk_size is not None and self.video.frames > 1

    def _check_limits(self) -> None:
        for name, value in vars(self).items():
            if name in _FIELD_RANGES and value is not None:
                check_range(name, value, *_FIELD_RANGES[name])
            elif type(value) is int:
                check_range(name, value, 0, _MAX_INTEGER)
            elif isinstance(value, tuple):
                check_range(f"the length of {name}", len(value), 0, _MAX_LIST_LENGTH)
        check_range("video.frames", self.video.frames, 1, MAX_WINDOW_FRAMES)
        for frame_count in self.windows:
            check_range("each of windows", frame_count, 1, MAX_WINDOW_FRAMES)
            clip_count = self.batch_size * self.video.frames // frame_count
            name = f"batch_size x video.frames / {frame_count}, the clips in a step of that window,"
            check_range(name, clip_count, 0, 16 * MAX_BATCH_SIZE)
        if self.ema_decay is not None and self.ema_decay >= 1:
            raise ConfigError(f"ema_decay must be below 1, not {self.ema_decay}")
        if self.max_skipped > SKIP_WINDOW_STEPS:
            raise ConfigError(
                f"max_skipped must be at most {SKIP_WINDOW_STEPS}, not {self.max_skipped}"
            )
        for name in _PROBABILITY_FIELDS:
            check_range(name, getattr(self, name), 0, 1)

    def _check_consistency(self) -> None:
        if self.lora_rank and self.stage not in _LORA_STAGES:
            raise ConfigError(
                f"lora_rank={self.lora_rank} needs stage {' or '.join(_LORA_STAGES)}: "
                f"LoRA trains the blocks, which stage {self.stage} freezes"
            )
        if self.image_share and not self.supports_image_conditioning:
            raise ConfigError(
                f"image_share={self.image_share} needs a causal model and a video recipe, but "
                f"model.chunk_size is {self.model.chunk_size or 'null'} and video.frames is "
                f"{self.video.frames}"
            )
        if self.stage == "distill" and self.sampling.sigmas:
            raise ConfigError(
                f"stage distill needs an empty sampling.sigmas, not {list(self.sampling.sigmas)}: "
                "this model is distilled already"
            )
        if self.stage == "align" and self.video.frames != 1:
            raise ConfigError(
                f"stage align trains on images, so video.frames must be 1, not {self.video.frames}"
            )
