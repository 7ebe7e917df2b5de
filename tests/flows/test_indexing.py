import asyncio
import inspect
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from prefect.blocks.fields import SecretDict
from prefect.settings import temporary_settings

import weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import RangeServer
from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import FormatError, SourceNotFoundError, TransientSourceError, UsageError
from weightprint.flows import compare_models, index_model
from weightprint.pipeline.index import steps
from weightprint.settings import Settings
from weightprint.tasks import IndexRequest

pytestmark = pytest.mark.server


def index(source, **parameters):
    return asyncio.run(index_model(str(source), **parameters))


def test_every_option_of_a_request_is_a_parameter():
    options = {field.name for field in fields(IndexRequest)} - {"source"}
    assert options <= set(inspect.signature(index_model.fn).parameters)


def test_an_adapter_is_applied_to_the_base_that_is_given(api, tmp_path):
    base = save(tmp_path / "base", llama())
    factor = llama()["model.layers.0.self_attn.q_proj.weight"][:4]
    sides = {"down": factor, "up": factor.T}
    style = {f"model.layers.0.self_attn.q_proj.lora_{s}.weight": t for s, t in sides.items()}

    (model,) = index(save(tmp_path / "style", style), base=str(base)).models

    assert (model.claimed_parents, model.tensors) == (("base",), len(llama()))


def test_each_model_of_a_pack_is_indexed(api, tmp_path):
    pack = shutil.copy(Path(__file__).parents[1] / "data/pack-1.wprint", tmp_path)

    indexed = index(pack)

    assert [(m.name, m.imported) for m in indexed.models] == [("base", True), ("tune", True)]
    assert [pair.verdict for pair in indexed.pairs] == ["related"]


def test_a_fine_tune_gets_its_pair_artifacts_and_events(api, tmp_path):
    odd = "50% <b>{tuned}</b> #1"
    weightprint.index(save(tmp_path / "base", llama()))
    folder = save(tmp_path / "tuned", tuned(llama()), shards=3)

    indexed = index(folder, name=odd, exclude=["*embed*"], bgz7=str(tmp_path / "out"))

    (model,), (pair,) = indexed.models, indexed.pairs
    assert (model.name, model.shards, model.tensors) == (odd, 3, len(llama()) - 1)
    assert ({pair.a, pair.b}, pair.verdict) == ({"base", odd}, "related")
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == [
        path.stem for path in sorted(folder.glob("*.safetensors"))
    ]
    (run,) = api.runs_of(folder)
    assert api.artifact(run, "progress")["data"] == 100
    summary = api.artifact(run, "markdown")["data"]
    assert all(part in summary for part in ("```mermaid", "data:image/png", "## Reasoning diff"))
    for event in ("weightprint.model.indexed", "prefect.asset.materialization.succeeded"):
        payload = api.events(event, odd)[0]["payload"]
        assert (payload["id"], payload["relatives"]) == (model.id, ["base"])


@pytest.mark.parametrize("last", ["claimant", "parent"])
def test_a_false_claim_is_an_event_whichever_model_comes_last(api, tmp_path, last):
    card = "---\nbase_model: org/parent\n---\n"
    models = {
        "parent": (save(tmp_path / "parent", llama(1)), "org/parent"),
        "claimant": (save(tmp_path / "claimant", llama(2), card=card), f"liar-{last}"),
    }
    folder, name = models.pop(last)
    ((first, first_name),) = models.values()

    weightprint.index(first, name=first_name)
    index(folder, name=name)

    (event,) = api.events("weightprint.claim.contradicted", f"liar-{last}")
    assert event["payload"]["parent"] == "org/parent"


def test_declared_parents_are_indexed_first_and_judged(api, tmp_path):
    base = save(tmp_path / "base", llama())
    index(save(tmp_path / "one", tuned(llama(), 0.08)), parents=str(base))
    index(
        save(tmp_path / "two", tuned(llama(), 0.08, seed=2)), name="declared-two", parents=["one"]
    )

    tree = weightprint.get_lineage().tree
    assert {edge.child: edge.basis for edge in tree} == {"one": "both", "declared-two": "measured"}
    (event,) = api.events("weightprint.claim.doubtful", "declared-two")
    assert (event["payload"]["parent"], event["payload"]["origin"]) == ("one", "user")


def test_a_bad_shard_fails_alone_and_is_not_retried(api, tmp_path):
    tensors = llama()
    tensors["model.embed_tokens.weight"][3, 5] = float("nan")
    folder = save(tmp_path / "model", tensors, shards=3)

    with pytest.raises(FormatError, match="embed_tokens"):
        index(folder)

    (run,) = api.runs_of(folder)
    assert "embed_tokens" in run["state"]["message"]
    shards = api.tasks(run, "fingerprint-shard", 3)
    assert sorted((task["state_type"], task["run_count"]) for task in shards) == [
        ("COMPLETED", 1),
        ("COMPLETED", 1),
        ("FAILED", 1),
    ]
    assert weightprint.list_models() == []


def test_prefect_stores_no_result_and_no_pickle(api, tmp_path):
    with temporary_settings({"results.local_storage_path": tmp_path / "results"}):
        index(save(tmp_path / "model", llama()))
        with pytest.raises(SourceNotFoundError):
            index(tmp_path / "absent")

    stored = [json.loads(path.read_text()) for path in (tmp_path / "results").glob("*")]
    assert all("SourceNotFoundError" in json.dumps(record) for record in stored)


def test_a_passing_fault_is_retried(api, tmp_path, monkeypatch):
    faults, read_shard = [TransientSourceError("The server is restarting.")], steps.read_shard

    async def flaky(*arguments):
        if faults:
            raise faults.pop()
        return await read_shard(*arguments)

    monkeypatch.setattr(steps, "read_shard", flaky)
    folder = save(tmp_path / "model", llama())

    index(folder)

    (task,) = api.tasks(api.runs_of(folder)[0], "fingerprint-shard", 1)
    assert (task["state_type"], task["run_count"]) == ("COMPLETED", 2)


def test_blocks_choose_the_store_and_open_the_source(api, tmp_path):
    WeightprintStore(home=str(tmp_path / "other")).save("other")
    SourceCredentials(bearer_tokens=SecretDict({"127.0.0.1": "hush"})).save("private")

    with RangeServer(save(tmp_path / "model", llama()), token="hush") as server:
        url = f"{server.url}/model.safetensors"
        index(url, store="other", credentials="private")

    assert weightprint.list_models() == []
    assert len(weightprint.list_models(settings=Settings(home=tmp_path / "other"))) == 1
    assert "hush" not in json.dumps(api.runs_of(url))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"store": "absent"}, "block named 'absent'"), ({"runner": "ray"}, "Unknown runner 'ray'")],
)
def test_a_bad_parameter_is_named(api, tmp_path, parameters, message):
    with pytest.raises(UsageError, match=message):
        index(save(tmp_path / "model", llama()), **parameters)


def test_bad_input_is_logged_without_a_traceback(api, tmp_path, caplog):
    with pytest.raises(weightprint.WeightprintError):
        index(tmp_path / "absent")

    assert "absent: no such file or folder" in caplog.text
    assert "Traceback" not in caplog.text


def test_compare_indexes_only_what_is_missing(api, tmp_path):
    weightprint.index(save(tmp_path / "base", llama()))
    folder = save(tmp_path / "tuned", tuned(llama()))

    pair = asyncio.run(compare_models("base", str(folder)))

    assert pair == weightprint.compare("base", "tuned")
    assert len(api.runs_of(folder)) == 1
    assert not api.runs_of("base")
    run = api.runs(flows={"name": {"any_": ["compare-models"]}})[0]
    assert "## Reasoning diff" in api.artifact(run, "markdown")["data"]


def test_compare_explains_if_it_is_asked_to(api, home, tmp_path):
    base, name = llama(layers=1, dtype="float32"), "model.layers.0.mlp.up_proj.weight"
    update = 2 * base[name][:, :2] @ base[name][:2]
    weightprint.index(save(tmp_path / "base", base))
    weightprint.index(save(tmp_path / "lora", base | {name: base[name] + update}))
    weightprint.declare("lora", parents=["base"])

    pair = asyncio.run(compare_models("base", "lora", explain=True))

    assert [(each.type, each.rank) for each in pair.explanation.operations] == [("low-rank", 2)]
    run = api.runs(flows={"name": {"any_": ["compare-models"]}})[0]
    assert "| low-rank (rank 2) | 1 |" in api.artifact(run, "markdown")["data"]
    assert api.log_of(run)[-2].endswith("Operations: low-rank (rank 2).")
    assert "low-rank (rank 2)" in api.catalogue(home)[0]["data"]


def test_compare_keeps_the_version_that_a_name_meant(api, tmp_path):
    weightprint.index(folder := save(tmp_path / "model", llama()))
    save(folder, tuned(llama()))

    pair = asyncio.run(compare_models(str(folder), "model"))

    assert (pair.a, pair.b, pair.kind) == ("model", "model@1", "modified")
    assert asyncio.run(compare_models("model\n", " model@1")) == pair


def test_a_pairs_report_has_the_claim_of_the_model_that_is_given_first(api, tmp_path):
    weightprint.index(save(tmp_path / "named", llama(1, layers=1)))
    weightprint.index(
        save(tmp_path / "liar", llama(2, layers=1), card="---\nbase_model: named\n---\n")
    )

    asyncio.run(compare_models("liar", "named"))

    run = api.runs(flows={"name": {"any_": ["compare-models"]}})[0]
    assert "| liar | named | contradicted |" in api.artifact(run, "markdown")["data"]
