"""Read a checkpoint's tensors into NumPy, on the code that indexing uses.

Every call blocks, and may be made inside a running event loop. Only what is asked for is fetched.
"""

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal, Self

import numpy as np
from anyio.from_thread import BlockingPortal, start_blocking_portal
from numpy.typing import DTypeLike, NDArray

from weightprint.errors import FormatError, UsageError, first_few
from weightprint.formats import encodings
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.tensors import Tensor, TensorInfo, tensors_of
from weightprint.formats.encodings.base import DTYPES
from weightprint.formats.encodings.rows import is_plain, read_logical_rows
from weightprint.formats.model import Matrix
from weightprint.formats.roles import roles_of
from weightprint.formats.selection import Globs, Names, as_globs
from weightprint.pipeline.session import spec_of
from weightprint.settings import Settings
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.memory import MemorySource
from weightprint.sources.resolve import open_source

Bytes = bytes | bytearray | memoryview
Output = Literal["float32", "stored"]

EMBEDDING_NAMES = ("embeddings", "embedding.weight", "embeddings.weight")
"""What static embedding models call their table."""


class CheckpointReader:
    """An open checkpoint, from `open_checkpoint`. Close it, or use it in a `with` block.

    The methods that give values share two keywords. `dtype` is `"float32"`, or `"stored"` for
    the file's own type. `require_dtype`, such as `"BF16"`, refuses a chosen tensor of another.
    """

    tensors: Mapping[str, TensorInfo]
    """Every tensor, in the order of the names. A packed weight is one, without its scales."""

    def __init__(
        self, source: Source, portal: BlockingPortal, exits: ExitStack, allow_nonfinite: bool
    ) -> None:
        checkpoint = portal.call(read_checkpoint, source)
        self._source, self._portal, self._allow_nonfinite = source, portal, allow_nonfinite
        self._tensors = tensors_of(checkpoint)
        self._aliases = dict(checkpoint.hints.aliases)
        self.tensors = {name: tensor.info for name, tensor in self._tensors.items()}
        # Left open, the portal's thread would hang the interpreter as it exits.
        self._finalizer = weakref.finalize(self, exits.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def load(
        self,
        include: Globs | None = None,
        *,
        exclude: Globs = (),
        names: Literal["own", "gguf"] = "own",
        dtype: Output = "float32",
        require_dtype: str | None = None,
    ) -> dict[str, NDArray[Any]]:
        """The tensors that `include` names or matches, by default all. Each entry must match."""
        _check_choice("names", names, ("own", "gguf"))
        chosen = [self._tensors[name] for name in self._choose(include, exclude)]
        for tensor in chosen:
            self._check(tensor, dtype, require_dtype)
        keys = [(names == "gguf" and t.info.gguf_name) or t.info.name for t in chosen]
        return {key: self._whole(tensor, dtype) for key, tensor in zip(keys, chosen, strict=True)}

    def tensor(
        self, name: str, *, dtype: Output = "float32", require_dtype: str | None = None
    ) -> NDArray[Any]:
        """One tensor, by its own name or its GGUF name."""
        return self._whole(self._check(self._find(name), dtype, require_dtype), dtype)

    def iter_rows(
        self,
        name: str,
        *,
        batch: int = 1024,
        dtype: Output = "float32",
        require_dtype: str | None = None,
    ) -> Iterator[NDArray[Any]]:
        """A tensor's rows in order, as arrays of at most `batch` rows. A vector is one row."""
        if batch < 1:
            raise UsageError(f"A batch must be 1 row or more, not {batch}.")
        return self._batches(self._check(self._find(name), dtype, require_dtype), dtype, batch)

    def scalar(self, name: str, *, require_dtype: str | None = None) -> float:
        """The value of a tensor that holds exactly one. An integer stays an integer."""
        info = self._find(name).info
        if math.prod(info.shape) != 1:
            raise self._error(f"{name} is not a scalar: its shape is {list(info.shape)}.")
        values = self.tensor(name, dtype="stored", require_dtype=require_dtype)
        value: float = values.item()
        return value

    def embedding(
        self,
        name: str | None = None,
        *,
        dtype: Output = "float32",
        require_dtype: str | None = None,
    ) -> NDArray[Any]:
        """The embedding matrix: the one named, else the only tensor, else the token table."""
        info = self._find(self._embedding_name() if name is None else name).info
        if len(info.shape) != 2 or not all(info.shape):
            raise self._error(
                f"{info.name} is not an embedding matrix, which has two axes, neither of them "
                f"zero: its shape is {list(info.shape)}."
            )
        return self.tensor(info.name, dtype=dtype, require_dtype=require_dtype)

    def _embedding_name(self) -> str:
        names = list(self.tensors)
        roles = roles_of(names)
        usual = [name for name in names if name in EMBEDDING_NAMES]
        by_role = [name for name in names if roles[name].projection == "embedding"]
        for found in (names, usual, by_role):
            if len(found) == 1:
                return found[0]
        raise self._error(f"name the embedding matrix, among {first_few(by_role or names)}.")

    def _choose(self, include: Globs | None, exclude: Globs) -> list[str]:
        names = Names(self.tensors)
        chosen = set(self.tensors if include is None else ())
        for glob in as_globs(() if include is None else include):
            found = {glob} if glob in self.tensors else names.matching(glob)
            chosen |= found or {self._find(glob).info.name}
        return sorted(chosen.difference(*map(names.matching, as_globs(exclude))))

    def _find(self, name: str) -> Tensor:
        if tensor := self._tensors.get(name) or self._tensors.get(self._aliases.get(name, name)):
            return tensor
        for tensor in self._tensors.values():
            if tensor.info.gguf_name == name:
                return tensor
        raise self._error(f"there is no tensor {name!r}. It holds {first_few(self.tensors)}.")

    def _check(self, tensor: Tensor, dtype: Output, required: str | None) -> Tensor:
        _check_choice("dtype", dtype, ("float32", "stored"))
        info, matrices = tensor.info, tensor.matrices
        if required is not None and required.upper() not in ("ANY", info.dtype):
            _check_choice("require_dtype", required.upper(), sorted({*DTYPES, *encodings.DECODERS}))
            raise self._error(f"{info.name} is {info.dtype}, and {required} is required.")
        if not matrices and (all(info.shape) or info.dtype not in DTYPES):
            raise self._error(f"{info.name} cannot be read: {tensor.skipped}.")
        if dtype == "stored" and matrices and not is_plain(matrices[0]):
            raise self._error(
                f"{info.name} is stored as {info.dtype}, with scales or a transform, and no NumPy "
                "dtype holds that. Ask for float32."
            )
        return tensor

    def _whole(self, tensor: Tensor, dtype: Output) -> NDArray[Any]:
        whole = np.empty(tensor.info.shape, _numpy_type(tensor, dtype))
        for index, matrix in enumerate(tensor.matrices):
            values = whole.reshape(-1, matrix.size)[index]
            self._fill(tensor, matrix, 0, values.reshape(_logical_rows(matrix), -1))
        return whole

    def _batches(self, tensor: Tensor, dtype: Output, batch: int) -> Iterator[NDArray[Any]]:
        kind = _numpy_type(tensor, dtype)
        for matrix in tensor.matrices:
            rows = _logical_rows(matrix)
            for start in range(0, rows, batch):
                values = np.empty((min(batch, rows - start), matrix.size // rows), kind)
                self._fill(tensor, matrix, start, values)
                yield values

    def _fill(self, tensor: Tensor, matrix: Matrix, start: int, values: NDArray[Any]) -> None:
        if not self._finalizer.alive:
            raise UsageError(f"{self._source.location}: the checkpoint is closed.")
        self._portal.call(read_logical_rows, self._source, matrix, start, values)
        is_exempt = self._allow_nonfinite or tensor.skipped  # A mask may well hold -Inf.
        if not is_exempt and not (finite := np.isfinite(values)).all():
            row, column = divmod(int(finite.argmin()), values.shape[1])
            found = "NaN" if np.isnan(values[row, column]) else "Inf"
            raise self._error(
                f"{matrix.name} holds {found} at row {start + row}, column {column}. "
                "To read it all the same, pass allow_nonfinite=True."
            )

    def _error(self, message: str) -> FormatError:
        return FormatError(f"{self._source.location}: {message}")


def open_checkpoint(
    source: str | os.PathLike[str] | Bytes | Mapping[str, Bytes],
    *,
    allow_nonfinite: bool = False,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
) -> CheckpointReader:
    """Read a checkpoint's headers.

    Args:
        source: A path, a URL or a Hub id; the bytes of one file; or file names with their bytes.
        allow_nonfinite: Give NaN and Inf as they are, rather than raise `FormatError`.
    """
    with ExitStack() as exits:
        portal = exits.enter_context(start_blocking_portal())
        opened: Source
        if isinstance(source, str | os.PathLike):
            opening = open_source(spec_of(source), credentials, settings=settings)
            opened = exits.enter_context(portal.wrap_async_context_manager(opening))
        elif isinstance(source, Mapping):
            opened = MemorySource(source)
        else:
            opened = MemorySource({"bytes": source}, selected="bytes")
        return CheckpointReader(opened, portal, exits, allow_nonfinite)


def _numpy_type(tensor: Tensor, dtype: Output) -> DTypeLike:
    return np.float32 if dtype == "float32" else DTYPES[tensor.info.dtype]


def _logical_rows(matrix: Matrix) -> int:
    return matrix.columns if matrix.transposed else matrix.rows


def _check_choice(option: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}.")
