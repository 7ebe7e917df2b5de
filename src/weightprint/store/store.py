"""The store: a catalogue, and the fingerprint files that it refers to."""

from functools import cached_property
from typing import TYPE_CHECKING

from weightprint.errors import DamagedStoreError, MissingFileError, StoreChangedError, UsageError
from weightprint.settings import Settings
from weightprint.store.catalogue import Catalogue
from weightprint.store.database import Database
from weightprint.store.declarations import Declarations
from weightprint.store.explanations import Explanations
from weightprint.store.files import MANIFEST_SUFFIX, Files, is_intact, open_files
from weightprint.store.gc import Holds
from weightprint.store.records import Version
from weightprint.store.references import References
from weightprint.store.relatives import Relatives

if TYPE_CHECKING:
    from weightprint.fingerprint.model import Fingerprint
    from weightprint.fingerprint.storage.manifest import Manifest
    from weightprint.fingerprint.storage.parts import Part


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
        return Catalogue(self.database, self.holds)

    @property
    def relatives(self) -> Relatives:
        return Relatives(self.database, self._sign_again)

    @property
    def declarations(self) -> Declarations:
        return Declarations(self.database)

    @property
    def explanations(self) -> Explanations:
        return Explanations(self.database)

    @property
    def references(self) -> References:
        return References(self.files)

    @property
    def holds(self) -> Holds:
        return Holds(self.database, lambda: self.files, self._parts_of)

    def version(self, name: str) -> Version:
        """The current version of `name`, or the one that `name@N` names. Raises `UsageError`."""
        if version := self.catalogue.find(name):
            return version
        self.catalogue.refuse_if_lost()
        raise UsageError(f"{name} is not in the catalogue. See: weightprint list --all-versions")

    def manifest(self, path: str) -> "Manifest":
        from weightprint.fingerprint.storage.manifest import Manifest

        content, location = self.files.read(path), f"{self.files.label}/{path}"
        if path.endswith(MANIFEST_SUFFIX) and not is_intact(path, content):
            raise DamagedStoreError.of(f"The fingerprint file {location}")
        return Manifest.from_bytes(content, location)

    def check_part(self, part: "Part") -> None:
        """Read all of a part. Raises `DamagedStoreError` unless it is as it was written."""
        if not is_intact(part.name, self.files.read(part.name)):
            raise DamagedStoreError.of(f"The fingerprint file {self.files.label}/{part.name}")

    def check_parts(self, manifest: str) -> None:
        """`check_part` for each part that the manifest at this path names."""
        for part in self.manifest(manifest).parts:
            self.check_part(part)

    def fingerprint(self, model: str | Version) -> "Fingerprint":
        """A fingerprint that reads its sketches when they are asked for, and checks them.

        It raises `DamagedStoreError`, or `StoreChangedError` if the version goes meanwhile.
        """
        version = self.version(model) if isinstance(model, str) else model
        try:
            return self.fingerprint_of(self.manifest(version.manifest), version)
        except MissingFileError:
            self.confirm_standing(version.label, version.manifest)
            raise

    def fingerprint_of(self, manifest: "Manifest", version: Version | None = None) -> "Fingerprint":
        from weightprint.fingerprint.storage.parts import paged
        from weightprint.fingerprint.storage.reader import StoredFingerprint

        def read(path: str, start: int, stop: int) -> bytes:
            try:
                return self.files.read(path, start, stop)
            except MissingFileError:
                if version:
                    self.confirm_standing(version.label, version.manifest)
                raise

        return StoredFingerprint(manifest, read if self.files.is_local else paged(read))

    def confirm_standing(self, label: str, manifest: str) -> None:
        """Raises `StoreChangedError` if a version is gone, which is why its files would be."""
        if (now := self.catalogue.find(label)) is None or now.manifest != manifest:
            raise StoreChangedError.of(label) from None

    def _parts_of(self, manifest: str) -> list[str]:
        return [part.name for part in self.manifest(manifest).parts]

    def _sign_again(self, name: str) -> bytes | None:
        from weightprint.lineage.search.signature import signature

        if version := self.catalogue.find(name):
            self.relatives.sign(version, codes := signature(self.fingerprint(version)))
            return codes
        return None
