"""The two layouts that `torch.save` writes: a zip archive, and the legacy run of pickles."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.containers.unsupported import PICKLE_ADVICE, TORCHSCRIPT_ADVICE
from weightprint.formats.limits import quoted, trailing, truncated
from weightprint.sources.base import File

from .archive import Archive
from .pickles import CutShortError, Pickle, Placeholder, read_pickle
from .tensors import Storage, storage_of

FIRST_READ = 1 << 17  # holds the pickle of a model with 700 tensors
COUNT_BYTES = 8  # before each legacy storage


class Saved(Protocol):
    @property
    def pickle(self) -> Pickle: ...

    async def offsets(self, storages: Collection[Storage]) -> dict[Storage, int]:
        """Where in the file each begins. Raises `FormatError` if one is absent or too short."""


@dataclass(frozen=True, slots=True)
class _Zipped:
    pickle: Pickle
    archive: Archive
    folder: str

    async def offsets(self, storages: Collection[Storage]) -> dict[Storage, int]:
        location, members = self.archive.file.location, []
        for storage in storages:
            member = self.archive.members.get(f"{self.folder}/data/{storage.key}")
            if not member or member.length < storage.length:
                raise _missing(location, storage)
            if member.method:
                raise FormatError(
                    f"{location}: its tensors are compressed, so they cannot be read by ranges. "
                    f"torch.save does not compress: the file was packed again. {PICKLE_ADVICE}"
                )
            members.append(member)
        return dict(zip(storages, await self.archive.offsets(members), strict=True))


@dataclass(frozen=True, slots=True)
class _Legacy:
    pickle: Pickle
    location: str
    places: dict[str, tuple[int, int]]

    async def offsets(self, storages: Collection[Storage]) -> dict[Storage, int]:
        for storage in storages:
            if self.places.get(storage.key, (0, -1))[1] < storage.length:
                raise _missing(self.location, storage)
        return {storage: self.places[storage.key][0] for storage in storages}


def _missing(location: str, storage: Storage) -> FormatError:
    return FormatError(f"{location}: the storage {quoted(storage.key)} is missing or too short.")


def _big_endian(location: str) -> FormatError:
    return FormatError(f"{location}: its tensors are big-endian. {PICKLE_ADVICE}")


def _storages(location: str, pickle: Pickle) -> dict[str, Storage]:
    """torch keeps the first storage that it meets under a key, whatever later ones say of it."""
    storages: dict[str, Storage] = {}
    for storage in filter(None, map(storage_of, pickle.persistent)):
        if storage.length and storages.setdefault(storage.key, storage) != storage:
            raise FormatError(
                f"{location}: the storage {quoted(storage.key)} has two types or sizes."
            )
    return storages


async def open_zipped(file: File) -> Saved:
    archive = Archive(file)
    await archive.read_directory()
    folder = next(iter(archive.members), "").partition("/")[0]
    members = {name.lower(): member for name, member in archive.members.items()}
    pickled, constants, order = (
        members.get(f"{folder.lower()}/{name}")
        for name in ("data.pkl", "constants.pkl", "byteorder")
    )
    if not pickled:
        raise FormatError(
            f"{file.location}: this file is a zip archive, but not one that torch.save wrote. "
            "Unpack it, or load it with its own framework and convert the weights to safetensors."
        )
    if constants:
        raise FormatError(f"{file.location}: this is a TorchScript archive. {TORCHSCRIPT_ADVICE}")
    if order and await archive.read(order) != b"little":
        raise _big_endian(file.location)
    pickle = read_pickle(file.location, await archive.read(pickled))
    _storages(file.location, pickle)
    return _Zipped(pickle, archive, folder)


async def open_legacy(file: File) -> Saved:
    """A magic number, a version, the system, the object and its storages' keys; then the bytes."""
    magic, version, system, pickle, keys = await _leading_pickles(file, 5)
    pickle.globals |= magic.globals | version.globals | system.globals | keys.globals
    if not isinstance(system.value, dict) or not isinstance(keys.value, list):
        raise FormatError(f"{file.location}: this file is a pickle that torch.save did not write.")
    if system.value.get("little_endian") is not True:
        raise _big_endian(file.location)
    if not all(map(storage_of, filter(_is_storage, pickle.persistent))):
        raise FormatError(
            f"{file.location}: it holds storages of an unknown type, or views of storages as "
            f"PyTorch wrote them before 0.4. {PICKLE_ADVICE}"
        )
    storages, places, end = _storages(file.location, pickle), {}, keys.end
    for key in keys.value:
        if not isinstance(key, str) or key in places:
            raise FormatError(f"{file.location}: its list of storages is malformed.")
        length = storages[key].length if key in storages else 0
        places[key] = end + COUNT_BYTES, length
        end += COUNT_BYTES + length
    if end > file.size:
        raise truncated(file, "its pickle promises", end)
    if end < file.size:
        raise trailing(file, end)
    return _Legacy(pickle, file.location, places)


def _is_storage(reference: Placeholder) -> bool:
    """The other persistent ids hold the source code of a module's class."""
    match reference.args[0]:
        case ["module", *_]:
            return False
    return True


async def _leading_pickles(file: File, count: int) -> list[Pickle]:
    """A pickle does not say how long it is, so more is fetched until it ends."""
    most = min(file.size, limits.MAX_HEADER_BYTES)
    data, pickles = bytes(await file.read(0, min(FIRST_READ, most))), list[Pickle]()
    while len(pickles) < count:
        try:
            pickles.append(read_pickle(file.location, data, pickles[-1].end if pickles else 0))
        except CutShortError:
            if len(data) == most:
                raise
            data += await file.read(len(data), min(3 * len(data), most - len(data)))
    return pickles
