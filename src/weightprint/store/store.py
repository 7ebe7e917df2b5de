"""The store: a catalogue, and the fingerprint files that it refers to."""

from functools import cached_property
from typing import TYPE_CHECKING

from weightprint.errors import UsageError
from weightprint.settings import Settings
from weightprint.store.catalogue import Catalogue
from weightprint.store.database import Database
from weightprint.store.declarations import Declarations
from weightprint.store.files import Files, open_files
from weightprint.store.gc import Holds
from weightprint.store.records import Version
from weightprint.store.relatives import Relatives

if TYPE_CHECKING:
    from weightprint.fingerprint.model import Fingerprint
    from weightprint.fingerprint.storage.manifest import Manifest


class Store:
    """Safe to share between threads, and it needs no closing. Its methods block.

    Each half is opened on first use, so a worker that only fingerprints needs no catalogue.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @classmethod
    def open(cls, settings: Settings | None = None) -> "Store":
        """The store that `settings` describe; by default, that of the environment."""
        return cls(settings or Settings.load())

    @cached_property
    def files(self) -> Files:
        return open_files(self.settings)

    @cached_property
    def database(self) -> Database:
        return Database(self.settings)

    @property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.database)

    @property
    def relatives(self) -> Relatives:
        return Relatives(self.database)

    @property
    def declarations(self) -> Declarations:
        return Declarations(self.database)

    @property
    def holds(self) -> Holds:
        return Holds(self.database, self.files)

    def version(self, name: str) -> Version:
        """The current version of `name`, or the one that `name@N` names. Raises `UsageError`."""
        if version := self.catalogue.find(name):
            return version
        raise UsageError(f"{name} is not in the catalogue. See: weightprint list --all-versions")

    def manifest(self, path: str) -> "Manifest":
        from weightprint.fingerprint.storage.manifest import Manifest

        return Manifest.from_bytes(self.files.read(path), f"{self.files.label}/{path}")

    def fingerprint(self, model: str | Version) -> "Fingerprint":
        """A fingerprint that reads its sketches when they are asked for."""
        version = self.version(model) if isinstance(model, str) else model
        return self.fingerprint_of(self.manifest(version.manifest))

    def fingerprint_of(self, manifest: "Manifest") -> "Fingerprint":
        from weightprint.fingerprint.storage.parts import paged
        from weightprint.fingerprint.storage.reader import StoredFingerprint

        read = self.files.read
        return StoredFingerprint(manifest, read if self.files.is_local else paged(read))
