"""Both pages in a real browser."""

from itertools import combinations

import pytest

from tests.support.browser import browser_page, needs_chromium
from tests.support.results import catalogue, crowd, detailed, related
from weightprint.reports.html.pages import catalogue_page, pair_page
from weightprint.results import Lineage, Pair

pytestmark = needs_chromium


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
    logged, errors[:] = list(errors), []
    assert logged == []
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}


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
    assert page.locator("img").evaluate_all("all => all.map((i) => i.naturalWidth)") == [2000] * 3
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
    page.emulate_media(color_scheme="light")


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
    assert page.locator("img, table").count() == 0
    assert page.is_visible("#limits")


def test_the_catalogue_puts_contradicted_claims_first_and_can_be_searched(visit):
    page = visit(catalogue_page(catalogue()))
    assert "loner claims base" in page.locator("section").first.inner_text()
    assert "merge weight 0.7" in page.locator(".link text").all_text_contents()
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
    box = page.locator(".current rect").bounding_box()
    assert page.inner_text("#found") == "1 of 1,000 models."
    assert 0 < box["x"] < page.viewport_size["width"]
    assert 0 < box["y"] < page.viewport_size["height"]


def test_an_empty_catalogue_says_so(visit):
    page = visit(catalogue_page(Lineage(models=(), pairs=(), tree=())))
    assert page.inner_text("h1") == "The catalogue is empty."
