import os
import shutil

import pytest

from support.gateway import MODEL_MIB, model, room_for

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.skipif(not (BROWSER or os.getenv("CI")), reason="needs Chromium")
def test_the_page_follows_the_swaps(world, serve, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    room_for(world, 1)
    broken = {"cmd": ["sh", "-c", f"echo '{MARKUP}' $PORT; exit 1"], "gpus": 0}
    models = {"chat": model(MODEL_MIB), "code": model(MODEL_MIB), MARKUP: broken}
    gateway = serve(models, api_keys=["secret"], host_ram="256MiB")
    gateway.headers = {"Authorization": "Bearer secret"}
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=quiet).new_page()
        fetched, errors = set(), []
        page.on("request", lambda request: fetched.add(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(gateway.url)
        for key, words in (("wrong", "not the key"), ("secret", "0 of 3 models running")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button").click()
            expect(page.get_by_role("status")).to_contain_text(words)
        for name in ("chat", "code", "chat"):
            gateway.chat(name)
        gateway.ask("/v1/chat/completions", {"model": MARKUP}, 503)
        expect(page.locator("#models .state")).to_have_text(["running", "parked", "stopped"])
        expect(page.locator("#models .bad")).to_contain_text(MARKUP)
        expect(page.locator("#swaps tr").nth(1)).to_contain_text("parked → running")
        assert not page.locator("img").count()
        for width in (1200, 390):
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=tmp_path / f"{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        gateway.popen.kill()
        expect(page.get_by_role("status")).to_contain_text("does not answer")
        assert fetched == {f"{gateway.url}/", f"{gateway.url}/status"} and not errors
