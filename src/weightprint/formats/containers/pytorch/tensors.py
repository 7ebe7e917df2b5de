"""Recognize the calls with which torch rebuilds a tensor, and work out where its values lie."""

import math
from dataclasses import dataclass
from typing import Any, TypeGuard

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.containers.safetensors import DTYPE_BITS
from weightprint.formats.limits import quoted
from weightprint.formats.model import Skipped, Span, StoredTensor, extent

from .pickles import PERSISTENT, Global, Placeholder

DTYPES = {
    **{"torch.bool": "BOOL", "torch.bfloat16": "BF16", "torch.complex64": "C64"},
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"torch.float8_e4m3fn": "F8_E4M3", "torch.float8_e8m0fnu": "F8_E8M0"},
    **{f"torch.float8_{name}": f"F8_{name.upper()}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
}
_STORAGE_DTYPES = {
    **{"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "ComplexFloat": "C64"},
    **{"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"},
    "Untyped": "U8",
}
_OTHER_STORAGE_BYTES = {
    **{"ComplexDouble": 16, "QInt32": 4},
    **dict.fromkeys(("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), 1),
}

_UTILS = "torch._utils._rebuild_"
_PLAIN = {f"{_UTILS}tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = {f"{_UTILS}parameter", f"{_UTILS}parameter_with_state"}
_TYPED = {"torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type"}
_PLAIN_TYPES = {"torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"}
_UNREAD = {
    f"{_UTILS}qtensor": ("a tensor quantized by torch.ao", 2),
    f"{_UTILS}meta_tensor_no_storage": ("a meta tensor, saved without its values", 1),
    f"{_UTILS}nested_tensor": ("a nested tensor", None),
    f"{_UTILS}wrapper_subclass": ("a tensor subclass", 2),
    "torch.storage._load_from_bytes": ("a storage pickled by itself", None),
    PERSISTENT: ("a storage without a shape", None),
}
"""What each call makes, and which of its arguments is the shape."""
_ARRAYS = ("multiarray._reconstruct", "numeric._frombuffer")


@dataclass(frozen=True, slots=True)
class Storage:
    key: str
    dtype: str | None
    """None for a type that is not read."""
    length: int
    """In bytes."""


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as a window on a storage. The offset and the strides count values."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_parameter: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stored(self, location: str, name: str, storage: Span) -> StoredTensor:
        width = DTYPE_BITS[self.dtype] // 8
        length = extent(self.shape, self.strides) * width
        start = self.offset * width if length else 0
        if start + length > storage.length:
            raise FormatError(f"{location}: tensor {quoted(name)} reaches past its storage.")
        span = Span(storage.file, storage.offset + start, length)
        return StoredTensor(name, self.dtype, self.shape, span, self.strides if length else ())


@dataclass(frozen=True, slots=True)
class Unread:
    """Something that holds values, or should, in a form that is not read."""

    what: str
    size: int = 1

    def skipped(self, name: str) -> Skipped:
        return Skipped(name, f"it is {self.what}", self.size)


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def counts(value: object) -> tuple[int, ...] | None:
    """A shape, strides or offsets, as a tuple or a `torch.Size`."""
    if isinstance(value, Placeholder) and value.name == "torch.Size" and value.args:
        value = value.args[0]
    if isinstance(value, tuple | list) and len(value) <= limits.MAX_RANK:
        return tuple(value) if all(map(is_count, value)) else None
    return None


def storage_of(reference: object) -> Storage | None:
    """None unless this is a persistent id as torch writes it."""
    if not isinstance(reference, Placeholder) or reference.name != PERSISTENT:
        return None
    match reference.args[0]:
        case ["storage", Global(kind), str(key), _, count] | [
            "storage",
            Global(kind),
            str(key),
            _,
            count,
            None,
        ] if is_count(count) and reference.state is reference.items is None:
            kind = kind.rpartition(".")[2].removesuffix("Storage")
            dtype = _STORAGE_DTYPES.get(kind)
            width = DTYPE_BITS[dtype] // 8 if dtype else _OTHER_STORAGE_BYTES.get(kind)
            return Storage(key, dtype, count * width) if width else None
    return None


def is_tensor(value: object) -> TypeGuard[Placeholder]:
    if not isinstance(value, Placeholder):
        return False
    name = value.name
    return name.startswith(_UTILS) or name in _TYPED or name in _UNREAD or name.endswith(_ARRAYS)


def tensor_of(call: Placeholder) -> View | Unread:
    """What a call for which `is_tensor` holds would make."""
    is_parameter = call.name in _PARAMETERS
    for _ in range(limits.MAX_NESTING):
        if call.name.endswith(_ARRAYS):
            shape = call.state[1:2] if isinstance(call.state, tuple) else call.args[2:3]
            return Unread("a NumPy array", _size(*shape))
        if call.state is not None or call.items is not None:
            return Unread("a tensor that the pickle changes after making it")
        match call.args:
            case [inner, *_] if call.name in _PARAMETERS and is_tensor(inner):
                call = inner
            case [Global(function), Global(kind), tuple(args), _] if call.name in _TYPED:
                call = Placeholder(function, args)
                if kind not in _PLAIN_TYPES:
                    return Unread(f"a tensor of the class {quoted(kind)}", _size(*args[2:3]))
            case args if call.name in _PLAIN:
                return _view(args, has_dtype=call.name.endswith("_v3"), is_parameter=is_parameter)
            case [_, tuple(parts)] if call.name == f"{_UTILS}sparse_tensor":
                return Unread("a sparse tensor", max(map(_size, parts[2:4]), default=1))
            case args:
                what, at = _UNREAD.get(call.name, (f"made by {quoted(call.name)}", None))
                return Unread(what, 1 if at is None else _size(*args[at : at + 1]))
    return Unread("a tensor that is wrapped too many times")


def _size(shape: object = None) -> int:
    return min(max(math.prod(counts(shape) or ()), 1), limits.MAX_ROWS * limits.MAX_ROW_WIDTH)


def _view(args: tuple[Any, ...], *, has_dtype: bool, is_parameter: bool) -> View | Unread:
    reference, offset, shape, strides = (*args[:4], None, None, None, None)[:4]
    storage, shape, strides = storage_of(reference), counts(shape), counts(strides)
    if shape is None or strides is None or len(shape) != len(strides) or not is_count(offset):
        return Unread(f"a tensor whose shape is malformed, or has over {limits.MAX_RANK} axes")
    dtype, flags = storage.dtype if storage else None, args[6 + has_dtype : 7 + has_dtype]
    if has_dtype:
        named = args[6] if len(args) > 6 else None
        dtype = DTYPES.get(named.name) if isinstance(named, Global) else None
    if not storage or not dtype or math.prod(shape) > limits.MAX_ROWS * limits.MAX_ROW_WIDTH:
        return Unread("a tensor of a type or size that cannot be decoded", _size(shape))
    if any(flags):
        return Unread("a negated or conjugated view", _size(shape))
    return View(storage, dtype, offset, shape, strides, is_parameter)
