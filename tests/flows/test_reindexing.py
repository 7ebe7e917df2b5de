import asyncio
import os
import shutil

import pytest

import weightprint
from tests.support.models import llama, save, tuned
from weightprint.errors import SourceError
from weightprint.flows import reindex_catalog

pytestmark = pytest.mark.server


def settled(folder, tensors):
    """A model that was written long ago, so that the recheck need not wait for its writer."""
    for path in save(folder, tensors).iterdir():
        os.utime(path, (path.stat().st_mtime - 60,) * 2)
    return folder


def latest_run(api):
    runs = api.runs(flows={"name": {"any_": ["reindex-catalog"]}})
    return next(run for run in runs if not run["deployment_id"])


def test_only_new_and_changed_models_get_a_run(api, tmp_path):
    models = tmp_path / "models"
    for seed, name in enumerate(["same", "changed", "gone"]):
        weightprint.index(settled(models / name, llama(seed)))
    settled(models / "changed", tuned(llama(1)))
    settled(models / "new", tuned(llama(0)))
    shutil.rmtree(models / "gone")

    outcomes = asyncio.run(reindex_catalog(watch=[str(models)]))

    assert [(o.name, o.status, o.bytes_read > 0) for o in outcomes] == [
        ("changed", "changed", True),
        ("gone", "vanished", False),
        ("new", "new", True),
        ("same", "unchanged", False),
    ]
    assert [len(api.runs_of(models / o.name)) for o in outcomes] == [1, 0, 1, 0]
    assert api.artifact(latest_run(api), "markdown")["data"].startswith(
        "Rechecked 4 sources: 1 new, 1 changed, 1 vanished, 1 unchanged."
    )
    assert [{p.a, p.b} for p in weightprint.get_lineage().pairs] == [{"same", "new"}]


def test_a_card_that_newly_names_a_false_parent_comes_first(api, tmp_path):
    for seed, name in enumerate(["stranger", "claimant"]):
        weightprint.index(settled(tmp_path / name, llama(seed, layers=1)))
    (tmp_path / "claimant/README.md").write_text("---\nbase_model: stranger\n---\n")

    outcomes = asyncio.run(reindex_catalog())

    assert [(o.name, o.status) for o in outcomes] == [
        ("claimant", "changed"),
        ("stranger", "unchanged"),
    ]
    report = api.artifact(latest_run(api), "markdown")["data"]
    assert report.startswith("1 contradicted claim. Rechecked 2 sources: 1 changed, 1 unchanged.")
    assert report.index("| claimant | stranger | contradicted |") < report.index("## Changed")
    assert api.log_of(latest_run(api))[-2] == report.partition("\n")[0]


def test_a_bad_model_fails_the_run_but_not_the_others(api, tmp_path):
    models = tmp_path / "models"
    weightprint.index(settled(models / "known", llama(0)))
    cut = settled(models / "cut", llama(1)) / "model.safetensors"
    os.truncate(cut, cut.stat().st_size - 100)
    os.utime(cut, (0, 0))

    with pytest.raises(SourceError, match=r"1 of 2 failed.\n.*cut/model.safetensors"):
        asyncio.run(reindex_catalog(force=True, watch=[str(models)]))

    assert latest_run(api)["state_type"] == "FAILED"
    (forced,) = api.runs_of(models / "known")
    assert (forced["state_type"], forced["parameters"]["force"]) == ("COMPLETED", True)
