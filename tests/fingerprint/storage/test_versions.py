import gzip
import json
from dataclasses import replace

import pytest

from tests.support.models import llama
from weightprint.errors import StoreError, UsageError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.storage import manifest
from weightprint.fingerprint.storage.manifest import Manifest, merge
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.tree.decompose import decompose

TENSORS = llama(layers=1)
OLD = fingerprint_arrays(TENSORS)
CONTENT = OLD.manifest.to_bytes()


def test_an_older_format_is_read_through_each_upgrade(monkeypatch):
    monkeypatch.setitem(manifest.VERSIONS, "format", 3)
    monkeypatch.setitem(manifest.UPGRADES, 1, lambda old: old | {"hints": {"heads": 2}})
    monkeypatch.setitem(
        manifest.UPGRADES, 2, lambda old: old | {"hints": {"heads": 2 * old["hints"]["heads"]}}
    )
    upgraded = Manifest.from_bytes(CONTENT, "old")
    assert (upgraded.hints.heads, upgraded.id) == (4, OLD.id)
    assert Manifest.from_bytes(upgraded.to_bytes(), "new") == upgraded


def test_optional_sections_may_be_absent():
    document = json.loads(gzip.decompress(CONTENT))
    del document["hints"], document["skipped"]
    assert Manifest.from_bytes(gzip.compress(json.dumps(document).encode()), "") == OLD.manifest


def test_an_older_projection_stays_older_and_is_never_compared(monkeypatch):
    monkeypatch.setitem(manifest.VERSIONS, "projection", 2)
    loaded, new = Manifest.from_bytes(CONTENT, "old"), fingerprint_arrays(TENSORS)
    assert (loaded.projection, new.projection) == (1, 2)
    assert merge([replace(loaded, skipped=())]).to_bytes() == CONTENT
    pair = compare(new, OLD, ("new", "stale"))
    assert (pair.verdict, "stale" in pair.evidence[0]) == ("inconclusive", True)
    with pytest.raises(UsageError, match="two projections"):
        decompose("new", new, {"old": OLD})
    with pytest.raises(StoreError, match="two projections"):
        merge([loaded, new.manifest])
