"""Classifier-free guidance on two processes: gloo on the CPU, or NCCL if there are two GPUs."""

import pytest
import torch

from optica import OpticaPipeline
from optica.distributed.context import init_guidance_parallel
from optica.flow.step_cache import StepCache
from tests.utils.common import (
    compute_relative_error,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
    run_torchrun,
)

DEVICE = "cuda" if torch.cuda.device_count() > 1 else "cpu"


def check_rollout_matches_single_process(device, group):
    torch.manual_seed(0)
    model = create_random_model(prediction_type="velocity").to(device, torch.float64)
    inputs = create_random_inputs(model.config)
    expected = run_guided_rollout(model, inputs)

    row_counts = set()
    model.transformer_blocks[0].register_forward_pre_hook(
        lambda _, args: row_counts.add(len(args[0]))
    )
    gathered_ndims = []
    all_gather = torch.distributed.all_gather

    def record_and_all_gather(outputs, tensor, group):
        gathered_ndims.append(tensor.ndim)
        return all_gather(outputs, tensor, group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "all_gather", record_and_all_gather)
        actual = run_guided_rollout(model, inputs, group=group)
        assert compute_relative_error(actual, expected) < 1e-12
        assert row_counts == {2}  # the 2 samples, with either their prompts or their negatives
        assert gathered_ndims == [2] + [5] * 6  # the settings check, then 2 steps of 3 chunks

        gathered_ndims.clear()
        run_guided_rollout(model, inputs, group=group, guidance=1)
        assert not gathered_ndims


def check_step_reuse_follows_rank_zero(device, group):
    torch.manual_seed(0)
    model = create_random_model().to(device, torch.float64)
    inputs = create_random_inputs(model.config, position_count=3)
    options = {"steps": 10, "shift": 1, "step_cache": 0.3, "guidance_reuse": 0.5}
    expected = run_guided_rollout(model, inputs, **options)
    uncached = run_guided_rollout(model, inputs, **options | {"step_cache": None})
    assert compute_relative_error(uncached, expected) > 1e-3

    start_step = StepCache.start_step

    def invert_decisions(self, noisy):
        needs_pass = start_step(self, noisy)
        return None if needs_pass is None else ~needs_pass

    with pytest.MonkeyPatch.context() as patch:
        if group.rank() == 1:
            patch.setattr(StepCache, "start_step", invert_decisions)
        actual = run_guided_rollout(model, inputs, group=group, **options)
    assert compute_relative_error(actual, expected) < 1e-10

    for name in ("step_cache", "guidance_reuse"):
        with pytest.raises(ValueError, match="different noise or settings"):
            run_guided_rollout(model, inputs, group=group, **{name: group.rank()})


def check_different_seeds_are_rejected(device, group):
    pipeline = OpticaPipeline.from_pretrained(device=device)
    with pytest.raises(ValueError, match="pass the same seed"):
        pipeline("a ball", guidance_scale=2, seed=group.rank(), group=group)


def main():
    with init_guidance_parallel(DEVICE) as (device, group):
        check_rollout_matches_single_process(device, group)
        check_step_reuse_follows_rank_zero(device, group)
        check_different_seeds_are_rejected(device, group)


@pytest.mark.distributed
def test_two_ranks_match_single_process_and_exchange_only_predictions():
    run_torchrun("-m", "tests.generation.test_two_ranks")


if __name__ == "__main__":
    main()
