"""The page, as a reader meets it in a real browser."""

import base64
import io
import re

import matplotlib.image
import pytest

import ckptscope
from ckptscope.tracer.capture.records import Flag
from support.browser import chromium
from support.records import rank_cycle, timed_capture
from support.standin import DATA, ROOT

HOSTILE = "<script>alert(1)</script><img src=x>\x1b[2J$\\frac$"
EVERY_MODE = ROOT / "experiments" / "measure" / "demo.ckpt"
TWO_DRIVERS = sorted((ROOT / "notebooks/data/libcuda").glob("*.ckpt"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def every_mode(tmp_path_factory):
    return ckptscope.report(EVERY_MODE, output=tmp_path_factory.mktemp("p") / "p.html").page


@pytest.fixture(scope="module")
def two_drivers(tmp_path_factory):
    return ckptscope.report(*TWO_DRIVERS, output=tmp_path_factory.mktemp("p") / "p.html").page


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return ckptscope.report(
        DATA / "stalled.ckpt", output=tmp_path_factory.mktemp("p") / "p.html"
    ).page


@pytest.fixture
def visit(browser):
    def visit(path, width=1280, scheme="light"):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", complaints.append)
        page.goto(path.as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
        assert not complaints and page.locator("script").count() == 0
        return page

    yield visit
    for context in browser.contexts:
        context.close()


@pytest.fixture
def made_up(visit, tmp_path):
    def page(**meta):
        capture = timed_capture(tmp_path / "c.ckpt", rank_cycle(7, 1, 64), **meta)
        return visit(ckptscope.report(capture, output=tmp_path / "p.html").page)

    return page


def bottom(locator):
    box = locator.first.bounding_box()
    return box["y"] + box["height"]


def rows(table):
    header = table.first.locator("th").all_inner_texts()
    cells = (row.locator("td").all_inner_texts() for row in table.first.locator("tbody tr").all())
    return [dict(zip(header, row, strict=True)) for row in cells]


def test_the_findings_and_the_key_are_on_the_first_screen(visit, real):
    page = visit(real)
    findings = page.locator(".findings").inner_text()
    assert "Stock: the largest part is mapping the staging buffer, with its page faults" in findings
    assert re.search(r"Cycle 6 .* in its restore .*: stalls in the copy", findings)
    assert max(bottom(page.locator(each)) for each in (".findings", ".key", "table")) < 800
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 500)") == [True] * 2


def test_every_cycle_and_the_slowest_calls_are_under_headings(visit, real):
    page = visit(real)
    cycles = rows(page.locator("table.cycles"))
    assert [row["cycle"] for row in cycles if row["stands out"]] == ["6"] and len(cycles) == 9
    assert cycles[5]["restore"] == "543.3 ms"
    page.get_by_role("link", name="The slowest calls").click()
    assert 0 < bottom(page.get_by_role("heading", name="The slowest single calls")) < 800
    slowest = [(row["call"], row["time"]) for row in rows(page.locator("table.slowest"))]
    assert slowest[0] == ("mmap of the staging buffer", "2.83 s")
    assert slowest[2] == ("UVM_REGISTER_GPU", "96.1 ms")
    hidden = page.locator("details td").first
    assert not hidden.is_visible()
    page.locator("summary").first.click()
    assert hidden.is_visible()


def test_a_cycles_time_is_the_same_everywhere(visit, real):
    page = visit(real)
    phases, cycles = rows(page.locator("table.phases")), rows(page.locator("table.cycles"))
    bars, modes = page.locator(".stacks b").all_inner_texts(), rows(page.locator("table"))
    chart = page.locator("figure img").first.get_attribute("src").partition(",")[2]
    chart = page.evaluate("text => atob(text)", chart)
    assert [mode["both"] for mode in modes] == bars == ["5.92 s", "944.5 ms", "782.3 ms"]
    for mode in modes:
        assert mode["both"] in page.locator("h1").inner_text() and f"  {mode['both']} -->" in chart
        mine = {row["phase"]: row["total"] for row in phases if row["mode"] == mode["mode"]}
        for name in ("checkpoint", "restore"):
            assert mode[name] == mine[name] == cycles[int(mode["median cycle"]) - 1][name]


def test_two_captures_are_compared_by_name(visit, tmp_path):
    stock = timed_capture(tmp_path / "stock.ckpt", rank_cycle(7, 1, 64, (1, 16, 8, 1)))
    quick = rank_cycle(7, 1, 64, (1, 2, 4, 1), flags=Flag.ACCELERATED)
    found = ckptscope.report(
        stock, timed_capture(tmp_path / "fast.ckpt", quick), output=tmp_path / "p.html"
    )
    said = "fast.ckpt (fast) is 4.0 times as fast as stock.ckpt (stock): 6.0 ms against 24.0 ms."
    page = visit(found.page)
    assert page.locator("h1").first.inner_text() == found.headline == said
    table = page.locator("#comparison table")
    assert [(row["capture"], row["speed-up"]) for row in rows(table)] == [
        ("stock.ckpt", ""),
        ("fast.ckpt", "4.0x"),
    ]
    assert bottom(table) < 800 and page.title() == "ckptscope: stock.ckpt, fast.ckpt"


def test_wrong_data_is_said_above_all_else(made_up):
    note = {"start_ns": 0, "end_ns": 10**9, "verified": False, "background_ns": 0, "fallback": ""}
    first = made_up(cycles=[note]).locator("body > *").first
    assert first.get_attribute("role") == "alert" and "WRONG after cycle 1" in first.inner_text()


def test_a_link_that_was_not_measured_is_not_claimed(made_up, visit, real):
    claim = "measured in the same run"
    assert claim not in made_up().content() and claim in visit(real).content()


def test_secrets_stay_out(made_up, world, tmp_path):
    command = [
        "/home/me/bin/python3",
        "-u",
        "serve.py",
        "--api-key",
        "sk-SECRET-1",
        "--k=sk-SECRET-2",
    ]
    page = made_up(command=command, clean=False, ended="it refused sk-SECRET-1 and sk-SECRET-2")
    assert page.title() == "ckptscope: python3 serve.py …" and "SECRET" not in page.content()
    for words in (["report"], ["report", "--json"], ["explain"]):
        done = world.ckptscope(*words, tmp_path / "c.ckpt")
        assert "SECRET" not in done.stdout + done.stderr


def test_text_from_a_capture_stays_text(made_up):
    page = made_up(about=HOSTILE, gpu=HOSTILE, kernel=HOSTILE, clean=False, ended=HOSTILE)
    assert "<script>alert(1)</script>" in page.locator(".warning").inner_text()
    assert "\x1b" not in page.content()


BROKEN_WORDS = """() => [...document.querySelectorAll('td')].flatMap(cell => [...cell.childNodes])
    .filter(node => node.nodeType == 3 && !/[ -]/.test(node.data)).filter(node => {
        const range = document.createRange();
        range.selectNode(node);
        return range.getClientRects().length > 1;
    }).map(node => node.data)"""
CLIPPED = """() => [...document.querySelectorAll('body *:not(thead, thead *)')]
    .filter(one => one.getBoundingClientRect().right > innerWidth).map(one => one.tagName)"""


@pytest.mark.parametrize("width", [390, 768, 1280])
def test_no_word_is_broken_and_nothing_hides_at_any_width(visit, real, width):
    page = visit(real, width)
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert page.evaluate(CLIPPED) == [] and page.evaluate(BROKEN_WORDS) == []
    scales = page.evaluate("[...document.images].map(i => i.clientWidth / i.naturalWidth)")
    assert min(scales) > 0.7  # so a chart's text can still be read


FITS = "ts => ts.every(t => t.scrollWidth <= t.clientWidth)"
ARE_TABLES = "ts => ts.every(t => getComputedStyle(t).display == 'table')"


def test_no_column_hides_and_tables_stay_tables_down_to_a_small_laptop(
    visit, every_mode, two_drivers
):
    for page in map(visit, (every_mode, two_drivers)):
        for width, media in ((1280, "screen"), (1024, "screen"), (980, "screen"), (710, "print")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            assert page.locator(".table").evaluate_all(FITS), width
            assert page.locator("table").evaluate_all(ARE_TABLES), width
    assert rows(page.locator("#comparison table").last)[-1]["transfer"] == "115.4 ms"


def test_two_captures_are_compared_mode_by_mode(visit, two_drivers):
    page, (first, second) = visit(two_drivers), ckptscope.report(*TWO_DRIVERS).captures
    table = rows(page.locator("#comparison table"))
    assert [row["capture"] for row in table] == ["580.ckpt", "590.ckpt"] * 5
    for mode, old, new in zip(first.modes, table[::2], table[1::2], strict=True):
        ratio = first.modes[mode].total_ns / second.modes[mode].total_ns
        assert (new["speed-up"], new["against"]) == (f"{ratio:.1f}x", f"580.ckpt ({old['mode']})")
        assert f"{new['mode'].capitalize()}: " in page.locator("h1").first.inner_text()


def test_a_second_capture_that_failed_is_told_first(visit, world, tmp_path):
    failed = timed_capture(tmp_path / "failed.ckpt", rank_cycle(7, 1, 64)[:4])
    found = ckptscope.report(DATA / "stalled.ckpt", failed, output=tmp_path / "p.html")
    said = visit(found.page).locator("body > *").first.inner_text()
    assert said.startswith("failed.ckpt: A checkpoint got no reply") and "not compared" in said
    assert found.findings[0] == said
    assert world.ckptscope("report", DATA / "stalled.ckpt", failed).stdout.startswith(said)


def svg_of(image):
    return base64.b64decode(image.get_attribute("src").partition(",")[2]).decode()


def test_a_checkpoint_has_two_named_rates_and_one_above_the_link_is_explained(visit, every_mode):
    page = visit(every_mode)
    assert rows(page.locator("table"))[-1]["out (of link)"] == "48.0 GiB/s (103%)"
    below = page.locator(".table + p").first.inner_text()
    assert "effective rates" in below and "103% of the link because only 1.6 GiB of 8.5" in below
    out, back = (row["flow rate"] for row in rows(page.locator("table", has_text="zeros"))[-2:])
    title = page.locator("figure img").last.get_attribute("alt")
    assert title.startswith(f"Flow rate, direct, kept copy: {out} out and {back} in")


def pixels(shot):
    return matplotlib.image.imread(io.BytesIO(shot))[..., :3]


def test_a_chart_saved_in_the_dark_has_its_title_and_its_ground(visit, browser, real, tmp_path):
    image = visit(real, scheme="dark").locator("figure img").first
    assert f"<!-- {image.get_attribute('alt')} -->" in svg_of(image)
    viewer = browser.new_page(color_scheme="dark")
    viewer.set_content(f'<body style="background: #fff"><img src="{image.get_attribute("src")}">')
    viewer.add_style_tag(content=":root { color-scheme: dark }")
    lightness = pixels(viewer.locator("img").screenshot()).mean(axis=2)
    assert lightness.mean() < 0.3 and lightness[1:25, 1:-1].max() > 0.8


def test_printing_keeps_the_first_chart_and_dark_ink(visit, real):
    page = visit(real, scheme="dark")
    page.emulate_media(media="print")
    # A browser leaves out the backgrounds that are not marked as exact, and the bars are such.
    adjust = "all => all.map(one => getComputedStyle(one).printColorAdjust)"
    assert {*page.locator(".stack div, .key i").evaluate_all(adjust)} == {"exact"}
    heading = pixels(page.locator("h1").screenshot())
    assert heading.min() < 0.2 and heading.mean() > 0.7


def test_the_dark_theme_reaches_the_charts(visit, real):
    def lightness(scheme, selector):
        shot = visit(real, scheme=scheme).locator(selector).first.screenshot()
        return matplotlib.image.imread(io.BytesIO(shot))[..., :3].mean(axis=2)

    for selector in ("h1", "table", "figure img"):
        dark = lightness("dark", selector)
        assert dark.mean() < 0.3 < 0.8 < dark.max()  # light text on a dark ground
    assert lightness("light", "h1").mean() > 0.7
