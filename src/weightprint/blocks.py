"""Prefect blocks for the store and for source credentials.

Every Prefect server and worker imports this module, so it imports little else until asked.
"""

from typing import TYPE_CHECKING, Any, Self

from prefect.blocks.core import Block
from prefect.blocks.fields import SecretDict
from pydantic import Field, SecretStr, field_validator
from pydantic.json_schema import SkipJsonSchema

from weightprint.sources.credentials import Credentials

if TYPE_CHECKING:
    from weightprint.store.store import Store

__all__ = ["SourceCredentials", "WeightprintStore"]

# The dashboard draws an input box only for a field whose schema has one type and no null default.
Unset = SkipJsonSchema[None]


def _unset() -> None:
    return None


def _trimmed(value: Any) -> Any:
    """Without the spaces and new lines that come with typed or pasted text."""
    if isinstance(value, dict):
        return {_trimmed(key): _trimmed(each) for key, each in value.items()}
    return value.strip() if isinstance(value, str) else value


class WeightprintStore(Block):
    """Where Weightprint keeps its catalogue and its fingerprint files.

    A field left empty comes from the `WEIGHTPRINT_*` variables of the process that runs the flow.

    Example:
        ```python
        from weightprint.blocks import WeightprintStore

        store = WeightprintStore.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "Weightprint Store"
    _block_type_slug = "weightprint-store"

    home: str | Unset = Field(
        default_factory=_unset, description="The folder for whatever has no URL of its own."
    )
    database_url: SecretStr | Unset = Field(
        default_factory=_unset,
        title="Database URL",
        description="The catalogue: postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH.",
    )
    files_url: SecretStr | Unset = Field(
        default_factory=_unset,
        title="Files URL",
        description="The fingerprint files: a folder, or an fsspec URL such as s3://BUCKET/PREFIX.",
    )
    files_options: SecretDict = Field(
        default_factory=lambda: SecretDict({}),
        description="Options of that fsspec file system, such as key, secret and endpoint_url.",
    )

    _trim = field_validator("*", mode="before")(_trimmed)

    def open(self) -> "Store":
        from weightprint.settings import Settings
        from weightprint.store.store import Store

        fields = {
            "home": self.home,
            "database_url": self.database_url,
            "files_url": self.files_url,
            "files_options": self.files_options.get_secret_value(),
        }
        return Store.open(Settings.load(**{name: value for name, value in fields.items() if value}))

    def resolved(self) -> Self:
        """A copy filled in from this process's environment, which means the same elsewhere."""
        settings = self.open().settings
        return type(self)(
            home=str(settings.home),
            database_url=settings.database_url,
            files_url=settings.files_url,
            files_options=SecretDict(settings.files_options),
        )


class SourceCredentials(Block):
    """What Weightprint needs to read private checkpoints.

    Example:
        ```python
        from weightprint.blocks import SourceCredentials

        credentials = SourceCredentials.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "Weightprint Source Credentials"
    _block_type_slug = "weightprint-source-credentials"

    hub_token: SecretStr | Unset = Field(
        default_factory=_unset,
        description="For the Hugging Face Hub. If empty, HF_TOKEN or the saved login.",
    )
    bearer_tokens: SecretDict = Field(
        default_factory=lambda: SecretDict({}),
        description='A token for each host, sent there alone: {"models.example.com": "TOKEN"}.',
    )
    storage_options: SecretDict = Field(
        default_factory=lambda: SecretDict({}),
        description="Options of a bucket's fsspec file system: key, secret, endpoint_url...",
    )

    _trim = field_validator("*", mode="before")(_trimmed)

    def reveal(self) -> Credentials:
        return Credentials(
            hub_token=self.hub_token.get_secret_value() if self.hub_token else None,
            bearer_tokens=self.bearer_tokens.get_secret_value(),
            storage_options=self.storage_options.get_secret_value(),
        )
