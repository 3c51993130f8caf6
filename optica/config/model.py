"""The transformer's config. The paper's model, its baselines and its ablations are values of it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from itertools import chain, pairwise
from typing import Any, Literal, get_args, get_origin

from optica.config.fields import define_field
from optica.config.parsing import apply_overrides
from optica.errors import ConfigError, check_range

TIMESTEP_EMBEDDING_SIZE = 256
MAX_PARAMETER_COUNT = 100_000_000_000
# The inclusive range of each numeric field, or of each of its entries.
FIELD_LIMITS: dict[str, tuple[float, float]] = {
    "num_layers": (1, 256),
    "num_attention_heads": (1, 512),
    "attention_head_dim": (2, 1024),
    "mlp_ratio": (1e-6, 64),
    "in_channels": (1, 4096),
    "out_channels": (1, 4096),
    "patch_size": (1, 64),
    "caption_channels": (1, 65_536),
    "norm_eps": (1e-30, 1),
    "temporal_patch": (1, 64),
    "chunk_size": (1, 65_536),
    "first_chunk_size": (1, 65_536),
    "softmax_layers": (0, 255),
    "rope_theta": (1e-3, 1e12),
    "key_floor": (0, 1000),
}


@dataclass(frozen=True)
class ModelConfig:
    """The architecture of an `OpticaTransformer`. The defaults are Optica-2B at 480p.

    A position is one step of the transformer's time axis, and holds `temporal_patch` latent
    frames. A chunk is the positions that are generated together.

    Raises:
        ConfigError: A field is outside `FIELD_LIMITS`, or the fields are inconsistent.
    """

    num_layers: int = define_field(20, "Number of transformer blocks.", flags=("--num-layers",))
    num_attention_heads: int = define_field(
        20, "Number of attention heads. The hidden size is this times `attention_head_dim`."
    )
    attention_head_dim: int = define_field(112, "Channels per attention head. It must be even.")
    mlp_ratio: float = define_field(
        2.5, "Intermediate size of the feed-forward layer, divided by the hidden size."
    )
    in_channels: int = define_field(16, "Latent channels of the input. Training takes the VAE's.")
    out_channels: int = define_field(16, "Latent channels of the output. Training takes the VAE's.")
    patch_size: tuple[int, int, int] = define_field(
        (1, 2, 2), "Latents per token, as [time, height, width]. The first entry must be 1."
    )
    caption_channels: int = define_field(
        2304, "Channels of the text embeddings. Training takes the text encoder's."
    )
    attention_bias: bool = define_field(
        False, "Add a bias to the query, key and value projections of self-attention."
    )
    qk_norm: Literal["rms_norm_across_heads"] = define_field(
        "rms_norm_across_heads", "Normalization of queries and keys. No other value is supported."
    )
    norm_eps: float = define_field(1e-6, "Epsilon of the blocks' LayerNorms.")
    temporal_patch: int = define_field(
        4, "Latent frames per position, which is one step of the transformer's time axis."
    )
    chunk_size: int | None = define_field(
        4,
        "Positions per autoregressive chunk. The last chunk may be shorter. Null makes the video "
        "one chunk, which is a bidirectional model.",
        flags=("--chunk-size",),
    )
    first_chunk_size: int | Literal["remainder"] | None = define_field(
        None,
        "Positions in the first chunk. Null means `chunk_size`. `remainder` means `chunk_size` "
        "plus the positions that are left over, so that no chunk is short.",
    )
    softmax_layers: tuple[int, ...] = define_field(
        (3, 7, 11, 15, 19),
        "Indices of the blocks that use softmax attention, with a KV cache. The other blocks use "
        "ReLU linear attention.",
    )
    rope_theta: tuple[float, float, float] = define_field(
        (10000.0, 2000.0, 2000.0),
        "Base of the rotary position embedding (RoPE), as [time, height, width].",
    )
    temporal_conv: Literal["causal", "centred"] = define_field(
        "causal",
        "Positions that the temporal convolution reads: t - 2 to t for `causal`, and t - 1 to "
        "t + 1 for `centred`.",
    )
    prediction_type: Literal["x0", "velocity"] = define_field(
        "x0",
        "Prediction target: the clean latent x0, or the velocity, which is noise - x0.",
        flags=("--prediction-type",),
    )
    free_branch: bool = define_field(
        True,
        "Use Conditional Residual Prediction (CRP), in which a free branch predicts each chunk "
        "without history. False is the plain causal model, on which `latent_fusion`, `compose` "
        "and `stop_gradient` have no effect.",
    )
    latent_fusion: bool = define_field(
        True,
        "Add the free branch's hidden states to the conditioned branch's after every block. "
        "False is one of the paper's ablations.",
    )
    compose: bool = define_field(
        True,
        "Add the free branch's output to the conditioned branch's, which then predicts a "
        "residual. False is one of the paper's ablations.",
    )
    stop_gradient: bool = define_field(
        True,
        "Detach the free branch in `latent_fusion` and `compose`. False is one of the paper's "
        "ablations.",
    )
    key_floor: float = define_field(
        0.01, "Constant that is added to each key in the denominator of linear attention."
    )
    residual_head: bool = define_field(
        False, "Give the conditioned branch its own output projection, initialized to zero."
    )

    def __post_init__(self) -> None:
        self._check_fields()
        if self.feed_forward_size <= 0:
            raise ConfigError(
                f"mlp_ratio must be at least 1/{self.hidden_size}, not {self.mlp_ratio}: "
                "the feed-forward layer would have no hidden channel"
            )
        if self.attention_head_dim % 2 != 0:
            raise ConfigError(
                f"attention_head_dim must be even for RoPE, not {self.attention_head_dim}"
            )
        if self.patch_size[0] != 1:
            raise ConfigError(
                f"patch_size must be [1, height, width], not {list(self.patch_size)}: "
                "group frames with temporal_patch"
            )
        if not all(0 <= index < self.num_layers for index in self.softmax_layers):
            raise ConfigError(
                f"softmax_layers {list(self.softmax_layers)} must each be from 0 to "
                f"{self.num_layers - 1}, since num_layers is {self.num_layers}"
            )
        if self.chunk_size is None and self.first_chunk_size is not None:
            raise ConfigError(
                f"first_chunk_size must be null when chunk_size is null, not "
                f"{self.first_chunk_size}: a bidirectional model is one chunk"
            )
        if self.parameter_count > MAX_PARAMETER_COUNT:
            raise ConfigError(
                f"num_layers={self.num_layers}, num_attention_heads={self.num_attention_heads}, "
                f"attention_head_dim={self.attention_head_dim}, mlp_ratio={self.mlp_ratio} and "
                f"temporal_patch={self.temporal_patch} give {self.parameter_count:,} parameters, "
                f"and the limit is {MAX_PARAMETER_COUNT:,}"
            )

    def _check_fields(self) -> None:
        """Check each field separately, against its limits or its choices."""
        _, max_layer_count = FIELD_LIMITS["num_layers"]
        if len(self.softmax_layers) > max_layer_count:
            raise ConfigError(
                f"softmax_layers must have at most {max_layer_count} entries, "
                f"not {len(self.softmax_layers)}"
            )
        for name, (minimum, maximum) in FIELD_LIMITS.items():
            value = getattr(self, name)
            if value is None or (name == "first_chunk_size" and value == "remainder"):
                continue
            if isinstance(value, str):
                raise ConfigError(f"{name} must be a number, not {value!r}")
            entries = value if isinstance(value, tuple | list) else [value]
            for entry in entries:
                check_range(name, entry, minimum, maximum)
        for field in fields(self):
            value = getattr(self, field.name)
            choices = get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise ConfigError(f"{field.name} must be {' or '.join(choices)}, not {value!r}")

    @property
    def parameter_count(self) -> int:
        """The number of parameters, computed without allocating the model."""
        hidden_size = self.hidden_size
        feed_forward_size = self.feed_forward_size
        patch_area = self.patch_size[1] * self.patch_size[2]

        attention = 4 * hidden_size**2 + 3 * hidden_size  # with two norms and the output bias
        qkv_biases = 3 * hidden_size  # cross-attention always has them
        if self.attention_bias:
            qkv_biases += 3 * hidden_size
        feed_forward = (3 * hidden_size + 22) * feed_forward_size + 3 * hidden_size**2
        block = 2 * attention + qkv_biases + feed_forward + 6 * hidden_size

        patch_embedding = (self.in_channels * patch_area + 1) * hidden_size
        time_embedding = (TIMESTEP_EMBEDDING_SIZE + 8) * hidden_size + 7 * hidden_size**2
        text_embedding = (self.caption_channels + 3) * hidden_size + hidden_size**2
        embeddings = patch_embedding + time_embedding + text_embedding

        output_projection = (hidden_size + 1) * patch_area * self.out_channels
        output_layers = output_projection + 2 * hidden_size
        if self.residual_head:
            output_layers += output_projection
        temporal_projections = 0
        if self.temporal_patch > 1:
            temporal_projections = 2 * self.temporal_patch * hidden_size**2
        return self.num_layers * block + embeddings + output_layers + temporal_projections

    @property
    def hidden_size(self) -> int:
        """The number of channels in the residual stream."""
        return self.num_attention_heads * self.attention_head_dim

    @property
    def feed_forward_size(self) -> int:
        """The intermediate size of the feed-forward layer, after gating."""
        return int(self.mlp_ratio * self.hidden_size)

    @property
    def temporal_conv_offsets(self) -> tuple[int, int, int]:
        """The positions that the temporal convolution reads, relative to its output position."""
        return (-2, -1, 0) if self.temporal_conv == "causal" else (-1, 0, 1)

    def get_first_chunk_length(self, position_count: int) -> int:
        """Return the first chunk's length in positions, without clamping to `position_count`."""
        chunk_size = self.chunk_size or position_count
        first_chunk_size = self.first_chunk_size or chunk_size
        if first_chunk_size == "remainder":
            return chunk_size + position_count % chunk_size
        return first_chunk_size

    def iterate_chunks(
        self, position_count: int, first_chunk_length: int | None = None
    ) -> Iterator[range]:
        """Iterate lazily over the position range of each chunk. The last chunk may be short.

        Args:
            position_count: The length of the video in positions.
            first_chunk_length: A length that overrides `first_chunk_size`.
        """
        second_start = first_chunk_length or self.get_first_chunk_length(position_count)
        later_starts = range(second_start, position_count, self.chunk_size or 1)
        boundaries = chain([0], later_starts, [position_count])
        return (range(start, stop) for start, stop in pairwise(boundaries))

    def list_chunks(
        self, position_count: int, first_chunk_length: int | None = None
    ) -> list[range]:
        """Return the ranges of `iterate_chunks` as a list."""
        return list(self.iterate_chunks(position_count, first_chunk_length))

    def get_chunk_frame_counts(self, latent_frame_count: int) -> list[int]:
        """Return the number of latent frames in each chunk of a video."""
        chunks = self.list_chunks(latent_frame_count // self.temporal_patch)
        return [len(chunk) * self.temporal_patch for chunk in chunks]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, and the cross-attention keys that diffusers' config.json has."""
        return asdict(self) | self._get_cross_attention_keys()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        """Build a config from the keys of `to_dict`. A missing key takes its default.

        Raises:
            ConfigError: A key is unknown, or a value is invalid.
        """
        derived_keys = cls()._get_cross_attention_keys()
        overrides = {key: value for key, value in values.items() if key not in derived_keys}
        config = apply_overrides(cls(), overrides)
        for key, expected in config._get_cross_attention_keys().items():
            if values.get(key, expected) != expected:
                raise ConfigError(
                    f"{key} must be {expected}, as in self-attention, not {values[key]}"
                )
        return config

    def _get_cross_attention_keys(self) -> dict[str, int]:
        """Return the keys that diffusers stores, and that Optica derives from self-attention."""
        return {
            "num_cross_attention_heads": self.num_attention_heads,
            "cross_attention_head_dim": self.attention_head_dim,
            "cross_attention_dim": self.hidden_size,
        }
