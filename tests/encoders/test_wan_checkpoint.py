"""The Wan VAE's weight containers against diffusers' model. test_vae.py compares the outputs."""

import inspect
from types import SimpleNamespace

import diffusers
import pytest
import torch

from optica.encoders.wan_checkpoint import WAN_DEFAULT_CONFIG, AutoencoderKLWan
from tests.utils.sana_fixtures import get_tensor_shapes


def test_default_config_matches_diffusers():
    parameters = inspect.signature(diffusers.AutoencoderKLWan.__init__).parameters
    assert {key: parameters[key].default for key in WAN_DEFAULT_CONFIG} == WAN_DEFAULT_CONFIG


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "decoder_base_dim": 16,
            "z_dim": 4,
            "dim_mult": [1, 2, 3],
            "num_res_blocks": 1,
            "attn_scales": [0.5],
            "temperal_downsample": [True, False],
        },
    ],
    ids=["released", "custom"],
)
def test_tensor_shapes_match_diffusers(changes):
    with torch.device("meta"):
        expected = diffusers.AutoencoderKLWan(**changes).state_dict()
    actual = AutoencoderKLWan(SimpleNamespace(**{**WAN_DEFAULT_CONFIG, **changes})).state_dict()
    assert get_tensor_shapes(actual) == get_tensor_shapes(expected)
