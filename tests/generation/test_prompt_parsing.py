"""Reading a prompt file, and planning the file names and seeds of its videos."""

import random
from pathlib import Path

import pytest

from optica.errors import InputError
from optica.generation import prompt_file


@pytest.fixture
def prompt_path(tmp_path):
    return tmp_path / "prompts.txt"


@pytest.mark.parametrize(
    "content, line_number",
    [
        ("a red ball\n".encode("utf-16-le"), 1),
        ("a red ball\n".encode("utf-16-be"), 1),
        (b"a red ball\n\na blue box\0\n", 3),
    ],
)
def test_nul_is_rejected_with_line(prompt_path, content, line_number):
    prompt_path.write_bytes(content)
    with pytest.raises(InputError, match=f"line {line_number}: found a NUL .* UTF-16"):
        prompt_file.read_prompts(prompt_path)


@pytest.mark.parametrize("name", ["prompts.rtf", "prompts.yaml", "prompts.NDJSON"])
def test_structured_format_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("- a red ball")
    with pytest.raises(InputError, match="must be plain text"):
        prompt_file.read_prompts(tmp_path / name)


def test_prompt_length_limit_is_exact(prompt_path):
    prompt_path.write_text("x" * 100_000 + "\n")
    assert prompt_file.read_prompts(prompt_path) == ["x" * 100_000]
    prompt_path.write_text("a ball\n" + "x" * 100_001)
    with pytest.raises(InputError, match="line 2: a line may have at most 100,000 characters"):
        prompt_file.read_prompts(prompt_path)


@pytest.mark.parametrize("limit_name, limit", [("MAX_LINE_COUNT", 2), ("MAX_TOTAL_LENGTH", 11)])
def test_reading_stops_at_file_limit(prompt_path, monkeypatch, limit_name, limit):
    monkeypatch.setattr(prompt_file, limit_name, limit)
    prompt_path.write_text("a ball\n\na ball\na ball\n")
    with pytest.raises(InputError, match=f"line 3: a prompt file may have at most.* {limit} "):
        prompt_file.read_prompts(prompt_path)


@pytest.mark.parametrize("videos_per_prompt", [0, 500_001])
def test_video_count_limit_names_the_option(prompt_path, videos_per_prompt):
    prompt_path.write_text("a ball\na box\n")
    message = f"--num-videos-per-prompt {videos_per_prompt} and the 2 prompts .* most 1,000,000"
    with pytest.raises(InputError, match=message):
        prompt_file.plan_videos(prompt_path, 0, videos_per_prompt)


def test_every_planned_seed_is_in_range(prompt_path):
    prompt_path.write_text("a ball\na ball\n")
    assert prompt_file.plan_videos(prompt_path, 2**64 - 4, 2)[-1].seed == 2**64 - 1
    for seed in (-1, 2**64 - 3):
        with pytest.raises(InputError, match=f"--seed must be from 0 to {2**64 - 4} .* not {seed}"):
            prompt_file.plan_videos(prompt_path, seed, 2)


@pytest.mark.parametrize("seed", range(5))
def test_prompts_round_trip_through_concatenated_files(prompt_path, seed):
    rng = random.Random(seed)
    words = ["a", "café,", "猫", "#1", '"go"', "nan", "['x']", "👩\u200d🔬"]
    expected = [" ".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(50)]
    content = ""
    for prompt in expected:
        content += rng.choice(["", "\ufeff", " \t"])
        content += prompt.replace(" ", rng.choice([" ", "\xa0", "\u2028"]))
        content += rng.choice(["\n", "\r", "\r\n", " \n\n"])
    prompt_path.write_bytes(content.encode())
    assert prompt_file.read_prompts(prompt_path) == expected


def test_bom_crlf_and_blank_lines_do_not_change_plan(prompt_path):
    prompts = ["a red ball", "a blue square", "a red ball", "a cyan box"]
    prompt_path.write_text("\n".join(prompts))
    expected = prompt_file.plan_videos(prompt_path)
    prompt_path.write_bytes(("\ufeff" + " \r\n\r\n\t".join(prompts) + "\r\n").encode())
    assert prompt_file.plan_videos(prompt_path) == expected


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"\n \n", "has no prompts"),
        ("a.txt", "a ball".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"id,prompt\n1,a ball", "must be plain text"),
    ],
)
def test_plan_rejects_invalid_prompt_file(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prompt_file.plan_videos(tmp_path / name)


def test_file_names_are_unique_and_safe(prompt_path):
    rng = random.Random(0)
    fragments = ["../", "/", "-rf", ".", "猫" * 40, "A", "a", "$(x)", "\\", "*"]
    prompts = ["".join(rng.choices(fragments, k=rng.randint(1, 9))) for _ in range(300)]
    prompt_path.write_text("\n".join(prompts))
    names = [video.file_name for video in prompt_file.plan_videos(prompt_path)]
    assert len({name.lower() for name in names}) == 300  # unique on a case-insensitive filesystem
    for name in names:
        assert Path(name).name == name
        assert name[0].isalnum()
        assert len(name.encode()) < 100
