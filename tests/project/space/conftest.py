import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from .stand_ins import EchoModel

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOCAL_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture
def model():
    return EchoModel()


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, LOCAL_ONLY, "--no-proxy-server"])


@pytest.fixture(scope="module")
def visit(browser, server):
    """Each call is a new visitor."""
    context, errors = browser.new_context(), []
    context.on("weberror", lambda error: errors.append(error.error))

    def new_page():
        page = context.new_page()
        page.goto(server)
        expect(page.locator("#status")).to_have_text("Press Compare to start.")
        return page

    yield new_page
    context.close()
    assert errors == []
