"""The demo as a visitor meets it: started by its one command, and driven in headless Chromium."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
APP = Path(__file__).parents[3] / "examples" / "space" / "app.py"
TRAP = "<img src=x onerror=alert(1)> ${7*7} {{7}}"
PATIENCE = 180_000  # milliseconds: kernels may have to be compiled
pytestmark = [
    pytest.mark.real,
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH"),
]


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, "GRADIO_SERVER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    with (log := tmp_path / "log").open("w") as output:
        process = psutil.Popen([sys.executable, APP], env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 600
        while not (listening := [one.laddr for one in process.net_connections() if one.status == "LISTEN"]):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.5)
        assert listening == [("127.0.0.1", port)]
        yield f"http://127.0.0.1:{port}"
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def visit(server):
    """Each call is a new visitor, whose browser can reach nothing but the demo."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)

        def new_page():
            page = browser.new_page()
            page.route(lambda url: not url.startswith(server), lambda route: route.abort())
            page.goto(server)
            return page

        yield new_page
        browser.close()


def start(page, prompt, method="Retrieval", tokens=16):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label(method).check()
    page.get_by_label("number input for New tokens").fill(str(tokens))
    page.get_by_role("button", name="Compare").click()


def finish(page, *arguments, **options):
    """Runs a comparison, checks the colours against the counts, and returns the figures."""
    page.locator(".figures").evaluate_all("earlier => earlier.forEach(one => one.className = '')")
    start(page, *arguments, **options)
    expect(page.locator(".figures")).to_be_visible(timeout=PATIENCE)
    figures = page.locator("#figures").inner_text()
    assert page.locator("#fast .drafted").count() == int(re.search(r"(\d+) of \d+", figures)[1])
    assert page.locator("#plain .drafted").count() == 0
    return figures


def answer(page, side):
    return page.locator(f"#{side} .answer").text_content()


def test_a_visit(visit):
    """One test, since the server takes long to start."""
    page = visit()
    page.get_by_label("Most tokens in a pass").click()
    page.get_by_role("option", name="8", exact=True).click()
    every_method_drafts(page)
    any_round_is_drawn(page)
    text_stays_text_and_is_forgotten(page, visit())
    bad_prompts_are_explained(page)
    stop_works(page)


def every_method_drafts(page):
    for method in ("DIVERSED", "Draft model", "ECHO", "DFlash", "DeLS-Spec", "Retrieval"):
        figures, lossy = finish(page, "How can I sleep better?", method), method == "DIVERSED"
        assert page.locator("#fast .drafted").count() > 0, method
        assert method in page.locator("#fast h3").inner_text()
        assert page.locator(".lossy").count() == 2 * lossy
        assert ("Equal" in figures) == (answer(page, "plain") == answer(page, "fast"))
        assert lossy or "Equal" in figures


def any_round_is_drawn(page):
    assert page.locator("#tree .accepted").count() > 0
    for typed in ("", "999", "-5", "1"):
        page.get_by_label("number input for Round").fill(typed)
        page.wait_for_timeout(200)
    expect(page.locator("#tree g")).to_have_count(2)  # the prefill has a root and the model's own token


def text_stays_text_and_is_forgotten(page, stranger):
    prompt = f"Repeat this line exactly: {TRAP}"
    first = finish(page, prompt, tokens=32)
    assert "<img" in answer(page, "fast")
    assert page.locator(".answer img, #tree img").count() == 0
    assert answer(stranger, "fast") == ""
    # Tables that had kept the answer would draft all of it the second time.
    assert finish(page, prompt, tokens=32).partition("×")[2] == first.partition("×")[2]


def bad_prompts_are_explained(page):
    for prompt, message in ((" ", "The prompt is empty"), ("🌿" * 400, "shorten it to 400")):
        start(page, prompt)
        expect(page.get_by_text(message).first).to_be_visible(timeout=PATIENCE)


def stop_works(page):
    start(page, "Write a long story about a lighthouse.", "Draft model", tokens=128)
    expect(page.locator("#fast")).to_contain_text("waiting for its turn", timeout=PATIENCE)
    expect(page.locator("#plain")).to_contain_text("tokens/s", timeout=PATIENCE)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible(timeout=PATIENCE)
    page.wait_for_timeout(2000)
    stopped = answer(page, "plain")
    page.wait_for_timeout(1500)
    assert (answer(page, "plain"), answer(page, "fast")) == (stopped, "")
    assert "Equal" in finish(page, "Name a river.", tokens=8)
