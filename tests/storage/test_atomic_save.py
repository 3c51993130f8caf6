"""A save over another model, killed at any point, leaves exactly one of the two models."""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
import torch

from optica import OpticaPipeline, OpticaTransformer
from optica.encoders.text import HashTextEncoder
from tests.utils.common import FIXTURES_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

FILE_SYSTEM_EVENTS = ("os.rename", "os.remove")
RANDOM_KILL_COUNT = int(os.environ.get("OPTICA_KILLS", 30))
SHARD_SIZE = "10KB"  # two shards


@pytest.fixture(scope="module")
def pipelines():
    """Two pipelines of equal shapes that differ in every file."""
    old = OpticaPipeline.from_pretrained(FIXTURES_DIRECTORY / "run-1/model", device="cpu")
    new = OpticaPipeline.from_pretrained(FIXTURES_DIRECTORY / "run-1/model", device="cpu")
    weights = {name: weight + 1 for name, weight in old.transformer.state_dict().items()}
    config = replace(old.transformer.config, key_floor=0.25)
    new.transformer = OpticaTransformer.from_state_dict(config, weights)
    new.text_encoder = HashTextEncoder(["another", "vocabulary"])
    new.defaults = old.defaults.given(steps=7)
    return {"old": old, "new": new}


def describe_pipeline(pipeline):
    weight_sums = [weight.sum().item() for weight in pipeline.transformer.state_dict().values()]
    vocabulary = pipeline.text_encoder.vocabulary
    return weight_sums, pipeline.transformer.config, vocabulary, pipeline.defaults


def identify_model(directory, pipelines):
    loaded = describe_pipeline(OpticaPipeline.from_pretrained(directory, device="cpu"))
    matches = (
        name for name, pipeline in pipelines.items() if describe_pipeline(pipeline) == loaded
    )
    return next(matches, "mixed")


def identify_visible_model(directory, pipelines):
    """Load a copy without hidden files, as after `cp -r directory/* copy`."""
    copy = directory.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(directory, copy, ignore=shutil.ignore_patterns(".*"))
    try:
        return identify_model(copy, pipelines)
    except ValueError:
        return "rejected"


def run_in_child(function, kill_after_seconds=None):
    """Return whether the child was killed before `function` returned."""
    process_id = os.fork()
    if process_id == 0:
        exit_code = 1
        try:
            torch.set_num_threads(1)
            function()
            exit_code = 0
        finally:
            os._exit(exit_code)
    if kill_after_seconds is not None:
        time.sleep(kill_after_seconds)
        os.kill(process_id, signal.SIGKILL)
    _, wait_status = os.waitpid(process_id, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


def kill_before_operation(operation_index, function):
    """Run `function` in a child, and kill it before its rename or removal with this index."""

    def run_until_killed():
        indices = count()

        def count_operation(event, _arguments):
            if event in FILE_SYSTEM_EVENTS and next(indices) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count_operation)
        function()

    return run_in_child(run_until_killed)


def reset_directory(directory, template):
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(template, directory)


@pytest.mark.slow
@pytest.mark.parametrize("old_shard_size, new_shard_size", [(None, SHARD_SIZE), (SHARD_SIZE, None)])
def test_kill_at_each_operation_leaves_old_or_new_model(
    old_shard_size, new_shard_size, pipelines, tmp_path
):
    template = tmp_path / "template"
    directory = tmp_path / "model"
    pipelines["old"].save_pretrained(template, max_shard_size=old_shard_size)

    def save_new():
        pipelines["new"].save_pretrained(directory, max_shard_size=new_shard_size)

    save_new()  # so that no child has modules to import
    outcomes = []
    for operation_index in count():
        reset_directory(directory, template)
        was_killed = kill_before_operation(operation_index, save_new)
        assert identify_visible_model(directory, pipelines) != "mixed", operation_index
        outcomes.append(identify_model(directory, pipelines))
        if not was_killed:
            break
    commit_index = outcomes.index("new")
    assert set(outcomes[:commit_index]) == {"old"}
    assert set(outcomes[commit_index:]) == {"new"}


@pytest.mark.slow
def test_random_kills_never_leave_mixed_model(pipelines, tmp_path):
    template = tmp_path / "template"
    directory = tmp_path / "model"
    pipelines["old"].save_pretrained(template)

    def save_alternately():
        for name in ("new", "old") * 1000:
            pipelines[name].save_pretrained(directory)

    start_time = time.monotonic()
    run_in_child(lambda: pipelines["new"].save_pretrained(directory))
    save_seconds = time.monotonic() - start_time
    generator = random.Random(0)
    outcomes = Counter()
    for _ in range(RANDOM_KILL_COUNT):
        reset_directory(directory, template)
        assert run_in_child(
            save_alternately, kill_after_seconds=generator.uniform(0, 1.5 * save_seconds)
        )
        outcomes[identify_model(directory, pipelines)] += 1
    print(outcomes)
    assert "mixed" not in outcomes, outcomes


def test_next_save_removes_files_of_killed_save(pipelines, tmp_path):
    pipelines["old"].save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("unrelated")
    expected = set(tmp_path.rglob("*"))
    assert kill_before_operation(3, lambda: pipelines["new"].save_pretrained(tmp_path))
    assert set(tmp_path.rglob("*")) != expected
    pipelines["new"].save_pretrained(tmp_path)
    assert set(tmp_path.rglob("*")) == expected


@pytest.mark.slow
def test_load_during_saves_returns_one_model(pipelines, tmp_path):
    pipelines["old"].save_pretrained(tmp_path)

    def save_alternately():
        for name in ("new", "old") * 20:
            pipelines[name].save_pretrained(tmp_path)

    save_thread = threading.Thread(target=save_alternately)
    save_thread.start()
    outcomes = set()
    try:
        while save_thread.is_alive():
            outcomes.add(identify_model(tmp_path, pipelines))
    finally:
        save_thread.join()
    assert outcomes
    assert "mixed" not in outcomes


def test_save_keeps_file_permissions(pipelines, tmp_path):
    pipelines["old"].save_pretrained(tmp_path)
    weights = next(tmp_path.glob("transformer/*.safetensors"))
    weights.chmod(0o600)
    pipelines["new"].save_pretrained(tmp_path)
    assert weights.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "name", ["vae/config.json", "transformer/diffusion_pytorch_model.safetensors"]
)
def test_save_rejects_to_replace_foreign_file(name, pipelines, tmp_path):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("unrelated")
    with pytest.raises(ValueError, match="save to another directory"):
        pipelines["new"].save_pretrained(tmp_path)
    assert (tmp_path / name).read_text() == "unrelated"


def test_journal_cannot_remove_files_outside_model(pipelines, tmp_path):
    pipelines["old"].save_pretrained(tmp_path / "model")
    (tmp_path / "notes.txt").write_text("unrelated")
    (tmp_path / "model/.optica-journal").mkdir()
    (tmp_path / "model/.optica-journal/removals.json").write_text(json.dumps(["../notes.txt"]))
    with pytest.raises(ValueError, match="names files outside the model"):
        OpticaPipeline.from_pretrained(tmp_path / "model")
    assert (tmp_path / "notes.txt").exists()
