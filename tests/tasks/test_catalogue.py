import asyncio

import pytest

import weightprint
from tests.support.models import llama, save
from weightprint.store.store import Store
from weightprint.tasks import catalogue


@pytest.mark.server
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
