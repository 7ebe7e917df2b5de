"""The wheel, deployed from deployments/prefect.yaml and run by a process worker."""

import inspect
import re
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import yaml

import weightprint
from tests.support.models import llama, save
from tests.support.processes import run_command

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "src/weightprint": "weightprint",
    "flows": "weightprint/flows",
    "tasks": "weightprint/tasks",
}
FLOWS = ("index-model", "compare-models", "verify-model", "reindex-catalog")
SETTINGS = ("entrypoint", "description", "tags", "parameters", "parameter_openapi_schema", "paused")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools leaves its own files in the tree that it builds."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    script = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    built = run_command(sys.executable, "-c", script, cwd=copy)
    assert built.returncode == 0, built.stderr
    return zipfile.ZipFile(next(copy.glob("dist/*.whl")))


@pytest.fixture
def python(wheel, tmp_path, monkeypatch):
    """That of a new environment which has the wheel, and borrows this one's dependencies."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    wheel.extractall(paths["purelib"])
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    program = shutil.which("python", path=paths["scripts"])
    found = run_command(
        program, "-c", "import weightprint; print(weightprint.__file__)", cwd=folder
    )
    assert found.stdout.startswith(paths["purelib"])
    return program


def test_the_wheel_holds_every_source_file(wheel):
    sources = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in PACKAGES.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_the_documented_parameters_fit_every_flow():
    from prefect.utilities.importtools import import_object

    shared, own = re.findall(r"```yaml\n(.*)\n```", (ROOT / "docs/service.md").read_text("utf-8"))
    text = (ROOT / "deployments/prefect.yaml").read_text()
    text = text.replace("parameters: &shared {}", shared).replace("parameters: {<<: *shared}", own)

    deployments = yaml.safe_load(text)["deployments"]

    for each in deployments:
        inspect.signature(import_object(each["entrypoint"]).fn).bind_partial(**each["parameters"])
        assert each["parameters"]["store"] == "production"
    assert ["watch" in each["parameters"] for each in deployments] == [False, False, False, True]


def described(service, name):
    deployment = service.deployment(name)
    automations = service.request(
        "GET", f"automations/related-to/prefect.deployment.{deployment['id']}"
    )
    return {
        **{setting: deployment[setting] for setting in SETTINGS},
        "schedules": [(s["slug"], s["schedule"], s["active"]) for s in deployment["schedules"]],
        "triggers": [
            (
                a["name"],
                a["trigger"] | {"id": None},
                [action["parameters"] for action in a["actions"]],
            )
            for a in automations
        ],
    }


@pytest.fixture
def pool(service):
    """Made through the API, since `prefect work-pool create` has the server call GitHub."""
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    body = {"name": "weightprint", "type": "process", "base_job_template": template}
    service.request("POST", "work_pools/", body)
    yield "weightprint"
    pooled = service.request(
        "POST", "deployments/filter", {"deployments": {"name": {"any_": ["pooled"]}}}
    )
    for deployment in pooled:
        service.request("DELETE", f"deployments/{deployment['id']}")


@pytest.mark.server
def test_a_worker_runs_the_same_deployments_from_the_wheel(service, pool, python, tmp_path):
    def prefect(*arguments):
        command = (python, "-m", "prefect", "--no-prompt", *arguments)
        done = run_command(*command, env=service.environment, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr

    # Under another name, or `serve` would take these runs for its own.
    text = (ROOT / "deployments/prefect.yaml").read_text()
    (tmp_path / "deployments").mkdir()
    (tmp_path / "deployments/prefect.yaml").write_text(
        text.replace("name: default", "name: pooled")
    )

    prefect("deploy", "--all", "--prefect-file", "deployments/prefect.yaml")

    for flow in FLOWS:
        assert described(service, f"{flow}/pooled") == described(service, f"{flow}/default")

    folder = save(tmp_path / "by-worker", llama(), shards=2)
    service.start_run("index-model/pooled", model=str(folder))
    prefect("worker", "start", "--pool", pool, "--run-once")

    assert service.completed(lambda: service.runs_of(folder))["work_pool_name"] == pool
    assert [model.name for model in weightprint.list_models()] == ["by-worker"]
