import base64
import io
import re
from dataclasses import replace

from PIL import Image

from tests.support.results import catalogue, crowd, detailed, model
from weightprint.reports.markdown import index_markdown, pair_markdown
from weightprint.reports.markdown_catalogue import catalogue_markdown
from weightprint.results import (
    Explanation,
    Lineage,
    Operation,
    Pair,
    RowChange,
    SkippedTensor,
    Unread,
)


def test_a_pair_shows_its_family_a_heat_map_and_the_diff():
    text = pair_markdown(detailed("base", "chat"), catalogue())
    assert '```mermaid\nflowchart TD\n    m0["base"]' in text
    assert "| chat | base | confirmed |" in text
    assert "(Q and O shifted, K did not) in layers 1-2, 4." in text
    [picture] = re.findall(r"\(data:image/png;base64,(.*)\)", text)
    assert Image.open(io.BytesIO(base64.b64decode(picture))).width == 650


def test_strangers_get_no_picture_and_no_line_between_them():
    text = pair_markdown(Pair(a="x", b="y", verdict="unrelated"))
    assert "No shared weights were found between x and y." in text
    assert not re.search("data:image|-->|-\\.-", text)


def test_a_summary_stays_small_and_keeps_the_parent_in_a_huge_family():
    lineage = crowd(1000, 1000, children=999)
    skipped = tuple(SkippedTensor(name="n" * 5000, reason="why") for _ in range(5000))
    model = replace(lineage.models[-1], skipped=skipped)
    text = index_markdown(model, lineage.pairs, lineage, detailed(layers=126))
    assert len(text) < 100_000
    assert f'["{model.name}"]' in text
    assert '["org/model-0000"]' in text
    assert "Not drawn: 970 more distant relatives." in text


def test_a_claim_on_a_third_model_is_not_shown_as_the_pairs():
    assert "confirmed" not in pair_markdown(
        Pair(a="loner", b="chat", verdict="unrelated"), catalogue()
    )


def test_what_was_done_is_shown_once_it_is_known():
    lora = Operation(type="low-rank", tensors=("q", "v"), rank=8, drift=0.02, evidence="A gap.")
    token = RowChange(tensor="embedding", row=2, drift=0.8, token="end")
    found = Explanation(a="base", b="chat", operations=(lora,), top_tokens=(token,), unread=("k",))
    text = pair_markdown(detailed("base", "chat", explanation=found))
    assert "| low-rank (rank 8) | 2 | 0.02 | A gap. |" in text
    assert "| end | 2 | 0.8 |" in text
    assert "Left out of the sample: 1 changed tensor." in text
    assert "What was done" not in pair_markdown(detailed())

    lineage = catalogue()
    tree = [
        replace(e, method="ties") if e.weight else replace(e, operations=(lora,))
        for e in lineage.tree
    ]
    text = catalogue_markdown(replace(lineage, tree=tuple(tree)), "store")
    assert re.search(r"\| chat \| from base: .*low-rank \(rank 8\)", text)
    assert re.search(r"\| merged \| from chat: ties merge weight 0.7", text)


def test_the_catalogue_has_doubts_first_and_takes_no_unread_model_for_a_loner():
    lineage = catalogue()
    unread = (Unread(name="garbled", reason="Why."),)
    lineage = replace(lineage, models=(*lineage.models, model("garbled")), unread=unread)
    text = catalogue_markdown(lineage, "store")
    parts = ["**1 contradicted claim.**", "| loner | base | contradicted |", "| garbled | Why. |"]
    parts += ["### base: 6 models", "### left: 2 models", "## No relative found", "| confirmed |"]
    assert sorted(parts, key=text.index) == parts
    assert text.count("garbled") == 1
    assert "holds no model" in catalogue_markdown(Lineage(models=(), pairs=(), tree=()), "store")


def test_a_catalogue_of_1000_lists_every_model_and_stays_small():
    for lineage in (crowd(1000, 10), crowd(1000, 1000, children=1)):
        text = catalogue_markdown(lineage, "store")
        assert len(set(re.findall(r"^\| (org\S+) \|", text, re.MULTILINE))) == 1000
        assert len(text) < 150_000


def test_a_bushy_family_is_drawn_only_as_far_as_can_be_read():
    assert "Not drawn: 18 more distant relatives." in catalogue_markdown(crowd(25, 25), "store")
    assert "Not drawn" not in catalogue_markdown(crowd(25, 25, children=1), "store")


def test_the_catalogue_gives_no_all_clear_that_was_not_measured():
    unsure = Pair(a="x", b="y", verdict="inconclusive", evidence=("Only the norms agree.",))
    lineage = Lineage(models=(model("x"), model("y")), pairs=(unsure,), tree=())
    text = catalogue_markdown(lineage, "store")
    assert "| x | y | Only the norms agree. |" in text
    assert ("No relative found" in text, "No claim is doubtful" in text) == (False, True)

    damaged = (Unread(name="x", reason="A part is lost.", damaged=True),)
    text = catalogue_markdown(replace(lineage, unread=damaged), "store")
    assert "the claims of 1 model were not judged" in text
    assert "No claim is doubtful" not in text


def test_a_line_to_a_folded_run_says_which_checkpoint_was_measured():
    chain = crowd(4, 4, children=1)
    base, one, two, last = chain.models
    run = replace(one, run="run", step=10), replace(two, run="run", step=20)
    text = catalogue_markdown(replace(chain, models=(base, *run, last)), "store")
    assert sorted(re.findall(r'(\w+ step \d+)"\|', text)) == ["from step 20", "to step 10"]


def test_a_report_names_licences_and_what_was_imported():
    lineage = crowd(2, 2)
    base, child = lineage.models
    assert "Licences" not in pair_markdown(lineage.pairs[0], lineage)

    base = replace(base, license="cc-by-nc-4.0", imported=True)
    lineage = replace(lineage, models=(base, child := replace(child, license="mit")))
    (pair,) = lineage.pairs
    for text in (pair_markdown(pair, lineage), index_markdown(child, [pair], lineage, pair)):
        assert f"| {child.name} | mit | cc-by-nc-4.0 ({base.name}) |" in text
        assert f"{base.name} was imported from a pack" in text
