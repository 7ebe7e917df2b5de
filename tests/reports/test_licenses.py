"""Licences: as cards and GGUF headers declare them, and along an ancestry."""

import json

import pytest

from tests.support.checkpoints import converted, plan, write_gguf
from tests.support.command import document, weightprint
from tests.support.models import llama, save, tuned
from weightprint.pipeline.verify.licenses import is_denied
from weightprint.reports.licenses import license_trails
from weightprint.results import Edge, Lineage, Model

HEADS = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("license: Apache-2.0 # as before", "apache-2.0"),
        ("license: other\nlicense_name: qwen-research\nlicense_link: LICENSE", "qwen-research"),
        ("license: other", "other"),
        ("license: mit\nlicense_name: left-over", "mit"),
        ("license:\n- mit\n- other\nlicense_name: acme\ntags: [a]", "acme, mit"),
        ("license: [mit,\n  cc-by-4.0]", "cc-by-4.0, mit"),
        ("title: a: b: [\nlicense: mit", "mit"),
        ("{license: mit}", "mit"),
        ("license: mit\nbase_model: {a: b}", "mit"),
        ("base_model: [org/base\nlicense: mit", "mit"),
        ("license: null", None),
        ("license: {a: b}", None),
        ("dataset:\n  license: mit", None),
    ],
)
def test_a_cards_licence(front_matter, expected, tmp_path):
    save(tmp_path, llama(layers=1), card=f"---\n{front_matter}\n---\nlicense: gpl-3.0\n")
    assert plan(tmp_path).hints.license == expected


@pytest.mark.parametrize(
    ("declared", "denied", "expected"),
    [
        ("qwen-research", "other", True),
        ("acme, mit", "other", True),
        ("other", "other", True),
        ("apache-2.0, cc-by-nc-sa-4.0, llama3.1, openrail++", "other", False),
        ("(mit or gpl-3.0-only)", "other", False),
        ("mit", "o*", False),
        ("qwen-research", "o*", False),
        ("cc by-nc 4.0", "cc-by-nc-*", True),
        ("cc-by-nc-4.0", "CC BY-NC 4.0", True),
        ("gemma", "llama2, gemma", True),
        ("gpl-3.0-or-later", "gpl-3.0", True),
        ("lgpl-3.0", "gpl-3.0", False),
    ],
)
def test_a_denied_licence_is_caught_in_any_spelling(declared, denied, expected):
    assert is_denied(declared, [denied]) is expected


def test_a_broken_licence_does_not_lose_the_parents(tmp_path):
    save(tmp_path, llama(layers=1), card="---\nlicense: 'mit\nbase_model: org/base\n---\n")
    hints = plan(tmp_path).hints
    assert (hints.license, hints.claimed_parents) == (None, ("org/base",))


def test_a_gguf_header_declares_it_unless_a_card_does(tmp_path):
    keys = HEADS | {"general.license": "other", "general.license.name": "Acme-1"}
    write_gguf(file := tmp_path / "model.gguf", converted(llama(layers=1)), keys=keys)
    assert plan(file).hints.license == "acme-1"
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    assert plan(file).hints.license == "mit"


def test_a_trail_runs_through_every_parent_and_past_one_that_declares_nothing():
    declared = {"root": "gemma", "middle": None, "other": "mit", "merge": "mit", "sibling": "gpl"}
    edges = ("root", "middle"), ("root", "sibling"), ("middle", "merge"), ("other", "merge")
    lineage = Lineage(
        models=tuple(
            Model(name=name, id=name, shards=1, tensors=1, license=each)
            for name, each in declared.items()
        ),
        pairs=(),
        tree=tuple(Edge(parent=a, child=b, direct=True) for a, b in edges),
    )
    trails = license_trails(lineage)
    assert trails["merge"].inherited == {"middle": None, "other": "mit", "root": "gemma"}
    assert (trails["merge"].difference, trails["root"].difference) == ("gemma (root)", "")


def test_a_new_licence_reads_no_weights_and_every_report_shows_the_difference(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "base", llama())
    save(tmp_path / "tune", tuned(llama()), card="---\nlicense: mit\nbase_model: base\n---\n")
    assert [m["license"] for m in document("index", "base", "tune")["models"]] == [None, "mit"]
    (tmp_path / "base/README.md").write_text("---\nlicense: llama3.1\n---\n")
    (base,) = document("index", "base")["models"]
    assert (base["license"], base["bytes_read"], base["version"]) == ("llama3.1", 0, 1)

    assert "licence: mit, but its ancestry has llama3.1 (base)" in weightprint("lineage").out
    weightprint("report", "-o", "page.html")
    assert "<td>mit</td><td>llama3.1 (base)</td>" in (tmp_path / "page.html").read_text("utf-8")
    bom = json.loads(weightprint("export", "--format", "cyclonedx").out)
    tune = next(each for each in bom["components"] if each["name"] == "tune")
    assert tune["licenses"] == [{"license": {"id": "MIT", "acknowledgement": "declared"}}]
    assert tune["pedigree"]["ancestors"][0]["licenses"][0]["license"]["name"] == "llama3.1"
    assert {"name": "weightprint:license:differs", "value": "llama3.1 (base)"} in tune["properties"]
