"""The flags that `optica generate`, `optica serve` and `optica vbench generate` share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, get_args

from optica.cli.arguments import (
    add_device_argument,
    add_hub_arguments,
    add_reuse_arguments,
    add_video_arguments,
    make_integer_parser,
)
from optica.config.encoding import VAEDtype
from optica.config.generation import MAX_FRAME_COUNT

if TYPE_CHECKING:
    from optica.generation.request import GenerationOptions


def add_generation_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `get_generation_options` reads."""
    parser.add_argument(
        "--model",
        help="the directory or hub id of an Optica, SANA-Video or LongSANA pipeline "
        "(default: the bundled model)",
    )
    add_hub_arguments(parser)
    length_group = parser.add_mutually_exclusive_group()
    length_group.add_argument(
        "--num-frames",
        "--frames",
        dest="frames",
        type=int,
        metavar="N",
        help="the video's length in frames (default: the model's)",
    )
    length_group.add_argument(
        "--seconds", type=float, help="the video's exact duration, in place of --num-frames"
    )
    add_video_arguments(parser)
    parser.add_argument(
        "--window",
        type=make_integer_parser(1, MAX_FRAME_COUNT),
        metavar="FRAMES",
        help="the sliding attention window: the maximum number of frames that a chunk and its "
        "history cover (default: the length that the model was trained on)",
    )
    parser.add_argument(
        "--anchor",
        action="store_true",
        help="keep the first chunk in the window as later chunks are dropped",
    )
    parser.add_argument(
        "--negative-prompt",
        "--negative",
        dest="negative",
        default="",
        metavar="TEXT",
        help="the prompt that classifier-free guidance moves away from (default: empty)",
    )
    parser.add_argument("--seed", type=int, default=0, help="the noise's seed (default: 0)")
    add_device_argument(parser)
    _add_speed_arguments(parser)


def _add_speed_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("speed")
    group.add_argument(
        "--fast",
        action="store_true",
        help="turn on those of the flags below that suit the model and the device, and print them. "
        "This changes the video. A flag that is given overrides it",
    )
    group.add_argument(
        "--vae",
        metavar="NAME",
        help="another VAE for the model's latents: tiny (for Wan2.1's latents), or a file, a "
        "directory or a hub id. stored is the model's own (default: stored)",
    )
    group.add_argument(
        "--vae-dtype",
        choices=get_args(VAEDtype),
        help="the VAE's dtype. bfloat16 decodes faster on a GPU, and changes the pixels slightly "
        "(default: float32)",
    )
    group.add_argument(
        "--fp8",
        action=BooleanOptionalAction,
        help="run the GEMMs of the transformer's blocks in FP8 (Ada or later GPUs)",
    )
    group.add_argument(
        "--fp8-attention",
        action=BooleanOptionalAction,
        help="run softmax attention and store its KV cache in FP8 (faster on Hopper or later GPUs)",
    )
    group.add_argument(
        "--offload-weights",
        action=BooleanOptionalAction,
        help="with --fp8, hold only the FP8 copies of the quantized weights on the GPU",
    )
    add_reuse_arguments(group)


def get_generation_options(arguments: Namespace) -> "GenerationOptions":
    """Collect the flags of `add_generation_arguments`. This imports torch."""
    from optica.generation.request import GenerationOptions

    return GenerationOptions(
        model=arguments.model,
        revision=arguments.revision,
        subfolder=arguments.subfolder,
        num_frames=arguments.frames,
        seconds=arguments.seconds,
        height=arguments.height,
        width=arguments.width,
        num_inference_steps=arguments.steps,
        guidance_scale=arguments.guidance,
        flow_shift=arguments.shift,
        negative_prompt=arguments.negative,
        window=arguments.window,
        anchor=arguments.anchor,
        seed=arguments.seed,
        fast=arguments.fast,
        vae=arguments.vae,
        vae_dtype=arguments.vae_dtype,
        fp8=arguments.fp8,
        fp8_attention=arguments.fp8_attention,
        offload_weights=arguments.offload_weights,
        step_cache=arguments.step_cache,
        guidance_reuse=arguments.guidance_reuse,
        device=arguments.device,
    )
