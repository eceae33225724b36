"""Opens a report's page in Chromium."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import sync_playwright

LAYOUT_FAULTS = """() => {
  const all = [...document.querySelectorAll("html, main *")].filter((e) => e.checkVisibility());
  const scrolls = (e) => e.scrollHeight > e.clientHeight + 1
    && (e === document.documentElement || /auto|scroll/.test(getComputedStyle(e).overflowY));
  const scrollers = all.filter(scrolls);
  const fields = all.filter((e) => e.matches(".field")).map((e) => e.getBoundingClientRect());
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
  return Object.entries({
    "scrolls sideways": [document.documentElement, document.getElementById("reader")]
      .some((e) => e.scrollWidth > e.clientWidth + 1),
    "scroller in a scroller": scrollers.some((a) => scrollers.some((b) => a !== b && a.contains(b))),
    "narrow text": fields.some((box) => box.width < 200),
    "overlap": fields.some((a, i) => fields.slice(i + 1).some((b) => meet(a, b))),
  }).filter(([, found]) => found).map(([name]) => name);
}"""


def texts(scope, name):
    """The texts under one label, such as `belief`."""
    return scope.locator(f'.field[data-name="{name}"] > .text')


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


def aside(function, *args):
    """In another thread, since playwright runs an event loop in this one."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *args).result()


@pytest.fixture
def page_of(abbel, browser, tmp_path):
    """Writes a report, and opens a lone copy of its page offline. It may ask for nothing, and must raise nothing."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 1366, "height": 768}), []
    context.set_default_timeout(15_000)

    def open_(*args, at="view=episodes"):
        result = aside(abbel, "report", *args, "--out", "out")
        assert result.code == 0, result.err
        alone = shutil.copy(tmp_path / "out" / "report.html", tmp_path / "alone.html")
        page = context.new_page()
        page.on("request", lambda r: r.url.startswith(("data:", "blob:", alone.as_uri())) or trouble.append(r.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(f"{alone.as_uri()}#{at}")
        return page

    yield open_
    context.close()
    assert not trouble
