"""Planning of VBench's suite, and aggregation of its results."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from optica.errors import DataError
from optica.evaluation.vbench import (
    DIMENSION_RANGES,
    QUALITY_RANGES,
    SEMANTIC_RANGES,
    plan_suite,
    read_results,
)

GENERATE_COMMAND = "vbench generate suite.json --output out --frames 2 --steps 1"
TWO_PROMPTS = [("a red ball", "color"), ("a blue box", "color")]


def write_suite(directory, entries):
    """Write directory/suite.json from pairs of a prompt and its dimension, and return its path."""
    path = directory / "suite.json"
    content = [{"prompt_en": prompt, "dimension": [dimension]} for prompt, dimension in entries]
    path.write_text(json.dumps(content))
    return path


def write_results(path, scores):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({name: [score, []] for name, score in scores.items()}))


def write_flicker_result(path, score, video_directory):
    videos = [{"video_path": f"{video_directory}/a wall-0.mp4", "video_results": score}]
    path.write_text(json.dumps({"temporal_flickering": [score, videos]}))


def format_video_names(prompt, video_count):
    return [f"{prompt}-{index}.mp4" for index in range(video_count)]


def list_generated_names():
    return {path.name for path in Path("out/videos").iterdir()}


def test_plan_names_videos_by_short_prompt_and_uses_extended_prompt(tmp_path):
    prompts = ["a cat, Ukiyo-e", "a dog", "a cat, Ukiyo-e"]
    suite_path = write_suite(tmp_path, [(prompt, "color") for prompt in prompts])
    extended_path = tmp_path / "extended.txt"
    extended_path.write_bytes(b"\xef\xbb\xbfcat one\r\ndog\r\ncat two\r\n")
    videos = plan_suite(suite_path, extended_path, seed=7).standard_videos
    expected_names = format_video_names("a cat, Ukiyo-e", 5) + format_video_names("a dog", 5)
    assert [video.file_name for video in videos] == [f"videos/{name}" for name in expected_names]
    assert [video.text for video in videos] == ["cat one"] * 5 + ["dog"] * 5
    assert [video.seed for video in videos] == list(range(7, 17))


def test_extended_prompt_count_mismatch_is_rejected(tmp_path):
    suite_path = write_suite(tmp_path, [*TWO_PROMPTS, TWO_PROMPTS[0]])
    extended_path = tmp_path / "extended.txt"
    extended_path.write_text("one\n")
    with pytest.raises(DataError, match=r"has 1 prompts, and .* has 3"):
        plan_suite(suite_path, extended_path, seed=0)


@pytest.mark.parametrize("prompt", ["../up", "a\\b", ".hidden", "", "a\nb", "é" * 130])
def test_prompt_that_is_invalid_file_name_is_rejected(prompt, tmp_path):
    with pytest.raises(DataError, match="cannot be a file name"):
        plan_suite(write_suite(tmp_path, [(prompt, "color")]), None, seed=0)


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "not valid JSON"),
        ("a cat\n", "not valid JSON"),
        ("{}", "JSON list of entries"),
        ("[1]", "JSON list of entries"),
        ('[{"prompt_en": 1}]', "JSON list of entries"),
        ('{"a": 1}', "JSON list of entries"),
        pytest.param("[" * 2**23, "not valid JSON", id="deep nesting"),
        pytest.param(" " * (2**24 + 1), "limit for a suite is 16,777,216", id="too large"),
    ],
)
def test_invalid_suite_file_is_rejected(content, message, tmp_path):
    path = tmp_path / "suite.json"
    path.write_text(content)
    with pytest.raises(DataError, match=message):
        plan_suite(path, None, seed=0)


def test_suite_above_video_limit_is_rejected(tmp_path):
    path = write_suite(tmp_path, [(str(index), "temporal_flickering") for index in range(40_001)])
    with pytest.raises(DataError, match="1,000,025 videos, and the limit is 1,000,000"):
        plan_suite(path, None, seed=0)


def test_second_run_generates_only_missing_videos(run_cli):
    write_suite(Path(), TWO_PROMPTS)
    command = f"{GENERATE_COMMAND} --batch-size 5"
    assert "Wrote 10 videos" in run_cli(command).stdout
    for path in Path("out/videos").glob("a red ball-*.mp4"):
        path.unlink()
    assert "Wrote 5 videos" in run_cli(command).stdout
    expected_names = format_video_names("a red ball", 5) + format_video_names("a blue box", 5)
    assert list_generated_names() == set(expected_names)

    Path("extended.txt").write_text("a red ball on white\na blue box on black\n")
    for flag in ("--seed 1", "--lengthened extended.txt"):  # other videos with the same names
        result = run_cli(f"{command} {flag}")
        assert result.exit_code == 1
        assert "prompts_and_seeds" in result.stderr


def test_flicker_prompt_extends_5_existing_videos_to_25(run_cli):
    command = f"{GENERATE_COMMAND} --batch-size 10"
    # Release 0.5.0 ignored the dimensions, so it wrote the same directory for both suites.
    write_suite(Path(), TWO_PROMPTS)
    assert "Wrote 10 videos" in run_cli(command).stdout
    settings = json.loads(Path("out/settings.json").read_text())
    assert settings["prompts_and_seeds"] == "0afbc85a7730e585b9d0"
    write_suite(Path(), [("a red ball", "temporal_flickering"), ("a blue box", "color")])
    assert "Wrote 20 videos" in run_cli(command).stdout
    expected_names = format_video_names("a red ball", 25) + format_video_names("a blue box", 5)
    assert list_generated_names() == set(expected_names)


@pytest.mark.parametrize("seed", range(5))
def test_planned_videos_have_unique_names_and_seeds(seed, tmp_path):
    rng = random.Random(seed)
    dimensions = ["temporal_flickering", "color", "scene"]
    entries = [(rng.choice("abcdefgh"), rng.choice(dimensions)) for _ in range(12)]
    plan = plan_suite(write_suite(tmp_path, entries), None, seed)
    videos = plan.standard_videos + plan.extra_flicker_videos
    expected_names = {
        f"videos/{name}"
        for prompt, dimension in entries
        for name in format_video_names(prompt, 25 if dimension == "temporal_flickering" else 5)
    }
    assert sorted(video.file_name for video in videos) == sorted(expected_names)
    assert len({video.seed for video in videos}) == len(videos)


def test_file_name_limit_counts_two_digit_flicker_index(tmp_path):
    prompt = "a" * (255 - len("-4.mp4"))
    plan_suite(write_suite(tmp_path, [(prompt, "color")]), None, seed=0)
    with pytest.raises(DataError, match="cannot be a file name"):
        plan_suite(write_suite(tmp_path, [(prompt, "temporal_flickering")]), None, seed=0)


def test_flicker_score_requires_static_filter(tmp_path, caplog):
    other_scores = {name: 0.5 for name in DIMENSION_RANGES if name != "temporal_flickering"}
    write_results(tmp_path / "0_eval_results.json", other_scores)
    write_flicker_result(tmp_path / "1_eval_results.json", 0.75, "suite/videos")
    with pytest.raises(DataError, match=r"1_eval_results\.json .*vbench static_filter"):
        read_results(tmp_path)
    write_flicker_result(tmp_path / "2_eval_results.json", 0.875, "filter/filtered_videos")
    assert read_results(tmp_path)["dimensions"]["temporal_flickering"] == 87.5
    assert not caplog.records
    write_flicker_result(tmp_path / "2_eval_results.json", 0.875, "another_model")
    assert read_results(tmp_path)["dimensions"]["temporal_flickering"] == 87.5
    assert "may not have passed the static filter" in caplog.text


def test_scores_use_leaderboard_normalization_and_weights(run_cli):
    max_quality = {name: high for name, (_, high) in QUALITY_RANGES.items()}
    min_semantic = {name: low for name, (low, _) in SEMANTIC_RANGES.items()}
    write_results(Path("model/0_eval_results.json"), max_quality | {"dynamic_degree": 0})
    write_results(Path("model/1_eval_results.json"), min_semantic | {"scene": 0.4111})
    scores = read_results(Path("model"))
    quality = 100 * 6 / 6.5
    semantic = 100 * 0.5 / 9
    assert scores["quality"] == pytest.approx(quality)
    assert scores["semantic"] == pytest.approx(semantic)
    assert scores["total"] == pytest.approx(0.8 * quality + 0.2 * semantic)
    assert "74.96" in run_cli("vbench score model").stdout


@pytest.mark.slow
def test_score_command_works_without_opencv(tmp_path):
    write_results(tmp_path / "0_eval_results.json", dict.fromkeys(DIMENSION_RANGES, 0.5))
    script = "import sys; sys.modules['cv2'] = None; from optica.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", script, "vbench", "score", tmp_path], check=True)


@pytest.mark.parametrize(
    "extra_scores, message",
    [
        ({}, "lacks scene"),
        ({"scene": 0.5, "color": 0.6}, "differ on color"),
        ({"scene": 50}, "score from 0 to 1"),
        ({"scene": float("nan")}, "score from 0 to 1"),
        ({"scenery": 0.5}, "scenery is not one of"),
    ],
)
def test_incomplete_or_invalid_results_are_rejected(extra_scores, message, tmp_path):
    scores = {name: 0.5 for name in DIMENSION_RANGES if name != "scene"}
    write_results(tmp_path / "0_eval_results.json", scores)
    write_results(tmp_path / "1_eval_results.json", extra_scores)
    with pytest.raises(DataError, match=message):
        read_results(tmp_path)
