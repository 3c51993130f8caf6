"""CUDA graph replay against eager execution: real graphs on a GPU, and otherwise emulated ones."""

import copy
from itertools import islice

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from optica.config.generation import FixedStepSchedule
from optica.generation import cuda_graphs, denoiser
from optica.generation.denoiser import DenoiserPool
from optica.generation.events import iterate_chunk_latents
from optica.model.kv_cache import KVCache
from optica.ops import launch
from optica.ops.backend import use_backend
from tests.cuda_emulator.cuda_graphs import EmulatedGraphCapturer, ForbidHostSyncMode
from tests.generation.helpers import generate_latents, start_rollout, track_instances
from tests.utils.common import HAS_GPU, compute_relative_error, create_random_model

# With 2 steps per chunk, this many events end after the first step of the second chunk.
EVENTS_TO_MID_SECOND_CHUNK = 4


@pytest.fixture
def captured_graphs(monkeypatch):
    """Enable graph capture on the test's device. The list receives each captured graph."""
    graphs = []

    class RecordingCapturer(cuda_graphs.GraphCapturer if HAS_GPU else EmulatedGraphCapturer):
        def capture(self, function):
            graphs.append(super().capture(function))
            return graphs[-1]

    def create_capturer(device):
        return RecordingCapturer(device) if HAS_GPU else RecordingCapturer()

    monkeypatch.setattr(cuda_graphs, "create_graph_capturer", create_capturer)
    yield graphs
    graphs.clear()


def create_kernel_model(device, **config_changes):
    """Build a bf16 model whose shapes the kernels support."""
    config_changes = {"attention_head_dim": 32, "chunk_size": 1} | config_changes
    return create_random_model(**config_changes).to(device, torch.bfloat16)


@pytest.fixture
def model(device):
    return create_kernel_model(device)


def generate_latents_eagerly(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graphs, "create_graph_capturer", lambda device: None)
        return generate_latents(model, DenoiserPool(), **options)


def assert_graphs_match_eager(model, pool, **options):
    """Generate a video on `pool`, compare it with an eager one, and return it."""
    actual = generate_latents(model, pool, **options)
    assert torch.equal(actual, generate_latents_eagerly(model, **options))
    return actual


def create_scaling_hook(gains):
    """Return a forward hook whose gain is Python state, which a replay would not read again."""
    return lambda _, args, output: output * gains[0] if torch.is_tensor(output) else None


@pytest.mark.parametrize(
    "chunk_size, text_length, fp8", [(1, 5, False), (2, 40, False), (1, 5, True)]
)
def test_later_prompts_reuse_graphs(chunk_size, text_length, fp8, device, captured_graphs):
    if fp8 and launch.get_unavailable_reason(device, launch.ADA):
        pytest.skip("this GPU has no FP8")
    model = create_kernel_model(device, chunk_size=chunk_size)
    pool = DenoiserPool()
    graph_counts = []
    for seed in range(3):
        assert_graphs_match_eager(model, pool, text_length=text_length + seed, seed=seed, fp8=fp8)
        graph_counts.append(len(captured_graphs))
    # A clean pass runs once per video, so it is captured in the second. The last chunk has none.
    chunk_count = len(model.config.list_chunks(3))
    assert graph_counts == [chunk_count, 2 * chunk_count - 1, 2 * chunk_count - 1]


def test_chunks_past_window_share_two_graphs(model, captured_graphs):
    assert_graphs_match_eager(model, DenoiserPool(), position_count=7, window_length=4)
    assert len(captured_graphs) == 4 + 1  # of the clean passes, only the window's last ran twice


def test_graphs_read_and_write_fp8_kv_cache_past_window(device, captured_graphs):
    if launch.get_unavailable_reason(device, launch.ADA):
        pytest.skip("this GPU has no FP8")
    model = create_kernel_model(device, num_layers=1, softmax_layers=(0,), num_attention_heads=1)
    options = {"fp8_attention": True, "position_count": 6, "window_length": 4}
    assert_graphs_match_eager(model, DenoiserPool(), **options)
    assert len(captured_graphs) == 4 + 1


def test_step_cache_and_guidance_reuse_replay_one_graph_for_each_row_count(model, captured_graphs):
    """Steps 0 and 1 are guided, 2 is skipped, and 3 and 4 run the prompt alone."""
    options = {"steps": 5, "step_cache": FixedStepSchedule(4), "guidance_reuse": 0.4}
    assert_graphs_match_eager(model, DenoiserPool(), position_count=2, **options)
    assert len(captured_graphs) == 2 * 2


@pytest.mark.parametrize("fp8", [False, True])
def test_kernels_read_prompt_rows_of_kv_cache_in_place(fp8, model, device):
    if fp8 and launch.get_unavailable_reason(device, launch.ADA):
        pytest.skip("this GPU has no FP8")
    spec = denoiser.DenoiserSpec(model, 1, 2, 2, grid=(2, 3), fp8=fp8, fp8_attention=fp8)
    video_denoiser = denoiser.Denoiser(spec)
    video_denoiser.start_video(torch.randn(2, 5, 12).to(device, model.dtype).unbind())
    clean, noisy = torch.randn(2, 1, 4, 2, 4, 6, device=device)
    video_denoiser.update_kv_cache(range(1), clean)
    actual = video_denoiser.predict(range(1, 2), noisy, 0.5, prompts_only=True)
    conditional, unconditional = video_denoiser.predict(range(1, 2), noisy, 0.5).chunk(2)
    assert compute_relative_error(actual, conditional) < 0.03
    assert compute_relative_error(actual, unconditional) > 0.1


def test_each_text_bucket_has_separate_graphs(model, captured_graphs):
    pool = DenoiserPool()
    for seed, text_length in enumerate([5, 20, 6, 1, 21]):
        assert_graphs_match_eager(model, pool, text_length=text_length, seed=seed, position_count=1)
    assert len(captured_graphs) == 3


@pytest.mark.parametrize("in_place", [True, False])
def test_next_video_uses_changed_weights(in_place, model, captured_graphs):
    """Both writes go through `.data`, so autograd's version counters do not record them."""
    pool = DenoiserPool()
    original = generate_latents(model, pool)
    for parameter in model.parameters():
        if in_place:
            parameter.data.mul_(1.1)
        else:
            parameter.data = parameter.data * 1.1
    changed = assert_graphs_match_eager(model, pool)
    assert not torch.equal(changed, original)


@pytest.mark.parametrize("layer_name", ["attn1.to_v", "attn2.to_v", "ff.conv_temp", "ff", None])
def test_hook_added_changed_and_removed_between_videos_takes_effect(
    layer_name, model, captured_graphs
):
    pool = DenoiserPool()
    original = generate_latents(model, pool, position_count=2)
    if layer_name is None:
        register_hook = register_module_forward_hook
    else:
        register_hook = model.transformer_blocks[1].get_submodule(layer_name).register_forward_hook
    gains = [2.0]
    with register_hook(create_scaling_hook(gains)):
        for gain in (2.0, 0.5):
            gains[0] = gain
            hooked = assert_graphs_match_eager(model, pool, position_count=2)
            assert not torch.equal(hooked, original)
    graph_count = len(captured_graphs)
    assert torch.equal(generate_latents(model, pool, position_count=2), original)
    assert len(captured_graphs) == 2 * graph_count


def add_scaling_hook(layer):
    layer.register_forward_hook(create_scaling_hook([2.0]))


def scale_weight_in_place(layer):
    layer.weight.detach().mul_(2)


def replace_weight(layer):
    layer.weight = torch.nn.Parameter(2 * layer.weight)


@pytest.mark.parametrize("modify_layer", [add_scaling_hook, scale_weight_in_place, replace_weight])
def test_change_during_video_takes_effect_at_next_step(modify_layer, captured_graphs):
    def generate_with_change(model, pool):
        events = start_rollout(model, pool)
        chunks = list(iterate_chunk_latents(islice(events, EVENTS_TO_MID_SECOND_CHUNK)))
        modify_layer(model.transformer_blocks[1].ff.conv_point)
        chunks += iterate_chunk_latents(events)
        return torch.cat(chunks, dim=2)

    model = create_random_model(chunk_size=1).to("cuda" if HAS_GPU else "cpu", torch.float64)
    baseline_model = copy.deepcopy(model)
    pool = DenoiserPool()
    unchanged = generate_latents(model, pool)
    actual = generate_with_change(model, pool)
    with use_backend("plain"):
        expected = generate_with_change(baseline_model, DenoiserPool())
    assert compute_relative_error(actual, expected) < 1e-9
    assert compute_relative_error(actual, unchanged) > 0.01


def test_hook_on_temporal_conv_during_video_is_rejected():
    model = create_random_model(chunk_size=1)
    events = start_rollout(model, DenoiserPool())
    for _ in range(EVENTS_TO_MID_SECOND_CHUNK):
        next(events)
    add_scaling_hook(model.transformer_blocks[0].ff.conv_temp)
    with pytest.raises(ValueError, match=r"hook on conv_temp.*during a video"):
        next(events)


def test_closed_rollout_does_not_affect_next_video(model, captured_graphs):
    pool = DenoiserPool()
    events = start_rollout(model, pool, seed=1)
    for _ in range(EVENTS_TO_MID_SECOND_CHUNK + 1):
        next(events)
    events.close()
    assert_graphs_match_eager(model, pool)


def test_long_video_retains_bounded_pass_count(model, captured_graphs, monkeypatch):
    monkeypatch.setattr(denoiser, "MAX_CACHED_CHUNKS", 1)
    passes = track_instances(monkeypatch, cuda_graphs.GraphedCallable)
    pool = DenoiserPool()
    actual = generate_latents(model, pool, position_count=5)
    assert len(passes) == 3
    assert torch.equal(actual, generate_latents_eagerly(model, position_count=5))


@pytest.mark.parametrize("free_branch", [False, True])
def test_chunks_share_one_graph_without_softmax_layers(
    free_branch, device, captured_graphs, monkeypatch
):
    model = create_kernel_model(device, softmax_layers=(), free_branch=free_branch)
    actual = generate_latents(model, DenoiserPool(), position_count=6)
    # One for each of the first two chunks, one for all later chunks, and one for their clean pass.
    assert len(captured_graphs) == 4
    monkeypatch.setattr(denoiser, "CONV_STATE_LENGTH", 100)  # so that no two chunks share a pass
    assert torch.equal(actual, generate_latents_eagerly(model, position_count=6))


def test_warm_rollout_has_no_host_synchronization(model, captured_graphs):
    pool = DenoiserPool()
    for _ in range(2):
        generate_latents(model, pool)
    events = start_rollout(model, pool)
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with ForbidHostSyncMode():
            assert len(list(events)) == 9  # 2 steps and a chunk, 3 times
    finally:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "synchronize",
    [torch.Tensor.item, bool, lambda tensor: tensor + torch.tensor([1.0])],
    ids=["item", "bool", "host_copy"],
)
def test_emulated_capture_rejects_host_synchronization(synchronize):
    tensor = torch.ones(1)
    with torch.inference_mode(), pytest.raises(AssertionError, match="would synchronize"):
        EmulatedGraphCapturer().capture(lambda: synchronize(tensor))


def test_softmax_attention_reads_kv_cache_without_copy(model, monkeypatch):
    storage_addresses = set()
    attend = torch.nn.functional.scaled_dot_product_attention

    def record_and_attend(query, key, value, attn_mask):
        assert attn_mask is None
        storage_addresses.add(key.untyped_storage().data_ptr())
        storage_addresses.add(value.untyped_storage().data_ptr())
        return attend(query, key, value)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_and_attend)
    caches = track_instances(monkeypatch, KVCache)
    pool = DenoiserPool()  # keeps the cache alive
    generate_latents(model, pool)
    (cache,) = caches
    assert storage_addresses == {cache.layer_caches[1].attention.untyped_storage().data_ptr()}
