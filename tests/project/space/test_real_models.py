"""The demo with its real models: started by its one command, and driven in headless Chromium."""

import os
import re
import socket
import subprocess
import sys
import time

import psutil
import pytest

from . import SPACE
from .actions import answer, finish

PATIENCE = 180_000  # milliseconds: kernels may have to be compiled
pytestmark = [pytest.mark.real, pytest.mark.slow]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, "GRADIO_SERVER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    with (log := tmp_path_factory.mktemp("demo") / "log").open("w") as output:
        process = psutil.Popen(
            [sys.executable, SPACE / "app.py"], env=environment, stdout=output, stderr=subprocess.STDOUT
        )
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


def test_a_visit(visit):
    """One test, since the server takes long to start."""
    page = visit()
    page.get_by_label("Most tokens in a round").click()
    page.get_by_role("option", name="8", exact=True).click()
    page.get_by_label("number input for New tokens").fill("16")
    every_method_drafts(page)
    text_is_forgotten(page)


def every_method_drafts(page):
    for method in ("4-bit copy", "DIVERSED", "Draft model", "ECHO", "DFlash", "DeLS-Spec", "Retrieval"):
        page.get_by_label(method).check()
        figures, lossy = finish(page, "How can I sleep better?", PATIENCE), method == "DIVERSED"
        assert page.locator("#fast .drafted").count() == int(re.search(r"(\d+) of \d+", figures)[1]) > 0, method
        assert page.locator("#plain .drafted").count() == 0
        assert method in page.locator("#fast h2").inner_text()
        assert page.locator(".lossy").count() == 2 * lossy
        assert ("Equal" in figures) == (answer(page, "plain") == answer(page, "fast"))
        assert lossy or "Equal" in figures


def text_is_forgotten(page):
    """Tables that had kept the answer would draft all of it the second time."""
    first, second = (finish(page, "Name three rivers.", PATIENCE) for _ in range(2))
    assert first == second
