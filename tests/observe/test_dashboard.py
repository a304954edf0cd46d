"""The dashboard in a real browser, and `status --watch` on a real terminal."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.observe.conftest import KEY, MARKUP, long_requests
from tests.support.router import COMMAND, wait_for

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    # The second name is loopback too, but the router takes it for another host's.
    names = "--host-resolver-rules=MAP router.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[names, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield page
        assert not errors


def test_it_shows_the_router_as_it_changes(router, page):
    response = router.generate(model="legal", headers=KEY)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    assert "default-src 'none'" in page.goto(router.metrics_url).headers["content-security-policy"]
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#workers tbody tr")).to_contain_text(["tiny-0", "tiny-1"])
    expect(page.locator("#workers tbody tr")).to_contain_text(["412 W", "412 W"])
    expect(page.locator("#about")).to_contain_text(MARKUP)
    row = page.locator("#adapters tr", has_text=response.worker)
    expect(row.get_by_title("legal: on the GPU")).to_be_visible()
    expect(page.locator("#first-token .line")).not_to_have_count(0)

    page.get_by_label("Request id").fill(response.headers["x-request-id"])
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("#reasons")).to_contain_text(f"Went to {response.worker}")

    with long_requests(router, "d1", "d2", "d3"):
        expect(page.locator("#tiles .card", has_text="Queued")).to_have_text("Queued12 running")
    router.cli("reload")
    expect(page.locator("#events li").first).to_contain_text("The config was reloaded")
    assert all(url.startswith(router.metrics_url) for url in fetched)

    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    page.context.set_offline(True)
    expect(page.locator("#state")).to_have_text("not answering")
    page.context.set_offline(False)
    expect(page.locator("#state")).to_have_text("ready")


def test_from_elsewhere_it_asks_for_the_token(router, page):
    page.goto(f"http://router.test:{router.listen['metrics_port']}")
    field = page.get_by_label("Admin token")
    field.fill("wrong")
    field.press("Enter")
    expect(field).to_have_attribute("placeholder", "That token was refused")
    assert "tiny-0" not in page.content()
    field.fill(router.cli("token").stdout.strip())
    field.press("Enter")
    expect(page.locator("#workers")).to_contain_text("tiny-0")


def test_status_watch_redraws_a_terminal(router):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "status", "--watch", "--metrics-port", str(router.listen["metrics_port"])]
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text in screen

    with subprocess.Popen(command, env=router.env | {"TERM": "xterm"}, stdout=theirs, stderr=theirs) as watch:
        try:
            wait_for(lambda: shows(b"with 0 queued"))
            with long_requests(router, "t1", "t2", "t3"):
                wait_for(lambda: shows(b"with 1 queued"))
        finally:
            watch.kill()
            os.close(ours)
            os.close(theirs)
    assert re.search(rb"\x1b\[\d*A", screen) and b"tiny-1" in screen  # it moved the cursor up to draw again
