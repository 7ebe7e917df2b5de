import json
import os
import re
import shutil
import sys
from pathlib import Path
from signal import SIGTERM

import httpx
import psutil
import pytest
from prefect.settings import temporary_settings

import weightprint
from tests.support.models import llama, save, tuned
from tests.support.processes import PATIENCE, background, eventually, run_command
from tests.support.servers import RangeServer, closed_port
from tests.support.service import WEIGHTPRINT
from weightprint.cli import run
from weightprint.reports.json import to_json
from weightprint.settings import Settings

pytestmark = pytest.mark.server


def test_the_embedded_server_gives_what_the_plain_command_gives(tmp_path):
    good = [save(tmp_path / "base", llama()), save(tmp_path / "tuned", tuned(llama()), shards=2)]
    options = ["--exclude", "*embed*", "--sha256", "--prefect", "--json"]

    done = run_command(WEIGHTPRINT, "index", good[0], tmp_path / "absent", good[1], *options)

    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert done.stderr.count("Error") == 1
    assert f"Error: {tmp_path / 'absent'}" in done.stderr
    plain = weightprint.index(
        *good, exclude="*embed*", sha256=True, settings=Settings(home=tmp_path / "plain")
    )
    printed, expected = json.loads(done.stdout), json.loads(json.dumps(to_json(plain)))
    for model in printed["models"] + expected["models"]:
        del model["indexed_at"]
    assert printed == expected
    assert len(printed["pairs"]) == 1
    with pytest.raises(httpx.ConnectError):
        httpx.get(re.search(r"temporary server on (\S+)", done.stderr)[1])


def test_prefect_never_sees_a_signature(api, tmp_path):
    with RangeServer(save(tmp_path / "model", llama()), signature="hush") as server:
        url, absent = f"{server.url}/model.safetensors", f"{server.url}/absent.safetensors"
        code = run(["index", f"{absent}?sig=hush", f"{url}?sig=hush", "--prefect"])

    assert code == 2
    (failed,), (completed,) = api.runs_of(absent), api.runs_of(url)
    assert (failed["state_type"], completed["state_type"]) == ("FAILED", "COMPLETED")
    api.tasks(completed, "publish-summary", 1)
    api.events("weightprint.model.indexed", weightprint.list_models()[0].name)
    logs = {"flow_run_id": {"any_": [failed["id"]]}, "level": {"ge_": 40}}
    eventually(lambda: api.request("POST", "logs/filter", {"logs": logs}), "the error to be logged")
    for database in (api.home.parent / "prefect").glob("prefect.db*"):
        assert b"sig=hush" not in database.read_bytes()


def test_sigterm_ends_the_command_with_no_traceback(service, tmp_path):
    log = tmp_path / "log"
    with RangeServer(save(tmp_path / "model", llama()), rate=100) as server:
        command = [WEIGHTPRINT, "index", f"{server.url}/model.safetensors", "--prefect"]
        with background(command, log, env=service.environment) as process:
            eventually(lambda: server.log, "the first request")

    assert process.returncode == 143, log.read_text()
    assert "Traceback" not in log.read_text()


def test_a_signal_to_the_whole_group_ends_the_wait_for_the_embedded_server(tmp_path):
    command = [WEIGHTPRINT, "index", tmp_path, "--prefect"]
    patient = os.environ | {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "9999"}
    with background(command, log := tmp_path / "log", env=patient, process_group=0) as process:
        eventually(lambda: "Starting temporary server" in log.read_text(), "the server to be due")
        eventually(psutil.Process(process.pid).children, "the server's process")
        os.killpg(process.pid, SIGTERM)

        assert process.wait(PATIENCE) == 143, log.read_text()


# A signal's handler runs wherever the main thread happens to be, so this chooses the place.
STOPPED_WHILE_READING = """
import asyncio, os, signal, sys
import weightprint.flows.indexing
from weightprint.cli import main
from weightprint.fingerprint.stream.loop import _Stream

async def stop_here(*_):
    stop = lambda: os.kill(os.getpid(), signal.{signal})
    {call}
    await asyncio.sleep(60)
    sys.exit("The read went on.")

_Stream._process = stop_here
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("signal", "call", "code"),
    [
        pytest.param("SIGTERM", "stop()", 143, id="in a task group"),
        pytest.param("SIGTERM", "asyncio.get_running_loop().call_soon(stop)", 143, id="callback"),
        pytest.param("SIGINT", "stop()", 130, id="ctrl-c"),
    ],
)
def test_a_signal_ends_the_run_wherever_it_lands(service, tmp_path, signal, call, code):
    model = save(tmp_path / "model", llama())
    program = STOPPED_WHILE_READING.format(signal=signal, call=call)

    done = run_command(
        sys.executable, "-c", program, "index", model, "--prefect", env=service.environment
    )

    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    assert [each["state_type"] for each in service.runs_of(model)] == ["CRASHED"]


def test_an_api_that_does_not_answer_is_a_clear_error(tmp_path, capsys):
    with temporary_settings({"api.url": f"http://127.0.0.1:{closed_port()}/api"}):
        assert run(["index", str(tmp_path), "--prefect"]) == 2

    error = capsys.readouterr().err
    assert re.fullmatch(r"Error: The Prefect API at \S+ does not answer.*\n", error)


def test_each_model_of_a_pack_is_imported(api, tmp_path):
    pack = shutil.copy(Path(__file__).parents[1] / "data/pack-1.wprint", tmp_path)

    assert run(["index", pack, "--prefect"]) == 0

    found = weightprint.get_lineage()
    assert [(m.name, m.imported) for m in found.models] == [("base", True), ("tune", True)]
    assert [pair.verdict for pair in found.pairs] == ["related"]
