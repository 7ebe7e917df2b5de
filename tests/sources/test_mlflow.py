"""`models:/` addresses, against a real registry on the local disk."""

import sys

import pytest

import weightprint
from tests.support.command import refusal
from tests.support.models import llama, save


@pytest.mark.filterwarnings("ignore")
def test_versions_and_aliases_of_a_registered_model(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient()
    client.create_registered_model("clf")
    experiment = client.create_experiment("tuning")
    folders = [save(tmp_path / f"saved{seed}", llama(seed, layers=1)) for seed in range(2)]
    for folder in folders:
        run = client.create_run(experiment).info
        client.log_artifacts(run.run_id, folder, "classifier/model")
        top = run.artifact_uri if folder == folders[0] else f"runs:/{run.run_id}"
        client.create_model_version("clf", f"{top}/classifier", run.run_id)

    pair = weightprint.compare(folders[0], "models:/clf/1")
    assert (pair.b, pair.kind) == ("clf/1", "identical")
    for version in (1, 2):
        client.set_registered_model_alias("clf", "champion", str(version))
        (model,) = weightprint.index("models:/clf@champion").models
        assert (model.name, model.version) == ("clf@champion", version)
    assert weightprint.verify("clf@champion", base=folders[1], exact=True).ok
    with pytest.raises(weightprint.SourceNotFoundError, match="models:/clf/3: MLflow says"):
        weightprint.index("models:/clf/3")


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow.store.artifact.models_artifact_repo", None)
    assert ".[mlflow]" in refusal("index", "models:/clf/1")
