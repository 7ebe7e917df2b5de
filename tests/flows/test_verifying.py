import asyncio

import pytest

from tests.support.models import llama, save, tuned
from weightprint.errors import VerificationError
from weightprint.flows import verify_model

pytestmark = pytest.mark.server


def test_a_model_that_fails_is_published_and_fails_the_run(api, tmp_path):
    base, child = save(tmp_path / "base", llama()), save(tmp_path / "drifted", tuned(llama()))
    (policy := tmp_path / "policy.toml").write_text("max_drift = 0.01")

    with pytest.raises(VerificationError, match=r"\[max_drift\]"):
        asyncio.run(verify_model(str(child), str(base), policy=str(policy)))

    (run,) = api.runs_of(child)
    assert run["state_type"] == "FAILED"
    assert api.artifact(run, "markdown")["data"].startswith("# FAILED: drifted against base")
    payload = api.events("weightprint.verification.failed", "drifted")[0]["payload"]
    assert [failure["rule"] for failure in payload["failures"]] == ["max_drift"]


def test_a_copy_passes(api, tmp_path):
    base, copy = (save(tmp_path / f"gated-{name}", llama(41)) for name in ("base", "copy"))

    assert asyncio.run(verify_model(str(copy), str(base), expect="identical")).ok

    (run,) = api.runs_of(copy)
    assert api.artifact(run, "markdown")["data"].startswith("# OK")
    payload = api.events("weightprint.verification.passed", "gated-copy")[0]["payload"]
    assert (payload["ok"], payload["kind"]) == (True, "identical")
