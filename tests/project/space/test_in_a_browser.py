"""The page as a visitor meets it, in headless Chromium. A stand-in model repeats the prompt."""

import re
import socket
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from .actions import answer, click, finish, start
from .stand_ins import EchoModel, imported

pytestmark = pytest.mark.slow
CONTRAST = (Path(__file__).parent / "contrast.js").read_text()
ENDLESS = "x" * 200  # with `slow`, it outlasts any wait in these tests
MODEL = EchoModel()


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with imported("app", MODEL) as app:
        app.launch(server_port=port, prevent_thread_lock=True, quiet=True)
        yield f"http://127.0.0.1:{port}"
        app.demo.close()


@pytest.fixture(scope="module")
def page(visit):
    """Shared between tests, since it takes seconds to load."""
    page = visit()
    expect(page.locator(".legend")).to_be_visible()  # before any comparison
    return page


@pytest.fixture
def model():
    MODEL.__init__()
    return MODEL


@pytest.fixture
def slow(model):
    model.seconds = {"plain": 0.4, "fast": 0.0}
    return model


def status(page):
    return expect(page.locator("#status"))


def stop(page):
    click(page, "Stop")
    status(page).to_have_text("Stopped.")
    assert not re.search("Error|[Ww]aiting|writing|ready", page.locator("body").inner_text())


def test_stop_at_any_moment_and_start_again(page, slow):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for delay in (0, 0.1, 0.5):
        start(page, ENDLESS)
        time.sleep(delay)
        stop(page)
        finish(page, "a")
    start(page, ENDLESS)
    for name in ("Stop", "Compare", "Stop"):  # without waiting for the server
        click(page, name)
    status(page).to_have_text("Stopped.")
    time.sleep(1)
    assert not slow.running.is_set()
    start(page, ENDLESS)
    expect(page.locator("#plain .answer")).to_contain_text("x")
    finish(page, "ok")  # Compare replaces the comparison that is running
    assert (answer(page, "plain"), answer(page, "fast")) == ("ok", "ok")
    assert not [url for url in requests if url.endswith("/cancel")]  # its reply is what Gradio shows as an error


def test_a_visitor_waits_stops_and_gets_the_turn_of_one_who_left(visit, page, slow):
    first, second = visit(), page
    start(first, ENDLESS)
    status(first).to_contain_text("is writing")
    for leave in (lambda: stop(second), first.close):
        start(second, "ok")
        status(second).to_have_text("Waiting: 1 comparison is ahead of yours…")
        assert (answer(second, "plain"), slow.calls, slow.running.is_set()) == ("", 1, True)
        leave()
    status(second).to_contain_text("won", timeout=15_000)
    assert (answer(second, "fast"), slow.calls) == ("ok", 3)


def test_bad_input_is_explained_and_kept(page, model):
    finish(page, "earlier")
    page.get_by_label("Prompt").clear()
    page.keyboard.insert_text("abc" * 1000)
    click(page, "Compare")
    expect(page.locator("#problem")).to_have_text("The prompt has 3,000 characters: shorten it to 1,000.")
    assert (page.get_by_label("Prompt").input_value(), answer(page, "fast")) == ("abc" * 1000, "earlier")
    start(page, "")
    expect(page.locator("#problem")).to_contain_text("The prompt is empty")
    assert page.get_by_text("Error").count() == 0
    finish(page, "later")
    expect(page.locator("#problem")).to_have_text("")


def test_the_keyboard_runs_a_comparison_and_changes_rounds_without_a_server(page, model):
    def tab_to(locator):
        for _ in range(20):
            page.keyboard.press("Tab")
            if locator.evaluate("one => one === document.activeElement"):
                break
        expect(locator).to_be_focused()
        expect(locator).to_have_css("outline-style", "solid")

    page.get_by_role("heading", name="hf_specgen").click()
    tab_to(page.get_by_label("Prompt"))
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text("abcdefghi")
    tab_to(page.get_by_role("button", name="Compare"))
    page.keyboard.press("Enter")
    slider, shown = page.get_by_role("slider", name="Round", exact=True), page.locator("#rounds figure:visible")
    expect(shown).to_contain_text("Round 2 of 4: 2 of 3 drafts accepted")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    tab_to(slider)
    for key, number, labels in (("ArrowRight", 3, "↵defg"), ("Home", 1, "↵a"), ("End", 4, "↵ghi")):
        page.keyboard.press(key)
        expect(shown).to_contain_text(f"Round {number} of 4")
        assert {*shown.locator("text").all_text_contents()} - {"<end>"} == {*labels}
    for name, number in (("Next round", 4), ("Previous round", 3)):
        click(page, name)
        expect(shown).to_contain_text(f"Round {number} of 4")
        assert slider.input_value() == str(number)
    click(page, "Advice example")
    expect(page.get_by_label("Prompt")).to_have_value("Give me five tips for sleeping better.")
    assert requests == []


def test_text_stays_text(page, model):
    text = "<img src=x onerror=alert(1)> ${7*7} {{7}} `\\n` &amp; @children 日本語 🌿"
    finish(page, text)
    assert (answer(page, "plain"), answer(page, "fast")) == (text, text)
    assert page.locator(".answer img, #rounds img").count() == 0
    assert {"日", "🌿", "<", "<E6>"} <= {*page.locator("#rounds text").all_text_contents()}
    assert "\ufffd" not in page.content()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 390)])
def test_the_page_is_readable(page, model, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})

    def check_contrast():
        ratios = page.evaluate(CONTRAST)
        assert len(ratios) > 30
        assert [text for ratio, text in ratios if ratio < 4.5] == []

    expect(page.locator("body.dark")).to_have_count(int(scheme == "dark"))
    expect(page.locator(".legend")).to_contain_text("In a round of speculative decoding")
    page.get_by_label("DIVERSED").check()
    expect(page.locator("#about .lossy")).to_be_visible()
    model.seconds["plain"] = 0.4
    start(page, ENDLESS)
    status(page).to_contain_text("is writing")
    check_contrast()
    model.seconds["plain"] = 0
    expect(page.locator("#fast .limit")).to_contain_text("Cut off at the limit of 96 tokens.")
    expect(page.locator(".figures")).to_be_visible()
    start(page, "")
    expect(page.locator("#problem")).to_contain_text("empty")
    check_contrast()
    plain, fast = (page.locator(f"#{side} .answer").bounding_box() for side in ("plain", "fast"))
    assert min(plain["width"], fast["width"]) >= 340
    assert (fast["y"] > plain["y"] + plain["height"]) == (width == 390)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_no_endpoint_is_listed(page, server):
    assert page.request.get(f"{server}/gradio_api/info").json() == {"named_endpoints": {}, "unnamed_endpoints": {}}
    assert page.get_by_text("Use via API").count() == 0


def test_a_failure_is_shown_in_words_or_logged(page, model, caplog):
    from gradio import Error  # here, since it takes seconds to import

    model.error = Error("Your quota is used up.", print_exception=False)
    start(page, "a")
    expect(page.get_by_text("Your quota is used up.")).to_be_visible()
    status(page).to_have_text("The comparison could not be finished. Try again.")
    model.error, deadline = MemoryError("no room"), time.monotonic() + 30
    start(page, "a")
    while "MemoryError: no room" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert page.locator("span.error").count() == 0


def test_the_open_tab_decides_what_is_compared(visit, model):
    page = visit()
    page.get_by_role("tab", name="Edit a file").click()
    page.locator("#file textarea").fill("<b>total</b> = 1")
    click(page, "Compare")
    expect(page.locator(".figures")).to_be_visible()
    assert (model.prediction, "<b>total</b> = 1" in answer(page, "fast")) == ("<b>total</b> = 1", True)
    page.get_by_role("tab", name="Ask").click()
    finish(page, "hello")
    assert (model.prediction, answer(page, "fast")) == (None, "hello")
