"""Self-contained HTML reports, rendered by Jinja2 with autoescape."""

from base64 import b64encode
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from optica import __version__
from optica.utils.filesystem import write_atomically


def write_html_page(path: Path, *, package: str, template_name: str, **variables: object) -> None:
    """Render a template to `path` atomically. Every variable is HTML-escaped.

    A template can extend "base.html", and use the filters `data_uri(media_type)`, which embeds
    bytes, and `thousands`, which formats an integer with separators.

    Args:
        path: The file to write.
        package: The package whose templates/ directory has the template.
        template_name: The template's file name.
        **variables: The template's variables.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("optica.utils")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = _format_data_uri
    environment.filters["thousands"] = "{:,}".format
    page = environment.get_template(template_name).render(optica_version=__version__, **variables)
    with write_atomically(path) as temporary_path:
        # A path may contain bytes that are not UTF-8.
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _format_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
