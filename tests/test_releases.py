"""What a release promised still holds: its interface, and the stores that it wrote.

After adding to the interface, `python -m tests.test_releases` adds the new lines to the record.
"""

import dataclasses
import inspect
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

import weightprint
from tests.support.command import document
from tests.support.models import llama, save, tuned
from weightprint import flows, results, tasks
from weightprint.cli import app

DATA = Path(__file__).with_name("data")
RECORD = DATA / "interface.txt"
BASE = llama(layers=1, vocabulary=96, neurons=96)


def interface():
    """One line for each flag, parameter and field. A positional parameter has its place."""
    for name, command in get_command(app).commands.items():
        yield from (f"weightprint {name} {flag}" for each in command.params for flag in each.opts)
    public = {
        f"{m.__name__}.{n}": getattr(m, n) for m in (weightprint, flows, tasks) for n in m.__all__
    }
    for name, member in public.items():
        yield name
        if inspect.isfunction(function := getattr(member, "fn", member)):
            for place, each in enumerate(inspect.signature(function).parameters.values()):
                where = "keyword" if each.kind is each.KEYWORD_ONLY else place
                yield f"{name}({each.name}: {where})"
    yield from (f"WEIGHTPRINT_{field.upper()}" for field in weightprint.Settings.model_fields)
    for result in result_types(public):
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))


def result_types(public):
    members = [*vars(results).values(), *public.values()]
    return [member for member in members if dataclasses.is_dataclass(member)]


def test_the_released_interface_is_still_there():
    assert set(RECORD.read_text().splitlines()) - set(interface()) == set()


@pytest.mark.parametrize("archive", sorted(DATA.glob("store-*.zip")), ids=lambda path: path.stem)
def test_a_released_store_opens_whole(archive, home, tmp_path):
    """Each holds `base`, and two versions of `tune`, at drifts of 0.05 and 0.1."""
    shutil.unpack_archive(archive, home)
    assert document("check")["ok"]
    assert len(document("list", "--all-versions")["models"]) == 3
    [pair] = document("lineage")["pairs"]
    assert (pair["a"], pair["b"], pair["drift"]) == ("base", "tune", pytest.approx(0.1, rel=0.1))
    assert document("compare", "base", "tune@1")["drift"] == pytest.approx(0.05, rel=0.1)

    pairs = document(
        "index", save(tmp_path / "again", BASE), save(tmp_path / "new", tuned(BASE, seed=9))
    )["pairs"]
    kinds = {frozenset((pair["a"], pair["b"])): pair["kind"] for pair in pairs}
    assert kinds[frozenset(("again", "base"))] == "identical"
    assert kinds[frozenset(("new", "tune"))] == "modified"


def test_old_fingerprints_give_the_fork_of_fresh_ones(home, tmp_path):
    """That release measured no fork, and the weights that it read are gone."""
    shutil.unpack_archive(DATA / "store-1.zip", home)
    [pair] = document("lineage")["pairs"]
    fresh = document("compare", save(tmp_path / "again", BASE), "tune")["fork"]
    assert pair["fork"] == pytest.approx(fresh, abs=1e-3)
    assert pair["fork"]["position"] == pytest.approx(0, abs=2 * fresh["error"])


@pytest.mark.parametrize("pack", sorted(DATA.glob("pack-*.wprint")), ids=lambda path: path.stem)
def test_a_released_pack_opens_whole(pack, tmp_path):
    """Each holds `base`, and `tune` at a drift of 0.1, with a claim, a step and a vocabulary."""
    base, tune = document("index", pack)["models"]
    assert (base["name"], tune["name"], tune["step"]) == ("base", "tune", 7)
    assert [claim["status"] for claim in document("lineage")["claims"]] == ["confirmed"]
    pair = document("compare", "base", "tune")
    assert pair["drift"] == pytest.approx(0.1, rel=0.1)
    assert pair["top_tokens"][0]["token"] == f"w{pair['top_tokens'][0]['row']}"
    assert document("compare", "base", save(tmp_path / "again", BASE))["kind"] == "identical"


def test_a_stored_declaration_is_kept(home):
    shutil.unpack_archive(DATA / "store-2.zip", home)
    [claim] = document("lineage")["claims"]
    assert (claim["model"], claim["parent"], claim["origin"]) == ("tune", "base", "user")


def test_a_stored_explanation_is_kept(home):
    shutil.unpack_archive(DATA / "store-3.zip", home)
    operation, *_ = document("compare", "base", "tune")["explanation"]["operations"]
    assert (operation["type"], operation["drift"]) == ("unknown", pytest.approx(0.1, rel=0.1))


if __name__ == "__main__":
    lines = {*RECORD.read_text().splitlines(), *interface()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
