import errno
import os
import pickle
import sqlite3
import time

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from tests.support.damage import sql, stored
from tests.support.models import llama, save, tuned
from weightprint.errors import SourceChangedError, StoreChangedError, StoreError, UsageError
from weightprint.pipeline import lineage
from weightprint.pipeline import relatives as search
from weightprint.pipeline.index import plan as planning
from weightprint.pipeline.index.steps import (
    fingerprint_shard,
    index_model,
    merge_shards,
    plan_model,
)
from weightprint.pipeline.index.types import IndexRequest
from weightprint.store import catalogue, gc, maintenance, relatives
from weightprint.store.store import Store

pytestmark = pytest.mark.anyio

BASE = llama(layers=2)


def recorded_pairs(store, name):
    lineage.record_lineage(store, name)
    return lineage.pairs_of(store, [name])


@pytest.fixture
def store():
    return Store.open()


@pytest.fixture
def base(tmp_path):
    return IndexRequest(str(save(tmp_path / "base", BASE, shards=3)))


@pytest.fixture
def child(tmp_path):
    return IndexRequest(str(save(tmp_path / "child", tuned(BASE))))


async def read_all(store, plan):
    return [await fingerprint_shard(store, shard) for shard in plan.shards]


async def test_a_worker_needs_only_a_small_reference_and_the_files(store, base):
    plan, seen = await plan_model(store, base), []
    worker = Store.open(store.settings.model_copy(update={"database_url": "unusable"}))
    sent = [pickle.dumps(shard) for shard in plan.shards]
    results = [await fingerprint_shard(worker, pickle.loads(s), None, seen.append) for s in sent]
    assert max(map(len, sent)) < 1000
    assert (await merge_shards(store, plan, results)).bytes_read == sum(seen) == plan.total_bytes


def test_a_request_does_not_show_its_signature():
    assert "hush" not in repr(IndexRequest("https://host/model.safetensors?sig=hush"))


async def test_a_model_with_a_shard_missing_is_not_recorded(store, base):
    plan = await plan_model(store, base)
    with pytest.raises(UsageError, match="model-00001"):
        await merge_shards(store, plan, (await read_all(store, plan))[1:])
    assert store.catalogue.models() == []


async def test_a_checkpoint_that_changes_after_the_plan_is_not_recorded(store, base, tmp_path):
    plan = await plan_model(store, base)
    results = [await fingerprint_shard(store, shard) for shard in plan.shards[:2]]
    save(tmp_path / "base", tuned(BASE), shards=3)
    with pytest.raises(SourceChangedError):
        await fingerprint_shard(store, plan.shards[2])

    plan = await plan_model(store, base)
    results = await read_all(store, plan)
    save(tmp_path / "base", BASE, shards=3)
    with pytest.raises(SourceChangedError):
        await merge_shards(store, plan, results)
    assert store.catalogue.models() == []


async def test_a_full_disk_fails_one_shard_and_keeps_its_siblings(store, base, monkeypatch, home):
    unlucky = (await plan_model(store, base)).shards[1]
    replace = os.replace

    def fill_up(temporary, target):
        if unlucky.folder in str(target) and str(target).endswith(".safetensors"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(temporary, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fill_up)
        with pytest.raises(StoreError, match="No space left"):
            await index_model(store, base)
    assert (store.catalogue.models(), list(home.rglob("*.tmp"))) == ([], [])
    assert (await index_model(store, base)).bytes_read == unlucky.weight_bytes


async def test_a_lost_or_damaged_result_is_read_again(store, base, home):
    await index_model(store, base)
    first, second, _ = (await plan_model(store, base)).shards
    (home / "fingerprints" / first.result_path).write_bytes(b"junk")
    next((home / "fingerprints" / second.folder).glob("*.safetensors")).unlink()
    assert (await index_model(store, base)).bytes_read == first.weight_bytes + second.weight_bytes
    assert maintenance.check(store).ok


async def test_a_new_decoder_reads_everything_again(store, base, monkeypatch):
    before = await index_model(store, base)
    monkeypatch.setattr(planning, "DECODER_VERSION", planning.DECODER_VERSION + 1)
    assert await index_model(store, base) == before


async def test_removing_a_model_spares_a_run_that_shares_its_shards(store, base):
    await index_model(store, base)
    plan = await plan_model(store, IndexRequest(base.source, name="again"))
    results = await read_all(store, plan)
    maintenance.remove(store, ["base"])
    maintenance.prune(store, 1)
    assert (await merge_shards(store, plan, results)).bytes_read == 0
    assert maintenance.check(store).ok


async def test_a_run_whose_files_were_swept_records_nothing(store, base):
    plan = await plan_model(store, base)
    results = await read_all(store, plan)
    await index_model(store, base)
    maintenance.remove(store, ["base"])
    with pytest.raises(StoreChangedError, match=r"during this run\. Run it again\.$"):
        await merge_shards(store, plan, results)
    with pytest.raises(StoreChangedError):
        await fingerprint_shard(store, plan.shards[0])
    assert store.catalogue.models() == []


async def test_a_model_that_is_removed_while_it_is_read_is_not_called_damaged(store, base):
    await index_model(store, base)
    version = store.version("base")
    fingerprint = store.fingerprint(version)
    maintenance.remove(store, ["base"])
    for read in (
        lambda: fingerprint.values("model.norm.weight"),
        lambda: store.fingerprint(version),
    ):
        with pytest.raises(StoreChangedError, match="removed or replaced base"):
            read()


async def test_touched_files_leave_no_copies_behind(store, base, tmp_path, home):
    counts = set()
    for second in range(10):
        os.utime(tmp_path / "base/model-00001-of-00003.safetensors", (second, second))
        assert (await index_model(store, base)).bytes_read
        counts.add((len(stored(home)), len(sql(home, "SELECT * FROM weightprint_holds"))))
    assert len(counts) == 1
    assert maintenance.check(store).ok


async def test_a_run_survives_an_overlapping_one_that_frees_files(store, base, tmp_path):
    await index_model(store, base)
    os.utime(tmp_path / "base/model-00001-of-00003.safetensors", (0, 0))
    plan = await plan_model(store, base)
    results = await read_all(store, plan)
    await index_model(store, base)
    assert (await merge_shards(store, plan, results)).version == 1
    assert maintenance.check(store).ok


async def test_remove_makes_room_on_a_full_disk(store, base, child, home):
    await index_model(store, child)
    room = len(stored(home))
    await index_model(store, base)

    @event.listens_for(store.database._engine, "before_cursor_execute")
    def refuse_to_write(_connection, _cursor, statement, *_):
        if statement.startswith(("UPDATE", "DELETE")) and len(stored(home)) > room:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorname = "SQLITE_FULL"
            raise OperationalError(statement, None, error)

    assert maintenance.remove(store, ["base"]).files_deleted > 0
    assert (len(stored(home)), maintenance.check(store).ok) == (room, True)


async def test_prune_frees_an_abandoned_run_only_after_a_while(store, base, monkeypatch, home):
    await read_all(store, await plan_model(store, base))
    assert maintenance.prune(store, 1).files_deleted == 0
    later = time.time() + gc.RUN_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    maintenance.prune(store, 1)
    assert list((home / "fingerprints").glob("*/*")) == []


async def test_lineage_that_a_killed_run_left_undone_is_finished(store, base, child):
    await index_model(store, base)
    await index_model(store, child)
    assert store.relatives.pairs() == []
    assert len(lineage.get_lineage(store).pairs) == 1
    assert store.catalogue.unfinished().whole() == []


async def test_a_later_release_works_out_lineage_again(store, base, child, monkeypatch):
    await index_model(store, base)
    await index_model(store, child)
    before = lineage.get_lineage(store)
    for module in (catalogue, relatives):
        monkeypatch.setattr(module, "LINEAGE_VERSION", 1000)
    assert (store.relatives.pairs(), sorted(store.relatives.unsigned())) == ([], ["base", "child"])
    assert lineage.get_lineage(store) == before
    assert store.relatives.unsigned() == []


async def test_a_relative_that_is_removed_meanwhile_is_left_out(store, base, child, monkeypatch):
    await index_model(store, base)
    await index_model(store, child)
    compare = search.compare

    def remove_first(*arguments, **options):
        maintenance.remove(store, ["base"])
        return compare(*arguments, **options)

    monkeypatch.setattr(search, "compare", remove_first)
    assert recorded_pairs(store, "child") == []


async def test_signatures_come_in_pages(store, base, monkeypatch):
    monkeypatch.setattr(relatives, "SIGNATURES_PER_PAGE", 2)
    for name in "abcd":
        await index_model(store, IndexRequest(base.source, name=name))
    assert [name for name, _ in store.relatives.signatures()] == list("abcd")


async def test_a_damaged_model_does_not_stop_the_lineage_of_strangers(
    store, base, tmp_path, caplog
):
    await index_model(store, base)
    store.files.delete(store.version("base").manifest)
    await index_model(store, IndexRequest(str(save(tmp_path / "stranger", llama(3)))))
    assert recorded_pairs(store, "stranger") == []
    assert "The lineage of base is not recorded" in caplog.text
    with pytest.raises(StoreError, match="weightprint check"):
        lineage.record_lineage(store, "base")


async def test_pairs_outdated_during_a_search_are_worked_out_again(store, base, child):
    await index_model(store, base)
    await index_model(store, child)
    before = recorded_pairs(store, "child")
    await index_model(store, IndexRequest(child.source, force=True))
    store.relatives.record(store.version("child"), [])
    assert recorded_pairs(store, "child") == before
