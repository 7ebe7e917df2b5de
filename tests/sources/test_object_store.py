import sys
import zipfile

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from tests.support.servers import S3, Faults, RangeServer, closed_port, s3_server
from weightprint.errors import (
    AccessDeniedError,
    MissingExtraError,
    SourceChangedError,
    SourceNotFoundError,
    TransientSourceError,
)
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source

pytestmark = pytest.mark.anyio


def on(s3, spec):
    return open_source(spec, Credentials(storage_options=s3.storage_options))


async def test_a_bucket(content):
    with s3_server() as s3:
        for key in ("model.safetensors", "unet/a b", ".hidden/x"):
            s3.filesystem().pipe(f"models/team/m/{key}", content)
        async with on(s3, "s3://models/team/m/") as source:
            assert (source.location, source.default_name) == ("s3://models/team/m", "m")
            assert await source.names() == ["model.safetensors", "unet/a b"]
        async with on(s3, "s3://models/team/m/model.safetensors") as source:
            file = await source.open("unet/a b")
            assert file.location == "s3://models/team/m/unet/a b"
            assert await file.read(1000, 50) == content[1000:1050]
            await file.ensure_unchanged()
            s3.filesystem().pipe("models/team/m/unet/a b", content[::-1])
            with pytest.raises(SourceChangedError):
                await file.ensure_unchanged()
        for absent in ("s3://models/absent", "s3://no-bucket/m"):
            with pytest.raises(SourceNotFoundError, match=absent):
                async with on(s3, absent):
                    pass


async def test_a_store_that_fails_often(folder, content):
    pytest.importorskip("s3fs")
    faults = Faults(share=0.3, kinds=("hang-up", "short", "429", "500", "503"))
    with RangeServer(folder.parent, faults=faults) as server:
        async with on(S3(server.url), "s3://my-model/model.safetensors") as source:
            file = await source.open("model.safetensors")
            pieces = [await file.read(at, 20_000) for at in range(0, file.size, 20_000)]
    assert b"".join(pieces) == content


async def test_an_unreachable_store():
    pytest.importorskip("s3fs")
    with pytest.raises(TransientSourceError, match=r"s3://models/m: Could not connect.*3 times"):
        async with on(S3(f"http://127.0.0.1:{closed_port()}"), "s3://models/m"):
            pass


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidToken", "TokenRefreshRequired"])
async def test_an_expired_token_is_not_tried_again(code):
    """S3 answers 400, and the answer to a HEAD request has no body to say why."""
    pytest.importorskip("s3fs")
    with RangeServer() as server:
        body = f"<Error><Code>{code}</Code><Message>No good</Message></Error>".encode()
        server.answer = lambda handler, _: handler.reply(400, body=body)
        for spec in ("s3://models/m/model.safetensors", "s3://models"):
            with pytest.raises(AccessDeniedError, match="expired"):
                async with on(S3(server.url), spec):
                    pass


class HttpError(Exception):
    """As gcsfs raises it."""

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("raised", "error", "tries"),
    [
        (OSError("Forbidden: b/models/o/m\nNo storage.objects.get access"), AccessDeniedError, 1),
        (HttpError(401), AccessDeniedError, 1),
        (HttpError(429), TransientSourceError, 10),
        (HttpError(503), TransientSourceError, 10),
    ],
)
async def test_only_passing_faults_of_gcs_are_tried_again(monkeypatch, raised, error, tries):
    calls = []

    def info(_, path):
        calls.append(path)
        raise raised

    monkeypatch.setattr(MemoryFileSystem, "info", info)
    with pytest.raises(error):
        async with open_source("memory://models/m"):
            pass
    assert len(calls) == tries


async def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(_registry, "gs", raising=False)
    with pytest.raises(MissingExtraError, match=r"pip install '.\[gcs\]'"):
        async with open_source("gs://bucket/model"):
            pass


async def test_a_chained_url(tmp_path, content):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("m/model.safetensors", content)
    async with open_source(f"zip://m::file://{tmp_path}/a.zip") as source:
        assert await source.names() == ["model.safetensors"]
        assert await (await source.open("model.safetensors")).read(9, 9) == content[9:18]
