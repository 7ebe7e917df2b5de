import base64
import io
import re
from dataclasses import replace

from PIL import Image

from tests.support.results import catalogue, crowd, detailed
from weightprint.reports.markdown import index_markdown, pair_markdown
from weightprint.results import Pair, SkippedTensor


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
