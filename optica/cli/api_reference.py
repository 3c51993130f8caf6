"""Generate the Python API's reference page from the signatures and docstrings."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from optica import errors

# The public names, by section. A method follows its class.
_PUBLIC_NAMES = {
    "OpticaPipeline": (
        "optica:OpticaPipeline",
        "optica:OpticaPipeline.from_pretrained",
        "optica:OpticaPipeline.__call__",
        "optica:OpticaPipeline.stream",
        "optica:OpticaPipeline.encode_prompt",
        "optica:OpticaPipeline.release",
        "optica:OpticaPipeline.save_pretrained",
        "optica:OpticaPipeline.push_to_hub",
        "optica.generation.outputs:PipelineOutput",
        "optica.config.generation:GenerationConfig.given",
    ),
    "OpticaTransformer": (
        "optica:ModelConfig",
        "optica:OpticaTransformer",
        "optica:OpticaTransformer.forward",
        "optica:OpticaTransformer.from_pretrained",
        "optica:OpticaTransformer.save_pretrained",
        "optica.model.transformer:Prediction",
    ),
    "VAEs": ("optica:load_vae",),
    "Rollout": ("optica:rollout",),
    "Video and image files": (
        "optica.data:read_video",
        "optica.data:read_image",
        "optica.data:write_video",
    ),
    "Evaluation": (
        "optica.data.bounce:Bounce",
        "optica.evaluation.clips:SceneClips",
        "optica.evaluation.clips:SceneClips.read",
        "optica.evaluation.diagnostics:measure",
        "optica.evaluation.diagnostics:summary",
    ),
    "Kernels": ("optica.ops.backend:use_backend", "optica.ops.checks:compare"),
}
_LIST_SECTIONS = ("Args:", "Attributes:", "Raises:")
_TEXT_SECTIONS = ("Returns:", "Yields:")
_MAX_SIGNATURE_WIDTH = 100


def iterate_api_page() -> Iterator[str]:
    """Yield the page's Markdown blocks."""
    yield "# Python API"
    yield "Names that are not on this page are internal, and can change in any release."
    for title, qualified_names in _PUBLIC_NAMES.items():
        yield f"## {title}"
        for qualified_name in qualified_names:
            definition = resolve_name(qualified_name)
            yield f"### `{qualified_name.replace(':', '.')}`"
            if not inspect.isclass(definition):
                yield f"```text\n{_format_signature(definition)}\n```"
            yield from _iterate_docstring_blocks(inspect.getdoc(definition) or "")
    yield "## Exceptions"
    yield "They are in `optica.errors`. Only bad input is a `ValueError`."
    yield _format_exception_table()


def _format_signature(function: Any) -> str:
    """Format the signature from its source, so that it does not depend on the Python version."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(node, ast.FunctionDef)
    node.args.args = [
        argument for argument in node.args.args if argument.arg not in ("self", "cls")
    ]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    signature = f"{node.name}({ast.unparse(node.args)})"
    return textwrap.fill(signature, _MAX_SIGNATURE_WIDTH, subsequent_indent="    ")


def _iterate_docstring_blocks(docstring: str) -> Iterator[str]:
    """Convert each paragraph of a Google-style docstring to Markdown."""
    for paragraph in re.split(r"\n\n(?=\S)", docstring):
        heading, _, body = paragraph.partition("\n")
        if heading in _LIST_SECTIONS:
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            yield f"**{heading}**"
            yield "\n".join(map(_format_list_entry, entries))
        elif heading in _TEXT_SECTIONS:
            yield f"**{heading}** {' '.join(body.split())}"
        else:
            yield paragraph  # in which an indented example is a Markdown code block


def _format_list_entry(entry: str) -> str:
    name, _, description = entry.partition(":")
    text, *nested_items = re.split(r"\n +- ", description)
    lines = [f"- `{name}`: {' '.join(text.split())}"]
    lines += [f"  - {' '.join(item.split())}" for item in nested_items]
    return "\n".join(lines)


def _format_exception_table() -> str:
    rows = ["| Class | Base classes | Cause |", "|---|---|---|"]
    for name, definition in vars(errors).items():
        if inspect.isclass(definition) and issubclass(definition, errors.OpticaError):
            base_names = ", ".join(f"`{base.__name__}`" for base in definition.__bases__)
            rows.append(f"| `{name}` | {base_names} | {definition.__doc__} |")
    return "\n".join(rows)
