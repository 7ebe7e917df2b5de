from dataclasses import replace

import pytest

from tests.support.catalogues import CHECKPOINTS, STEPS, grown, training_run
from tests.support.results import related
from weightprint.reports.families import families
from weightprint.reports.graphs import mermaid
from weightprint.reports.html.catalogue import Catalogue
from weightprint.reports.html.pages import catalogue_page
from weightprint.results import Edge


def edge(parent, child):
    return Edge(parent=parent, child=child, direct=True)


def graph_of(lineage):
    [graph] = Catalogue(lineage).graphs
    return graph


def test_the_timeline_is_the_drift_from_where_the_run_began():
    [run] = graph_of(training_run()).runs
    assert run.origin == "base"
    assert list(run.drifts.values()) == pytest.approx([step**0.5 / 200 for step in STEPS])


def test_without_the_pairs_for_that_it_is_the_drift_of_each_stretch():
    lineage = training_run()
    ends = {(e.parent, e.child) for e in lineage.tree}
    near = tuple(pair for pair in lineage.pairs if (pair.a, pair.b) in ends)
    [run] = graph_of(replace(lineage, pairs=near)).runs
    assert (run.origin, list(run.drifts)) == (None, CHECKPOINTS[1:])


def test_a_final_model_that_copies_a_middle_checkpoint_hangs_from_the_folded_run():
    before, best, after = CHECKPOINTS[1:4]
    lineage = grown(training_run(), edge(before, "final"), edge("final", after))
    lineage = replace(
        lineage,
        pairs=(*lineage.pairs, related("final", best, 0.0, kind="identical")),
        tree=tuple(e for e in lineage.tree if e.parent != best),
    )
    graph = graph_of(lineage)
    assert list(graph.members) == ["base", "final", CHECKPOINTS[0]]
    assert [(x.start, x.end) for x in graph.links] == [("base", CHECKPOINTS[0]), (before, "final")]


def test_a_run_with_no_catalogued_base_is_a_root_and_drifts_from_its_first_checkpoint():
    whole = training_run()
    pairs = tuple(pair for pair in whole.pairs if pair.a != "base")
    lineage = replace(whole, models=whole.models[1:], pairs=pairs, tree=whole.tree[1:])
    assert graph_of(lineage).runs[0].origin == CHECKPOINTS[0]
    assert catalogue_page(lineage).count('class="node first root run"') == 1


def test_a_run_with_another_model_between_its_checkpoints_stays_unfolded():
    lineage = grown(training_run(), edge(CHECKPOINTS[0], "other"), edge("other", CHECKPOINTS[3]))
    graph = graph_of(lineage)
    assert (len(graph.members), len(graph.runs)) == (8, 1)


def test_a_merge_with_no_weights_still_names_its_method():
    merge = Edge(parent="base", child="mix", direct=True, method="dare")
    page = catalogue_page(grown(training_run(), merge))
    assert ">dare merge</text>" in page
    assert "B is a dare merge, and A is one of its parents." in page


def test_mermaid_draws_successive_checkpoints_downwards_in_order_of_step():
    lines = mermaid(families(training_run())).splitlines()
    assert lines[0] == "flowchart TD"
    assert [line.split('"')[1] for line in lines[2:8]] == CHECKPOINTS
