"""The counted cases: costs on meta tensors and their projected times. Nothing is measured."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from optica.bench import baselines, workloads
from optica.bench.memoized_rollout import MemoizingDenoiserPool
from optica.bench.workloads import (
    FEW_STEP_SAMPLING,
    GUIDANCE_SCALE,
    LONGSANA_SAMPLING,
    VAE_SPATIAL_STRIDE,
    VAE_TEMPORAL_STRIDE,
    BenchmarkScale,
    ClipSize,
    DenoisingStep,
    VideoWorkload,
)
from optica.config.generation import SamplingConfig
from optica.config.recipe import Recipe
from optica.encoders import wan_vae
from optica.model.transformer import OpticaTransformer
from optica.model.weight_offload import offload_block_weights
from optica.ops.backend import use_backend
from optica.profiling.cost_counter import CountedCost, KernelLaunch, count_call_costs, count_costs
from optica.profiling.gpu_monitor import PLANNING_GPUS
from optica.training.memory_planner import TrainingCostModel

_META = torch.device("meta")
_VAE_LATENT_CHANNELS = 16
_IMAGES_PER_VAE_CALL = 2  # at 480p

CostFactories = dict[str, Callable[[], CountedCost]]


def build_meta_model(video: VideoWorkload) -> OpticaTransformer:
    """Build the model of `video` on the meta device, in bfloat16."""
    return workloads.build_random_model(video.config, _META, torch.bfloat16)


def list_compute_work(*costs: CountedCost) -> list[KernelLaunch]:
    """List the launches without their memory traffic: a model's roofline counts only FLOPs."""
    return [launch._replace(bytes=0) for cost in costs for launch in cost.launches]


@cache
def count_clip_cost(
    video: VideoWorkload,
    sampling: SamplingConfig,
    backend: str = "kernels",
    *,
    offload_weights: bool = False,
    **options: Any,
) -> CountedCost:
    """Count the denoising of a whole video. The peak memory includes the weights on the device.

    `options` are the FP8 and reuse arguments of `generate_latents`.
    """
    model = build_meta_model(video)
    if offload_weights:
        offload_block_weights(model)
    with use_backend(backend), count_costs() as cost:
        denoiser_pool = MemoizingDenoiserPool(cost)
        workloads.generate_latents(model, video, sampling, denoiser_pool=denoiser_pool, **options)
    cost.peak_bytes += _count_weight_bytes(model)
    return cost


@cache
def count_step_cost(video: VideoWorkload, fp8: bool = False) -> CountedCost:
    """Count the launches of one `DenoisingStep`."""
    with use_backend("kernels"):
        run_step = DenoisingStep(build_meta_model(video), video, fp8=fp8)
        run_step()  # the first call precomputes the folded constants
        return CountedCost(count_call_costs(run_step).launches)


def count_training_cost(
    video: VideoWorkload, backend: str = "kernels", activation_checkpointing: bool = False
) -> CountedCost:
    """Count the launches of the forward and backward pass of one sample."""
    cost_model = TrainingCostModel(Recipe(video.config), world_size=1, backend=backend)
    recomputed_blocks = video.config.num_layers if activation_checkpointing else 0
    cost = cost_model.count_micro_batch_cost(video.latent_shape, recomputed_blocks)
    return CountedCost(cost.launches)


def count_vae_cost(
    scale: BenchmarkScale, size: ClipSize, decode: bool = True, video_mode: bool = False
) -> CountedCost:
    """Count the decoding or encoding of a clip. The peak memory includes all the VAE's weights.

    The VAE is called as at 480p: on two frames at a time, or in video mode on the first frame and
    then on four at a time. The repeated call is traced once.
    """
    with _META:
        diffusers_vae = baselines.build_diffusers_vae(scale)
        networks = nn.ModuleList(wan_vae.build_networks(diffusers_vae, video_mode)).bfloat16()
    encoder, decoder = networks
    if decode:
        network = decoder
        latent_size = (size.height // VAE_SPATIAL_STRIDE, size.width // VAE_SPATIAL_STRIDE)
        frame_shape = (*latent_size, _VAE_LATENT_CHANNELS)
    else:
        network = encoder
        frame_shape = (size.height, size.width, 3)
    if video_mode:
        inputs_per_call = 1 if decode else VAE_TEMPORAL_STRIDE
        call_count = (size.frames - 1) // VAE_TEMPORAL_STRIDE
    else:
        inputs_per_call = min(size.frames, _IMAGES_PER_VAE_CALL)
        call_count = size.frames // inputs_per_call
    conv_cache = wan_vae.ConvCache()

    def run_network(frame_count: int) -> None:
        frames = torch.empty(frame_count, *frame_shape, dtype=torch.bfloat16, device=_META)
        network(frames.permute(0, 3, 1, 2), conv_cache)

    with use_backend("kernels"), torch.no_grad(), count_costs() as cost:
        if video_mode:
            run_network(1)
        first_frame_end = len(cost.launches)
        run_network(inputs_per_call)
    launches = cost.launches[:first_frame_end] + cost.launches[first_frame_end:] * call_count
    return CountedCost(launches, cost.peak_bytes + _count_weight_bytes(networks))


def _count_weight_bytes(model: nn.Module) -> int:
    """Return the size of the parameters, except those that are offloaded to the host."""
    return sum(weight.nbytes for weight in model.parameters() if weight.is_meta)


def _count_launches_inside(block: nn.Module, run_model: Callable[[], object]) -> CountedCost:
    run_model()  # the first call precomputes the folded constants
    launch_indices = []
    with count_costs() as cost:

        def record_launch_index(*_: object) -> None:
            launch_indices.append(len(cost.launches))

        block.register_forward_pre_hook(record_launch_index)
        block.register_forward_hook(record_launch_index)
        run_model()
    start, end = launch_indices
    return CountedCost(cost.launches[start:end])


def _count_block_cost(video: VideoWorkload, layer_index: int, fp8: bool = False) -> CountedCost:
    model = build_meta_model(video)
    with use_backend("kernels"):
        run_step = DenoisingStep(model, video, fp8=fp8)
        return _count_launches_inside(model.transformer_blocks[layer_index], run_step)


def _count_diffusers_block_cost(video: VideoWorkload, layer_index: int) -> CountedCost:
    model = build_meta_model(video)
    diffusers_model = baselines.build_diffusers_transformer(model)
    run_forward = baselines.prepare_diffusers_forward(
        diffusers_model, video.sample_noise(_META)[0], workloads.sample_guidance_embeddings(model)
    )
    return _count_launches_inside(diffusers_model.transformer_blocks[layer_index], run_forward)


def get_cost_cases(scale: BenchmarkScale) -> CostFactories:
    """Map the name of each counted case to a function that counts it."""
    cases: CostFactories = {}

    def add_with_fp8(name: str, count_cost: Callable[..., CountedCost], *args: object) -> None:
        cases[name] = partial(count_cost, *args)
        cases[f"{name}/fp8"] = partial(count_cost, *args, fp8=True)

    sampling = SamplingConfig(steps=scale.steps, guidance=GUIDANCE_SCALE)
    for name, video in scale.videos.items():
        add_with_fp8(f"clip/{name}", count_clip_cost, video, sampling)
        cases[f"clip/{name}/plain"] = partial(count_clip_cost, video, sampling, backend="plain")

    name, video = next(iter(scale.videos.items()))
    add_with_fp8(f"4-steps/{name}", count_clip_cost, video, FEW_STEP_SAMPLING)
    image_clip = ClipSize(video.frames, video.height, video.width)
    cases[f"decode/{name}"] = partial(count_vae_cost, scale, image_clip)
    count_training = partial(count_training_cost, video)
    cases[f"training/{name}"] = count_training
    cases[f"training/{name}/plain"] = partial(count_training, backend="plain")
    cases[f"training/{name}/recomputed"] = partial(count_training, activation_checkpointing=True)

    add_with_fp8("sana/step", count_step_cost, scale.sana)
    add_with_fp8("longsana", count_clip_cost, scale.longsana, LONGSANA_SAMPLING)
    video_clip = ClipSize(scale.sana.video_frames, scale.sana.height, scale.sana.width)
    cases["video-decode"] = partial(count_vae_cost, scale, video_clip, video_mode=True)

    linear_layer_index = 1  # block 0 is cheaper, since its branches share their projections
    add_with_fp8("block/linear", _count_block_cost, video, linear_layer_index)
    add_with_fp8("block/softmax", _count_block_cost, video, video.config.softmax_layers[0])
    cases["block/sana"] = partial(_count_block_cost, scale.sana, linear_layer_index)
    cases["block/sana/diffusers"] = partial(
        _count_diffusers_block_cost, scale.sana, linear_layer_index
    )
    return {f"count/{name}": count_cost for name, count_cost in cases.items()}


def summarize_cost(cost: CountedCost) -> dict[str, Any]:
    """Return the totals of `cost` and its roofline time on each GPU, as a row of the report."""
    return {
        "flops": cost.flops,
        "bytes": cost.bytes,
        "launches": len(cost.launches),
        "peak_bytes": cost.peak_bytes or None,
        "projected_seconds": {
            gpu_name: cost.estimate_roofline_seconds(figures.peak_rates)
            for gpu_name, figures in PLANNING_GPUS.items()
        },
    }
