import pytest
from prefect.assets import Asset
from prefect.client.schemas.actions import ArtifactCreate

from weightprint.tasks.naming import artifact_key, asset_key, run_name

ODD_NAMES = [
    "a b",
    "a#b",
    "A-B",
    "a-b",
    "50% <b>{x}",
    "模型",
    "\x1b[2J\n",
    "x" * 2000,
    "y" + "x" * 2000,
]


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_prefect_accepts_the_keys_of_any_name(name):
    assert ArtifactCreate(key=artifact_key("index", name)).key.startswith("index-")
    assert Asset(key=asset_key("models", name)).key.startswith("weightprint://models/")
    assert run_name(name).isprintable()


@pytest.mark.parametrize("key", [artifact_key, asset_key])
def test_different_names_get_different_keys(key):
    assert len({key("kind", name) for name in ODD_NAMES}) == len(ODD_NAMES)


def test_a_hub_id_stays_as_it_is():
    assert asset_key("models", "org/Name-1.5B") == "weightprint://models/org/Name-1.5B"
    assert run_name("org/Name-1.5B") == "org/Name-1.5B"


def test_a_run_name_has_no_signature():
    assert run_name("https://host/m.gguf?sig=secret") == "https://host/m.gguf"
    assert "hush" not in run_name("https://hush:hush@host/m.gguf")


def test_the_plain_keys_are_those_of_the_first_release():
    assert artifact_key("reindex-catalog") == "reindex-catalog"
    assert artifact_key("index", "sft") == "index-sft-f10423c5e057"
    assert artifact_key("compare", "liar", "base") == "compare-liar-base-9a38ac51f903"
