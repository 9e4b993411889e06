"""The report, opened in headless Chromium."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from onnx import helper
from playwright.sync_api import sync_playwright

import kernelrt
from kernelrt.debug.performance import html_report
from kernelrt.graph import KernelGraph
from kernelrt.runtime.estimate import PeakRates
from tests.model_builders import model, node, normal

RNG = np.random.default_rng(0)
FEEDS = {"x": normal(RNG, 40, 32)}
PEAK_RATES = PeakRates(100e9, 20e9, "made up for a test")
UNSAFE_NAMES = [
    "</script><script>window.broken = 1</script>",
    "<img src=x onerror='window.broken = 1'><!--<script>",
    "$data ${script} `${window.broken = 1}` &amp; \\u003c \" '",
    "__proto__",
    "\u2028 \u202e \x1b 名前 🙂 " + "long" * 300,
]
DISABLED_FEATURES = "gpu", "quic", "background-networking", "component-update", "sync"
COUNT_BLUE_PIXELS = """id => {
    const canvas = document.querySelector(id), copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const pixels = copy.getImageData(0, 0, canvas.width, canvas.height).data;
    return pixels.filter((alpha, i) => i % 4 == 3 && alpha > 150 && pixels[i - 1] - pixels[i - 3] > 100).length;
}"""
"""A script that counts the pixels of a canvas that have the blue of the first series."""


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("no Chromium: install it, or set CHROMIUM to a Chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[f"--disable-{name}" for name in DISABLED_FEATURES])


@pytest.fixture
def report_page(browser, tmp_path):
    """A context manager that opens a session's report. Any console message or further request fails the test."""

    @contextlib.contextmanager
    def open_report(session, feeds=FEEDS, title="model", width=1200):
        kernelrt.debug.report(session, feeds, path := tmp_path / "report.html", title=title, peak_rates=PEAK_RATES)
        error_messages, requests = [], []
        with contextlib.closing(browser.new_page(viewport={"width": width, "height": 900})) as page:
            page.on("console", lambda message: error_messages.append(message.text))
            page.on("pageerror", error_messages.append)
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert not error_messages
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert "NaN" not in (text := page.inner_text("body"))
            assert "undefined" not in text
        assert (error_messages, requests) == ([], [path.as_uri()])

    return open_report


def build_matmul_chain(names):
    """Build a model with one MatMul for each of `names`, followed by a Softmax."""
    tensors = ["x", *(f"t{index}" for index in range(len(names)))]
    nodes = [helper.make_node("MatMul", [tensors[n], "w"], [tensors[n + 1]], name) for n, name in enumerate(names)]
    return model([*nodes, node("Softmax", tensors[-1], "y")], FEEDS, "y", {"w": np.eye(32, dtype="float32")})


def read_column(page, heading):
    position = page.locator("#tasks th").all_text_contents().index(heading) + 1
    return page.locator(f"#tasks td:nth-child({position})").all_text_contents()


def test_report_shows_unsafe_names_as_text_on_narrow_screen(report_page):
    with report_page(kernelrt.load(build_matmul_chain(UNSAFE_NAMES)), title=UNSAFE_NAMES[0], width=360) as page:
        assert page.text_content("h1") == UNSAFE_NAMES[0]
        assert set(read_column(page, "Nodes")) == {*UNSAFE_NAMES, "Softmax_y"}
        page.click("#placement summary")
        page.wait_for_selector("#placement li")
        assert page.locator("#placement li").all_text_contents() == [*UNSAFE_NAMES, "Softmax_y"]
        for name in UNSAFE_NAMES:
            page.fill("#filter", name)
            page.locator("#tasks tbody tr").press("Enter")
            assert page.locator("#selected li").all_text_contents() == [name]
        assert page.evaluate("[window.broken, document.scripts.length, document.images.length]") == [None, 2, 0]


def test_task_table_sorts_filters_and_paginates(report_page):
    with report_page(kernelrt.load(build_matmul_chain([f"layer{index}" for index in range(120)]))) as page:
        page.click("#tasks button:text-is('#')")
        assert read_column(page, "#") == [*map(str, range(100))]
        page.click("#more")
        page.click("#tasks button:text-is('Nodes')")
        assert read_column(page, "Nodes") == [*(f"layer{index}" for index in range(120)), "Softmax_y"]
        page.fill("#filter", "matmul LAYER11")
        assert read_column(page, "Nodes") == ["layer11", *(f"layer{index}" for index in range(110, 120))]
        page.fill("#filter", "")
        assert page.evaluate(COUNT_BLUE_PIXELS, "#timeline")
        page.click("#operators tr:has-text('Softmax')")
        assert read_column(page, "Nodes") == ["Softmax_y"]


def test_charts_are_drawn_and_respond_to_pointer(report_page):
    with report_page(kernelrt.load(build_matmul_chain(["first", "second"]))) as page:
        for scheme in "dark", "light":
            page.emulate_media(color_scheme=scheme)
            assert all(page.evaluate(COUNT_BLUE_PIXELS, chart) for chart in ("#timeline", "#memory", "#roofline"))
        assert "100 GFLOP/s and 20 GB/s (made up for a test)" in page.text_content("#roofline-note")
        page.click("#tasks tr:has-text('second')")
        page.click("text=Find on the timeline")
        page.keyboard.press("Escape")
        box = page.locator("#timeline").bounding_box()
        for x_offset in range(int(box["width"]) // 2, int(box["width"]), 20):
            page.mouse.move(box["x"] + x_offset, box["y"] + 10)
            if "second" in page.text_content("#tooltip"):
                break
        page.mouse.down()
        page.mouse.up()
        assert page.locator("#selected li").all_text_contents() == ["second"]


def test_report_explains_estimate_and_declined_node(report_page):
    nodes = [node("MatMul", "x w", "h"), node("NonZero", "h", "y")]
    with report_page(kernelrt.load(model(nodes, FEEDS, "y", {"w": normal(RNG, 32, 32)}), ["npu-310", "cpu"])) as page:
        assert "estimates for the chip" in page.text_content("#caveat")
        assert "as stated for npu-310:0: 11,141 GFLOP/s and 46 GB/s" in page.text_content("#roofline-note")
        assert "declined by npu-310:0: the size of its result" in page.text_content("#placement")
        assert "NonZero" not in page.text_content("#operators")
        page.click("text=Measured on the host")
        assert "NonZero" in page.text_content("#operators")
        assert "made up for a test" in page.text_content("#roofline-note")


def test_report_shows_tile_memory_of_ipu(report_page):
    with report_page(kernelrt.load(build_matmul_chain(["only"]), "ipu-gc200")) as page:
        assert page.evaluate(COUNT_BLUE_PIXELS, "#tiles canvas")
        assert "1,472 tiles" in page.text_content("#tiles")
        assert "624 KiB" in page.text_content("#tiles")


def test_report_truncates_timeline_but_counts_every_iteration(report_page, monkeypatch):
    monkeypatch.setattr(html_report, "MAX_SPANS", 30)
    body, graph = KernelGraph(), KernelGraph()
    body.input("iteration", "int64", ())
    body.output("again", body.input("going", "bool", ()))
    body.output("next", body.op("Sin", body.input("state", "float32", (None, 32))))
    graph.output("y", graph.op("Loop", np.int64(77), None, graph.input("x", "float32", ("rows", 32)), body=body))
    with report_page(kernelrt.load(graph)) as page:
        assert "Only the first" in page.text_content("#time-note")
        assert "Sin77" in "".join(page.locator("#tasks tr:has-text('Sin') td").nth(n).text_content() for n in (1, 6))


@pytest.mark.parametrize(
    ("op_type", "x", "device"),
    [("StringConcat", np.array(["a"], object), "cpu"), ("Add", np.zeros((0, 3), "float32"), "npu")],
)
def test_report_renders_run_without_tasks(report_page, op_type, x, device):
    with report_page(kernelrt.load(model([node(op_type, "x x", "y")], {"x": x}, "y"), device), {"x": x}) as page:
        assert "0 FLOP" in page.text_content("#summary")
        page.click("[aria-label='Zoom in']")
