"""Build the CUDA kernels with CMake if nvcc is available. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

REPOSITORY_ROOT = Path(__file__).parent.resolve()


def find_nvcc() -> str | None:
    """Return the CUDA compiler's path, or None if the kernels are not to be built."""
    if os.environ.get("OPTICA_BUILD_KERNELS") == "0" or sys.platform != "linux":
        return None
    cuda_home = os.environ.get("CUDA_HOME")
    return (
        os.environ.get("CUDACXX")
        or (cuda_home and shutil.which("nvcc", path=Path(cuda_home, "bin")))
        or shutil.which("nvcc")
    )


def find_pybind11_headers() -> Path:
    """Return pybind11's include directory, or torch's copy of it for an offline build."""
    for package in ("pybind11", "torch"):
        spec = find_spec(package)
        if spec and spec.origin:
            return Path(spec.origin).parent / "include"
    raise SystemExit("Building the kernels needs pybind11: `pip install pybind11`")


class CMakeBuild(build_ext):
    """The build_ext command that delegates to CMakeLists.txt."""

    def build_extension(self, ext: Extension) -> None:
        output_directory = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        cache_variables = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": find_nvcc(),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output_directory,
            "Python_EXECUTABLE": sys.executable,
            "PYBIND11_INCLUDE_DIR": find_pybind11_headers(),
        }
        definitions = [f"-D{name}={value}" for name, value in cache_variables.items()]
        # Without --fresh, an earlier build's cache would name tools that pip has removed.
        configure_command = [
            "cmake",
            "--fresh",
            "-G",
            "Ninja",
            "-S",
            str(REPOSITORY_ROOT),
            "-B",
            self.build_temp,
        ]
        subprocess.run([*configure_command, *definitions], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


if find_nvcc():
    setup(ext_modules=[Extension("optica._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
else:
    print(
        "Optica: not building the CUDA kernels, so the reference ops will be used", file=sys.stderr
    )
    setup()
