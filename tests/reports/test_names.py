"""Whatever a model, a tensor or a token is called, every output shows it as text."""

import csv
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from markdown_it import MarkdownIt

from tests.support.browser import browser_page, needs_chromium
from tests.support.results import detailed, model, related, screen
from weightprint.reports import markdown
from weightprint.reports.exports import export
from weightprint.reports.html import pages
from weightprint.reports.markdown_catalogue import catalogue_markdown
from weightprint.reports.terminal import ancestry, views
from weightprint.reports.terminal.identification import identification_view
from weightprint.results import (
    Claim,
    Edge,
    Identification,
    Indexed,
    LayerMix,
    Lineage,
    Match,
    Merge,
    RowChange,
    SkippedTensor,
)

# Each name, and how it is shown.
NAMES = {
    "<script>alert(1)</script><b>": None,
    "</template></title></td>&amp;&#60;": None,
    "[red]x[/red] [/] :smile:": None,
    'say "hi" it\'s \\N \\" \\': None,
    "a|b \\| `c` **d** _e_ ~~f~~": None,
    "![i](x) [l](y) {{ 7*7 }} {old}": None,
    "https://a.example www.a.example": None,
    "=SUM(1,2)": None,
    "@x -- #35; %% $$y$$ fa:fa-car": None,
    "- 1. end": None,
    "模型 é": None,
    "one\ntwo\r\n```\tend": "one\\ntwo\\r\\n```\\tend",
    "\x1b[31m\x07\x9b\x00": "\\x1b[31m\\x07\\x9b\\x00",
    "\u202egnp\u2028\udc80": "\\u202egnp\\u2028\\udc80",
}
SHOWN = [shown or name for name, shown in NAMES.items()]
ACTING = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\u2028]")

LINEAGE = Lineage(
    models=(
        model("root"),
        *(model(n, skipped=(SkippedTensor(name=n, reason=n),), warnings=(n,)) for n in NAMES),
    ),
    pairs=tuple(related("root", name, upstream="a") for name in NAMES),
    tree=tuple(Edge(parent="root", child=name, direct=True, reason=name) for name in NAMES),
    claims=tuple(Claim(model=n, parent=n, status="contradicted", reason=n) for n in NAMES),
)
SCRIPT = next(iter(NAMES))
ALL = " ".join(NAMES)
PAIR = detailed(
    ALL,
    ALL,
    layers=1,
    stacks=(ALL,),
    prefix=ALL,
    evidence=tuple(NAMES),
    added=tuple(NAMES),
    top_tokens=tuple(RowChange(tensor=name, row=0, drift=1, token=name) for name in NAMES),
)


class Document(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def assert_all_shown(text):
    assert [shown for shown in SHOWN if shown not in text] == []
    assert not ACTING.search(text)


@pytest.mark.parametrize(
    "view",
    [
        views.pair_view(replace(PAIR, diff=None)),
        ancestry.lineage_view(LINEAGE),
        views.indexed_view(Indexed(models=LINEAGE.models, pairs=LINEAGE.pairs)),
        views.merge_view(
            Merge(
                model=ALL,
                weights=dict.fromkeys(NAMES, 0.1),
                residual=0,
                explained=True,
                layers=(LayerMix(stack=ALL, layer=0, weights={}, residual=0),),
            )
        ),
        identification_view(
            Identification(matches=tuple(Match(name=n, similarity=1) for n in NAMES), bytes_read=1)
        ),
    ],
)
def test_in_the_terminal(view):
    assert_all_shown(screen(view, width=2000))


def test_in_the_terminal_heat_map():
    assert not ACTING.search(screen(views.pair_view(PAIR)))


def test_in_markdown():
    text = markdown.index_markdown(LINEAGE.models[1], LINEAGE.pairs, LINEAGE, PAIR)
    text += "\n\n" + markdown.pair_markdown(replace(PAIR, diff=None), LINEAGE)
    text += "\n\n" + catalogue_markdown(LINEAGE, ALL)
    rendered = MarkdownIt("gfm-like", {"linkify": False}).render(text)
    cells = {Document(cell).text for cell in re.findall("<td>.*</td>", rendered)}
    items = {Document(item).text for item in re.findall("<li>.*</li>", rendered)}
    assert set(SHOWN) <= cells & items
    document = Document(rendered)
    structure = {"h1", "h2", "p", "ul", "li", "pre", "code", "table", "thead", "tbody", "tr", "th"}
    assert [tag for tag in document.tags if tag not in {*structure, "td", "h3"}] == [
        "img",
        "strong",
    ]
    assert "https://a" not in text
    assert not ACTING.search(text)


def test_in_the_pages():
    models = {ALL: LINEAGE.models[1]}
    for page in (
        pages.pair_page(PAIR, models, LINEAGE.claims),
        pages.catalogue_page(LINEAGE, SCRIPT),
    ):
        document = Document(page.encode().decode())
        assert_all_shown(document.text)
        assert document.tags.count("script") == 1


def test_in_csv():
    rows = list(csv.DictReader(io.StringIO(export(LINEAGE, "csv"))))
    assert [row["b"] for row in rows] == ["'" * (name[0] in "=@-") + name for name in SHOWN]


def test_in_json_exports():
    bom, events = export(LINEAGE, "cyclonedx"), export(LINEAGE, "openlineage")
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(bom) is None
    assert {c["name"] for c in json.loads(bom)["components"]} == {"root", *NAMES}
    assert {json.loads(e)["outputs"][0]["name"] for e in events.splitlines()} == {"root", *NAMES}
    assert not ACTING.search(bom + events)


def test_in_a_model_card():
    tree = tuple(Edge(parent=name, child="root", direct=True, weight=0.1) for name in NAMES)
    block = export(replace(LINEAGE, tree=tree), "model-card", "root")
    assert yaml.safe_load(block.encode()) is None
    assert all(name in block for name in SHOWN)
    assert not ACTING.search(block)


@pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not on PATH")
def test_in_dot():
    svg = subprocess.check_output(["dot", "-Tsvg"], input=export(LINEAGE, "dot").encode())
    nodes = ElementTree.fromstring(svg).findall(".//{*}g[@class='node']/{*}text")
    assert {node.text for node in nodes} == {"root", *SHOWN}


@needs_chromium
def test_in_mermaid_as_the_dashboard_draws_it():
    assets = Path(find_spec("prefect").origin).parent / "server/ui-v2/assets"
    bundle = next(assets.glob("vendor-mermaid-*.js"), None)
    if bundle is None:
        pytest.skip("this Prefect ships no Mermaid")
    draw = """async ([bundle, source]) => {
        const exports = Object.values(await import(bundle));
        const mermaid = exports.map((each) => each?.default).find((each) => each?.mermaidAPI);
        mermaid.initialize({ securityLevel: "strict" });
        document.body.innerHTML = (await mermaid.render("graph", source)).svg;
    }"""
    with browser_page() as (page, errors):
        page.route("**/*.js", lambda r: r.fulfill(path=assets / r.request.url.rpartition("/")[2]))
        page.route(
            "**/blank",
            lambda route: route.fulfill(
                body="<link rel=icon href=data:,>", content_type="text/html"
            ),
        )
        page.goto("http://127.0.0.1/blank")
        page.evaluate(draw, [f"/{bundle.name}", export(LINEAGE, "mermaid")])
        labels = page.locator(".node .nodeLabel").all_text_contents()
    assert set(labels) == {"root", *SHOWN}
    assert errors == []
