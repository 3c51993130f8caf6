"""The files in tests/fixtures/video_edge_cases, which tests/fixtures/README.md describes."""

import pytest

from tests.utils.common import FIXTURES_DIRECTORY

EDGE_CASES_DIRECTORY = FIXTURES_DIRECTORY / "video_edge_cases"
HDR_FILE_NAME = "hevc10_hlg.mov"


def list_edge_case_params(excluded=()):
    """Return the file names as pytest parameters. Configuring an HDR filter graph takes seconds."""
    names = sorted({path.name for path in EDGE_CASES_DIRECTORY.iterdir()} - set(excluded))
    return [
        pytest.param(name, marks=pytest.mark.slow if name == HDR_FILE_NAME else ())
        for name in names
    ]
