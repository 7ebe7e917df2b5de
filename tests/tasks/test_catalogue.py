import asyncio

import pytest

import weightprint
from tests.support.models import llama, save
from weightprint.errors import DamagedStoreError
from weightprint.flows import index_model
from weightprint.store.store import Store
from weightprint.tasks import catalogue

pytestmark = pytest.mark.server


def test_a_run_that_is_overtaken_does_not_leave_an_old_catalogue(api, home, tmp_path, monkeypatch):
    late, get_lineage = [save(tmp_path / "late", llama(layers=1))], catalogue.get_lineage

    def overtaken(store):
        lineage = get_lineage(store)
        if late:
            weightprint.index(late.pop())
        return lineage

    monkeypatch.setattr(catalogue, "get_lineage", overtaken)

    asyncio.run(catalogue.refresh_catalogue(Store.open()))

    (shown,) = api.catalogue(home)
    assert "| late |" in shown["data"]


def test_a_store_is_traced_again_only_once_it_has_changed(api, home, tmp_path, monkeypatch):
    traced, get_lineage = [], catalogue.get_lineage
    monkeypatch.setattr(catalogue, "get_lineage", lambda s: traced.append(s) or get_lineage(s))
    weightprint.index(*(save(tmp_path / f"m{seed}", llama(seed, layers=1)) for seed in range(2)))

    def traces(**options):
        traced.clear()
        asyncio.run(catalogue.refresh_catalogue(Store.open(), **options))
        return len(traced)

    assert [traces(), traces(), traces(anew=True)] == [1, 0, 1]
    weightprint.declare("m1", parents=["m0"])
    assert [traces(), traces()] == [1, 0]
    assert "| m1 | m0 | contradicted |" in api.catalogue(home)[0]["data"]


def test_a_failure_marks_the_catalogue_and_fails_no_run(api, home, tmp_path, monkeypatch):
    def failing(error):
        def get_lineage(_):
            raise error

        return get_lineage

    with monkeypatch.context() as patch:
        patch.setattr(catalogue, "get_lineage", failing(DamagedStoreError("First.")))
        with pytest.raises(DamagedStoreError):
            asyncio.run(catalogue.refresh_catalogue(Store.open()))
        patch.setattr(catalogue, "get_lineage", failing(MemoryError()))
        indexed = asyncio.run(index_model(str(save(tmp_path / "good", llama(layers=1)))))

    assert indexed.models[0].name == "good"
    shown = api.catalogue(home)[0]["data"]
    assert shown == f"{catalogue.OUT_OF_DATE} MemoryError\n\n{catalogue.UNWRITTEN}"
    asyncio.run(catalogue.refresh_catalogue(Store.open()))
    assert api.catalogue(home)[0]["data"].startswith("# Catalogue\n\nNo claim")
