from unittest.mock import patch

import numpy as np
import pytest

from tests.support.models import llama, tuned
from weightprint.fingerprint import cached
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.cached import CachedFingerprint
from weightprint.lineage.pair.compare import compare

UP = "model.layers.2.mlp.up_proj.weight"
BASE = llama()


def test_a_cached_model_gives_the_same_pairs():
    model = fingerprint_arrays(BASE)
    kept = CachedFingerprint(model)
    assert kept.id == model.id
    for seed in (1, 2):
        other = fingerprint_arrays(tuned(BASE, seed=seed))
        assert compare(kept, other) == compare(model, other)


def test_only_the_lines_that_fit_are_kept(monkeypatch):
    monkeypatch.setattr(cached, "CACHED_LINES", len(BASE[UP]))
    model = fingerprint_arrays(BASE)
    kept = CachedFingerprint(model)
    with patch.object(model, "lines", wraps=model.lines) as read:
        for _ in range(2):
            kept.rows(UP)
            kept.columns(UP)
    assert [call.args[0][0][1] for call in read.call_args_list] == ["rows", "columns", "columns"]


def test_kept_lines_cannot_be_changed():
    lines = CachedFingerprint(fingerprint_arrays(BASE)).rows(UP)
    with pytest.raises(ValueError, match="read-only"):
        np.negative(lines.sketches, out=lines.sketches)
