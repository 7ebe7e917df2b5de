import asyncio
import os
import signal
import socket
import sqlite3
import threading
from contextlib import closing

import psutil
import pytest

import weightprint
from benchmarks.submissions import submit_while_indexing
from tests.support.models import llama, save
from tests.support.processes import PATIENCE, eventually, run_command
from tests.support.servers import RangeServer
from tests.support.service import PREFECT, serving
from weightprint.blocks import WeightprintStore
from weightprint.cli import run
from weightprint.flows import index_model
from weightprint.flows.deployments import default_deployments
from weightprint.settings import Settings

pytestmark = pytest.mark.server

# Such a run is accepted like any other, and costs no process.
FAR_AHEAD = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2200-01-01T00:00:00Z"}}
LATER = {"parameters": {"model": "/later"}, "state": FAR_AHEAD}


def served_models(service):
    return {m.name: m for m in weightprint.list_models(settings=Settings(home=service.home))}


def test_eleven_shards_are_read_at_once_and_give_the_id_of_one_file(service, tmp_path):
    tensors = llama(11, hidden=256, neurons=768)
    folder = save(tmp_path / "eleven", tensors, shards=11)

    done = run_command(
        *PREFECT,
        *("deployment", "run", "index-model/default", "-p", f"model={folder}"),
        *("--watch", "--watch-interval", "1"),
        env=service.environment,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    shards = service.tasks(service.runs_of(folder)[0], "fingerprint-shard", 11)
    assert [task["state_type"] for task in shards] == ["COMPLETED"] * 11
    assert max(task["start_time"] for task in shards) < min(task["end_time"] for task in shards)
    (single,) = weightprint.index(save(tmp_path / "single", tensors)).models
    assert served_models(service)["eleven"].id == single.id


def test_a_deployment_takes_one_glob_or_a_list(api, tmp_path):
    tensors = llama(13)
    folder = save(tmp_path / "filtered", tensors)

    typed = {"model": str(folder), "include": "*mlp*", "exclude": ["*up_proj*", ""]}
    path = f"deployments/{api.deployment('index-model/default')['id']}/create_flow_run"

    accepted = api.request("POST", path, {"parameters": typed, "state": FAR_AHEAD})
    api.request("DELETE", f"flow_runs/{accepted['id']}")

    (model,) = asyncio.run(index_model(**accepted["parameters"])).models
    assert model.tensors == sum("mlp" in name and "up_proj" not in name for name in tensors)
    assert not model.warnings


def test_each_requesting_event_starts_a_run(api, tmp_path):
    from prefect.events import emit_event

    folders = [save(tmp_path / name, llama(12)) for name in ("asked", "asked & <too>")]

    for folder in folders:
        emit_event("weightprint.index.requested", {"prefect.resource.id": str(folder)})

    for folder in folders:
        api.completed(lambda folder=folder: api.runs_of(folder))
    assert {folder.name for folder in folders} <= served_models(api).keys()


def test_the_recheck_is_nightly_and_a_schedule_fires_it(api, home, tmp_path):
    deployment = api.deployment("reindex-catalog/default")
    assert [(s["schedule"]["cron"], s["active"]) for s in deployment["schedules"]] == [
        ("0 3 * * *", True)
    ]
    WeightprintStore(home=str(home)).save("scheduled")
    parameters = {"store": "scheduled", "watch": [str(save(tmp_path / "watched", llama()))]}
    schedules = f"deployments/{deployment['id']}/schedules"

    def started():
        runs = api.runs(deployments={"id": {"any_": [deployment["id"]]}})
        runs = [run for run in runs if run["parameters"].get("store") == "scheduled"]
        return [run for run in runs if run["state_type"] != "SCHEDULED"]

    (soon,) = api.request(
        "POST", schedules, [{"schedule": {"interval": 15}, "parameters": parameters}]
    )
    eventually(started, "the schedule to fire")
    api.request("DELETE", f"{schedules}/{soon['id']}")

    assert api.completed(started)["auto_scheduled"]
    assert [model.name for model in weightprint.list_models()] == ["watched"]


def test_runs_that_are_submitted_while_another_indexes_are_all_accepted(api, tmp_path):
    busy = save(tmp_path / "busy", llama(layers=1), shards=2)

    tally = asyncio.run(submit_while_indexing(api, LATER, runs=20, clients=4, models=[busy]))

    assert (tally.statuses, tally.indexed > 0, tally.lost) == ({201: 20}, True, 0)
    for submitted in api.runs_of("/later"):
        api.request("DELETE", f"flow_runs/{submitted['id']}")


def test_a_submission_waits_for_another_writer(service):
    path = f"deployments/{service.deployment('index-model/default')['id']}/create_flow_run"
    database = service.home.parent / "prefect/prefect.db"

    with closing(sqlite3.connect(database, PATIENCE, check_same_thread=False)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(1, writer.rollback)).start()
        try:
            submitted = service.request("POST", path, LATER)
        finally:
            release.join()

    assert submitted["state_type"] == "SCHEDULED"
    service.request("DELETE", f"flow_runs/{submitted['id']}")


def test_what_is_saved_on_a_deployment_outlasts_a_restart(api):
    def start(cron=None, **parameters):
        recheck = default_deployments(cron, parameters)[-1].model_copy(update={"name": "lasting"})
        asyncio.run(recheck.aapply())
        saved = api.deployment("reindex-catalog/lasting")
        return saved, sorted(each["schedule"]["cron"] for each in saved["schedules"])

    saved, crons = start("0 0 3 1 *", runner="dask", store="first")
    assert (saved["parameters"], crons) == ({"runner": "dask", "store": "first"}, ["0 0 3 1 *"])
    path = f"deployments/{saved['id']}"
    edits = {"parameters": {"watch": ["/models"], "store": "mine"}, "tags": ["mine"]}
    api.request("PATCH", path, edits | {"concurrency_limit": 2, "paused": True})
    api.request("POST", f"{path}/schedules", [{"schedule": {"cron": "0 0 1 1 *"}}])

    saved, crons = start()
    assert {key: saved[key] for key in edits} == edits
    assert (saved["global_concurrency_limit"]["limit"], saved["paused"]) == (2, False)
    assert crons == ["0 0 1 1 *", "0 3 * * *"]

    saved, crons = start("0 0 2 1 *", store="", credentials="given")
    assert saved["parameters"] == {"watch": ["/models"], "credentials": "given"}
    assert crons == ["0 0 1 1 *", "0 0 2 1 *"]

    saved, crons = start()
    assert (saved["parameters"], crons) == (edits["parameters"], ["0 0 1 1 *", "0 3 * * *"])
    api.request("DELETE", path)


def test_the_catalogue_follows_what_a_command_does(service, tmp_path):
    folder = save(tmp_path / "by-command", llama(31, layers=1))

    weightprint.index(folder, settings=Settings(home=service.home))

    (shown,) = eventually(
        lambda: [each for each in service.catalogue(service.home) if "by-command" in each["data"]],
        "the catalogue's artifact",
    )
    assert shown["flow_run_id"] is None


def test_the_server_knows_the_blocks(service):
    for slug in ("weightprint-store", "weightprint-source-credentials"):
        assert service.request("GET", f"block_types/slug/{slug}")["name"].startswith("Weightprint")


def test_telemetry_is_turned_off_before_anything_starts(monkeypatch):
    for name in ("DO_NOT_TRACK", "PREFECT_SERVER_ANALYTICS_ENABLED"):
        monkeypatch.delenv(name)

    assert run(["serve", "--runner", "ray"]) == 2

    assert os.environ["DO_NOT_TRACK"] == "1"
    assert os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"


def test_a_busy_port_and_a_bad_schedule_are_clear_errors(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert run(["serve", "--port", port]) == 2
        assert f"Cannot listen on port {port}" in capsys.readouterr().err
        assert run(["serve", "--port", port, "--cron", "nightly"]) == 2
        assert "'nightly' is not a cron schedule" in capsys.readouterr().err


@pytest.mark.parametrize("stop", ["ctrl-c", "sigterm"])
def test_stopping_in_the_middle_of_a_run_leaves_no_process(tmp_path, stop):
    reading, release = threading.Event(), threading.Event()

    def stall(_):
        reading.set()
        release.wait()

    with (
        RangeServer(save(tmp_path / "model", llama()), on_request=stall) as source,
        serving(tmp_path) as own,
    ):
        own.start_run("index-model/default", model=f"{source.url}/model.safetensors")
        assert reading.wait(PATIENCE)
        children = psutil.Process(own.process.pid).children(recursive=True)

        if stop == "ctrl-c":
            os.killpg(own.process.pid, signal.SIGINT)
        else:
            own.process.terminate()

        assert own.process.wait(PATIENCE) == 0, own.log.read_text()
        # Python's resource tracker ends just after its parent. A stalled run would not end at all.
        _, left = psutil.wait_procs(children, timeout=20)
        release.set()
    assert children
    assert not left
