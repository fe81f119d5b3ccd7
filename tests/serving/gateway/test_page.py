"""The live page, in a real browser."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.browser import chromium
from support.gateway import MODEL_MIB, model, room_for
from support.standin import wait_for

expect = pytest.importorskip("playwright.sync_api").expect
MARKUP = "<img src=x onerror=alert(1)>"
CAUSE = "error loading model: unknown architecture"
CLIPPED = """() => [...document.querySelectorAll('main *, dialog[open] *')]
    .filter(one => one.getBoundingClientRect().right > innerWidth).map(one => one.outerHTML)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda said: "Security Policy" in said.text and errors.append(said.text))
    yield page
    page.close()
    assert not errors


def rows_of(page, name):
    return page.locator("#models tbody", has=page.get_by_label(f"Log {name}", exact=True))


def press(page, label):
    page.get_by_label(label, exact=True).click()


def enter(page, key):
    page.locator("#key").fill(key)
    page.locator("#key").press("Enter")


def check_fit(page, folder):
    for width in (1200, 820, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.screenshot(path=folder / f"{width}.png", full_page=True)
        assert page.evaluate(CLIPPED) == []


def test_it_shows_where_each_model_is_and_loads_and_unloads(world, serve, page, tmp_path):
    room_for(world, 1)
    chat, code = model(MODEL_MIB, memory="44MiB"), model(MODEL_MIB, park=False)
    gateway = serve({"chat": chat, "code": code}, host_ram="256MiB", turn=0)
    fetched = set()
    page.on("request", lambda request: fetched.add(request.url))
    page.goto(gateway.url)
    press(page, "Load code")
    expect(rows_of(page, "code").locator(".where")).to_have_text("GPU 0")
    press(page, "Load chat")
    expect(rows_of(page, "code").locator(".where")).to_have_text("host RAM")
    expect(rows_of(page, "chat").locator(".state")).to_have_text(["running"])
    used = f"{round(gateway.row('chat')['gpu_bytes'] / 2**20)} MiB"
    assert used != "44 MiB"
    expect(rows_of(page, "chat").locator(".number").first).to_have_text(f"{used}44 MiB set aside")
    expect(page.locator(".bar .running").first).to_have_attribute("title", f"chat: {used}")
    expect(page.locator(".bar .reserved")).to_have_count(1)

    with gateway.stream("chat", hold=str(tmp_path / "go")), ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.chat, "code")
        try:
            expect(rows_of(page, "chat").locator(".state")).to_have_text(["running", "draining"])
            check_fit(page, tmp_path)
        finally:
            (tmp_path / "go").touch()
        waiting.result()
    expect(page.locator("#swaps")).to_contain_text("host → running")
    press(page, "Unload code")
    expect(rows_of(page, "code").locator(".state")).to_have_text(["stopped"])
    assert gateway.row("code")["pid"] is None
    gateway.popen.kill()
    expect(page.get_by_role("status")).to_contain_text("does not answer")
    assert all(url.startswith(f"{gateway.url}/") for url in fetched)


def test_a_failure_is_shown_with_its_cause_and_stays(serve, api_model, page, tmp_path):
    script = f"echo '{CAUSE} {MARKUP} {'x' * 200}'; seq 8; exit 1"
    broken = {"cmd": ["sh", "-c", script, "${PORT}"], "gpus": "none"}
    gateway = serve({MARKUP: broken, "twins": api_model(replicas=2), "a": api_model(pin=True)})
    page.goto(gateway.url)
    press(page, f"Load {MARKUP}")
    rows = rows_of(page, MARKUP)
    expect(rows.locator(".state")).to_have_text(["failing"])
    expect(page.get_by_role("status")).to_contain_text("1 failing")
    expect(rows.locator("pre")).to_contain_text(f"{CAUSE} {MARKUP}")
    expect(page.locator("#swaps .bad").first).to_contain_text("status 1")
    expect(rows_of(page, "twins").locator(".replica .state")).to_have_text(["running"] * 2)

    rows.locator("pre").select_text()
    crashed = wait_for(lambda: (row := gateway.row("a"))["state"] == "running" and row["pid"])
    os.kill(crashed, signal.SIGKILL)
    expect(rows_of(page, "a").locator(".trouble .faint")).to_contain_text("signal 9")
    expect(rows_of(page, "a").locator(".state")).to_have_text(["running"])
    assert CAUSE in page.evaluate("getSelection().toString()")
    check_fit(page, tmp_path)

    press(page, f"Log {MARKUP}")
    expect(page.get_by_role("dialog")).to_contain_text(f"{CAUSE} {MARKUP}")
    page.screenshot(path=tmp_path / "log.png")
    assert page.evaluate(CLIPPED) == [] and not page.locator("img").count()
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_key_is_asked_for_once_and_a_wrong_one_is_blamed(serve, api_model, page):
    gateway = serve({"a": api_model()}, api_keys=["sécret"], admin_keys=["boss"])
    page.add_init_script("""
        const plain = fetch;
        window.asking = window.mostAtOnce = window.asked = 0;
        window.fetch = async (...all) => {
            window.mostAtOnce = Math.max(window.mostAtOnce, ++window.asking);
            await new Promise(resolve => setTimeout(resolve, 300));
            return plain(...all).finally(() => (window.asking--, window.asked++));
        };""")
    page.goto(gateway.url)
    expect(page.get_by_role("status")).to_contain_text("needs its API key")
    for key in ("wrong", "also wrong", "\u2019sécret"):
        enter(page, key)
    expect(page.locator("#refusal")).to_contain_text("not the key. It has the character \u2019")
    enter(page, " sécret ")
    expect(page.get_by_role("status")).to_contain_text("0 of 1 model running")
    expect(page.get_by_label("Load a", exact=True)).to_be_disabled()
    enter(page, "boss")
    expect(page.locator("#login")).to_be_hidden()
    assert page.evaluate("asked") > 3 and page.evaluate("mostAtOnce") == 1
    page.reload()
    press(page, "Load a")
    expect(page.get_by_role("status")).to_contain_text("1 of 1 model running")
