import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import needing_stack
from tests.stack.install import chromium
from tests.web.running import Running


@pytest.fixture(scope="package")
def browser():
    with needing_stack(), sync_playwright() as playwright:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=chromium(), args=quiet)


@pytest.fixture
def page(browser):
    """A script's error, or anything that the content security policy blocks, fails the test."""
    page, problems = browser.new_page(timezone_id="Pacific/Chatham"), []
    page.on("pageerror", problems.append)
    page.on(
        "console",
        lambda own: own.type == "error" and "Failed to load resource" not in own.text and problems.append(own.text),
    )
    expect.set_options(timeout=30_000)
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def running(spawn, tmp_path):
    with Running(spawn, tmp_path) as made:
        yield made
