import shutil

import pytest
from click.testing import CliRunner

from harness.cli import cli
from harness.events.files import write_log

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_PATIENCE_MS = 600_000
"""Playwright's own 30 s can pass on a busy host."""


@pytest.fixture
def view(tmp_path, monkeypatch):
    """Runs the command on these logs, as a.jsonl and b.jsonl."""
    monkeypatch.chdir(tmp_path)

    def run(*logs, output="page.html", flags=()):
        names = ["a.jsonl", "b.jsonl"][: len(logs)]
        for log, name in zip(logs, names, strict=True):
            write_log(log, name)
        return CliRunner().invoke(cli, ["view", *names, "-o", output, *flags])

    return run


# Playwright keeps an event loop running, which would break the asyncio tests of other modules.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS, timeout=_PATIENCE_MS)


@pytest.fixture(scope="module")
def tab(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
    page.set_default_timeout(_PATIENCE_MS)
    return page


@pytest.fixture
def show(view, tab, tmp_path):
    """Opens the page of these logs. It must raise no error, ask for no other file, and draw no impossible number."""
    trouble = []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: trouble.append(message.text),
        "request": lambda request: request.url.endswith("/page.html") or trouble.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)

    def open_page(*logs, flags=()):
        assert view(*logs, flags=flags).exit_code == 0
        tab.goto((tmp_path / "page.html").as_uri())
        tab.wait_for_selector("#loading", state="detached")
        markup = tab.inner_html("main")
        assert [word for word in ("NaN", "undefined", "Infinity", "∞") if word in markup] == []
        return tab

    yield open_page
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert trouble == []
