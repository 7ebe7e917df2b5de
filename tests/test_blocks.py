import sys

from prefect.blocks.fields import SecretDict

from tests.support.processes import run_command
from weightprint.blocks import SourceCredentials, WeightprintStore


def test_prefect_finds_the_blocks_without_importing_the_library():
    script = (
        "import sys; from importlib.metadata import entry_points\n"
        "blocks = entry_points(group='prefect.collections')['weightprint'].load()\n"
        "print(blocks.__name__, {'numba', 'numpy', 'sqlalchemy'} & set(sys.modules))"
    )
    assert run_command(sys.executable, "-c", script).stdout == "weightprint.blocks set()\n"


def test_empty_fields_come_from_the_environment(home, monkeypatch):
    monkeypatch.setenv("WEIGHTPRINT_DATABASE_URL", "sqlite:///environment.db")
    block = WeightprintStore(files_url="memory://block").resolved()

    monkeypatch.delenv("WEIGHTPRINT_DATABASE_URL")
    monkeypatch.setenv("WEIGHTPRINT_HOME", "elsewhere")
    settings = block.open().settings
    assert settings.home == home
    assert settings.database_url.get_secret_value() == "sqlite:///environment.db"
    assert settings.files_url.get_secret_value() == "memory://block"


def test_typed_fields_are_trimmed(tmp_path):
    store = WeightprintStore(home=f" {tmp_path}\n", files_url="\n", database_url=None)
    credentials = SourceCredentials(hub_token="hush\n", bearer_tokens={"host ": "hush\n"}).reveal()

    assert (store.open().settings.home, store.open().settings.files_url) == (tmp_path, None)
    assert (credentials.hub_token, credentials.bearer_tokens) == ("hush", {"host": "hush"})


def test_every_field_but_home_is_secret_and_has_one_type():
    for block in (WeightprintStore, SourceCredentials):
        schema = block.model_json_schema()
        secret = {field.removesuffix(".*") for field in schema["secret_fields"]}
        assert secret == schema["properties"].keys() - {"home"}
        assert all("type" in field for field in schema["properties"].values())


def test_secrets_are_not_printed():
    options = SecretDict({"key": "hush"})
    store = WeightprintStore(database_url="postgresql://me:hush@host/db", files_options=options)
    credentials = SourceCredentials(
        hub_token="hush", bearer_tokens=options, storage_options=options
    )

    assert credentials.reveal().hub_token == "hush"
    assert "hush" not in f"{store!r} {credentials!r} {credentials.reveal()!r}"
