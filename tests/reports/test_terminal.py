import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.results import catalogue, crowd, detailed, model, related, screen, shift
from weightprint.reports.terminal import ancestry, views
from weightprint.results import Edge, Indexed, Lineage, Merge, Pair


def with_cells(pair, cells):
    return replace(pair, diff=replace(pair.diff, layers=tuple(cells)))


@pytest.mark.parametrize(
    "pair",
    [
        detailed(layers=30),
        detailed(layers=126, stacks=("encoder", "decoder")),
        detailed(layers=3, stacks=[f"unet.up_blocks.{n}" for n in range(12)]),
        detailed(
            "a/" * 200,
            "模型" * 200,
            prefix="long" * 50,
            changes=("renamed", "layers-dropped", "vocabulary-resized", "permuted", "rescaled"),
            layer_map=tuple((2 * n, n) for n in range(60)),
            evidence=("A long sentence of evidence. " * 9,) * 20,
        ),
        Pair(a="x", b="y", verdict="unrelated", evidence=("No matrix matches.",)),
        Pair(a="x", b="y", verdict="inconclusive"),
    ],
)
def test_a_pair_fits_one_screen_with_its_verdict_first(pair):
    lines = screen(views.pair_view(pair)).splitlines()
    assert len(lines) < 24
    assert lines[0].startswith(pair.verdict)


def test_the_heat_map_shows_one_edited_layer_among_hundreds_without_colour():
    cells = [shift("", n, p, 0.1 * (n == 199 and p == "k")) for n in range(200) for p in "qk"]
    shown = screen(views.pair_view(with_cells(detailed(), cells)))
    assert f"  Q         {'·' * 67}\n  K         {'·' * 66}█\n" in shown
    assert "peak 0.1 in K of layer 199" in shown


def test_one_outlier_does_not_flatten_the_heat_map():
    cells = [shift("", n, "q", 0.01 + n / 1000 if n else 50) for n in range(60)]
    [row] = [
        line
        for line in screen(views.pair_view(with_cells(detailed(), cells))).splitlines()
        if line.startswith("  Q")
    ]
    assert set("▁▂▃▄▅▆▇█") <= set(row)


def test_a_terminal_without_unicode_gets_digits():
    assert "12345678" in screen(views.pair_view(detailed()), encoding="ascii")


@pytest.mark.parametrize(("upstream", "words"), [("a", "B was trained"), ("b", "A was trained")])
def test_the_verdict_names_the_descendant_first(upstream, words):
    assert words in screen(views.pair_view(detailed(upstream=upstream)))


def test_the_reason_for_the_direction_is_not_what_gets_cut():
    evidence = (*("A long sentence of evidence. " * 4,) * 9, "B grew.")
    assert "- B grew." in screen(
        views.pair_view(detailed(evidence=evidence, upstream_reason="B grew."))
    )


def test_lineage_shows_merges_indirect_edges_peers_and_claims():
    assert screen(ancestry.lineage_view(catalogue())).splitlines()[:24] == [
        "Family of 6",
        "└── base",
        "    ├── chat",
        "    │     modified, drift 0.05",
        "    │     claims base: confirmed",
        "    │   ├── chat-q4",
        "    │   │     quantized, drift 0.05",
        "    │   └── merged",
        "    │         from chat: merge weight 0.7",
        "    │         from code: merge weight 0.3",
        "    ├── code",
        "    │     modified, drift 0.05",
        "    └── student",
        "          modified, drift 0.05, indirect",
        "",
        "Family of 2",
        "├── left",
        "│     claims org/absent: unchecked. Not indexed.",
        "└── right",
        "      relative of left: modified, drift 0.2, direction unknown",
        "",
        "No relatives found",
        "└── loner",
        "      claims base: contradicted. No shared weights.",
    ]


def test_a_long_chain_of_checkpoints_keeps_every_name_and_parent():
    shown = screen(ancestry.lineage_view(crowd(1000, 1000, children=1)), width=120)
    assert shown.count("── org/model-") == 1000
    assert "from org/model-0998: modified" in shown


def test_copies_under_one_parent_are_still_shown_as_identical():
    lineage = Lineage(
        models=tuple(map(model, "pxy")),
        pairs=(related("p", "x"), related("p", "y"), related("x", "y", 0.0, kind="identical")),
        tree=tuple(Edge(parent="p", child=child, direct=True) for child in "xy"),
    )
    assert "relative of x: identical" in screen(ancestry.lineage_view(lineage))


def test_new_pairs_take_a_line_each_with_an_arrow_only_from_a_known_ancestor():
    pairs = [
        related("chat", "base", upstream="b"),
        related("chat", "code", 0.2, upstream=None),
        Pair(a="chat", b="blob", verdict="inconclusive"),
    ]
    lines = screen(views.indexed_view(Indexed(models=(model("chat"),), pairs=pairs))).splitlines()
    assert [line.split() for line in lines[-4:-1]] == [
        ["base", "->", "chat", "modified", "0.05"],
        ["chat", "code", "modified", "0.2"],
        ["chat", "blob", "inconclusive", "n/a"],
    ]


def test_a_merge_that_its_parents_do_not_explain_says_so_first():
    merge = Merge(model="m", weights={"p": 0.5}, residual=0.4, explained=False)
    assert screen(views.merge_view(merge)).startswith("These parents do not explain m")


def test_a_merge_without_weights_shows_its_method_and_parents():
    merge = Merge(
        model="m", weights={}, residual=0.01, explained=True, method="ties", parents=("p", "q")
    )
    assert screen(views.merge_view(merge)).strip() == "m is a ties merge of p, q."
    tree = tuple(Edge(parent=p, child="m", direct=True, method="ties") for p in merge.parents)
    shown = screen(ancestry.lineage_view(Lineage(models=(), pairs=(), tree=tree)))
    assert "from p: ties merge" in shown
    assert "from q: ties merge" in shown


def test_an_empty_catalogue_says_how_to_fill_it():
    empty = Lineage(models=(), pairs=(), tree=())
    for view in (ancestry.lineage_view(empty), views.models_view([])):
        assert "weightprint index" in screen(view)


def test_the_text_reports_import_nothing_heavy():
    code = (
        "import sys; from weightprint.reports import exports, json, markdown;"
        "import weightprint.reports.terminal.views;"
        "print(*{'numpy', 'matplotlib', 'jinja2'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
