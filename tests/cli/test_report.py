import json
import re
from pathlib import Path
from typing import get_args

import pytest
import yaml

from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from weightprint.reports import exports

BASE = llama(layers=2)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def models(tmp_path):
    card = "---\nbase_model: org/base\n---\n"
    folders = {"base": (BASE, None), "chat": (tuned(BASE), card), "fake": (llama(9), card)}
    saved = [save(tmp_path / name, tensors, card=card) for name, (tensors, card) in folders.items()]
    document("index", *saved)


def page(*models):
    assert weightprint("report", *models, "-o", "out/page.html").code == 0
    return Path("out/page.html").read_text("utf-8")


def test_report_writes_a_pair_a_family_or_the_catalogue(models):
    assert "Heat map of drift" in page("base", "chat")
    document("declare", "fake", "--parent", "base")
    assert '<li class="contradicted">' in page("base", "fake")
    assert 'data-name="fake"' in page()
    assert 'data-name="fake"' not in page("chat")
    assert "Give two models" in refusal("report", "base", "chat", "fake", "-o", "page.html")


def test_the_report_of_one_model_names_and_marks_it_and_its_root(models, tmp_path):
    html = page(str(tmp_path / "chat"))
    assert "<title>chat and its family" in html
    assert re.search(r'class="node root"[^>]* data-name="base"', html)
    assert re.search(r'class="node first focus"[^>]* data-name="chat"', html)
    assert "Heat map of drift" in html


def test_export_narrows_to_a_model(models):
    assert yaml.safe_load(weightprint("export", "chat", "--format", "model-card").out) == {
        "base_model": "org/base"
    }
    outcome = weightprint("export", "chat", "--format", "cyclonedx", "-o", "bom.json")
    components = json.loads(Path("bom.json").read_text())["components"]
    assert (outcome.out, {each["name"] for each in components}) == ("", {"base", "chat"})


@pytest.mark.parametrize("name", get_args(exports.Format))
def test_an_empty_catalogue_exports(name):
    assert weightprint("export", "--format", name).code == 0


def test_a_file_wins_over_the_configured_url(monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_URL", "not a URL")
    assert weightprint("export", "--format", "openlineage", "-o", "events.jsonl").code == 0
    assert "must start with http" in refusal("export", "--format", "openlineage")


def test_bad_usage_writes_nothing():
    assert "mermaid" in refusal("export", "--format", "xml", "-o", "out")
    assert "--format openlineage" in refusal("export", "--format", "csv", "--url", "x", "-o", "out")
    assert "absent" in refusal("report", "./absent", "./absent", "-o", "out")
    assert not Path("out").exists()
