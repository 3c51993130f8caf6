"""Outputs, gradients and rollouts against the stored conformance cases."""

import pytest
import torch
from safetensors.torch import load_file

from optica import OpticaTransformer, rollout
from optica.flow.loss import compute_flow_losses
from tests.utils.common import FIXTURES_DIRECTORY, compute_relative_error

TOLERANCE = 1e-4


def load_case(name):
    directory = FIXTURES_DIRECTORY / "conformance" / name
    return OpticaTransformer.from_pretrained(directory), load_file(directory / "case.safetensors")


def run_forward(model, case):
    return model(case["noisy"], case["sigma"], case["text"], case["text_mask"], clean=case["clean"])


@pytest.mark.parametrize("name", ["crp", "crp-chunk1", "longsana"])
def test_outputs_match_stored_case(name):
    model, case = load_case(name)
    prediction = run_forward(model, case)
    assert compute_relative_error(prediction.final, case["final"]) < TOLERANCE
    if "free" in case:
        assert compute_relative_error(prediction.free, case["free"]) < TOLERANCE
    else:
        assert prediction.free is None


@pytest.mark.parametrize("name", ["crp", "crp-chunk1"])
def test_loss_and_gradients_match_stored_case(name):
    model, case = load_case(name)
    prediction = run_forward(model, case)
    losses = compute_flow_losses(model.config, prediction, case["clean"], case["noise"])
    total_loss = sum(loss.mean() for loss in losses.values())
    total_loss.backward()
    assert compute_relative_error(total_loss, case["loss"]) < TOLERANCE
    for key, parameter in model.named_parameters():
        assert compute_relative_error(parameter.grad, case[f"grad.{key}"]) < TOLERANCE, key


@pytest.mark.parametrize("name", ["crp", "crp-chunk1", "longsana"])
def test_rollout_matches_stored_case(name):
    model, case = load_case(name)
    inputs = [case[key] for key in ("noise", "text", "text_mask", "negative", "negative_mask")]
    chunks = list(rollout(model, *inputs, steps=5, guidance=3, shift=7))
    assert compute_relative_error(torch.cat(chunks, dim=2), case["rollout"]) < TOLERANCE
