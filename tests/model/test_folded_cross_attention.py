"""Cross attention on groups of batch rows: its results, and its cost on meta tensors."""

import pytest
import torch

from optica.generation.denoiser import Denoiser, DenoiserSpec
from optica.model import folded_cross_attention
from optica.model.folded_cross_attention import group_rows
from optica.model.transformer import OpticaTransformer
from optica.ops.autotune import force_variant
from optica.ops.backend import use_backend
from optica.ops.checks import compare
from optica.ops.op import make_sample_inputs
from optica.ops.sample_inputs import STEP_480P
from optica.ops.text_attention import FUSED_RMS_VARIANT, text_attention
from optica.profiling.cost_counter import count_call_costs
from tests.generation.helpers import NARROW_MLP_RATIO
from tests.utils.common import compute_relative_error, create_random_model

# At head dim 32 the buckets are 1, 16, 32 and 64 tokens, and only the last has unfolded values.
TEXT_LENGTHS = {
    "adjacent": [3, 9, 20, 31, 40, 50, 1, 1],
    "interleaved": [3, 40, 1, 20, 9, 1, 50, 16],
}


def create_model(mlp_ratio=NARROW_MLP_RATIO):
    return create_random_model(attention_head_dim=32, chunk_size=1, mlp_ratio=mlp_ratio)


def create_denoiser(model, row_count, fp8=False):
    spec = DenoiserSpec(
        model, batch_size=row_count, rows_per_sample=1, position_count=1, grid=(2, 3), fp8=fp8
    )
    return Denoiser(spec)


def start_video(denoiser, text_lengths, seed=0):
    """Set random prompts, and return a function that runs one step."""
    model = denoiser.spec.model
    generator = torch.Generator().manual_seed(seed)
    texts = torch.randn(sum(text_lengths), 12, generator=generator).split(text_lengths)
    noisy = torch.randn(len(text_lengths), 4, 2, 4, 6, generator=generator)
    noisy = noisy.to(model.device, torch.promote_types(model.dtype, torch.float32))
    denoiser.start_video(texts)
    return lambda: denoiser.predict(range(1), noisy, 0.5)


def predict_with_baseline(model, text_lengths, seed=0):
    with use_backend("plain"):
        return start_video(create_denoiser(model, len(text_lengths)), text_lengths, seed)()


def count_step_costs(text_lengths, fp8=False):
    model = OpticaTransformer.create_on_meta(create_model(mlp_ratio=1.0).config).bfloat16()
    with use_backend("kernels"):
        run_step = start_video(create_denoiser(model, len(text_lengths), fp8), text_lengths)
        run_step()
        return count_call_costs(run_step)


def test_group_rows():
    lengths = (16, 16, 32, 16, 1, 1)
    assert group_rows(lengths, adjacent_only=False) == ((0, 1, 3), range(2, 3), range(4, 6))
    assert set(group_rows(lengths, adjacent_only=True)) == {
        range(2),
        range(2, 3),
        range(3, 4),
        range(4, 6),
    }


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("order", TEXT_LENGTHS)
def test_groups_match_baseline_for_successive_prompts(order, fp8):
    model = create_model().double()
    text_lengths = TEXT_LENGTHS[order]
    denoiser = create_denoiser(model, len(text_lengths), fp8)
    # The second prompts are in the same buckets, so they overwrite the first ones' constants.
    shorter_lengths = [max(1, length - 1) for length in text_lengths]
    for seed, lengths in enumerate([text_lengths, shorter_lengths]):
        actual = start_video(denoiser, lengths, seed)()
        assert compute_relative_error(actual, predict_with_baseline(model, lengths, seed)) < 1e-9


def test_gathering_fp8_rows_preserves_result(monkeypatch):
    model = create_model()
    text_lengths = [3, 40, 1, 50]
    gathered = start_video(create_denoiser(model, 4, fp8=True), text_lengths)()
    monkeypatch.setattr(folded_cross_attention, "MAX_GATHERED_SLOT_SIZE", 0)
    sliced = start_video(create_denoiser(model, 4, fp8=True), text_lengths)()
    assert compute_relative_error(gathered, sliced) < 1e-3


def test_folded_bias_adds_no_bf16_error_over_baseline():
    model = create_model().bfloat16()
    text_lengths = [3, 9, 12]
    actual = start_video(create_denoiser(model, len(text_lengths)), text_lengths)()
    baseline = predict_with_baseline(model, text_lengths)
    compare(actual, baseline, predict_with_baseline(model.double(), text_lengths))


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_launch_count_does_not_depend_on_batch_size(fp8):
    small, large = (count_step_costs([3, 40, 1] * count, fp8) for count in (2, 8))
    assert len(large.launches) == len(small.launches)


def test_large_rows_are_not_gathered(monkeypatch):
    monkeypatch.setattr(folded_cross_attention, "MAX_GATHERED_SLOT_SIZE", 0)
    interleaved = count_step_costs([3, 1, 3])
    monkeypatch.undo()
    assert interleaved.bytes < count_step_costs([3, 1, 3]).bytes


def test_fused_rms_variant_reads_queries_in_one_launch():
    q, keys, _, mask = args = make_sample_inputs(text_attention, STEP_480P, "meta")
    with use_backend("kernels"), force_variant(FUSED_RMS_VARIANT):
        output = text_attention(*args)
        (launch,) = count_call_costs(lambda: text_attention(*args)).launches
    assert launch.bytes == q.nbytes + keys.nbytes + mask.nbytes + output.nbytes
