"""The dataset report's page and CSV file."""

import shutil

import pytest

from optica.preparation.clip_status import ClipStatus
from optica.preparation.pipeline import PreparationOptions, prepare_dataset
from optica.preparation.report import _STATUS_DESCRIPTIONS
from tests.utils.html_pages import ParsedPage, assert_fits_phone, open_on_phone
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    read_verdicts,
    save_video,
)


def test_report_escapes_file_names_and_captions(tmp_path):
    name = '=1+1<img src=x onerror="alert(1)">.mp4'
    caption = "<script>alert(2)</script>"
    root = tmp_path / "<u>root"
    save_video(root / "videos" / name, make_panning_frames(0, 12), caption=caption)
    make_prepared_dataset(root)
    page = ParsedPage(root / "data" / "report.html")
    assert name in page.texts
    assert caption in page.texts
    assert str(root / "data") in page.texts
    assert not {"script", "u"} & set(page.tags)
    assert page.tags.count("img") == 1
    assert sum(url.startswith("data:image/jpeg") for url in page.urls) == 1
    assert read_verdicts(root) == {f"'{name}": "kept"}


@pytest.mark.parametrize("dry_run, stem", [(False, "report"), (True, "dry-run")])
def test_page_names_dataset_and_links_csv(dry_run, stem, video_directory, tmp_path):
    directory = tmp_path / "my dataset"
    options = PreparationOptions(dry_run=dry_run)
    prepare_dataset(video_directory, directory, make_tiny_recipe(), options)
    page = ParsedPage(directory / f"{stem}.html")
    assert "Dataset report: my dataset" in page.texts
    assert str(video_directory) in page.texts
    assert "6 of 6 files are used" in page.text
    assert [url for url in page.urls if not url.startswith(("data:", "#"))] == [f"{stem}.csv"]
    assert (directory / f"{stem}.csv").is_file()


def test_page_states_sample_size_of_large_status(tmp_path):
    path = save_video(tmp_path / "videos" / "captioned.mp4", make_panning_frames(0, 12))
    for index in range(25):
        shutil.copy(path, path.with_name(f"{index}.mp4"))
    make_prepared_dataset(tmp_path)
    page = ParsedPage(tmp_path / "data" / "report.html")
    assert f"{_STATUS_DESCRIPTIONS[ClipStatus.NO_CAPTION]} Showing 24 of 25 files." in page.text
    assert page.tags.count("figure") == 1 + 24


def test_every_status_has_description():
    assert set(_STATUS_DESCRIPTIONS) == set(ClipStatus)


@pytest.mark.slow
def test_page_fits_phone(tmp_path):
    frames = make_panning_frames(0, 120, size=(64, 256))  # its tile has 3 wide thumbnails
    save_video(tmp_path / "videos" / f"{'n' * 200}.mp4", frames, caption="c" * 150)
    make_prepared_dataset(tmp_path, curate=True, curation={"embedder": None})
    with open_on_phone(tmp_path / "data" / "report.html") as page:
        assert page.locator("img").count() == 3
        assert_fits_phone(page)
