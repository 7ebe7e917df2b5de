"""`identify` among references: models that were never indexed."""

import itertools
import threading
from contextlib import suppress

import numpy as np
import pytest

from tests.support.checkpoints import converted, write_gguf
from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer, RangeServer, closed_port
from weightprint import identify
from weightprint.pipeline.identify.lists import list_references, public_models
from weightprint.sources.spec import parse_hub_address

BASE = llama(layers=12)


def card(license_id):
    return f"---\nlicense: {license_id}\n---\n"


def statuses(found):
    return {each.name: each.status for each in found.references}


def requests_for_weights(*servers):
    return [r for server in servers for r in server.log if r.path.endswith(".safetensors")]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "base", BASE, card=card("cc-by-nc-4.0"))
    save(tmp_path / "tune", tuned(BASE), card=card("mit"))
    save(tmp_path / "twin", llama(5))
    save(tmp_path / "wide", llama(6, hidden=80))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubServer(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def test_the_base_is_named_with_its_licence_and_only_like_shapes_are_sampled(hub):
    commit = hub.publish("org/base", "base")
    found = identify("tune", against=["org/base", "twin", "wide"])
    (match,) = found.matches
    assert (match.name, match.license, found.license) == ("org/base", "cc-by-nc-4.0", "mit")
    assert match.reference == f"hf://org/base@{commit}"
    assert match.similarity == pytest.approx(0.9988, abs=0.001)
    assert statuses(found) == {"org/base": "matched", "twin": "no-match", "wide": "other-shapes"}
    assert [bool(each.bytes_read) for each in found.references] == [True, True, False]
    assert document("list") == {"models": []}
    shown = weightprint("identify", "tune", "--against", "org/base").out
    assert "Its own licence: mit, but its relatives have cc-by-nc-4.0 (org/base)." in shown


def student(kept):
    layers = {
        name.replace(f".{old}.", f".{new}.").replace("model.", "student."): tensor
        for new, old in enumerate(kept)
        for name, tensor in BASE.items()
        if f".{old}." in name
    }
    return tuned(layers, drift=0.5)


TABLE = "model.embed_tokens.weight"
DERIVED = {
    "keeps the first layer": lambda: student([0, 3, 6]),
    "keeps the last layer": lambda: student([5, 8, 11]),
    "more tokens": lambda: BASE | {TABLE: np.vstack([BASE[TABLE], llama(9)[TABLE]])},
    "a narrow head": lambda: BASE | {"head": BASE[TABLE][:10], "stem": BASE[TABLE][50:, :27]},
    "transposed": lambda: {name: tensor.T for name, tensor in BASE.items()},
    "numbered names": lambda: {f"t{n}": tensor for n, tensor in enumerate(BASE.values())},
}


@pytest.mark.parametrize("how", DERIVED)
def test_a_reshaped_descendant_is_still_traced(how, tmp_path):
    found = identify(save(tmp_path / "derived", DERIVED[how]()), against=["base", "twin"])
    assert statuses(found) == {"base": "matched", "twin": "no-match"}


def test_a_gguf_copy_is_traced_and_the_nearer_reference_comes_first(tmp_path):
    keys = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
    write_gguf(tmp_path / "tune.gguf", converted(tuned(BASE)), keys=keys)
    found = identify("tune.gguf", against=["base", "tune", "twin"])
    assert [match.name for match in found.matches] == ["tune", "base"]


def test_an_unchanged_reference_costs_no_request_for_its_weights(hub, tmp_path):
    for name in ("base", "twin", "wide"):
        hub.publish(f"org/{name}", name)
    references = ["org/base", "org/twin", "org/wide"]
    first = identify("tune", against=references)
    # Each: the commit, the tree, three for the header, and 16 for a sample. Two for the one card.
    assert len(hub.log) + len(hub.cdn.log) <= 3 * 5 + 2 * 16 + 2
    hub.log.clear()
    hub.cdn.log.clear()
    assert identify("tune", against=references).matches == first.matches
    assert (len(hub.log), requests_for_weights(hub, hub.cdn)) == (6, [])
    # Only its headers were kept, and now its shapes do match.
    assert statuses(identify("wide", against="org/wide")) == {"org/wide": "matched"}

    (tmp_path / "base/README.md").write_text(card("gemma"))
    hub.publish("org/base", "base")
    found = identify("tune", against="org/base")
    assert (found.matches[0].license, found.references[0].bytes_read) == ("gemma", 0)
    hub.publish("org/base", "twin")
    assert statuses(identify("tune", against="org/base")) == {"org/base": "no-match"}


@pytest.mark.parametrize("chosen", [None, 2])
def test_references_wait_for_the_hub_together(hub, chosen, monkeypatch):
    """With n connections busy, references take their requests / n rounds of latency."""
    if chosen:
        monkeypatch.setenv("WEIGHTPRINT_CONNECTIONS", str(chosen))
    references = [f"org/{number}" for number in range((chosen or 32) + 1)]
    for name in references:
        hub.publish(name, "wide")
    together = threading.Barrier(chosen or 32, timeout=60)

    def meet(_):
        with suppress(threading.BrokenBarrierError):
            together.wait()
            together.abort()

    hub.on_request, hub.latency = meet, 0.02
    identify("tune", against=references)
    assert hub.most_at_once == (chosen or 32)
    assert len(hub.log) + len(hub.cdn.log) == len(references) * 5


def test_a_card_that_was_refused_is_asked_for_again(hub):
    def refusing(handler, request):
        return handler.reply(403) if "README" in request.path else answer(handler, request)

    hub.publish("org/base", "base")
    answer, hub.answer = hub.answer, refusing
    assert identify("tune", against="org/base").matches[0].license is None
    hub.answer = answer
    found = identify("tune", against="org/base")
    assert (found.matches[0].license, found.references[0].bytes_read) == ("cc-by-nc-4.0", 0)


def network(prefix, seed, width):
    """With many kinds of matrix, as a UNet has."""
    rng, letters = np.random.default_rng(seed), itertools.product("abcdefgh", repeat=2)
    shapes = {f"{prefix}{a}{b}.weight": (width + n, 32) for n, (a, b) in enumerate(letters)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def test_one_network_of_a_pipeline_is_traced_either_way(tmp_path):
    save(tmp_path / "pipeline", network("unet.", 0, 100) | network("vae.", 1, 32))
    save(tmp_path / "vae", network("", 1, 32))
    assert statuses(identify("vae", against="pipeline")) == {"pipeline": "matched"}
    assert statuses(identify("pipeline", against="vae")) == {"vae": "matched"}
    save(tmp_path / "nested", network("model.unet.", 0, 100) | network("model.vae.", 1, 32))
    assert statuses(identify("vae", against="nested")) == {"nested": "unchecked"}


def test_a_reference_is_not_marked_down_for_what_was_not_sampled_of_it(tmp_path):
    keys = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
    write_gguf(tmp_path / "base.gguf", converted(BASE), keys=keys)
    save(tmp_path / "sibling", tuned(BASE, 0.2, seed=7))
    attention = {name: tensor for name, tensor in tuned(BASE).items() if "attn" in name}
    save(tmp_path / "partly", llama(8, layers=12) | attention)
    found = identify("tune", against=["base.gguf", "sibling", "partly"])
    assert [match.name for match in found.matches] == ["base.gguf", "sibling", "partly"]
    assert found.matches[0].similarity == pytest.approx(0.9988, abs=0.001)


def test_a_folder_is_read_again_once_its_files_change(tmp_path):
    assert [identify("twin", against="base").references[0].bytes_read > 0 for _ in "12"] == [1, 0]
    save(tmp_path / "base", llama(5))
    assert statuses(identify("twin", against="base")) == {"base": "matched"}
    (tmp_path / "base/README.md").write_text(card("gemma"))
    assert identify("twin", against="base").matches[0].license == "gemma"


def test_a_signed_url_leaves_no_secret_and_one_without_an_identity_is_always_read(tmp_path, home):
    with RangeServer(tmp_path, signature="hush-hush", etags=False) as server:
        url = f"{server.url}/base/model.safetensors?sig=hush-hush"
        found = [identify("tune", against=url) for _ in "12"]
    assert all(each.matches and each.references[0].bytes_read for each in found)
    assert "hush" not in repr(found) + "".join(p.read_text() for p in home.rglob("*.sample.json"))


def test_what_cannot_be_read_is_unchecked_and_not_unrelated(hub, tmp_path):
    def gated(handler, request, answer=hub.answer):
        if request.path.startswith("/org/gated"):
            return handler.reply(403, {"X-Error-Code": "GatedRepo"})
        return answer(handler, request)

    hub.answer = gated
    hub.publish("org/gated", "base")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10" + bytes(9))
    closed = f"http://127.0.0.1:{closed_port()}/model.safetensors"
    unread = ["org/gated", "org/gone", closed, "cut.safetensors"]
    found = identify("tune", against=[*unread, "twin"])
    assert statuses(found) == dict.fromkeys(unread, "unchecked") | {"twin": "no-match"}
    assert [each.name for each in found.unread] == unread
    assert "is gated" in found.references[0].reason
    shown = weightprint("identify", "tune", "--against", "org/gated").out
    assert "Unchecked, so not ruled out" in shown
    assert "No relatives" not in shown
    hub.publish("org/gated-too", "twin")
    (tmp_path / "all.txt").write_text("hf://org/gated\nhf://org/gone\nhf://org/gated-too")
    shown = weightprint("identify", "tune", "--against", "all.txt").out
    assert shown.count("Accept its terms") == shown.count("no such model") == 1
    assert "The same holds for hf://org/gated-too." in shown


def test_one_shared_matrix_settles_nothing(tmp_path):
    grafted = save(tmp_path / "grafted", llama(7) | {TABLE: BASE[TABLE]})
    assert statuses(identify(grafted, against="base")) == {"base": "unchecked"}


def test_a_sample_of_zeros_rules_nothing_out(tmp_path):
    blank = save(tmp_path / "blank", {name: tensor * 0 for name, tensor in BASE.items()})
    assert statuses(identify(blank, against="base")) == {"base": "unchecked"}
    assert statuses(identify("base", against=blank)) == {"blank": "unchecked"}


def test_an_empty_answer_says_what_was_searched_and_leaves_the_hub_alone(hub):
    shown = weightprint("identify", "tune").out
    assert "Searched 0 catalogued models." in shown
    assert "--public" in shown
    shown = weightprint("identify", "tune", "--against", "twin", "--against", "wide").out
    assert "2 references: 1 sampled without a match, 1 of other shapes." in shown
    assert hub.log == []


def test_the_shipped_list_is_read_from_the_hub_and_never_from_a_folder(hub, tmp_path):
    ids = [parse_hub_address(spec).repository for spec in public_models()]
    assert len({each.lower() for each in ids if each.count("/") == 1}) == len(ids) > 140
    hub.publish(ids[0], "base")
    save(tmp_path / ids[1], BASE)
    found = document("identify", "tune", "--public")
    assert [match["name"] for match in found["matches"]] == ids[:1]
    assert [each["status"] for each in found["references"]].count("unchecked") == len(ids) - 1


def test_a_list_names_sources_from_its_own_folder(tmp_path):
    (tmp_path / "lists").mkdir()
    for name in ("lists/bases.txt", "lists/bases"):
        (tmp_path / name).write_text(
            "\ufeff# ours\r\n../base \r\n\r\norg/name # theirs\r\n", "utf-8"
        )
        assert list_references([name]) == [str(tmp_path / "lists/../base"), "org/name"]
    (tmp_path / "empty.txt").write_text("# nothing\n")
    assert "names no model" in refusal("identify", "tune", "--against", "empty.txt")
    assert "Cannot read the list" in refusal("identify", "tune", "--against", "absent.txt")
    (tmp_path / "table.csv").write_text("org/base,mit\n")
    assert "several columns" in refusal("identify", "tune", "--against", "table.csv")
    (tmp_path / "table.csv").write_text('"org/base"\r\n')
    assert list_references(["table.csv"]) == ["org/base"]


def test_references_of_one_name_stay_apart_and_one_given_twice_counts_once(tmp_path):
    other = save(tmp_path / "other/base", llama(5))
    found = identify("tune", against=["base", "./base", other])
    assert statuses(found) == {str(tmp_path / "base"): "matched", str(other): "no-match"}


def test_the_catalogue_is_searched_too():
    document("index", "base")
    found = identify("tune", against="tune")
    assert [(m.name, m.license, bool(m.reference)) for m in found.matches] == [
        ("tune", "mit", True),
        ("base", "cc-by-nc-4.0", False),
    ]


def test_a_damaged_sample_is_reported_never_used_and_replaced(home):
    first = identify("tune", against="base")
    assert document("check")["ok"]
    (file,) = home.rglob("*.sample.json")
    file.write_bytes(file.read_bytes().replace(b"cc-by-nc", b"cc-by-sa"))
    assert file.name in document("check", code=1)["problems"][0]["fault"]
    assert identify("tune", against="base") == first
    assert document("check")["ok"]
    assert document("prune", "--keep", "1")["files_deleted"] == 0
    assert document("prune", "--orphans")["files_deleted"] == 1
    assert not list(home.rglob("*.sample.json"))
