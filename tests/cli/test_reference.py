"""The generated reference pages, and the descriptions from which they are generated."""

import re
from pathlib import Path

import pytest

from optica.cli.arguments import list_recipe_sections
from optica.cli.parser import build_parser
from optica.cli.reference import REGENERATE_COMMAND, iterate_command_parsers, render_reference_pages
from optica.config.fields import iterate_fields
from optica.config.generation import GenerationConfig
from optica.config.recipe import Recipe

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "docs" / "reference"
MIN_DESCRIPTION_WORDS = 3


def is_descriptive(text):
    """Return whether `text` says more than a default value."""
    without_default = re.sub(r"\(default:[^)]*\)", "", text or "")
    return len(without_default.split()) >= MIN_DESCRIPTION_WORDS


@pytest.mark.parametrize("file_name", ["commands.md", "recipe-fields.md"])
def test_reference_page_is_current(file_name):
    actual = (REFERENCE_DIRECTORY / file_name).read_text()
    assert actual == render_reference_pages()[file_name], f"run `{REGENERATE_COMMAND}`"


@pytest.mark.parametrize("config_class", [Recipe, GenerationConfig])
def test_every_field_has_description(config_class):
    fields = iterate_fields(config_class)
    assert [field.name for field in fields if not is_descriptive(field.description)] == []


def test_every_recipe_field_is_in_one_section():
    actual = [field.name for section in list_recipe_sections() for field in section.fields]
    expected = [field.name for field in iterate_fields(Recipe) if not field.is_section]
    assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize(
    "parser", list(iterate_command_parsers(build_parser())), ids=lambda parser: parser.prog
)
def test_every_argument_has_description(parser):
    assert is_descriptive(parser.description)
    if not parser.subcommands:
        assert [action.dest for action in parser.actions if not is_descriptive(action.help)] == []
