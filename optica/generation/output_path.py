"""The checks on one video's output path. They import no torch, so a mistake fails at once."""

from pathlib import Path

from optica.errors import ConfigError, DataError
from optica.utils.filesystem import check_writable_directory, resolve_output_file


def validate_output_path(output_path: Path | None, *input_paths: Path | None) -> None:
    """Raise an InputError unless a video can be written without replacing one of its inputs.

    Args:
        output_path: An .mp4 or a .gif. None is a new file in the current directory.
        *input_paths: The conditioning image and video, each of which may be None.
    """
    if output_path is None:
        check_writable_directory(Path.cwd())
    elif output_path.suffix.lower() not in (".mp4", ".gif") or output_path.is_dir():
        raise ConfigError(f"--output must be an .mp4 file or a .gif, not {output_path}")
    else:
        resolve_output_file(output_path)  # raises for a read-only file

    for input_path in input_paths:
        if input_path is None:
            continue
        if not input_path.is_file():
            raise DataError(f"{input_path} is not a file")
        if output_path is not None and output_path.exists() and output_path.samefile(input_path):
            raise ConfigError(f"--output would replace {input_path}, which is an input")
