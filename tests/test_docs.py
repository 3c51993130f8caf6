"""The docs' examples run, their commands parse and their links resolve."""

import re
import shlex
from pathlib import Path

import pytest

from optica.cli.parser import build_parser
from optica.config.recipe import Recipe
from optica.recipes.loading import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE_PAGES = [*PAGES, ROOT / "tests" / "fixtures" / "examples-0.5.0.md"]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def list_code_blocks(language):
    return [
        pytest.param(block, id=page.stem)
        for page in EXAMPLE_PAGES
        for block in read_code_blocks(page, language)
    ]


def list_commands():
    """Return the arguments of each `optica` command in a shell block, also under torchrun."""
    commands = []
    for page in EXAMPLE_PAGES:
        for block in read_code_blocks(page, "sh"):
            script = block.replace("\\\n", " ").replace("$train", "optica train")
            for line in re.split(r"\n|&&", script):
                words = shlex.split(line, comments=True)
                if "optica" in words:
                    commands.append(pytest.param(words[words.index("optica") + 1 :], id=page.stem))
    return commands


@pytest.fixture(scope="module")
def parser():
    return build_parser()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("code", list_code_blocks("python"))
def test_python_example_runs_without_warnings(code, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert not caplog.records


@pytest.mark.parametrize("arguments", list_commands())
def test_command_example_parses(arguments, parser):
    assert callable(parser.parse_args(arguments).run)


@pytest.mark.parametrize("text", list_code_blocks("yaml"))
def test_recipe_example_loads(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    assert load_recipe(str(tmp_path / "recipe.yaml")) != Recipe()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)
