"""A caption table yields the correct captions, or an error that names the line and the cause."""

import csv
import io
import json
import os
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from optica.data.captions.discovery import MediaScanner
from optica.errors import DataError

MAX_RECORD_LENGTH = 2**24
FILE_NAMES = ["a.mp4", "b.mp4", "c.mp4", "d.mp4"]
RECORD = '{"file_name": "a.mp4", "text": "A dog"}'
TEXT_FRAGMENTS = ["dog", "猫", "🐶", "\u200d", " ", ", ", *",;|\t\n\"'\\/[]{}#"]


@pytest.fixture
def read_entries(tmp_path):
    """Write `files` beside four empty videos, and return the scanner's entries."""

    def write_and_scan(files, table=None):
        for name, content in (dict.fromkeys(FILE_NAMES, "") | files).items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            if isinstance(content, pa.Table):
                pq.write_table(content, path)
            elif isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.write_text(content, encoding="utf-8")
        return list(MediaScanner(tmp_path, caption_table=tmp_path / table if table else None))

    return write_and_scan


@pytest.fixture
def read_captions(read_entries):
    def write_and_read(files, table=None):
        entries = read_entries(files, table)
        return {entry.name: entry.captions for entry in entries if entry.captions}

    return write_and_read


def format_csv(rows, **options):
    output = io.StringIO()
    csv.writer(output, **options).writerows(rows)
    return output.getvalue()


def create_random_text(rng):
    return "A" + "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(0, 12))) + "z"


def normalize_whitespace(text):
    return " ".join(text.split())


LIST_PAIRS = {
    "videos.txt": "a.mp4\nb.mp4\n",
    "prompt.txt": "about a\nabout b\n",
    "videos2.txt": "b.mp4\na.mp4\n",
    "prompts2.txt": "more about b\nmore about a\n",
    "val_videos.txt": "c.mp4\nd.mp4\n",
    "Val_Prompt.TXT": "about c\nabout d\n",
}


@pytest.mark.parametrize(
    "table, expected",
    [
        (None, {"a.mp4": ["about a"], "b.mp4": ["about b"]}),
        ("videos2.txt", {"a.mp4": ["more about a"], "b.mp4": ["more about b"]}),
        ("val_videos.txt", {"c.mp4": ["about c"], "d.mp4": ["about d"]}),
    ],
)
def test_file_list_pairs_with_prompt_list_of_matching_name(read_captions, table, expected):
    assert read_captions(LIST_PAIRS, table) == expected


@pytest.mark.parametrize("table", ["videos3.txt", "best.txt"])
def test_file_list_without_matching_prompt_list_is_rejected(read_captions, table):
    with pytest.raises(DataError, match=f"{table} has no prompt list"):
        read_captions(LIST_PAIRS | {table: "b.mp4\na.mp4\n"}, table)


def test_two_prompt_lists_are_accepted_only_if_equal(read_captions):
    captions = read_captions(LIST_PAIRS | {"prompts.txt": LIST_PAIRS["prompt.txt"]})
    assert captions["a.mp4"] == ["about a"]
    with pytest.raises(DataError, match=r"prompt\.txt or prompts\.txt, which differ"):
        read_captions({"prompts.txt": "other\ntext\n"})


def test_dense_caption_is_read_with_short_caption(read_captions):
    table = "clip_id,file_path,short_caption,dense_caption\n7.2,a.mp4,A ferry,A white ferry docks"
    assert read_captions({"meta.csv": table}) == {"a.mp4": ["A ferry", "A white ferry docks"]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_unread_text_columns_are_named_once(read_captions, caplog, suffix):
    columns = {
        "file_name": ["a.mp4", "b.mp4"],
        "text": ["A dog", "A cat"],
        "caption": ["", "Cat"],
        "narration": ["The dog runs home", "The cat sits down"],
        "text_score": ["0.5", "1e-3"],
        "split": ["train", "val"],
    }
    table = pa.table(columns)
    content = {
        "csv": format_csv([columns, *zip(*columns.values(), strict=True)]),
        "jsonl": "\n".join(map(json.dumps, table.to_pylist())),
        "parquet": table,
    }[suffix]
    assert read_captions({f"metadata.{suffix}": content}) == {
        "a.mp4": ["A dog"],
        "b.mp4": ["A cat"],
    }
    [warning] = caplog.messages
    assert f"metadata.{suffix} has text columns" in warning
    assert "not read as captions: 'narration', 'caption'. " in warning


@pytest.mark.parametrize(
    "cell, expected",
    [
        ("['a dog' 'a brown dog']", ["a dog", "a brown dog"]),
        ("['a cat'\n \"a cat's toy\" None]", ["a cat", "a cat's toy"]),
        ("[np.str_('a dog'), np.str_('a cat')]", ["a dog", "a cat"]),
        (r'["a dog\/cat", "b"]', ["a dog/cat", "b"]),
        (r'["a dog \ud83d\udc36 runs", null]', ["a dog 🐶 runs"]),
        ("[nan, 'a dog']", ["a dog"]),
        ("('a dog', 'a cat')", ["a dog", "a cat"]),
        ('{"a dog","a cat"}', ["a dog", "a cat"]),
        ("""["['a' b]"]""", ["['a' b]"]),
        ('("Go, now")', ['("Go, now")']),
        ('["Title"] A dog runs', ['["Title"] A dog runs']),
        ("[trigger] A dog [slow]", ["[trigger] A dog [slow]"]),
        ('{"subject": "dog"}', ['{"subject": "dog"}']),
        ("#sunset", ["#sunset"]),
        ("None of the dogs run", ["None of the dogs run"]),
    ],
)
def test_cell_is_parsed_as_list_or_text(read_captions, cell, expected):
    table = format_csv([("file_name", "text"), ("a.mp4", cell)])
    assert read_captions({"metadata.csv": table}) == {"a.mp4": expected}


@pytest.mark.parametrize(
    "cell",
    [
        "['a dog's toy', 'b']",
        "['a', 'b' 'c']",
        "['a' 'b' ... 'y' 'z']",
        "['a dog', 'a ca",
        "['a dog', 'a cat'] at dusk",
        "[\u2018a dog\u2019, \u2018a cat\u2019]",
        r"['C:\dogs']",
    ],
)
def test_malformed_list_is_rejected(read_captions, cell):
    table = format_csv([("file_name", "text"), ("a.mp4", cell)])
    with pytest.raises(DataError, match=r"line 2: .* malformed list"):
        read_captions({"metadata.csv": table})


@pytest.mark.parametrize(
    "placeholder", ["nan", "NULL", "None", "#DIV/0!", "NA", "#ERROR!", "#N/A", "\\N", "<NA>"]
)
def test_placeholder_is_reported_with_its_line(read_entries, caplog, placeholder):
    files = {
        "metadata.csv": f"file_name,text\na.mp4,{placeholder}\nb.mp4,{placeholder}\n",
        "b.txt": "A cat",
        "c.txt": placeholder,
    }
    entries = read_entries(files)
    assert [entry.captions for entry in entries] == [[], ["A cat"], [], []]
    cause = f"{placeholder!r} is a missing-value placeholder"
    assert f"line 2: {cause}" in entries[0].missing_caption_reason
    assert f"c.txt: {cause}" in entries[2].missing_caption_reason
    assert caplog.messages == [f"{entries[0].missing_caption_reason}. Placeholders skipped: 3"]


def test_json_nan_is_missing_caption(read_captions):
    table = RECORD + '\n{"file_name": "b.mp4", "text": NaN}'
    assert read_captions({"metadata.jsonl": table}) == {"a.mp4": ["A dog"]}


def test_space_after_closing_quote_is_ignored(read_captions):
    table = 'video,prompt\na.mp4,"zq7 style" \n"b.mp4" ,"zq7 style, at dusk"\n'
    expected = {"a.mp4": ["zq7 style"], "b.mp4": ["zq7 style, at dusk"]}
    assert read_captions({"metadata.csv": table}) == expected


@pytest.mark.parametrize(
    "table",
    [
        "file_name,text,notes\na.mp4,A dog\nb.mp4,A cat,ok",
        'file_name,text,notes\na.mp4,"A dog", then jumps\nb.mp4,A cat,',
        "file_name, text, notes\na.mp4, A dog, first take\nb.mp4, A cat, ok",
        "file_name,text,score\na.mp4, A dog, 5.1\nb.mp4, A cat ,4",
        "text,file_name\nA dog, a.mp4\nA cat,b.mp4",
        "file_name,score,text\na.mp4,5.1, A dog\nb.mp4,4,A cat",
        '"size, px",file_name,text\n1,a.mp4,A dog\n2,b.mp4,A cat',
        '"motion\nscore",file_name,text\n1,a.mp4,A dog\n2,b.mp4,A cat',
        '"My" clips\n"2024\nfile_name,text\na.mp4,A dog\nb.mp4,A cat',
        "file_name,text\na.mp4,A dog\n\ufefffile_name,text\nb.mp4,A cat",
        'file_name,text,notes\na,"A\ndog","Sunny.\nThen, rain"\nb,A cat,',
        'file_name,text,thumbnail\na.mp4,"A\ndog",a.jpg\nb.mp4,A cat,b.jpg',
    ],
)
def test_unambiguous_csv_is_read(read_captions, table):
    assert read_captions({"metadata.csv": table}) == {"a.mp4": ["A dog"], "b.mp4": ["A cat"]}


@pytest.mark.parametrize(
    "table, line_number, cause",
    [
        ('file_name,text\na.mp4,"A dog\nb.mp4,A cat\nc.mp4,A TV of 55"\n', 2, "may be a row"),
        ('file_name\ttext\na.mp4\t"A dog\nb.mp4\tA sign says go"\n', 2, "may be a row"),
        ('text,file_name\n"A dog,a.mp4\nA TV of 55",b.mp4\n', 2, "may be a row"),
        ('video,text\na,"A dog\nb,A TV of 55"\n', 2, "may be a row"),
        ('file_name,text,notes\na.mp4,A dog,"old\nb.mp4,A TV,55"\n', 2, "may be a row"),
        ('file_name,text\na.mp4,"A dog\nb.mp4,A cat\n', 2, "is not closed"),
        ('file_name,text\na.mp4,"Go" says the sign\n', 2, "follows the closing quote"),
        ("file_name,text,notes\na.mp4,A dog, then a cat\nb.mp4,A cat,ok", 2, "may be two cells"),
        ("file_name;text;notes\na.mp4;A dog; a cat", 2, "may be two cells"),
        ("file_name,text,year\na.mp4,A crowd in Paris, 1998", 2, "may be two cells"),
        ("file_name,title,text,notes\na.mp4,Dogs, part 2,A dog", 2, "may be two cells"),
        ("file_name,text,\nb.mp4,A cat,\na.mp4,dog,running", 3, "may be two cells"),
        ("file_name, text, notes\na.mp4, A dog, running\nb.mp4, A cat", 2, "may be two cells"),
        ('file_name,text,notes\na.mp4,"A TV of 55", on a wall"', 2, "may be two cells"),
        ("file_name,text,notes\na.mp4,['a','b']", 2, "malformed list"),
        ("file_name,text,Text\na.mp4,A dog,A cat", 1, "2 columns are named 'text'"),
        ("file_name,text,notes\nfile_name,notes,text\na.mp4,ok,A dog", 2, "second header"),
        ("file_name,text\na.mp4,A dog\n/old/cats/a.mp4,A cat", 3, "both match a.mp4"),
    ],
)
def test_ambiguous_csv_is_rejected_with_line(read_captions, table, line_number, cause):
    with pytest.raises(DataError, match=f"line {line_number}: .*{re.escape(cause)}"):
        read_captions({"metadata.csv": table})


def test_path_matching_two_directories_is_rejected(read_captions):
    files = {"old/best.csv": "file_name,text\na.mp4,A dog", "old/a.mp4": ""}
    with pytest.raises(DataError, match=r"line 2: a\.mp4 may be any of old/a\.mp4, a\.mp4"):
        read_captions(files, "old/best.csv")


def test_sidecars_differing_in_suffix_case_are_reported(read_entries):
    entry = read_entries({"a.txt": "A dog", "a.TXT": "A cat"})[0]
    assert entry.captions == []
    assert entry.missing_caption_reason == "its sidecar may be any of a.TXT, a.txt"


@pytest.mark.parametrize("table", [None, "dataset.json"])
def test_json_record_array_is_read(read_captions, table):
    records = [
        {"caption": "a kite over a field", "media_path": "clips/one.mp4"},
        {"caption": "a tram in the rain", "media_path": "clips/two.mp4"},
    ]
    files = {
        "dataset.json": json.dumps(records, indent=1),
        "clips/one.mp4": "",
        "clips/two.mp4": "",
        "info.json": '{"a.mp4": "not a caption"}',
        "scores.json": "[1, 2",
    }
    expected = {record["media_path"]: [record["caption"]] for record in records}
    assert read_captions(files, table) == expected


def test_invalid_dataset_json_is_named_in_warning(read_captions, caplog):
    assert read_captions({"dataset.json": f"// clips\n[{RECORD}]", "a.txt": "A cat"}) == {
        "a.mp4": ["A cat"]
    }
    [warning] = caplog.messages
    assert re.match(r"dataset\.json is not read .* line 1: invalid JSON", warning)


def test_no_break_space_in_path_matches_space(read_captions):
    files = {"metadata.csv": "file_name,text\nmy\xa0clip.mp4,A dog", "my clip.mp4": ""}
    assert read_captions(files) == {"my clip.mp4": ["A dog"]}


def test_csv_takes_precedence_over_json_record_array(read_captions):
    files = {"dataset.json": f"[{RECORD}]", "train.csv": "path,text\na.mp4,A cat"}
    assert read_captions(files) == {"a.mp4": ["A cat"]}


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", f'[\n{RECORD},\n{{"path": "b.mp4", "txt": "x"}}]', "line 3: .*'path', 'txt'"),
        ("a.json", f"[\n{RECORD}\n{RECORD}]", "line 3: invalid JSON .expected ','"),
        ("a.json", f"[\n{RECORD},\n]", "line 3: invalid JSON"),
        ("a.json", f"[\n{RECORD}", "line 2: invalid JSON .* the end of the file"),
        ("a.json", f"{RECORD}\n{RECORD}", "line 2: .* needs the suffix .jsonl"),
        ("a.json", '{\n"a.mp4": "A dog",\n"b.mp4": 3}', "line 3: a caption must be text"),
        ("a.jsonl", '{"path": "a.mp4", "text": "a", "text": "b"}', "line 1: 2 columns are named"),
        ("a.jsonl", r'{"path": "a.mp4", "text": "\ud83d"}', "line 1: .* unpaired surrogate"),
    ],
)
def test_invalid_json_is_rejected_with_line(read_captions, name, content, message):
    with pytest.raises(DataError, match=message):
        read_captions({name: content}, name)


@pytest.mark.parametrize(
    "name, content, line_number",
    [
        ("metadata.csv", "file_name,text\na.mp4,A dog\n".encode("utf-16-le"), 1),
        ("metadata.csv", "file_name,text\na.mp4\0,A dog\n", 2),
        ("metadata.jsonl", f"{RECORD}\n\n\0\0", 3),
        ("metadata.jsonl", r'{"file_name": "a.mp4\u0000", "text": "A dog"}', 1),
        ("captions.json", '{"a.mp4": "A dog"}'.encode("utf-16-be"), 1),
        ("videos.txt", "a.mp4".encode("utf-16-le"), 1),
    ],
)
def test_nul_in_table_is_rejected(read_captions, name, content, line_number):
    with pytest.raises(DataError, match=f"{name}, line {line_number}: found a NUL"):
        read_captions({name: content, "prompt.txt": "A dog"})


def test_nul_in_sidecar_excludes_its_video(read_entries):
    entry = read_entries({"a.txt": "A dog".encode("utf-16-le")})[0]
    assert entry.captions == []
    assert entry.missing_caption_reason.startswith("a.txt: found a NUL")


def test_non_regular_sidecar_is_not_opened(read_entries, tmp_path):
    (tmp_path / "a.txt").symlink_to(os.devnull)
    assert read_entries({})[0].missing_caption_reason == "a.txt is not a regular file"


@pytest.mark.parametrize(
    "name, template, fragment, count, message",
    [
        ("a.csv", "path,text\na.mp4,%s", "x", MAX_RECORD_LENGTH, "line may have at most 16,777"),
        ("a.csv", 'path,text\na.mp4,"%s', "x" * 1023 + "\n", 2**14, "row may have at most 16,777"),
        ("a.csv", 'path,text\na.mp4,"%s"', "x\n", 20_000, "and 20,000 lines"),
        ("a.csv", "path,text\na.mp4,%s", "x", 100_001, "caption may have at most 100,000"),
        ("a.csv", "path,text\n%s,A dog", "x", 4097, "file name may have at most 4,096"),
        ("a.csv", "path,text\na.mp4,A dog%s", ",", 16_383, "at most 16,384 columns"),
        ("a.csv", "path,text\na.mp4,[%s]", "'a' ", 10_001, "at most 10,000 captions"),
        ("a.json", '{\n"a.mp4": [%s"a"]}', '"a",', 10_000, "at most 10,000 captions"),
        ("a.json", '[\n{"x": "%s"}]', "x", MAX_RECORD_LENGTH, "record may have at most 16,777"),
        ("a.json", '[\n{"x": "%s"}]', "xx", MAX_RECORD_LENGTH, "record may have at most 16,777"),
        ("a.jsonl", '\n{"x": %s', "[", 10**6, "at most 100 levels"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_limit_is_enforced(read_captions, name, template, fragment, count, message):
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        read_captions({name: template % (fragment * count)}, name)


def test_json_nesting_limit_is_exact(read_captions):
    def create_table(depth):
        nested = "[" * (depth - 1) + "]" * (depth - 1)
        return {"metadata.jsonl": f'{RECORD[:-1]}, "extra": {nested}}}'}

    assert read_captions(create_table(100)) == {"a.mp4": ["A dog"]}
    with pytest.raises(DataError, match=r"line 1: .* at most 100 levels"):
        read_captions(create_table(101))


def test_table_size_limit_is_enforced(read_captions, monkeypatch):
    monkeypatch.setattr("optica.data.captions.table_readers.MAX_TABLE_BYTES", len(RECORD) - 1)
    with pytest.raises(DataError, match=f"has {len(RECORD)} bytes, and the limit is"):
        read_captions({"metadata.jsonl": RECORD})


def test_parquet_row_limit_is_enforced(read_captions, monkeypatch):
    monkeypatch.setattr("optica.data.captions.parquet_table.MAX_ROW_COUNT", 3)
    with pytest.raises(DataError, match="has 4 rows, and the limit is 3"):
        read_captions({"metadata.parquet": pa.table({"path": FILE_NAMES, "text": FILE_NAMES})})


@pytest.mark.parametrize("seed", range(10))
def test_json_round_trip_across_buffer_boundaries(read_captions, monkeypatch, seed):
    monkeypatch.setattr("optica.data.captions.json_table.MAX_RECORD_LENGTH", 256)
    rng = random.Random(seed)
    texts = {f"{index}.mp4": create_random_text(rng) for index in range(100)}
    records = [{"path": name, "text": text} for name, text in texts.items()]
    indent = rng.choice([None, 1, "\t"])
    expected = {name: [normalize_whitespace(text)] for name, text in texts.items()}
    for content in (texts, records):
        assert read_captions({"a.json": json.dumps(content, indent=indent)}, "a.json") == expected
    with pytest.raises(DataError, match="line 101: a record must be a JSON object"):
        read_captions({"a.jsonl": "\n".join(map(json.dumps, [*records, 3]))}, "a.jsonl")


@pytest.mark.parametrize("seed", range(10))
def test_csv_round_trip_with_random_dialect_and_list_notation(read_captions, seed):
    rng = random.Random(seed)
    rows = [("file_name", "text", "notes")]
    expected = {}
    for index in range(100):
        texts = [create_random_text(rng) for _ in range(rng.randint(1, 4))]
        notations = [str(texts), str(tuple(texts)), json.dumps(texts), str(np.array(texts))]
        if len(texts) == 1:
            notations = texts
        rows.append((f"{index}.mp4", rng.choice(notations), create_random_text(rng)))
        expected[f"{index}.mp4"] = [normalize_whitespace(text) for text in texts]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    table = format_csv(rows, delimiter=rng.choice(",;\t|"), quoting=quoting)
    assert read_captions({"metadata.csv": table}) == expected


@pytest.mark.parametrize("seed", range(5))
def test_unquoted_prose_is_read_exactly_or_rejected(read_captions, seed):
    rng = random.Random(seed)
    fragments = ["A dog", "A dog, running", 'A TV of 55"', '"Go', '"Go" now', "Paris, 1998"]
    read_count = 0
    for _ in range(100):
        texts = {name: rng.choice(fragments) for name in FILE_NAMES[:3]}
        lines = [f"{name},{text}{rng.choice(['', ',', ',ok'])}" for name, text in texts.items()]
        try:
            actual = read_captions({"metadata.csv": "\n".join(["file_name,text,notes", *lines])})
        except DataError as error:
            assert re.search(r"line [234]: ", str(error))
        else:
            assert actual == {name: [text] for name, text in texts.items()}
            read_count += 1
    assert read_count > 0
