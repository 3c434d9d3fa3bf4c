"""The reports, in headless Chromium."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support.tampering import flip_tensor

QUIET = "gpu quic background-networking component-update sync"
HOSTILE = "</script><img src=x onerror=console.error(1)><!--$title"
in_browser = pytest.mark.real_server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        assert shutil.which("chromium"), "install Chromium"
        flags = [f"--disable-{feature}" for feature in QUIET.split()]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visit(browser, fsio_):
    """Writes a report and opens it. It must log nothing, and ask for nothing else."""
    seen, pages = [], []

    def open_report(*arguments, status=0, width=1280):
        fsio_(*arguments, "--html", "report.html", "--overwrite", status=status)
        pages.append(page := browser.new_page(viewport={"width": width, "height": 900}))
        for event in "console", "pageerror":
            page.on(event, lambda message: seen.append(str(message)))
        page.on("request", lambda r: r.url.endswith("/report.html") or seen.append(r.url))
        page.goto(Path("report.html").resolve().as_uri())
        page.wait_for_selector(".tiles")
        return page

    yield open_report
    for page in pages:
        page.close()
    assert seen == []


def layers():
    random = np.random.default_rng(0)
    shapes = {"attn.weight": (8, 8), "mlp.weight": (8, 32), "mlp.bias": (32,)}
    return {
        f"h.{i}.{name}": random.normal(size=shape) * ("bias" not in name)
        for i in range(12)
        for name, shape in shapes.items()
    }


def names(page, table=0):
    return page.locator(".grid").nth(table).locator("tr[id] .name").all_inner_texts()


@in_browser
def test_a_checkpoint_is_clicked_searched_and_sorted(visit):
    tree = layers() | {HOSTILE: np.arange(3), "best": np.inf, "note": "text"}
    tree["h.3.mlp.weight"][0, 0] = np.nan
    tree["h.5.attn.weight"] *= 0
    tree["h.9.mlp.weight"] *= 100
    checkpoint.save("model", tree, metadata={HOSTILE: HOSTILE})
    page = visit("inspect", "model")
    assert [item.split()[:2] for item in page.locator(".concerns li").all_inner_texts()] == [
        ["non-finite", "h.3.mlp.weight"],
        ["dead", "h.5.attn.weight"],
        ["outlying", "h.9.mlp.weight"],
    ]
    page.get_by_role("button", name="h.9.mlp.weight").click()
    assert page.locator("aside h3").inner_text() == "h.9.mlp.weight"
    page.keyboard.press("ArrowUp")
    assert page.locator("aside h3").inner_text() == "h.9.mlp.bias"

    page.get_by_role("searchbox").fill("H.1*attn")
    assert names(page) == ["h.1.attn.weight", "h.10.attn.weight", "h.11.attn.weight"]
    page.get_by_role("searchbox").fill("attn")
    page.get_by_role("button", name="std").click()
    attention = [name for name in tree if "attn" in name]
    assert names(page) == sorted(attention, key=lambda name: -tree[name].std())
    assert page.locator("tr[id] svg").count() == 11
    page.get_by_role("searchbox").fill("img")
    assert names(page) == [HOSTILE] and page.locator("img").count() == 0

    page.locator(".map > button").first.press("Enter")
    page.keyboard.press("Enter")
    assert page.locator(".crumbs button").all_inner_texts() == ["all", "h", "0"]
    page.keyboard.press("Escape")
    assert page.locator(".map > button").count() == 12


@in_browser
def test_a_run_marks_its_best_and_damaged_steps_on_a_narrow_window(visit):
    with checkpoint.Manager("run") as manager:
        for step, loss in enumerate([3, 1, 2, np.nan, 2.5]):
            manager.save(step, {"w": np.arange(9.0)}, metrics={"loss": loss, HOSTILE: 1})
    for step in 1, 4:
        flip_tensor(f"run/ckpt-{step}", "w")
    page = visit("inspect", "run", status=1, width=360)
    marks = page.locator(".grid").first.locator("tr[id] td:first-child").all_text_contents()
    assert marks == ["ckpt-0", "ckpt-1damaged", "ckpt-2best", "ckpt-3", "ckpt-4latestdamaged"]
    assert page.locator("figure").first.locator("line.damaged").count() == 2
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360


@in_browser
def test_a_diff_shows_which_depth_moved(visit):
    old = layers()
    checkpoint.save("a", old | {"gone": 1})
    checkpoint.save("b", old | {"h.7.mlp.weight": old["h.7.mlp.weight"] * 1.5, HOSTILE: "x"})
    page = visit("diff", "a", "b", status=1)
    assert page.locator("td.heat").get_attribute("title") == "h.7.mlp.weight: relative L2 0.5"
    page.locator("td.heat").click()
    assert "h.7.mlp.weight" in page.locator("[aria-selected=true]").inner_text()
    assert "equal" in visit("diff", "a", "a").locator(".tiles").inner_text()


@in_browser
def test_a_large_page_is_packed_and_draws_only_the_rows_in_view(visit):
    checkpoint.save("many", {f"{'long' * 50}{n}": np.zeros(n % 3, int) for n in range(6000)})
    page = visit("inspect", "many")
    assert Path("report.html").stat().st_size < 200_000 and len(names(page)) < 100
    page.locator(".grid").press("End")
    assert names(page)[-1].endswith("long5999")
    checkpoint.save("empty", {})
    assert "none" in visit("inspect", "empty").locator(".tiles").inner_text()


@in_browser
def test_the_picture_of_a_diff_keeps_roles_apart_and_leaves_out_random_states(visit):
    for name, n in ("a", 1), ("b", 2):
        tree = {f"h.{i}.fc{j}.experts.{k}": np.full(2, n * 1.0) for i, j, k in np.ndindex(2, 2, 2)}
        checkpoint.save(name, tree | {"rng": np.full(9, n, np.uint8)})
    roles = visit("diff", "a", "b", status=1).locator(".moves th[scope=row]").all_inner_texts()
    assert roles == ["h.*.fc0.experts.*", "h.*.fc1.experts.*"]
    for name, n in ("c", 1), ("d", 2):
        checkpoint.save(name, {f"layer{d}.w": np.full(2, n * 1.0) for d in ("1.0", "1.10", "1.2")})
    depths = visit("diff", "c", "d", status=1).locator(".moves th[scope=col]").all_inner_texts()
    assert depths == ["1.0", "1.2", "1.10"]


@in_browser
def test_a_tied_array_is_counted_once_and_a_long_name_keeps_its_end(visit):
    tied, name = np.arange(100.0), "long_" * 30 + "end"
    checkpoint.save("model", {"embedding": tied, name: tied})
    page = visit("inspect", "model", width=360)
    assert page.locator(".tiles dd").all_inner_texts()[1:4] == ["2", "100", "800 B"]
    cell = page.locator("tr[id] td:first-child").last
    box, badge = cell.bounding_box(), cell.locator(".badge").bounding_box()
    assert badge["x"] + badge["width"] <= box["x"] + box["width"]


def test_a_page_goes_to_any_uri_or_to_stdout_and_replaces_nothing(fsio_, model, any_uri):
    fsio_("inspect", model, "--html", f"{any_uri}/new/page.html")
    page = fsio.read_bytes(f"{any_uri}/new/page.html").decode()
    assert page == fsio_("inspect", model, "--html").out and "layers/11/kernel" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)
    again = fsio_("diff", model, model, "--html", f"{any_uri}/new/page.html", status=2)
    assert "--overwrite" in again.err
    assert ".html" in fsio_("inspect", model, "--html", "model.index", "--overwrite", status=2).err
