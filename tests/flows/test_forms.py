"""What people type into the Run form, and what the run tells them."""

import asyncio

import pytest
from prefect.logging import disable_run_logger

import weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer
from weightprint.blocks import WeightprintStore
from weightprint.errors import UsageError
from weightprint.flows import index_model
from weightprint.flows.indexing import run_request
from weightprint.flows.requests import by_source_or_name
from weightprint.store.store import Store
from weightprint.tasks import IndexRequest
from weightprint.tasks.naming import artifact_key

pytestmark = pytest.mark.server

SMALL = llama(layers=1)


def index(model, **parameters):
    return asyncio.run(index_model(str(model), **parameters)).models[0]


def test_a_catalogued_name_with_spaces_around_it_reads_its_source_again(api, tmp_path):
    folder = save(tmp_path / "folder", SMALL)
    (before,) = weightprint.index(folder, name="by-name", exclude="*embed*").models

    again = index(" by-name\n", force=True, runner="local\n", store=" ", parents=["\n"])

    assert (again.name, again.id, again.bytes_read > 0) == ("by-name", before.id, True)
    with pytest.raises(UsageError, match="`model` is blank"):
        index(" \n")


def test_a_source_comes_before_a_catalogued_name(tmp_path, monkeypatch):
    for name in ("out", "org/published", "run/checkpoint-1"):
        weightprint.index(save(tmp_path / "kept" / name, SMALL), name=name)
    monkeypatch.chdir(save(tmp_path / "out", SMALL).parent)

    def source(model, **options):
        with disable_run_logger():
            request = IndexRequest(model, **options)
            return asyncio.run(by_source_or_name(Store.open(), request, None)).source

    with HubServer(tmp_path / "hub") as hub:
        hub.publish("org/published", tmp_path / "out")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert source("out", name="second") == "out"
        assert source("org/published") == "org/published"
        assert source("run/checkpoint-1") == str(tmp_path / "kept/run/checkpoint-1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert source("run/checkpoint-1") == str(tmp_path / "kept/run/checkpoint-1")


def test_a_path_that_nobody_typed_keeps_its_spaces(api, tmp_path):
    folder = save(tmp_path / "spaced ", SMALL)

    (model,) = asyncio.run(run_request(IndexRequest(str(folder), name="spaced "))).models

    assert (model.name, model.source) == ("spaced ", str(folder))


def test_taking_a_name_is_refused_in_the_forms_words_and_then_said(api, tmp_path, home):
    weightprint.index(save(tmp_path / "taken", SMALL))
    other = save(tmp_path / "other", llama(3, layers=1))

    with pytest.raises(UsageError, match="add index-model's parameter `force` to make"):
        index(other, name="taken")
    index(other, name="taken", force=True, include="*mlp*")

    forced, refused = api.runs_of(other)
    assert "--force" not in " ".join(api.log_of(refused))
    said = "This replaces the current version of taken (11 tensors from"
    assert said in api.artifact(forced, "markdown")["data"]
    assert any(said in line and "kept as taken@1" in line for line in api.log_of(forced))
    assert (
        "replaces"
        in api.deployment("index-model/default")["parameter_openapi_schema"]["properties"]["force"][
            "description"
        ]
    )
    with pytest.raises(UsageError, match="taken@1 is an old version"):
        index("taken@1")


def test_each_store_has_one_catalogue_which_runs_update_and_lead_to(api, tmp_path, home):
    WeightprintStore(home=f"{tmp_path / 'second'}\n").save("second")
    base, tune = save(tmp_path / "in-both", SMALL), save(tmp_path / "tune", tuned(SMALL))
    index(base, store="second")
    index(base)
    (before,) = api.catalogue(home)

    index(tune)

    (after,), (second,) = api.catalogue(home), api.catalogue(tmp_path / "second")
    assert after["id"] == before["id"]
    assert ["| tune |" in each["data"] for each in (before, after, second)] == [False, True, False]
    here, there = (api.artifact(run, "markdown") for run in api.runs_of(base))
    assert here["key"] != there["key"] == artifact_key("index", "in-both")
    assert (here["description"], there["description"]) == (
        after["description"],
        second["description"],
    )
    page = f"artifacts/artifact/{after['id']}"
    assert f"see [the catalogue](../../{page})" in here["data"]
    assert "when it was indexed" in here["data"]
    link, verdict, _ = api.log_of(api.runs_of(tune)[0])[-3:]
    assert link == f"The whole catalogue: {api.dashboard}/v2/{page}"
    assert verdict.startswith("Indexed tune. tune was trained, merged or edited from in-both")
