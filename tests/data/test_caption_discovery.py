"""Discovery of media files and their captions in the common dataset layouts."""

import csv
import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from optica.data.captions.discovery import MediaScanner

NAMES = ["a.mp4", "sub/b.MP4"]
TEXTS = ["A café, at night", "two"]
EXPECTED = {name: [text] for name, text in zip(NAMES, TEXTS, strict=True)}


@pytest.fixture
def video_directory(tmp_path):
    return write_files(tmp_path / "videos", dict.fromkeys([*NAMES, "._a.mp4", "notes.md"], ""))


def write_files(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def read_captions(directory, table=None):
    captions_by_name = {}
    for entry in MediaScanner(directory, table):
        captions_by_name.setdefault(entry.name, []).extend(entry.captions)
    return captions_by_name


def format_jsonl(**columns):
    rows = zip(*columns.values(), strict=True)
    return "\n\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows)


@pytest.mark.parametrize(
    "table",
    [
        'file_name,text\na.mp4,"A café, at night"\nsub/b.MP4,two',
        "\ufefffile_name;text\r\na.mp4;A café, at night\r\n;\r\nsub\\b.MP4;two\r\n",
        "My clips\n\nCaption\tscore\tFile Name\nA café, at night\t1\t./a.mp4\ntwo\t\tsub/b.MP4\n",
        '"file_name", "text",\n"a.mp4", "A cafe\u0301,\n at night ",\n\n"sub/b.MP4", "two",\n',
        "PATH|TEXT\nC:\\My clips\\A.mp4|A café, at night\nSUB\\b.mp4|two\n",
        "path|text\nvideos/a.mp4|A café, at night\nvideos/sub/b.MP4|two\n",
        "path|text\na.mp4|['A café, at night']\nsub/b.MP4|[\"two\"]\n",
    ],
)
def test_csv_dialect_is_detected(video_directory, table):
    assert read_captions(write_files(video_directory, {"Metadata.CSV": table})) == EXPECTED


LAYOUTS = {
    "sidecars": {"a.TXT": "\ufeffA café,\nat night\n", "sub/b.txt": "two"},
    "jsonl": {"metadata.jsonl": format_jsonl(file_name=NAMES, text=TEXTS)},
    "parquet": {"metadata.parquet": {"file_name": NAMES, "text": TEXTS}},
    "one table per directory": {
        "metadata.jsonl": format_jsonl(file_name=NAMES[:1], text=TEXTS[:1]),
        "sub/metadata.csv": "file_name,text\nb.MP4,two",
    },
    "Open-Sora": {"all.parquet": {"path": [f"/mnt/x/{name}" for name in NAMES], "text": TEXTS}},
    "finetrainers": {"videos.txt": "\r\n".join(NAMES), "prompt.txt": "\n".join(TEXTS) + "\n\n"},
    "diffusion-pipe": {"captions.json": json.dumps(EXPECTED)},
    "precedence": {
        "metadata.csv": "file_name,text\na.mp4,\nsub/b.MP4,two",
        "captions.json": json.dumps(EXPECTED | {"sub/b.MP4": "older"}),
        "a.txt": "oldest",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dataset_layout_is_read(video_directory, layout):
    assert read_captions(write_files(video_directory, LAYOUTS[layout])) == EXPECTED


def test_openvid_bare_file_names_match_subdirectories(tmp_path):
    files = {
        "OpenVid-1M.csv": "video,caption,aesthetic score\na.mp4,one,5\nb.mp4,two,4\nc.mp4,three,5",
        "costs.csv": "month,dollars\n1,2",
        "part1/a.mp4": "",
        "part2/b.mp4": "",
    }
    expected = {"part1/a.mp4": ["one"], "part2/b.mp4": ["two"], "c.mp4": ["three"]}
    assert read_captions(write_files(tmp_path, files)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,text,Long Caption,caption_short,medium\na.mp4,b,c,a,ink"},
        {"metadata.csv": "video,short,medium,long,caption\na.mp4,a,b,c,d"},
        {"metadata.csv": "file_name,text,long\na.mp4,a,5.1\na.mp4,b,5.1\n./a.mp4,c,5.1"},
        {"metadata.jsonl": format_jsonl(video=["a.mp4"], caption=[["a", "b", None, " ", "c"]])},
        {"metadata.parquet": {"video": ["a.mp4"], "captions": [["a", "b", "c"]]}},
        {"captions.json": '{"a.mp4": ["a", "b"], "a.mp4": "c"}'},
        {"a.short.txt": "a", "a.txt": "b", "a.long.txt": "c"},
    ],
)
def test_multiple_captions_per_video_are_read(video_directory, files):
    assert sorted(read_captions(write_files(video_directory, files))["a.mp4"]) == ["a", "b", "c"]


def test_explicit_table_overrides_discovered_table(video_directory, tmp_path):
    write_files(video_directory, {"metadata.csv": "file_name,text\na.mp4,older"})
    write_files(tmp_path, {"tables/mine.jsonl": format_jsonl(path=NAMES, prompt=TEXTS)})
    assert read_captions(video_directory, tmp_path / "tables/mine.jsonl") == EXPECTED


def test_missing_video_is_not_matched_to_another_file(video_directory):
    write_files(
        video_directory, {"metadata.csv": "file_name,text\na.mp4,\nb.MP4,one\nold/a.mp4,two"}
    )
    assert read_captions(video_directory) == {
        "a.mp4": [],
        "sub/b.MP4": [],
        "b.MP4": ["one"],
        "old/a.mp4": ["two"],
    }


def test_subdirectory_table_applies_only_to_its_subtree(tmp_path):
    files = {f"{split}/metadata.csv": f"file_name,text\n0.mp4,{split}" for split in ("a", "b", "c")}
    write_files(tmp_path, files | {"b/0.MP4": "", "c/0.MP4": "", "0.mp4": "", "0.txt": "sidecar"})
    assert read_captions(tmp_path) == {
        "a/0.mp4": ["a"],
        "b/0.MP4": ["b"],
        "c/0.MP4": ["c"],
        "0.mp4": ["sidecar"],
    }


def test_explicit_table_excludes_unlisted_files(video_directory):
    write_files(
        video_directory, {"best.csv": "video,text\na,one", "a.txt": "older", "sub/b.txt": "two"}
    )
    assert read_captions(video_directory, video_directory / "best.csv") == {
        "a.mp4": ["one"],
        "sub/b.MP4": [],
    }


@pytest.mark.parametrize(
    "files",
    [
        {"videos.txt": "a.mp4\nsub/b.MP4", "prompt.txt": "\ntwo"},
        {"metadata.csv": "video,video_path,text\n1,a.mp4,#N/A\n2,sub/b.MP4,two"},
    ],
)
def test_blank_caption_is_accepted(video_directory, files):
    assert read_captions(write_files(video_directory, files)) == {"a.mp4": [], "sub/b.MP4": ["two"]}


def test_sidecar_matches_file_stem_with_any_suffix(tmp_path):
    files = {
        "a.mp4": "",
        "a.txt": "a",
        "a.long.mp4": "",
        "a.long.txt": "b",
        "c.qt": "",
        "c.txt": "c",
    }
    write_files(tmp_path, files | {"a.bin": ""})
    assert read_captions(tmp_path) == {"a.mp4": ["a"], "a.long.mp4": ["b"], "c.qt": ["c"]}


def test_invalid_sidecar_and_thumbnail_are_excluded_individually(video_directory):
    write_files(
        video_directory, {"a.txt": "café".encode("cp1252"), "sub/b.txt": "two", "sub/b.jpg": ""}
    )
    write_files(video_directory, {"c.mp4": "", "c.txt": "word " * 30_000})
    reasons = {entry.name: entry.missing_caption_reason for entry in MediaScanner(video_directory)}
    assert reasons["sub/b.MP4"] is None
    assert "thumbnail" in reasons["sub/b.jpg"]
    assert "not UTF-8" in reasons["a.mp4"]
    assert "at most 100,000 characters" in reasons["c.mp4"]


def test_symlinked_directories_are_scanned_once(video_directory, tmp_path):
    (video_directory / "more").symlink_to(write_files(tmp_path / "disk", {"c.mp4": ""}))
    (video_directory / "sub" / "loop").symlink_to(video_directory)
    os.mkfifo(video_directory / "pipe.csv")
    assert sorted(read_captions(video_directory)) == ["a.mp4", "more/c.mp4", "sub/b.MP4"]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"metadata.csv": "name,words\na.mp4,one\n"}, "needs a header"),
        ({"metadata.csv": "file_name,text\na.mp4,one, two\n"}, "line 2: more cells"),
        ({"metadata.csv": 'file_name,text\na.mp4,"one\nsub/b.MP4,two\n'}, "double quotes"),
        ({"metadata.csv": "file_name,text\n,one\n"}, "line 2: the file name is missing"),
        ({"metadata.csv": "file_name,text\na.mp4,café\n".encode("cp1252")}, "not UTF-8"),
        ({"metadata.csv": "path,text\n/x/a.mp4,one\n/y/a.mp4,two"}, "line 3: .* both match a.mp4"),
        ({"metadata.csv": "video,text\nb.MP4,one", "other/b.MP4": ""}, "may be any of"),
        ({"metadata.jsonl": '{"file_name": "a.mp4", "text": 3}'}, "line 1: a caption must be"),
        ({"metadata.jsonl": '\n{"file_name": "a.mp4"'}, "line 2: invalid JSON"),
        ({"captions.json": '["a.mp4"]'}, "must be a JSON object"),
        ({"METADATA.PARQUET": "text"}, "cannot be read as Parquet"),
        ({"videos.txt": "a.mp4\nsub/b.MP4", "prompts.txt": "one"}, "has 2 lines and prompts"),
        (
            dict.fromkeys(["test.csv", "train.csv"], "path,text\na.mp4,one"),
            "select one with --captions",
        ),
    ],
)
def test_invalid_table_is_rejected(video_directory, files, message):
    with pytest.raises(ValueError, match=message):
        read_captions(write_files(video_directory, files))


@pytest.mark.parametrize("seed", range(20))
def test_random_captions_round_trip_through_csv_writer(video_directory, seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices("ab ,;|\t\n\"'=[]猫", k=12)) + "." for _ in NAMES]
    with (video_directory / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=rng.choice(",;\t|"))
        writer.writerows([("file_name", "text"), *zip(NAMES, texts, strict=True)])
    assert list(read_captions(video_directory).values()) == [
        [" ".join(text.split())] for text in texts
    ]
