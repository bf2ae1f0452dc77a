"""What a visitor does on the page."""

from playwright.sync_api import expect


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def start(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    click(page, "Compare")


def finish(page, prompt, timeout=None):
    """Runs a comparison, and returns its figures."""
    page.locator(".figures").evaluate_all("earlier => earlier.forEach(one => one.className = '')")
    start(page, prompt)
    expect(page.locator(".figures")).to_be_visible(timeout=timeout)
    return page.locator("#figures").inner_text()


def answer(page, side):
    return page.locator(f"#{side} .answer").text_content()
