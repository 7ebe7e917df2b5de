import shlex

import pytest

from tests.support.command import document, refusal, weightprint
from tests.support.damage import flip_a_bit, stored
from tests.support.models import llama, save, tuned

BASE = llama(layers=2)


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "my base", BASE, shards=2)


def test_a_long_name_stays_whole_in_a_pipe(base):
    name = "org/" + "long-" * 20 + "name"
    assert name in weightprint("index", base, "--name", name).out
    assert name in weightprint("list").out


def test_remove_frees_files_once_no_model_needs_them(base, tmp_path, home):
    document("index", base, "--name", "one")
    document("index", base, "--name", "two")
    document("index", child := save(tmp_path / "child", tuned(BASE)))
    assert "nothing was removed" in refusal("remove", "one", "unknown")
    assert document("remove", "one")["removed"] == ["one"]
    assert document("check")["ok"]
    assert document("index", base)["models"][0]["bytes_read"] == 0
    assert [{p["a"], p["b"]} for p in document("lineage")["pairs"]] == [{"two", "child"}]
    assert document("remove", "two", child)["removed"] == ["two", "child"]
    assert stored(home) == []
    assert (child / "model.safetensors").exists()


def test_prune_keeps_the_newest_versions(base, home):
    for seed in range(4):
        document("index", save(base, tuned(BASE, seed=seed), shards=2))
    parts = len(stored(home, "*.safetensors"))
    assert document("remove", "my base@3")["removed"] == ["my base@3"]
    assert "nothing was removed" in refusal("remove", "my base@4")
    assert document("prune", "--keep", 2)["removed"] == ["my base@1"]
    assert len(stored(home, "*.safetensors")) == parts // 2
    assert document("check") == {"ok": True, "versions": 2, "problems": []}
    assert document("compare", "my base@2", "my base")["kind"] == "modified"
    assert document("prune", "--keep", 10**30)["removed"] == []
    assert "at least 1" in refusal("prune", "--keep", 0)


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.manifest.json.gz"])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda p: p.unlink(), lambda p: p.write_bytes(b"")])
def test_the_repair_that_check_gives_works(base, home, pattern, harm):
    (before,) = document("index", base, "--exclude", "*embed*", "--sha256")["models"]
    for path in stored(home, pattern):
        harm(path)
    (problem,) = document("check", code=1)["problems"]
    assert problem["model"] == "my base"
    _, *repair = shlex.split(problem["repairs"][0].partition(": ")[2])
    assert document(*repair)["models"] == [before]
    assert document("check")["ok"]


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.manifest.json.gz"])
@pytest.mark.parametrize("is_the_folder", [False, True])
def test_check_finds_what_stands_in_the_way_of_a_file(base, tmp_path, home, pattern, is_the_folder):
    document("index", base)
    files = stored(home, pattern)
    places = {path.parent for path in files} if is_the_folder else files
    for place in places:
        place.rename(tmp_path / place.name)
        place.touch() if is_the_folder else place.mkdir()
    assert "weightprint check" in refusal("compare", "my base", "my base")
    (problem,) = document("check", code=1)["problems"]
    assert (problem["model"], "Move that aside" in problem["fault"]) == ("my base", True)
    for place in places:
        place.replace(tmp_path / f"aside-{place.name}")
    document(*shlex.split(problem["repairs"][0].partition(": ")[2])[1:])
    assert document("check")["ok"]


def test_a_damaged_old_version_can_be_dropped(base, home):
    document("index", base)
    old = stored(home, "*.safetensors")
    document("index", save(base, tuned(BASE), shards=2))
    old[0].unlink()
    assert "weightprint check" in refusal("compare", "my base@1", "my base")
    (problem,) = document("check", code=1)["problems"]
    assert problem["repairs"][0].endswith("weightprint remove 'my base@1'")
    document("remove", "my base@1")
    assert document("check")["ok"]


def test_a_damaged_catalogue_is_reported(base, home):
    document("index", base)
    (home / "catalogue.db").write_bytes(b"not a database" * 100)
    assert "catalogue.db" in refusal("list")
    (problem,) = document("check", code=1)["problems"]
    assert (problem["model"], "backup" in problem["repairs"][0]) == (None, True)
