"""Inspection of the HTML reports, by parsing and in a browser."""

import shutil
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path

from tests.utils.common import require_tool

PHONE_WIDTH = 390


class ParsedPage(HTMLParser):
    """The start tags, `src` and `href` values, and stripped text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.urls = []
        self.texts = []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    @property
    def text(self):
        """All text, with whitespace collapsed."""
        return " ".join(" ".join(self.texts).split())


@contextmanager
def open_on_phone(path):
    """Yield the Playwright page of an HTML file, in Chromium's emulation of a phone."""
    require_tool("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": PHONE_WIDTH, "height": 844}, is_mobile=True)
        page.goto(Path(path).resolve().as_uri())
        yield page


def assert_fits_phone(page):
    """Check that the page does not scroll horizontally, and that every image has loaded."""
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
