import asyncio
import os
import resource
import subprocess
import sys
import threading

import anyio
import pytest

from weightprint.errors import (
    FormatError,
    SourceChangedError,
    SourceError,
    SourceNotFoundError,
    UsageError,
)
from weightprint.sources import folders
from weightprint.sources.local import LocalFile
from weightprint.sources.memory import MemorySource
from weightprint.sources.resolve import open_source

pytestmark = pytest.mark.anyio


async def test_many_reads_at_once_fill_the_callers_buffer(folder, content):
    buffer = bytearray(len(content))
    async with open_source(str(folder)) as source, anyio.create_task_group() as tasks:
        file = await source.open("model.safetensors")
        for at in range(0, len(content), 7001):
            tasks.start_soon(file.read_into, at, memoryview(buffer)[at : at + 7001])
    assert buffer == content


async def test_more_shards_than_descriptors(tmp_path):
    for number in range(400):
        (tmp_path / f"{number}").write_text(f"{number:03}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        async with open_source(str(tmp_path)) as source:
            files = [await source.open(f"{number}") for number in range(400)]
            contents = await asyncio.gather(*(file.read(0, 3) for file in files))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert list(map(int, contents)) == list(range(400))


async def test_a_cancelled_read_ends_before_the_buffer_is_given_back(folder, monkeypatch):
    started, release, finished = threading.Event(), threading.Event(), []

    def slow(*_):
        started.set()
        finished.append(release.wait())

    monkeypatch.setattr(LocalFile, "read_now", slow)
    async with open_source(str(folder)) as source:
        reading = asyncio.create_task((await source.open("config.json")).read(0, 2))
        await anyio.to_thread.run_sync(started.wait)
        reading.cancel()
        asyncio.get_running_loop().call_later(0.05, release.set)
        with pytest.raises(asyncio.CancelledError):
            await reading
        assert finished


async def test_every_spelling_of_a_path_is_one_source(tmp_path, monkeypatch):
    folder = tmp_path / "my módel #1 [50%]?"
    (folder / "sub").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    uri = folder.as_uri()
    localhost = uri.replace("file://", "file://localhost")
    for spec in (".", "./", "sub/..", f"{folder}/", f"~/{folder.name}", uri, localhost):
        async with open_source(spec) as source:
            assert (source.location, source.default_name) == (str(folder), folder.name)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("my-model/model.safetensors", "my-model"),
        ("my-model/model.safetensors.index.json", "my-model"),
        ("my-model/tuned.safetensors", "tuned.safetensors"),
        ("my-model/smol-Q4_0-00002-of-00003.gguf", "smol-Q4_0.gguf"),
        ("my-model/model-00001-of-00002.safetensors", "model-00001-of-00002.safetensors"),
        ("hub/models--org--name/snapshots/abc123/model.safetensors", "org/name"),
        ("hub/models--org--name/snapshots/abc123/", "org/name"),
        ("hub/models--org--name/snapshots/abc123/unet/", "org/name/unet"),
        ("hub/models--org--name/snapshots/abc123/q4.gguf", "org/name/q4.gguf"),
    ],
)
async def test_default_names(tmp_path, path, name):
    (tmp_path / path.rpartition("/")[0]).mkdir(parents=True)
    (tmp_path / path).touch()
    async with open_source(f"{tmp_path}/{path}") as source:
        assert source.default_name == name


async def test_the_parts_of_a_split_gguf_are_one_source(tmp_path):
    (tmp_path / "a-00002-of-00003.gguf").touch()
    async with open_source(f"{tmp_path}/a-00002-of-00003.gguf") as source:
        assert source.location == f"{tmp_path}/a-00001-of-00003.gguf"


async def test_links_are_followed_and_a_broken_one_is_named(folder, content, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "a.safetensors").symlink_to(folder / "model.safetensors")
    (snapshot / "b.safetensors").symlink_to("../blobs/gone")
    async with open_source(str(snapshot)) as source:
        assert await source.names() == ["a.safetensors", "b.safetensors"]
        assert await (await source.open("a.safetensors")).read(5, 5) == content[5:10]
        with pytest.raises(SourceNotFoundError, match=r"link to \.\./blobs/gone"):
            await source.open("b.safetensors")


async def test_listing_skips_hidden_folders_and_is_bounded(folder, monkeypatch):
    for name in (".git/a", "unet/b", "unet/._b", "1/2/3/4/too-deep"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    async with open_source(str(folder)) as source:
        assert await source.names() == ["config.json", "model.safetensors", "unet/b"]
        monkeypatch.setattr(folders, "MAX_ENTRIES", 3)
        with pytest.raises(SourceError, match="more than 3 files"):
            await source.names()


async def test_a_file_rewritten_with_its_mtime_kept_is_another_file(folder, content):
    path = folder / "model.safetensors"
    async with open_source(str(folder)) as source:
        file, before = await source.open(path.name), path.stat()
        while path.stat().st_ctime_ns == before.st_ctime_ns:
            path.write_bytes(content[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (await source.open(path.name)).identity != file.identity
        for change in (lambda: None, path.unlink):
            change()
            with pytest.raises(SourceChangedError):
                await file.read(0, 10)
            with pytest.raises(SourceChangedError):
                await file.ensure_unchanged()


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", r"..\x", "C:x", "//host/x", "", "a\0"])
async def test_a_name_cannot_leave_the_folder(folder, name):
    async with open_source(str(folder)) as source:
        with pytest.raises(FormatError, match="not a file inside its folder"):
            await source.open(name)


async def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    async with open_source(str(tmp_path / "pipe")) as source:
        with pytest.raises(SourceError, match="pipe or a device"):
            await source.open("pipe")


@pytest.mark.parametrize("spec", ["./org/name", "a/b/c", "models/x.gguf", "./gpt2", "~nobody-x/a"])
async def test_a_missing_path_is_not_sent_to_the_hub(spec):
    with pytest.raises(SourceNotFoundError, match="no such file or folder") as error:
        async with open_source(spec):
            pass
    assert "Tried as a Hub id" not in str(error.value)


@pytest.mark.parametrize("spec", ["", " ", "a\0b", "http://", "http://[x", "hf://-", "nope://a"])
async def test_text_that_is_no_source(spec):
    with pytest.raises(UsageError):
        async with open_source(spec):
            pass


async def test_memory_source():
    source = MemorySource({"a": b"0123"})
    file = await source.open("a")
    assert (await source.names(), await file.read(1, 2), file.identity) == (["a"], b"12", None)
    with pytest.raises(FormatError, match="has 4 bytes"):
        await file.read(3, 2)
    with pytest.raises(SourceNotFoundError):
        await source.open("b")


def test_local_sources_import_no_network_library():
    code = "import sys, weightprint.sources.resolve; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"httpx", "huggingface_hub", "fsspec"} & set(modules)
