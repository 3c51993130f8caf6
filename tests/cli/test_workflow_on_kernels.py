"""`prepare`, `train` and `generate`, with every op forced onto its kernel."""

import sys
from collections import Counter
from pathlib import Path

import torch

from optica.data import read_video
from optica.ops.op import Op
from optica.utils.device import get_default_dtype
from tests.utils.training_runs import read_metrics
from tests.utils.video_fixtures import make_panning_frames, save_video

RECIPE = """
base: small
model: {num_layers: 2, num_attention_heads: 1, softmax_layers: [1]}
video: {frames: 4, height: 16, width: 16}
windows: []
steps: 2
"""
EXPECTED_OPS = {
    "linear_state",
    "linear_output",
    "softmax_inputs",
    "gated_conv",
    "temporal_conv",
    "dual_branch_step",
}


def use_bfloat16(monkeypatch, device):
    """Make bfloat16 the default dtype on a CPU too, since the kernels accept no other."""
    monkeypatch.setattr("optica.training.objectives.flow_matching.AUTOCAST_DEVICES", {device.type})
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("optica.")
            and vars(module).get("get_default_dtype") is get_default_dtype
        ):
            monkeypatch.setattr(module, "get_default_dtype", lambda _device: torch.bfloat16)


def test_prepare_train_and_generate_run_on_kernels(device, run_cli, monkeypatch):
    save_video(Path("videos/a.mp4"), make_panning_frames(seed=0, frame_count=12))
    Path("recipe.yaml").write_text(RECIPE)
    assert run_cli("prepare videos --out data --recipe recipe.yaml --workers 0").exit_code == 0

    use_bfloat16(monkeypatch, device)
    call_counts = Counter()
    call_op = Op.__call__

    def count_call(op, *args):
        call_counts[op.name] += 1
        return call_op(op, *args)

    monkeypatch.setattr(Op, "__call__", count_call)
    for command in (
        "train recipe.yaml --data data --out run",
        "generate a --model run/model --steps 2 --out video.mp4",
    ):
        call_counts.clear()
        with torch.enable_grad():
            result = run_cli(command)
        assert result.exit_code == 0, result.stderr
        assert call_counts.keys() >= EXPECTED_OPS
    assert all(record["gradient_norm"] > 0 for record in read_metrics(Path("run")))
    assert read_video("video.mp4").shape == (4, 16, 16, 3)
