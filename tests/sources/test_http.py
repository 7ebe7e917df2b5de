import asyncio
import logging
import shutil
import ssl
import subprocess
import sys
import time
import traceback
from base64 import b64encode
from contextlib import asynccontextmanager
from email.utils import formatdate

import httpx
import pytest

from tests.support.servers import Faults, RangeServer, closed_port
from weightprint.errors import (
    AccessDeniedError,
    SourceChangedError,
    SourceError,
    SourceNotFoundError,
    TransientSourceError,
    UsageError,
)
from weightprint.settings import Settings
from weightprint.sources.credentials import Credentials
from weightprint.sources.http import file as ranges
from weightprint.sources.http.client import wait_asked
from weightprint.sources.http.tls import tls_context
from weightprint.sources.resolve import open_source

pytestmark = pytest.mark.anyio


@pytest.fixture
def server(folder):
    with RangeServer(folder) as server:
        yield server


@asynccontextmanager
async def weights(url, query="", credentials=None, **options):
    async with open_source(f"{url}/model.safetensors{query}", credentials, **options) as source:
        yield await source.open(source.selected)


async def read_all(url, query="", credentials=None):
    async with weights(url, query, credentials) as file:
        return await file.read(0, file.size)


@pytest.mark.parametrize("path", ["/", "/model.safetensors.index.json"])
async def test_neighbours_open_by_name_with_the_same_signature(server, folder, path):
    (folder / "a b#?%41.json").write_text("odd")
    (folder / "empty").touch()
    server.signature = "s"
    async with open_source(f"{server.url}{path}?sig=s") as source:
        assert await (await source.open("a b#?%41.json")).read(0, 3) == b"odd"
        assert (await source.open("empty")).size == 0
        with pytest.raises(SourceNotFoundError, match="absent"):
            await source.open("absent")


async def test_a_url_without_an_ending_is_a_folder_or_a_download(folder):
    (folder.parent / "download").write_bytes(b"weights")
    with RangeServer(folder.parent) as server:
        async with open_source(f"{server.url}/my-model") as source:
            assert (source.selected, source.location) == (None, f"{server.url}/my-model/")
            assert source.default_name == "my-model"
        async with open_source(f"{server.url}/download") as source:
            assert source.selected == "download"


@pytest.mark.parametrize("fault", ["reset", "short", "stall"])
async def test_a_broken_read_resumes_where_it_stopped(server, content, fault, short_timeouts):
    server.faults = Faults(script=[None, fault], stall_seconds=60)
    assert await read_all(server.url) == content
    if fault != "reset":  # A reset may discard what was on its way.
        assert server.log[-1].start >= len(content) // 2


@pytest.mark.parametrize("fault", ["hang-up", "silence", "408", "500", "no-range", "wrong-range"])
async def test_a_failed_request_is_made_again(server, content, fault, short_timeouts):
    server.faults = Faults(script=[None, fault], stall_seconds=60)
    assert await read_all(server.url) == content


async def test_a_fifth_of_requests_fail_on_few_connections(server, content):
    server.faults, server.latency = Faults(share=0.2, stall_seconds=0.01), 0.002
    settings = Settings(connections=3)

    async def read(at):
        async with weights(server.url, settings=settings) as file:
            return await file.read(at, 6000)

    pieces = await asyncio.gather(*map(read, range(0, len(content), 6000)))
    assert b"".join(pieces) == content
    assert sum(bool(request.fault) for request in server.log) > 10
    assert server.most_at_once <= 3


async def test_a_server_that_cuts_every_answer(server, content):
    server.faults = Faults(script=["short"] * 8)
    assert await read_all(server.url) == content
    assert server.bytes_sent <= len(content) + ranges.PROBE_BYTES


async def test_progress_renews_patience(server, content):
    server.faults = Faults(script=[None, *["short", "500"] * 16])
    assert await read_all(server.url) == content


@pytest.mark.parametrize("status", ["429", "503"])
async def test_the_wait_asked_for_is_honoured(server, content, status):
    server.faults = Faults(script=[status], retry_after="0.3")
    assert await read_all(server.url) == content
    assert server.log[1].time - server.log[0].time >= 0.3


async def test_too_long_a_wait_is_reported(server):
    server.faults = Faults(script=["429"], retry_after="86400")
    with pytest.raises(TransientSourceError, match="wait 86400 s"):
        await read_all(server.url)


def test_the_forms_of_a_wait():
    def wait(status, headers):
        return wait_asked(httpx.Response(status, headers=headers))

    assert 90 < wait(503, {"Retry-After": formatdate(time.time() + 100, usegmt=True)}) <= 100
    assert wait(429, {"RateLimit": '"resolvers";r=0;t=42'}) == 42
    assert wait(500, {"RateLimit": '"resolvers";r=9;t=42'}) == 0
    assert wait(429, {"RateLimit": '"resolvers";r=9;t=42'}) == 0
    assert wait(429, {"RateLimit": '"api";r=9;t=42', "Retry-After": "3"}) == 3
    assert wait(429, {"RateLimit": '"api";r=9;t=42, "pages"; r=0; t=7', "Retry-After": "3"}) == 7
    assert wait(429, {"Retry-After": "soon"}) == 0


@pytest.mark.parametrize(
    ("fault", "error", "cause", "requests"),
    [
        ("500", TransientSourceError, "500 Internal", 10),
        ("wrong-range", SourceError, "another range", 8),
        ("404", SourceNotFoundError, "no such file", 1),
        ("403", AccessDeniedError, "403 Forbidden", 1),
    ],
)
async def test_a_lasting_fault_names_the_file(server, fault, error, cause, requests):
    server.faults = Faults(share=1, kinds=(fault,))
    with pytest.raises(error, match=rf"model\.safetensors: .*{cause}") as raised:
        await read_all(server.url, "?sig=" + "hush" * 2)
    assert "hushhush" not in "".join(traceback.format_exception(raised.value))
    assert len(server.log) == requests


@pytest.mark.parametrize("short_timeouts", [(0.3,) * 3], indirect=True)
async def test_a_server_that_never_answers(server, short_timeouts):
    server.faults = Faults(share=1, kinds=("silence",), stall_seconds=60)
    with pytest.raises(TransientSourceError, match="timed out"):
        await read_all(server.url)


async def test_a_closed_port():
    with pytest.raises(TransientSourceError, match="connection refused; tried 3"):
        await read_all(f"http://127.0.0.1:{closed_port()}")


async def test_a_server_without_ranges_is_read_once_or_refused(
    server, folder, content, monkeypatch
):
    server.ranges = False
    async with weights(server.url) as file:
        assert await file.read(1000, 10) == content[1000:1010]
        await file.ensure_unchanged()
        assert [request.method for request in server.log] == ["GET", "HEAD"]
        (folder / "model.safetensors").write_bytes(content[::-1])
        with pytest.raises(SourceChangedError):
            await file.ensure_unchanged()
    monkeypatch.setattr(ranges, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(SourceError, match="ignores Range"):
        await read_all(server.url)


async def test_a_change_between_two_reads_is_detected(server, folder, content):
    async with weights(server.url) as file:
        await file.read(0, 100)
        await file.ensure_unchanged()
        (folder / "model.safetensors").write_bytes(content[::-1])
        with pytest.raises(SourceChangedError):
            await file.read(100, 100)
        with pytest.raises(SourceChangedError):
            await file.ensure_unchanged()


async def test_a_change_is_detected_without_an_etag(server, folder, content):
    server.etags = False
    async with weights(server.url) as file:
        assert file.identity is None
        await file.read(1000, 5000)
        await file.ensure_unchanged()
        (folder / "model.safetensors").write_bytes(content[:1000] + content[:999:-1])
        with pytest.raises(SourceChangedError):
            await file.ensure_unchanged()


@pytest.mark.parametrize("key", ["127.0.0.1", "127.0.0.1:{port}", "http://127.0.0.1:{port}"])
async def test_a_token_does_not_follow_a_redirect(server, content, key):
    with RangeServer(token="t") as front:
        front.redirects = {"/model.safetensors": "/b", "/b": f"{server.url}/model.safetensors"}
        tokens = {key.format(port=front.url.rpartition(":")[2]): "t\n"}
        assert await read_all(front.url, "", Credentials(bearer_tokens=tokens)) == content
    assert len(front.log) == 2
    assert not any("authorization" in request.headers for request in server.log)


async def test_only_a_hosts_own_token_is_sent(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hub")
    tokens = {"other.example": "a", "127.0.0.1:1": "b", server.url.replace("http", "https"): "c"}
    await read_all(server.url, "", Credentials(hub_token="hub", bearer_tokens=tokens))
    assert not any("authorization" in request.headers for request in server.log)


async def test_tokens_from_the_environment(server, content, monkeypatch):
    server.token = "t"
    with pytest.raises(AccessDeniedError, match="401"):
        async with open_source(f"{server.url}/") as source:
            await source.names()
    monkeypatch.setenv("WEIGHTPRINT_BEARER_TOKENS", '{"127.0.0.1": "t"}')
    assert await read_all(server.url) == content
    monkeypatch.setenv("WEIGHTPRINT_BEARER_TOKENS", '{"127.0.0.1": "t\\nx"}')
    with pytest.raises(UsageError, match="characters that no token has"):
        await read_all(server.url)


async def test_secrets_reach_no_name_and_no_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.redirects = {"/m.gguf": "/model.safetensors?sig=hush"}
    async with open_source(server.url.replace("//", "//me:hush@") + "/m.gguf?sig=hush") as source:
        file = await source.open("m.gguf")
        await file.read(0, 100)
    assert source.location.partition("?weightprint-withheld=")[0] == f"{server.url}/m.gguf"
    assert "hush" not in source.location + file.location
    assert server.log[0].headers["authorization"] == "Basic " + b64encode(b"me:hush").decode()
    assert "hush" not in caplog.text
    async with httpx.AsyncClient() as client:
        await client.get(f"{server.url}/config.json")
    assert "config.json" in caplog.text


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
@pytest.mark.parametrize("store", ["SSL_CERT_FILE", "system"])
def test_https_checks_the_certificate(folder, content, tmp_path, monkeypatch, request, store):
    if store == "system" and sys.platform != "linux":
        pytest.skip("the system's store is a file only on Linux")
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), names], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    request.addfinalizer(tls_context.cache_clear)
    with RangeServer(folder, tls=tls, faults=Faults(script=[None, "short", "hang-up"])) as server:
        with pytest.raises(SourceError, match="certificate is not trusted"):
            asyncio.run(read_all(server.url))
        if store == "system":
            paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(tmp_path / "cert"))
            monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
        else:
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        tls_context.cache_clear()
        assert asyncio.run(read_all(server.url)) == content


async def test_a_missing_file_of_certificates(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
    tls_context.cache_clear()
    with pytest.raises(UsageError, match="SSL_CERT_FILE"):
        await read_all(server.url)


@pytest.mark.parametrize("status", [403, 503])
async def test_a_servers_message_is_shown_without_the_requests_secrets(server, status):
    message = "Over quota for hush-token, hush-sig at https://cdn.example/m?sig=hush"
    server.answer = lambda handler, _: handler.reply(status, {"X-Error-Message": message})
    credentials = Credentials(bearer_tokens={"127.0.0.1": "hush-token"})
    with pytest.raises(SourceError, match="Over quota") as raised:
        await read_all(server.url, "?sig=hush-sig", credentials)
    assert "hush" not in str(raised.value)


async def test_a_circle_of_redirects(server):
    server.redirects = {"/model.safetensors": "/model.safetensors"}
    with pytest.raises(SourceError, match=r"model\.safetensors: .*circle"):
        await read_all(server.url)


async def test_a_file_at_the_root_is_not_named_after_its_host(server):
    async with open_source(f"{server.url}/model.safetensors") as source:
        assert source.default_name == "model.safetensors"


async def test_a_server_that_sends_one_file_for_any_path_has_no_others(server):
    server.answer = lambda handler, request: server.send_file(handler, request, "model.safetensors")
    async with open_source(f"{server.url}/model.safetensors") as source:
        await source.open(source.selected)
        for name in ("config.json", "README.md", "vocab.txt"):
            with pytest.raises(SourceNotFoundError, match=name):
                await source.open(name)
    assert len(server.log) == 2
