"""One real `weightprint serve`, with its Prefect server, shared by every test that needs either."""

import os
import re
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from tests.support.processes import PATIENCE, background, eventually

WEIGHTPRINT = Path(sysconfig.get_path("scripts"), "weightprint")
PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]
FINAL_STATES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


@dataclass(frozen=True)
class Service:
    """A running `weightprint serve`, and its server's REST API."""

    process: subprocess.Popen
    api: str
    home: Path
    log: Path

    @property
    def dashboard(self):
        return self.api.removesuffix("/api")

    @property
    def environment(self):
        """That of another shell, with the line that `serve` tells the user to export."""
        return os.environ | {"PREFECT_API_URL": self.api}

    def request(self, method, path, body=None):
        response = httpx.request(method, f"{self.api}/{path}", json=body, timeout=PATIENCE)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def deployment(self, name):
        return self.request("GET", f"deployments/name/{name}")

    def start_run(self, deployment, **parameters):
        path = f"deployments/{self.deployment(deployment)['id']}/create_flow_run"
        return self.request("POST", path, {"parameters": parameters})

    def runs(self, **filters):
        """Flow runs, the latest first."""
        return self.request("POST", "flow_runs/filter", {"sort": "START_TIME_DESC", **filters})

    def runs_of(self, source):
        return [run for run in self.runs() if run["parameters"].get("model") == str(source)]

    def completed(self, find):
        """Wait until a run that `find` lists has ended, which it must do well."""
        ended = eventually(lambda: [r for r in find() if r["state_type"] in FINAL_STATES], "a run")
        assert ended[0]["state_type"] == "COMPLETED", ended[0]["state"]["message"]
        return ended[0]

    def tasks(self, run, prefix, count):
        """A run's tasks whose names start so, once `count` of them have ended."""

        def ended():
            tasks = self.request("POST", "task_runs/filter", _only(run))
            tasks = [t for t in tasks if t["name"].startswith(prefix) and t["end_time"]]
            return len(tasks) >= count and tasks

        return eventually(ended, f"{count} {prefix} tasks")

    def artifact(self, run, kind):
        artifacts = self.request("POST", "artifacts/filter", _only(run))
        (artifact,) = (artifact for artifact in artifacts if artifact["type"] == kind)
        return artifact

    def catalogue(self, home):
        """The artifacts that show the whole catalogue of the store in `home`."""
        wanted = {"artifacts": {"key": {"like_": "catalogue-"}}}
        found = self.request("POST", "artifacts/filter", wanted)
        return [each for each in found if f"{home}/" in each["description"].replace("\\", "")]

    def log_of(self, run):
        """Its messages in order, once it has logged its end."""

        def ended():
            logs = self.request(
                "POST", "logs/filter", {"logs": {"flow_run_id": {"any_": [run["id"]]}}}
            )
            ends = (log for log in logs if not log["task_run_id"])
            return any(log["message"].startswith("Finished in state") for log in ends) and logs

        return [log["message"] for log in eventually(ended, "the end of a log")]

    def events(self, name, model):
        """The events of this name about a model, once there is one."""
        wanted = {
            "event": {"name": [name]},
            "resource": {"labels": {"prefect.resource.name": model}},
        }
        return eventually(
            lambda: self.request("POST", "events/filter", {"filter": wanted})["events"],
            f"{name} events",
        )


def _only(run):
    return {"flow_runs": {"id": {"any_": [run["id"]]}}}


@contextmanager
def serving(folder, *options, **variables):
    """`weightprint serve` on a free port, with its store in `folder`."""
    home, log = folder / "home", folder / "serve.log"
    environment = os.environ | {"WEIGHTPRINT_HOME": str(home)} | variables
    command = [WEIGHTPRINT, "serve", "--port", "0", *options]
    with background(command, log, env=environment, cwd=folder, start_new_session=True) as process:

        def greeting():
            assert process.poll() is None, log.read_text()
            return re.search(r"export PREFECT_API_URL=(\S+)", log.read_text())

        yield Service(process, eventually(greeting, "serve to start")[1], home, log)


def drain_prefect():
    """Prefect sends events and logs from threads, which would retry a stopped server at exit."""
    if "prefect" in sys.modules:
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        EventsWorker.drain_all()
        APILogWorker.drain_all()


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with serving(
        folder,
        PREFECT_HOME=str(folder / "prefect"),
        PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS="3",
        PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL="0.5",
        PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL="1",
    ) as running:
        yield running
        drain_prefect()


@pytest.fixture
def api(service):
    """The shared service, as the API of flows that are called in the test's own process."""
    from prefect.settings import temporary_settings

    with temporary_settings({"api.url": service.api}):
        yield service
