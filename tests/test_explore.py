"""explore.html, in Chromium."""

import json
import shutil
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright
from support import TINY, cli, read

import cmc
from cmc.errors import InputError

HOSTILE = "</script><img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("explore")
    rows = [
        {"clean": f"{n}a{'b' * n}", "corrupt": f"{n}c{'b' * n}", "correct": "-", "incorrect": "+"} for n in range(5)
    ]
    rows = [row | {side: row[side] + HOSTILE for side in ("clean", "corrupt")} for row in rows]
    (pairs := root / "<img src=x>.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli("run", "--model", TINY, "--pairs", pairs, "--k", "20,60", "--out", root / "run") is None
    return root / "run"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, folder, tmp_path):
    """The file alone, offline. It must raise no error, and ask for nothing but itself."""
    address, problems = (tmp_path / "alone.html").as_uri(), []
    shutil.copy(folder / "explore.html", tmp_path / "alone.html")
    page = browser.new_page(offline=True)
    page.on("request", lambda request: request.url.startswith((address, "blob:")) or problems.append(request.url))
    for event in "pageerror", "console", "dialog":
        page.on(event, lambda problem: problems.append(problem))
    page.goto(address)
    yield page
    page.close()
    assert not problems


def drawn(page):
    return sum(path.get_attribute("d").count("M") for path in page.locator(".edges").first.locator("path").all())


def saved(page, button, path):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    download.value.save_as(path)
    return path


def test_sizes_show_what_validate_measured_and_save_what_it_reads(page, folder, tmp_path):
    point = read(folder / "validation.json")["curve"][1]
    expect(page.locator("#measured")).to_contain_text("not measured")
    page.get_by_role("button", name="60:").click()
    expect(page.locator("#measured")).to_contain_text(f"Faithfulness {point['faithfulness']:.2f}")
    assert drawn(page) == 60

    run = shutil.copytree(folder, tmp_path / "run")
    assert cli("validate", run, "--circuit", saved(page, "Save edges", tmp_path / "edges.txt")) is None
    given = read(run / "validation.json")["curve"][-1]
    assert given["given"] == "edges.txt" and given["circuit"] == pytest.approx(point["circuit"], abs=1e-5)
    picture = ElementTree.parse(saved(page, "Save SVG", tmp_path / "view.svg")).getroot()
    assert picture.tag.endswith("}svg") and set(cmc.load_run(run).attribution.circuit(60).nodes) <= set(
        picture.itertext()
    )

    page.locator("#slider").fill("1.61")
    assert drawn(page) == 5
    page.locator("#slider").press("ArrowRight")
    expect(page.locator("#count")).to_have_value("6")


def test_a_node_shows_its_explanation_as_text_and_the_address_keeps_it(page, folder):
    explanation = cmc.load_run(folder).explanation
    head = next(each for each in explanation.components if each.attends)
    page.locator(f"[data-name='{head.name}']").click()
    expect(page.locator("#panel")).to_contain_text(head.attends[0].to)
    page.locator("#example").select_option("2")
    page.locator("button.token").nth(3).click()
    page.wait_for_url("**query=*")
    page.reload()
    expect(page.locator("#panel h2")).to_contain_text(head.name)
    expect(page.locator("button.token").nth(3)).to_have_attribute("aria-pressed", "true")
    tokens = page.locator("div.tokens").first.locator(".token").all_text_contents()
    assert tokens == explanation.examples[2].tokens[0] and "".join(tokens).endswith(HOSTILE)
    assert page.locator("img").count() == 0 and page.locator("h1").inner_text().endswith("<img src=x>.jsonl")

    page.goto(page.url.partition("#")[0] + "#edges=x&node=constructor&example=length&query=-1")
    expect(page.locator("#panel h2")).to_have_text("The circuit")


def test_the_keyboard_search_pan_and_zoom(page):
    page.keyboard.press("/")
    page.keyboard.type("0.1\n")
    expect(page.locator("#panel h2")).to_contain_text("a0.h1")
    page.keyboard.press("Escape")
    expect(page.locator("#panel h2")).to_have_text("The circuit")
    page.locator("#graph").focus()
    for key in "ArrowDown", "ArrowUp", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#panel")).to_contain_text("Edges in")
    expect(page.locator("[data-name=logits]")).to_be_focused()

    box = page.locator("[data-name=input]").bounding_box
    before = box()
    page.keyboard.press("+")
    assert box()["width"] == pytest.approx(1.25 * before["width"], abs=1)
    page.keyboard.press("0")
    page.mouse.move(20, 400)
    page.mouse.down()
    page.mouse.move(70, 400, steps=2)
    page.mouse.up()
    assert box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    expect(page.locator("#panel h2")).to_contain_text("logits")


def test_in_a_notebooks_cell(page, folder, tmp_path):
    run = cmc.load_run(folder)
    shown = cmc.explore(run.attribution, run.explanation)
    page.goto("about:blank")
    page.set_content(shown._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("[data-name=m0]").click()
    expect(frame.locator("#panel")).to_contain_text("Rank")

    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="not a page"):
        shown.save(tmp_path / "mine.html")
    assert shown.save(tmp_path / "alone.html").read_bytes() == shown.content


def test_the_report_links_to_it(folder):
    report = (folder / "report.html").read_text()
    assert 'href="explore.html"' in report and "<script" not in report
    assert all(f'id="figure-{name}"' in report for name in ("layers", "attention", "neurons"))


def get_parameters(page):
    return dict(parse_qsl(page.evaluate("location.hash")[1:]))


def set_edge_count(page, edge_count):
    page.locator("#count").fill(str(edge_count))
    page.locator("#count").press("Enter")


def get_screen_width(locator):
    """Return the widest rendered stroke of the matching paths, in screen pixels."""
    get_width = "path => parseFloat(getComputedStyle(path).strokeWidth) * path.getScreenCTM().a"
    return max(locator.evaluate_all(f"paths => paths.map({get_width})"))


def test_back_and_forward_step_through_the_views(page):
    page.locator("[data-name=m0]").click()
    page.locator("[data-name=m1]").click()
    initial_count = page.locator("#count").input_value()
    for _ in range(3):  # these share one history entry
        page.locator("#slider").press("ArrowLeft")
    final_count = page.locator("#count").input_value()
    page.locator("[data-name=logits]").click()

    for heading, edge_count in [("m1", final_count), ("m1", initial_count), ("m0", initial_count)]:
        page.go_back()
        expect(page.locator("#panel h2")).to_contain_text(heading)
        expect(page.locator("#count")).to_have_value(edge_count)
    page.go_back()
    expect(page.locator(".node[aria-pressed=true]")).to_have_count(0)
    page.go_forward()
    expect(page.locator(".node[aria-pressed=true]")).to_have_attribute("data-name", "m0")


def test_repeating_a_search_selects_the_node_again(page):
    for _ in range(2):
        page.locator("[data-name=m1]").click()
        page.keyboard.press("/")
        page.keyboard.type("m0\n")
        assert get_parameters(page)["node"] == "m0"


def test_slider_arrow_keys_stop_at_measured_sizes(page):
    for start_count, key, expected_counts in [(57, "ArrowRight", [60, 66]), (22, "ArrowLeft", [20, 18])]:
        set_edge_count(page, start_count)
        for expected_count in expected_counts:
            page.locator("#slider").press(key)
            assert int(page.locator("#count").input_value()) == expected_count


# Samples each rendered edge, and counts those that enter a node's rectangle. An edge ends on its own nodes' borders.
COUNT_OBSCURED_EDGES = """() => {
  const boxes = [...document.querySelectorAll(".node rect")].map(rect => rect.getBoundingClientRect());
  const isInside = ({ x, y }) =>
    boxes.some(box => x > box.left + 1 && x < box.right - 1 && y > box.top + 1 && y < box.bottom - 1);
  const paths = [...document.querySelector(".edges").children];
  const matrix = paths[0].getScreenCTM();
  const probe = paths[0].cloneNode();
  return paths.flatMap(path => path.getAttribute("d").split(/(?=M)/)).filter(data => {
    probe.setAttribute("d", data);
    const sampleCount = Math.floor(probe.getTotalLength() / 6);
    const points = Array.from({ length: sampleCount }, (_, index) => probe.getPointAtLength(6 * index));
    return points.some(point => isInside(point.matrixTransform(matrix)));
  }).length;
}"""


@pytest.mark.parametrize(("width", "height", "edge_count"), [(1280, 720, 100), (700, 330, 1000)])
def test_no_edge_passes_behind_a_node(page, width, height, edge_count):
    page.set_viewport_size({"width": width, "height": height})
    set_edge_count(page, edge_count)
    assert drawn(page) >= 100
    assert page.evaluate(COUNT_OBSCURED_EDGES) == 0


def test_legend_width_sample_matches_the_strongest_edge_at_every_zoom(page):
    page.locator("#graph").focus()
    sample_widths = []
    for keys in "0", "----", "++++++++":
        page.keyboard.type(keys)
        expect(page.locator(".legend")).not_to_have_attribute("visibility", "hidden")
        sample_widths.append(get_screen_width(page.locator(".width-sample")))
        assert sample_widths[-1] == pytest.approx(get_screen_width(page.locator(".edges path")), rel=1e-3)
    assert sample_widths[1] < sample_widths[0]


def test_legend_gives_the_score_of_a_node_colour(page, folder):
    top_component = max(cmc.load_run(folder).attribution.summary.components, key=lambda component: abs(component.score))
    node_fill = page.locator(f"[data-name='{top_component.name}'] rect").get_attribute("fill")
    label = page.locator(f".node-sample[fill='{node_fill}'] + text").text_content()
    assert float(label.split()[-1].replace("\N{MINUS SIGN}", "-")) == pytest.approx(top_component.score, rel=1e-2)


def test_clicking_an_edge_shows_it_and_keeps_the_selected_node(page, tmp_path):
    set_edge_count(page, 1)
    edge_name = saved(page, "Save edges", tmp_path / "edges.txt").read_text().strip()
    page.locator("[data-name=logits]").click()
    midpoint = page.locator(".edges path").first.evaluate(
        """path => {
          const { x, y } = path.getPointAtLength(path.getTotalLength() / 2).matrixTransform(path.getScreenCTM());
          return { x, y };
        }"""
    )
    page.mouse.click(midpoint["x"], midpoint["y"])
    page.reload()
    assert get_parameters(page)["edge"] == edge_name
    expect(page.locator("#edge-details")).to_contain_text(edge_name.partition("->")[0])
    expect(page.locator(".selected-edge")).to_have_count(1)
    expect(page.locator(".node[aria-pressed=true]")).to_have_attribute("data-name", "logits")

    page.locator("#graph").click(position={"x": 5, "y": 5})
    expect(page.locator(".node[aria-pressed=true], .selected-edge, #edge-details")).to_have_count(0)


@pytest.mark.parametrize(("width", "height"), [(640, 800), (640, 400)])
def test_small_windows_show_the_graph_and_the_details(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.locator("[data-name=m0]").click()
    for selector in "#panel h2", "#search", "[data-name=input]", "[data-name=logits]":
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]") == [width, height]


def test_page_holds_no_absolute_path(folder):
    content = (folder / "explore.html").read_text()
    assert TINY.name in content
    assert str(TINY.parent) not in content and str(folder.parent) not in content
