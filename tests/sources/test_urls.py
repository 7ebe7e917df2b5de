"""URLs through the commands: which are one source, and where their secrets must not go."""

import asyncio
import gzip
import json
import logging
import shutil
from base64 import b64decode

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import RangeServer
from weightprint.pipeline.watch.recheck import list_rechecks, recheck
from weightprint.store import rows, tables
from weightprint.store.store import Store

BASE = llama(layers=1, vocabulary=96, neurons=96)


class DownloadServer(RangeServer):
    """`/download?model=a` and `/download?key=hush-a` give the model `a`. By default it is `b`.

    So does `/share/model.safetensors`, with `hush-a` as any of its secrets.
    """

    etag = '"the-same-for-all"'

    def describe(self, name):
        found = super().describe(name)
        return found and (found[0], self.etag)

    def answer(self, handler, request):
        if request.path.startswith("/share/model.safetensors"):
            login = b64decode(request.headers.get("authorization", "").partition(" ")[2]).decode()
            secret = f"{login} {request.path} {request.query}"
            return self.send_file(
                handler, request, f"{secret.split('hush-')[1][0]}/model.safetensors"
            )
        if request.path != "/download":
            return super().answer(handler, request)
        [chosen] = request.query.get("model") or request.query.get("key") or ["b"]
        return self.send_file(handler, request, f"{chosen[-1]}/model.safetensors")


@pytest.fixture
def server(tmp_path):
    save(tmp_path / "served/a", BASE)
    save(tmp_path / "served/b", tuned(BASE))
    with DownloadServer(tmp_path / "served") as server:
        server.link = f"{server.url}/download"
        yield server


def index(*arguments):
    [model] = document("index", *arguments)["models"]
    return model


def save_adapter(adapter, url, value):
    adapter.mkdir()
    module, size = "model.layers.0.self_attn.q_proj", BASE["model.norm.weight"].size
    factors = {"A": np.full((1, size), value, "f4"), "B": np.full((size, 1), value, "f4")}
    tensors = {f"{module}.lora_{side}.weight": factor for side, factor in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": url}))
    return adapter


def night(*watch):
    async def run():
        store = Store.open()
        requests = (await list_rechecks(store, watch=watch)).requests
        return [await recheck(store, request) for request in requests]

    return {outcome.name: outcome for outcome in asyncio.run(run())}


def statuses(*watch):
    return {name: outcome.status for name, outcome in night(*watch).items()}


def stored(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return b"".join(
        (gzip.decompress if f.suffix == ".gz" else bytes)(f.read_bytes()) for f in files
    )


@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("query", ["model=", "key=hush-"])
def test_two_queries_are_two_sources(server, home, etags, query):
    server.etags = etags
    a, b = (f"{server.link}?{query}{model}" for model in "ab")
    assert document("compare", a, b)["kind"] == "modified"
    models = document("list")["models"]
    assert all(len({model[key] for model in models}) == 2 for key in ("name", "source", "id"))
    assert b"hush" not in stored(home)


def test_a_url_that_is_signed_again_is_the_same_source(server):
    server.etag = f'"{"5d" * 16}"'
    first, again = (
        index(f"{server.link}?model=a&X-Amz-Date={n}&X-Amz-Signature={n}") for n in (7, 8)
    )
    assert (first["name"], again["name"], again["bytes_read"]) == ("download-a", "download-a", 0)
    assert statuses() == {"download-a": "unchanged"}


SHARED = [
    "http://{host}/share/model.safetensors?token=hush-{model}",
    "http://{host}/share/model.safetensors?sig=hush-{model}",
    "http://{host}/share/model.safetensors;jsessionid=hush-{model}",
    "http://hush-{model}:pw@{host}/share/model.safetensors",
    "http://me:hush-{model}@{host}/share/model.safetensors",
]


def shared(server, spelling=SHARED[0]):
    return [spelling.format(host=server.url.removeprefix("http://"), model=m) for m in "ab"]


@pytest.mark.parametrize("spelling", SHARED)
def test_a_secret_may_choose_the_model(server, home, spelling):
    server.etags = "sig" not in spelling
    a, b = shared(server, spelling)
    pair = document("compare", a, b)
    assert (pair["kind"], pair["drift"]) == ("modified", pytest.approx(0.05, rel=0.1))
    assert document("compare", b, a)["a"] == pair["b"]
    assert [model["version"] for model in document("list")["models"]] == [1, 1]
    assert b"hush" not in stored(home)


def test_every_command_keeps_two_secrets_apart(server):
    a, b = shared(server)
    found = document("verify", b, "--base", a, "--expect", "identical", "--exact", code=1)
    assert found["pair"]["kind"] == "modified"
    for options in ((), ("--recursive",)):
        models = document("index", a, b, *options)["models"]
        assert all(len({model[key] for model in models}) == 2 for key in ("name", "source", "id"))
    assert [night(a, b)[model["name"]].status for model in models] == ["unchanged"] * 2
    local = server.folder / "a", server.folder / "b"
    assert document("diff", "--pair", a, b) == document("diff", "--pair", *local)
    assert (
        document("decompose", b, a)["residual"] == document("decompose", *local[::-1])["residual"]
    )


def test_a_policy_does_not_take_one_secret_for_another(server, tmp_path):
    save(server.folder / "b", llama(5, layers=1, vocabulary=96, neurons=96))
    a, b = shared(server)
    (policy := tmp_path / "policy.toml").write_text(f'allowed_bases = ["{b}"]')
    child = save(tmp_path / "child", tuned(BASE))
    found = document("verify", child, "--base", a, "--policy", policy, code=1)
    assert [failure["rule"] for failure in found["failures"]] == ["allowed_bases"]


@pytest.mark.parametrize("etag", ['"5f3a1b2c-1a2b3c"', f'W/"{"5d" * 16}"'])
@pytest.mark.parametrize("is_name_first", [True, False])
def test_a_reading_is_reused_only_under_its_own_secret(server, etag, is_name_first):
    server.etag = etag
    a, b = shared(server)
    name = index(a)["name"]
    assert index(a)["bytes_read"] == 0
    pair = document("compare", *((name, b) if is_name_first else (b, name)))
    assert (pair["kind"], {pair["a"], pair["b"]}) == ("modified", {name, f"{name}@1"})


def test_an_adapter_is_applied_to_the_model_that_its_own_secret_gives(server, tmp_path):
    a, b = shared(server)
    index(a)
    adapter = save_adapter(tmp_path / "adapter", b, 0)
    assert document("compare", adapter, server.folder / "b")["drift"] == 0


def test_urls_that_fsspec_reads_are_compared_as_two_versions(server):
    a, b = (f"simplecache::{url}" for url in shared(server))
    assert document("compare", a, b)["kind"] == "modified"
    assert "different secrets" in refusal("verify", a, "--base", b)


def test_a_withheld_query_is_never_requested_without_it(server):
    name = index(url := f"{server.link}?key=hush-a")["name"]
    server.log.clear()
    assert (night()[name].status, "watch list" in night()[name].detail) == ("failed", True)
    assert "whole URL" in refusal("verify", name, "--base", server.folder / "b")
    assert not server.log
    assert statuses(url) == {name: "unchanged"}


@pytest.fixture
def legacy(server):
    """`?model=a` as the first release catalogued it: without its query."""
    index(f"{server.link}?model=a", "--name", "old")
    with Store.open().database.write() as connection:
        rows.update(connection, tables.models, source=server.link, aliases=None)


def test_an_older_entry_is_taken_over_only_by_its_own_weights(server, legacy):
    assert index(f"{server.link}?model=b")["name"] == "download-b"
    assert index(f"{server.link}?model=a")["name"] == "old"
    assert statuses() == {"download-b": "unchanged", "old": "unchanged"}


def test_an_older_entry_finds_its_url_in_the_watch_list(server, legacy):
    assert statuses(f"{server.link}?model=a") == {"old": "unchanged"}
    assert statuses() == {"old": "unchanged"}


def test_an_older_entry_does_not_become_what_its_bare_url_serves(server, legacy):
    assert "kept no query" in night()["old"].detail
    assert statuses(f"{server.link}?model=b") == {"old": "failed"}
    assert index(f"{server.link}?model=b", "--name", "old", "--force")["version"] == 2


def test_an_older_entry_of_a_file_takes_its_query_even_after_a_recheck(server):
    index(url := f"{server.url}/a/model.safetensors")
    with Store.open().database.write() as connection:
        rows.update(connection, tables.models, aliases=None)
    assert statuses() == {"a": "unchanged"}
    assert index(f"{url}?download=true")["name"] == "a"


def test_a_secret_in_an_older_record_is_not_shown(server):
    index(save(server.folder / "child", BASE, card="---\nbase_model: PARENT\n---\n"))
    with Store.open().database.write() as connection:
        [row] = rows.read(connection, tables.versions)
        summary = row["summary"].replace("PARENT", "https://me:12/hush@h/m?sig=hush")
        rows.update(connection, tables.versions, summary=summary)
    assert document("list")["models"][0]["claimed_parents"] == ["https://h/m"]


def test_an_older_entry_that_had_no_query_carries_on(server, legacy):
    shutil.copy(server.folder / "a/model.safetensors", server.folder / "b")
    assert statuses() == {"old": "unchanged"}
    assert statuses(f"{server.link}?model=a") == {"old": "unchanged", "download-a": "new"}


@pytest.mark.parametrize(
    ("spelling", "is_read"),
    [
        ("http://me:hush@{host}/a/?sig=hush", True),
        (" http://me:hush@{host}/a/?sig=hush ", True),
        ("simplecache::http://{host}/absent.gguf?sig=a/hush", False),
        ("http://me:hush@{host}/absent.gguf?key=hush", False),
        ("http://me:hush/hush@{host}/a/?sig=hush", False),
        ("http://me:hush?hush@{host}/a/", False),
        ("http://me:1/hush@{host}/a/", False),
        ("http://first.last:2024/hush@intranet/a/", False),
        ("http://{host}/absent.gguf;jsessionid=hush", False),
        ("memory://me:hush/hush@{host}/a/", False),
        ("hf://me:hush@org/name", False),
        ("hf://org/name/m.gguf?token=hush", False),
        ("base http://me:hush@{host}/a/?sig=hush", False),
    ],
)
def test_no_secret_is_stored_or_shown(server, tmp_path, home, caplog, spelling, is_read):
    caplog.set_level(logging.DEBUG, "weightprint")
    url = spelling.format(host=server.url.removeprefix("http://"))
    child = save(tmp_path / "child", tuned(BASE), card=f"---\nbase_model: '{url}'\n---\n")
    adapter = save_adapter(tmp_path / "adapter", url, 0.01)
    (pages := tmp_path / "pages").mkdir()

    commands = [("index", adapter), ("index", url), ("inspect", url), ("lineage", url)]
    outcomes = [weightprint(*command) for command in commands]
    assert {outcome.code for outcome in outcomes} == {0 if is_read else 2}, outcomes
    commands = [("index", child), ("verify", child), ("inspect", adapter), ("remove", url + "x")]
    outcomes += [weightprint(*command, "--json") for command in [*commands, ("list",)]]
    if url.endswith("?sig=hush") and url.startswith("http://me:hush"):  # Pages are slow to draw.
        assert weightprint("report", "--output", pages / "report.html").code == 0
    home.joinpath("watch.txt").write_text(url)
    problems = asyncio.run(list_rechecks(Store.open())).problems
    home.joinpath("watch.txt").unlink()
    assert "hush" not in f"{outcomes} {problems} {caplog.text}"
    assert b"hush" not in stored(home) + stored(pages)
