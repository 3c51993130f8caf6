"""Importing and installing the package. test_gpu_validation.py covers the offline CUDA build."""

import os
import shutil
import subprocess
import sys

import pytest

from benchmarks.gpu_validation import BUILD_FILES, REPOSITORY_ROOT
from tests.utils.common import require_tool

HEAVY_PACKAGES = {"av", "diffusers", "huggingface_hub", "rich", "transformers", "yaml"}


def list_imported_modules(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return set(output.splitlines()[-1].split())  # earlier lines are the output of `code`


def test_help_does_not_import_torch():
    modules = list_imported_modules("import optica.cli; optica.cli.main(['train', '--help'])")
    assert "optica.cli.train" in modules
    assert "torch" not in modules


def test_model_and_rollout_import_no_heavy_package():
    code = "from optica import OpticaTransformer, rollout; import optica.flow.loss"
    modules = list_imported_modules(code)
    assert "optica.ops.gated_conv" in modules
    assert modules & HEAVY_PACKAGES == set()


@pytest.mark.slow
def test_generation_avoids_slow_imports(sana_video):
    """Only a pretrained text encoder, which is not loaded here, may import Dynamo and sympy."""
    directory = repr(str(sana_video[1]))
    code = f"""import optica, torch
optica.OpticaPipeline.from_pretrained(device="cpu")("ball", num_frames=2, num_inference_steps=1)

from optica.generation.serialization import read_pipeline_metadata
read_pipeline_metadata({directory})
optica.load_vae({directory}, mode="video")
"""
    modules = list_imported_modules(code)
    assert modules.isdisjoint(["diffusers", "sympy", "torch._dynamo", "transformers"])


@pytest.fixture
def source_directory(tmp_path):
    directory = tmp_path / "source"
    ignore_built_files = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("optica", "csrc"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=ignore_built_files)
    for name in BUILD_FILES:
        shutil.copy(REPOSITORY_ROOT / name, directory)
    return directory


def install_offline(source_directory, target_directory, environment):
    flags = ["--no-build-isolation", "--no-deps", "--no-index", "--no-compile"]
    command = [sys.executable, "-m", "pip", "install", *flags, "--target", target_directory]
    return subprocess.run(
        [*command, source_directory], env=environment, capture_output=True, text=True
    )


@pytest.mark.build
def test_install_without_nvcc_generates_video(source_directory, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUDA")}
    site_directory = tmp_path / "site"
    result = install_offline(
        source_directory, site_directory, environment | {"PATH": str(tmp_path)}
    )
    assert result.returncode == 0, result.stderr
    assert list(site_directory.rglob("*.so")) == []
    assert (site_directory / "optica/serving/static/index.html").is_file()
    command = [sys.executable, "-m", "optica", "generate", "ball", "--frames", "2"]
    subprocess.run(command, cwd=site_directory, check=True)
    assert (site_directory / "video-1.mp4").stat().st_size > 0


@pytest.mark.build
def test_compile_error_fails_install(source_directory, tmp_path):
    require_tool("nvcc")
    for path in (source_directory / "csrc").iterdir():
        path.unlink()
    (source_directory / "csrc" / "bindings.cpp").touch()
    (source_directory / "csrc" / "kernel.cu").write_text("#error injected\n")
    environment = os.environ | {"CUDAARCHS": "90a-real"}
    result = install_offline(source_directory, tmp_path / "site", environment)
    assert result.returncode != 0
    assert "#error injected" in result.stderr
