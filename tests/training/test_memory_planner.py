"""The cost model, the activation checkpointing budget, and `--dry-run`."""

import random
import re
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.profiler import profile

from optica.config.encoding import VAECompression
from optica.config.parsing import apply_overrides
from optica.distributed.context import DistributedContext
from optica.recipes.presets import RECIPES
from optica.training.dataloader import split_batch
from optica.training.memory_advice import list_fitting_flags
from optica.training.memory_planner import MEMORY_FRACTION, TrainingCostModel
from optica.training.options import TrainerOptions
from optica.training.trainer import create_trainer
from tests.utils.training_runs import QUICK_RECIPE

CPU = torch.device("cpu")
ONE_BLOCK_FLAGS = "--model.num-layers 1 --model.softmax-layers []"
TWO_BLOCK_RECIPE = "optica-480p --model.num-layers 2 --model.softmax-layers [1] --video.frames 32"
SMALL_VIDEO_FLAGS = "--video.height 32 --video.width 32 --video.frames 8"


def parse_table(text):
    """Return each line's cells by its first cell."""
    rows = [re.split("  +", line.strip()) for line in text.splitlines()]
    return {label: cells for label, *cells in rows}


@pytest.mark.slow
def test_480p_recipe_fits_80_gb_on_8_ranks(run_cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)  # it must not use the hub
    result = run_cli("train optica-480p --dry-run --ranks 8")
    assert result.exit_code == 0
    assert "over its budget" not in result.stdout
    assert "idle" not in result.stdout
    assert "1,945,982,144 parameters, 982 TFLOP" in result.stdout
    assert "23.4 GB per checkpoint" in result.stdout

    table = parse_table(result.stdout)
    assert table["H100"] == ["H20"]
    block_count = int(table["Checkpointed blocks"][0])
    cost_model = TrainingCostModel(RECIPES["optica-480p"], world_size=8)
    shape = (80, 60, 104)
    memory = cost_model.estimate_memory(shape, block_count)
    budget_bytes = MEMORY_FRACTION * 80 * 2**30
    assert memory.total < budget_bytes < cost_model.estimate_memory(shape, block_count - 1).total
    assert table["Total (GB)"][0] == f"{memory.total / 1e9:.1f}"
    block_input_bytes = 2 * (56 * 1560 * 2240 * 2)  # two bf16 tensors, which every block saves
    assert memory.activations > 20 * block_input_bytes


def test_dry_run_reports_exceeded_budget_and_writes_nothing(run_cli, tmp_path):
    flags = f"--memory-gb 0.001 --checkpoint-blocks auto {ONE_BLOCK_FLAGS}"
    result = run_cli(f"train tiny --dry-run --output run {flags}")
    assert "over its budget on an H100 or an H20" in result.stdout
    assert not any(tmp_path.iterdir())


def test_dry_run_rejects_indivisible_shard_ranks(run_cli):
    result = run_cli(f"train tiny --dry-run --ranks 8 --shard-ranks 3 {ONE_BLOCK_FLAGS}")
    assert "must divide the 8 ranks" in result.stderr


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", "--output is required"),
        ("--output run --ranks 2", "--ranks 2 applies only to --dry-run"),
    ],
)
def test_training_rejects_dry_run_flag_combinations(flags, expected, run_cli):
    assert expected in run_cli(f"train tiny {flags}").stderr


@pytest.mark.parametrize(
    "world_size, expected",
    [
        (256, "128 of the 256 ranks are idle in every step, because batch_size is 128"),
        (48, "16 of the 48 ranks are idle in the last of 3 passes"),
    ],
)
def test_dry_run_reports_idle_ranks(world_size, expected, run_cli):
    result = run_cli(f"train optica-480p --dry-run --ranks {world_size} {ONE_BLOCK_FLAGS}")
    assert expected in result.stdout


@pytest.mark.parametrize("seed", range(30))
def test_idle_rank_count_matches_data_loader(seed):
    rng = random.Random(seed)
    batch_size = rng.randint(1, 40)
    world_size = rng.randint(1, 12)
    micro_batch_size = rng.choice([None, 1, 2, 3])
    recipe = replace(QUICK_RECIPE, batch_size=batch_size, micro_batch_size=micro_batch_size)
    last_plans = [
        split_batch(range(batch_size), micro_batch_size, DistributedContext(rank, world_size))[-1]
        for rank in range(world_size)
    ]
    expected = sum(plan.loss_weight == 0 for plan in last_plans)
    message = TrainingCostModel(recipe, world_size).describe_idle_ranks()
    idle_count = int(message.split()[0]) if message else 0
    assert idle_count == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, expected",
    [
        (
            "--ranks 128 --video.height 720 --video.width 1280 --memory-gb 9",
            [["--video.frames"], ["--video.height", "--video.width"]],
        ),
        (f"{SMALL_VIDEO_FLAGS} --memory-gb 3", [["--ranks"]]),
        (f"{SMALL_VIDEO_FLAGS} --memory-gb 3 --ranks 8 --shard-ranks 1", [["--shard-ranks"]]),
        ("--micro-batch-size 8 --memory-gb 30", [["--micro-batch-size"]]),
        ("--checkpoint-blocks false --ranks 8 --memory-gb 8", [["--checkpoint-blocks"]]),
        ("--memory-gb 0.1", []),
    ],
    ids=["activations", "weights", "replicas", "micro-batch", "no checkpointing", "nothing fits"],
)
def test_dry_run_suggests_only_flags_that_fit(flags, expected, run_cli):
    command = f"train {TWO_BLOCK_RECIPE} --dry-run {flags}"
    stdout = run_cli(command).stdout
    assert "over its budget" in stdout
    assert "--lora-rank" not in stdout  # it needs --init
    suggestions = re.findall(r"^  (--.*)", stdout, re.MULTILINE)
    assert [line.split()[::2] for line in suggestions] == expected
    for suggestion in suggestions:
        result = run_cli(f"{command} {suggestion}")
        assert result.exit_code == 0
        assert "over its budget" not in result.stdout


@pytest.mark.parametrize("init, expected", [("model", ["--lora-rank 32"]), (None, [])])
def test_lora_is_suggested_only_with_init(init, expected):
    overrides = {
        "model": {"num_layers": 2, "softmax_layers": [1]},
        "video": {"frames": 8, "height": 32, "width": 32},
        "batch_size": 1,
    }
    recipe = replace(apply_overrides(RECIPES["optica-480p"], overrides), init=init)
    cost_model = TrainingCostModel(recipe, world_size=1)
    assert list_fitting_flags(cost_model, VAECompression(8), budget_bytes=3e9) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "expected_blocks",
    [[], [0, 2], [0, 2, 3]],  # block 1 has softmax attention, so it would be chosen last
    ids=str,
)
def test_auto_checkpointing_uses_fewest_blocks_within_budget(expected_blocks, tmp_path):
    overrides = {
        "model": {"num_layers": 4},
        "video": {"frames": 16, "height": 96, "width": 96},
        "checkpoint_blocks": "auto",
        "steps": 1,
        "micro_batch_size": 2,
    }
    recipe = apply_overrides(QUICK_RECIPE, overrides)
    cost_model = TrainingCostModel.for_device(CPU, recipe, world_size=1)
    memory = cost_model.estimate_memory((16, 96, 96), len(expected_blocks))
    recipe = replace(recipe, memory_gb=1.001 * memory.total / 1e9)
    with (
        create_trainer(recipe, tmp_path, CPU, TrainerOptions()) as trainer,
        profile(profile_memory=True) as profiler,
    ):
        trainer.train_step()
    blocks = enumerate(trainer.model.transformer_blocks)
    assert [index for index, block in blocks if block.activation_checkpointing] == expected_blocks
    events = profiler.profiler.kineto_results.events()
    allocations = [event for event in events if event.name() == "[memory]"]
    allocations.sort(key=lambda event: event.start_ns())
    peak_bytes = max(accumulate(event.nbytes() for event in allocations))
    assert peak_bytes == pytest.approx(memory.activations + memory.gradients, rel=0.1)
