"""Both pages in a real browser."""

import re
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from tests.support.browser import browser_page, needs_chromium
from tests.support.catalogues import CHECKPOINTS, STEPS, grown, workshop
from tests.support.results import catalogue, crowd, detailed, related
from weightprint.reports.html.pages import catalogue_page, pair_page
from weightprint.results import Edge, Lineage, Pair

pytestmark = needs_chromium

DESKTOP, PHONE = {"width": 1280, "height": 1000}, {"width": 360, "height": 780}


@pytest.fixture(scope="module")
def browser():
    with browser_page() as opened:
        yield opened


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and afterwards checks that it logged no error and asked for nothing."""
    page, errors = browser
    path, requests = tmp_path / "page.html", []
    page.on("request", note := lambda request: requests.append(request.url))

    def open_page(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.remove_listener("request", note)
    page.emulate_media(media="null", color_scheme="light")
    page.set_viewport_size(DESKTOP)
    logged, errors[:] = list(errors), []
    assert logged == []
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}


def details(page, *words):
    """The open details, once they hold these words."""
    found = page.locator("dialog[open] #shown")
    for each in words:
        found = found.filter(has_text=each)
    found.wait_for()
    return found


def tab_to(page, words):
    for _ in range(60):
        page.keyboard.press("Tab")
        if words in page.evaluate("document.activeElement.closest('a')?.textContent ?? ''"):
            return
    pytest.fail(f"The Tab key does not reach {words}")


def column(page, number):
    return page.locator(f"#tensors tbody td:nth-child({number})").all_inner_texts()


def test_the_pair_page_has_every_section_and_follows_the_theme(visit):
    lineage = catalogue()
    models = {model.name: model for model in lineage.models}
    page = visit(pair_page(detailed("base", "chat"), models, lineage.claims[:1]))
    assert page.inner_text("h1").startswith("chat was trained, merged or edited from base")
    assert page.locator("section").evaluate_all("all => all.map((each) => each.id)") == [
        *("evidence", "claims", "drift", "layers", "heads", "diff"),
        *("rows", "tensors", "sources", "limits"),
    ]
    assert page.locator("figure:visible").count() == 3
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light


def test_the_table_sorts_and_filters_rows_that_are_not_on_show(visit):
    pair = detailed(layers=12, experts=20)
    page = visit(pair_page(pair, {}, []))
    changed = sorted(tensor.rows_changed for tensor in pair.tensors)
    heading = page.locator("#tensors th", has_text="rows changed")
    heading.click()
    assert list(map(int, column(page, 5))) == changed[::-1][:25]
    heading.locator("button").press("Enter")
    assert list(map(int, column(page, 5))) == changed[:25]
    assert heading.get_attribute("aria-sort") == "ascending"
    page.click("#tensors .more button")
    assert len(column(page, 1)) == 100
    page.fill("#tensors input", "LAYERS.11.19.down")
    assert column(page, 1) == ["model.layers.11.19.down"]


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        (Pair(a="x", b="y", verdict="unrelated"), "No shared weights"),
        (Pair(a="x", b="y", verdict="inconclusive"), "The weights do not settle"),
        (related("x", "y", 0.0, kind="identical"), "exactly the same"),
    ],
)
def test_a_pair_with_nothing_to_draw_has_a_verdict_and_the_limits(visit, pair, words):
    page = visit(pair_page(pair, {}, []))
    assert words in page.inner_text("h1")
    assert page.locator("figure, table").count() == 0
    assert page.is_visible("#limits")


def test_the_catalogue_puts_contradicted_claims_first_and_can_be_searched(visit):
    page = visit(catalogue_page(catalogue()))
    assert "loner claims base" in page.locator("section").first.inner_text()
    assert "weight 0.7" in page.locator(".link text").all_text_contents()
    page.fill("#search", "CHAT")
    assert page.locator(".match > title").all_text_contents() == ["chat", "chat-q4"]
    assert page.locator(".family:visible").count() == 1
    page.fill("#search", "")
    assert page.locator(".family:visible").count() == 2


def test_no_model_or_label_covers_another(visit):
    page = visit(catalogue_page(catalogue()))
    boxes = page.locator(".node rect, .link text").evaluate_all(
        "all => all.map((each) => each.getBoundingClientRect().toJSON())"
    )
    for a, b in combinations(boxes, 2):
        beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


@pytest.mark.parametrize(("family_size", "children"), [(10, 3), (1000, 999), (1000, 1)])
def test_a_search_among_a_thousand_models_brings_the_match_into_view(visit, family_size, children):
    page = visit(catalogue_page(crowd(1000, family_size, children)))
    page.fill("#search", "model-0987")
    page.press("#search", "Enter")
    box = page.locator(".current").bounding_box()
    assert page.inner_text("#found") == "1 of 1,000 models."
    assert 0 < box["x"] < page.viewport_size["width"]
    assert 0 < box["y"] < page.viewport_size["height"]
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert details(page, "Model", "org/model-0987").get_by_text("From org/model-").is_visible()


def test_the_mouse_leads_from_a_model_to_its_evidence_and_back(visit):
    page = visit(catalogue_page(workshop(), details=[detailed("base", "chat")]))
    page.click(".node[data-name=chat]")
    shown = details(page, "Origin")
    for words in (
        "chat claims base",
        "The weights agree.",
        "mit, but its ancestry has llama3 (base)",
    ):
        assert words in shown.inner_text()
    below = shown.locator(".descendants li").all_inner_texts()
    assert below == ["chat-q4", "merged", "vendor (declared)"]
    shown.get_by_role("link", name="Evidence").first.click()
    shown = details(page, "A is B's parent", "28 matrices match.", "The three fit one tree.")
    assert shown.get_by_role("img", name="Heat map of drift").is_visible()
    page.reload()
    details(page, "28 matrices match.")
    page.go_back()
    details(page, "Origin")
    page.click("#close")
    page.locator(".link", has_text="low-rank (rank 8)").locator("rect").click()
    details(page, "8 values stand out.", "exact drift 0.04")


def test_the_keyboard_leads_from_a_line_to_its_evidence_and_back(visit):
    page = visit(catalogue_page(workshop()))
    tab_to(page, line := "merged, from chat: ties merge weight 0.7")
    page.keyboard.press("Enter")
    details(page, "B is a ties merge, in which A has the weight 0.7", "28 matrices match.")
    tab_to(page, "chat")
    page.keyboard.press("Enter")
    details(page, "Origin", "From base")
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "#" not in url)
    assert line in page.evaluate("document.activeElement.textContent")
    page.keyboard.press("Enter")
    details(page, "ties merge")


def test_a_copy_has_the_descendants_of_its_original(visit):
    lineage = grown(crowd(2, 2), Edge(parent="org/model-0000", child="copy", direct=True))
    same = related("copy", "org/model-0000", 0.0, kind="identical")
    lineage = replace(lineage, pairs=(lineage.pairs[0], same), tree=lineage.tree[:1])
    page = visit(catalogue_page(lineage, "copy"))
    assert page.locator("#focus .descendants li").all_inner_texts() == ["org/model-0001"]


def test_roots_are_marked_and_a_declared_line_differs_by_more_than_colour(visit):
    page = visit(catalogue_page(workshop()))
    assert page.locator(".node:has(.tag) > title").all_text_contents() == ["base"]
    look = "(path) => [getComputedStyle(path).strokeDasharray, getComputedStyle(path).markerEnd]"
    measured, declared = (
        page.locator(f".graph .indirect.{basis} .forth").evaluate(look)
        for basis in ("measured", "declared")
    )
    assert all(a != b for a, b in zip(measured, declared, strict=True))


def test_a_run_is_one_node_with_a_timeline_in_order_of_step(visit):
    page = visit(catalogue_page(workshop()))
    assert page.locator(".node[data-name*=checkpoint]").count() == 1
    points = [point.bounding_box() for point in page.locator(".family .timeline circle").all()]
    points.sort(key=lambda point: point["x"])
    assert len(points) == 6
    assert all(earlier["y"] > later["y"] for earlier, later in pairwise(points))
    page.fill("#search", "checkpoint-240")
    page.click(".match")
    rows = [
        row.split("\t")
        for row in details(page, "Training run").locator("tbody tr").all_inner_texts()
    ]
    assert [(int(row[0]), row[1]) for row in rows] == list(zip(STEPS, CHECKPOINTS, strict=True))


@pytest.fixture(scope="module")
def both_pages():
    name = "an-organisation/with-a-long-name-for-its-model" * 2
    pair = detailed(name, layers=40, stacks=("encoder.", "decoder."))
    return {"pair": pair_page(pair, {}, []), "catalogue": catalogue_page(crowd(60, 30, 2))}


@pytest.mark.parametrize(
    ("which", "table", "rows"), [("pair", "#tensors", 560), ("catalogue", "#models", 60)]
)
def test_printing_from_dark_mode_gives_dark_ink_and_every_row(
    visit, both_pages, which, table, rows
):
    page = visit(both_pages[which])
    page.set_viewport_size({"width": 720, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print", color_scheme="dark")
    unfolded = page.locator("details[open]").count()
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    inks = page.evaluate(
        """() => [...document.querySelectorAll("h1, p, th, td, a, text")].map(
            (each) => getComputedStyle(each)[each.tagName === "text" ? "fill" : "color"])"""
    )
    assert max(sum(map(int, re.findall(r"\d+", ink)[:3])) for ink in inks) < 3 * 128
    assert page.locator(f"{table} tbody tr").count() == rows
    assert page.locator("details:not([open])").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 720
    assert page.locator(".scroll").evaluate_all(
        "all => all.every((each) => each.scrollHeight <= each.clientHeight + 1)"
    )
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator(f"{table} tbody tr").count() == 25
    assert page.locator("details[open]").count() == unfolded


@pytest.mark.parametrize("which", ["pair", "catalogue"])
def test_on_a_phone_a_chart_is_whole_and_what_scrolls_says_so(visit, both_pages, which):
    page = visit(both_pages[which])
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    marks = page.locator("figure path, figure text:visible").evaluate_all(
        "all => all.map((each) => each.getBoundingClientRect().toJSON())"
    )
    assert all(mark["left"] >= 0 and mark["right"] <= PHONE["width"] for mark in marks)
    assert bool(marks) == (which == "pair")
    wide = "#tensors" if which == "pair" else ".family"
    page.locator(f"{wide} .cue", has_text="↔").first.wait_for()


def test_a_large_family_is_an_outline_that_opens_at_the_model_asked_for(visit):
    lineage = grown(
        crowd(100, 100),
        Edge(parent="org/model-0003", child="org/model-0050", direct=True, weight=-0.2),
    )
    page = visit(catalogue_page(lineage, "org/model-0050"))
    assert page.locator(".outline .node").count() == 100
    assert page.locator(".outline .node:visible").count() == 1 + 4 * 3
    assert "this model" in page.locator("li:has(> .focus)").inner_text()
    page.get_by_role("link", name="from org/model-0003: merge weight -0.2").click()
    details(page, "A has the weight -0.2")


def test_an_empty_catalogue_says_so(visit):
    page = visit(catalogue_page(Lineage(models=(), pairs=(), tree=())))
    assert page.inner_text("h1") == "The catalogue is empty."
