"""The GPU architectures that CMakeLists.txt selects. No kernel is compiled."""

import os
import re
import subprocess
import sys

import pytest

from tests.cuda_emulator import REPOSITORY_ROOT
from tests.utils.common import require_tool

pytestmark = pytest.mark.build

DEFAULT_TARGETS = {"sm_80", "sm_89", "sm_90a"}


@pytest.mark.parametrize(
    "nvcc_version, variables, expected_targets",
    [
        ("12.6.85", {}, DEFAULT_TARGETS),
        ("12.8.61", {}, DEFAULT_TARGETS | {"sm_100", "sm_120"}),
        ("13.0.88", {"CUDAARCHS": "90a-real"}, {"sm_90a"}),
    ],
    ids=["before 12.8", "12.8", "CUDAARCHS"],
)
def test_sass_targets_depend_on_nvcc_version(nvcc_version, variables, expected_targets, tmp_path):
    require_tool("nvcc")
    override_path = tmp_path / "version.cmake"  # included at the end of project()
    override_path.write_text(f"set(CMAKE_CUDA_COMPILER_VERSION {nvcc_version})\n")
    definitions = [
        f"-DCMAKE_PROJECT_INCLUDE={override_path}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "CUDAARCHS"}
    build_directory = tmp_path / "build"
    command = ["cmake", "-G", "Ninja", "-S", REPOSITORY_ROOT, "-B", build_directory, *definitions]
    subprocess.run(command, env=environment | variables, check=True)
    build_script = (build_directory / "build.ninja").read_text()
    assert set(re.findall(r"\bsm_\d+a?\b", build_script)) == expected_targets
