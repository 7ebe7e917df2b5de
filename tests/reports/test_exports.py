import csv
import io
import json
import os
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jsonschema
import pytest
import yaml
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from huggingface_hub import ModelCard

from tests.support.results import catalogue, model, related
from weightprint.errors import MissingExtraError, SourceError, UsageError
from weightprint.reports.exports import export, send
from weightprint.results import Claim, Edge, Lineage

PARENTS = {"chat": ["base"], "code": ["base"], "chat-q4": ["chat"], "merged": ["chat", "code"]}
EMPTY = Lineage(models=(), pairs=(), tree=())


def events(lineage):
    return [json.loads(line) for line in export(lineage, "openlineage").splitlines()]


def related_by(bom, key):
    found = {c["name"]: c.get("pedigree", {}).get(key) for c in json.loads(bom)["components"]}
    return {name: sorted(c["name"] for c in others) for name, others in found.items() if others}


@pytest.mark.parametrize(
    "lineage",
    [catalogue(), EMPTY, replace(EMPTY, models=(model("m", sha256={"m.gguf": "ab" * 32}),))],
)
def test_the_bom_validates_against_the_official_schema(lineage):
    assert (
        JsonStrictValidator(SchemaVersion.V1_6).validate_str(export(lineage, "cyclonedx")) is None
    )


def test_only_parents_are_ancestors_and_other_relatives_are_variants():
    bom = export(catalogue(), "cyclonedx")
    assert related_by(bom, "ancestors") == PARENTS
    assert related_by(bom, "variants") == {
        "student": ["base"],
        "left": ["right"],
        "right": ["left"],
    }


def test_only_parents_are_inputs_of_a_run():
    found = events(catalogue())
    inputs = {e["outputs"][0]["name"]: [i["name"] for i in e["inputs"]] for e in found}
    assert {name: parents for name, parents in inputs.items() if parents} == PARENTS
    assert [event["eventType"] for event in found] == ["START", "COMPLETE"] * len(inputs)
    assert len({event["run"]["runId"] for event in found}) == len(inputs)


def test_events_have_the_fields_and_formats_that_openlineage_requires():
    conforms = jsonschema.FormatChecker(["uri", "uuid", "date-time"]).conforms
    for event in events(catalogue()):
        facets = event["outputs"][0]["facets"].values()
        uris = [event["producer"], event["schemaURL"]]
        uris += [facet[key] for facet in facets for key in ("_producer", "_schemaURL")]
        assert all(conforms(uri, "uri") for uri in uris)
        assert conforms(event["run"]["runId"], "uuid")
        assert conforms(event["eventTime"], "date-time")
        named = [event["job"], *event["inputs"], *event["outputs"]]
        assert all(each["namespace"] and each["name"] for each in named)


@pytest.mark.skipif(
    "OPENLINEAGE_SCHEMA" not in os.environ,
    reason="the client ships no schema: set OPENLINEAGE_SCHEMA to a copy of OpenLineage.json",
)
def test_events_validate_against_the_official_schema():
    schema = json.loads(Path(os.environ["OPENLINEAGE_SCHEMA"]).read_text())
    schema["oneOf"] = [{"$ref": "#/$defs/RunEvent"}]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert [error for event in events(catalogue()) for error in validator.iter_errors(event)] == []


@contextmanager
def collector(status=201):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["Authorization"], json.loads(body)))
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


@pytest.mark.parametrize("ending", ["/ol", "/ol/", "/ol/api/v1/lineage"])
def test_events_are_sent_with_the_key(ending, monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_API_KEY", "key")
    with collector() as (url, received):
        assert send(catalogue(), url + ending) == len(received) == 18
    assert {request[:2] for request in received} == {("/ol/api/v1/lineage", "Bearer key")}


def test_the_key_of_the_configured_server_goes_to_no_other(monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_API_KEY", "key")
    with collector() as (configured, _), collector() as (other, received):
        monkeypatch.setenv("OPENLINEAGE_URL", configured)
        send(catalogue(), other)
    assert {request[1] for request in received} == {None}


def test_a_refusal_is_told_without_the_password():
    with collector(401) as (url, _), pytest.raises(SourceError, match="answered 401") as raised:
        send(catalogue(), url.replace("//", "//me:secret@"))
    assert "secret" not in str(raised.value)
    with pytest.raises(UsageError, match="must start with http"):
        send(catalogue(), "localhost")


@pytest.mark.parametrize("name", ["cyclonedx", "openlineage"])
def test_a_missing_extra_names_the_install_command(name, monkeypatch):
    monkeypatch.delitem(sys.modules, f"weightprint.reports.exports.{name}", raising=False)
    for module in [name, *(module for module in sys.modules if module.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"pip install '.\[{name}\]'"):
        export(catalogue(), name)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("chat", {"base_model": "org/base"}),
        ("chat-q4", {"base_model": "org/chat", "base_model_relation": "quantized"}),
        ("merged", {"base_model": ["org/chat", "org/code"], "base_model_relation": "merge"}),
        ("student", {}),
        ("right", {}),
        ("loner", {}),
    ],
)
def test_a_card_names_only_established_parents(name, block):
    on_hub = tuple(replace(each, source=f"hf://org/{each.name}") for each in catalogue().models)
    text = export(replace(catalogue(), models=on_hub), "model-card", name)
    assert ModelCard(f"---\n{text}---\n").data.to_dict() == block


@pytest.mark.parametrize(
    ("name", "source", "hub_id"),
    [("base", "/m/base", None), ("run/base", "/m/run/base", None), ("org/b", "/m/base", "org/b")],
)
def test_a_card_gives_no_local_name_as_a_base_model(name, source, hub_id):
    edge = Edge(parent=name, child="tuned", direct=True)
    lineage = Lineage(models=(model(name, source=source), model("tuned")), pairs=(), tree=(edge,))
    text = export(lineage, "model-card", "tuned")
    assert yaml.safe_load(text) == (hub_id and {"base_model": hub_id})
    assert f"# from {name}" in text


def test_a_confirmed_claim_gives_a_parent_by_its_hub_id():
    lineage = Lineage(
        models=(
            model("nickname", source="hf://org/base@abc/model.gguf"),
            model("tuned"),
            model("copy"),
        ),
        pairs=(
            related("nickname", "tuned"),
            related("copy", "nickname"),
            related("copy", "tuned", 0.0),
        ),
        tree=(Edge(parent="nickname", child="tuned", direct=False, basis="declared"),),
        claims=(Claim(model="tuned", parent="nickname", status="confirmed", reason=""),),
    )
    blocks = list(yaml.safe_load_all(export(lineage, "model-card")))
    assert [block for block in blocks if block] == [{"base_model": "org/base"}]


def test_the_csv_has_every_pair_and_every_model():
    rows = {(r["a"], r["b"]): r for r in csv.DictReader(io.StringIO(export(catalogue(), "csv")))}
    assert len(rows) == len(catalogue().pairs) + 1
    assert rows["loner", ""]["verdict"] == ""
    assert rows["base", "student"]["edge"] == "indirect"
    assert rows["left", "right"]["upstream"] == rows["left", "right"]["edge"] == ""
    assert float(rows["code", "merged"]["merge_weight"]) == 0.3


def test_graphs_draw_an_arrow_only_where_the_direction_is_known():
    mermaid, dot = (export(catalogue(), name) for name in ("mermaid", "dot"))
    assert [mermaid.count(f" {line}|") for line in ("-->", "-.->", "-.-")] == [5, 1, 1]
    assert [dot.count(style) for style in ("->", "dashed", "dir=none")] == [7, 1, 1]
