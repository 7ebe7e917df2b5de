import pytest

from tests.support.servers import Faults, HubServer
from weightprint.errors import AccessDeniedError, SourceNotFoundError
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source

pytestmark = pytest.mark.anyio


@pytest.fixture
def hub(request, tmp_path, folder, monkeypatch):
    with HubServer(tmp_path / "hub", mirror=getattr(request, "param", False)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "from-environment")
        hub.commit = hub.publish("org/name", folder)
        yield hub


async def look(spec="org/name", credentials=None):
    async with open_source(spec, credentials) as source:
        file = await source.open(source.selected or "model.safetensors")
        return file.identity, await file.read(0, file.size)


async def test_a_source_stays_at_its_commit(hub, folder, content):
    async with open_source("org/name") as source:
        assert (source.location, source.default_name) == ("hf://org/name", "org/name")
        assert source.pinned == f"hf://org/name@{hub.commit}"
        assert await source.names() == ["config.json", "model.safetensors"]
    (folder / "model.safetensors").write_bytes(b"newer")
    hub.publish("org/name", folder)
    hub.log.clear()
    assert (await look(source.pinned))[1] == content
    assert [request.method for request in hub.log] == ["HEAD"]
    assert (await look())[1] == b"newer"


@pytest.mark.parametrize(("hub", "kept"), [(False, True), (True, False)], indirect=["hub"])
async def test_identity_outlives_a_commit_only_where_the_hub_tags_content(hub, folder, kept):
    before = await look()
    assert await look() == before
    (folder / "README.md").write_text("A card")
    hub.publish("org/name", folder)
    assert (await look() == before) == kept


async def test_revisions_files_and_subfolders(hub, folder):
    (folder / "Q4 v2.5").mkdir()
    (folder / "Q4 v2.5/small.gguf").write_bytes(b"small")
    hub.publish("org/name", folder, "refs/pr/1")
    assert (await look("hf://org/name@refs/pr/1/Q4 v2.5/small.gguf"))[1] == b"small"
    async with open_source("hf://org/name@refs/pr/1/Q4 v2.5") as source:
        assert await source.names() == ["small.gguf"]
        assert source.default_name == "org/name/Q4 v2.5@refs/pr/1"
    async with open_source("hf://org/name/absent") as source:
        with pytest.raises(SourceNotFoundError, match="absent"):
            await source.names()
    with pytest.raises(SourceNotFoundError, match="no such revision"):
        await look("org/name@v9")


async def test_an_expired_url_is_resolved_again_at_the_same_commit(hub, folder, content):
    async with open_source("org/name") as source:
        file = await source.open("model.safetensors")
        hub.publish("org/name", folder)
        hub.expire_signatures()
        hub.log.clear()
        assert await file.read(100, 50) + await file.read(150, 50) == content[100:200]
    assert [r.path for r in hub.log] == [f"/org/name/resolve/{hub.commit}/model.safetensors"]


async def test_the_token_goes_to_the_hub_and_not_to_its_cdn(hub):
    hub.token = "from-environment"
    await look()
    hub.token = "given"
    await look(credentials=Credentials(hub_token="given"))
    assert not any("authorization" in request.headers for request in hub.cdn.log)
    with pytest.raises(AccessDeniedError, match="HF_TOKEN"):
        await look()


async def test_hub_and_cdn_both_fail_often(hub, content):
    hub.faults = hub.cdn.faults = Faults(share=0.3, stall_seconds=0.01)
    assert {bytes((await look())[1]) for _ in range(10)} == {content}


async def test_a_mistyped_path_is_reported_as_both(hub, folder, monkeypatch):
    monkeypatch.chdir(folder.parent.parent)
    async with open_source(f"{folder.parent.name}/my-model") as source:
        assert source.location == str(folder)
    with pytest.raises(SourceNotFoundError, match=r"no such file or folder in .*no such model"):
        await look(f"{folder.parent.name}/my-modle")


@pytest.mark.hub
async def test_a_public_model():
    async with open_source("HuggingFaceTB/SmolLM2-135M") as source:
        assert "model.safetensors" in await source.names()
        file = await source.open("model.safetensors")
        assert (file.size, await file.read(8, 2)) == (269_060_552, b'{"')
