"""Read a pickle as plain data. Nothing that it names is imported or called.

The result may hold cycles and parts that are shared many times over. Do not compare, hash or
print a value before checking its type.
"""

import io
import pickletools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.limits import check_limit

LONGEST_NAME = 256  # of a module, or of a class in it
# Each is spelled to its end: a longer dotted name can reach whatever a module has imported.
_ONLY_DATA = re.compile(
    r"""(?x)
    torch\.(\w+Storage|storage\.UntypedStorage|Size|Tensor|device|b?float\w+|u?int\d+|bool)
    | torch\.((_utils|_tensor)\._rebuild_\w+|serialization\._get_layout)
    | torch\.nn\.(modules\.\w+|parameter)\.[A-Z]\w*
    | torch\.distributed\.checkpoint\.(metadata\._?[A-Z]\w+|filesystem\._StorageInfo)
    | numpy\.(dtype|ndarray|_?core\.multiarray\.(_reconstruct|scalar))
    | collections\.(OrderedDict|defaultdict|Counter|deque)
    | (__builtin__|builtins)\.(set|list|dict|int|bytes|bytearray)
    | _codecs\.encode | argparse\.Namespace | pathlib\.(_local\.)?(Posix|Windows)Path
    """
)


@dataclass(frozen=True, slots=True, eq=False)
class Global:
    """A class, a function or a constant, by its dotted name alone."""

    name: str


@dataclass(slots=True, eq=False)
class Placeholder:
    """Stands for the object that calling `name` with `args` would have made."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    """What its `__setstate__` would have been given: usually its attributes."""
    items: dict[Any, Any] | None = None
    """What would have been put in it, by key or by position."""


PERSISTENT = "(persistent id)"
"""The name of a placeholder for an object that is kept outside the pickle."""
KEY = "(key)"
"""The name of a placeholder for a key that is neither text nor an integer."""


class CutShortError(FormatError):
    """The bytes ended before the pickle did."""


@dataclass(slots=True)
class Pickle:
    value: Any = None
    end: int = 0
    """The offset that follows it."""
    persistent: list[Placeholder] = field(default_factory=list)
    globals: set[str] = field(default_factory=set)

    @property
    def code(self) -> frozenset[str]:
        """The names that do more than make tensors, torch's own layers and plain data."""
        return frozenset(name for name in self.globals if not _ONLY_DATA.fullmatch(name))


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE"),
    *("BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_pickle(location: str, data: bytes, start: int = 0) -> Pickle:
    """The pickle that begins at `start`. Raises `FormatError` if it is malformed or too large."""
    stream, machine = io.BytesIO(data), _Machine()
    stream.seek(start)
    steps = 0
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in protocol 0's strings
            for steps, (opcode, argument, _) in enumerate(pickletools.genops(stream), 1):
                if steps > limits.MAX_HEADER_STEPS:
                    break
                machine.step(opcode.name, argument)
    except (ValueError, LookupError, TypeError, OverflowError):
        kind = CutShortError if stream.tell() >= len(data) else FormatError
        raise kind(
            f"{location}: its pickle is damaged or cut short, at byte {stream.tell():,}. "
            "Download it again."
        ) from None
    check_limit(location, "the number of steps in its pickle", steps, limits.MAX_HEADER_STEPS)
    machine.result.end = stream.tell()
    return machine.result


def contents(value: object) -> Iterator[Any]:
    """What a value refers to directly."""
    if isinstance(value, Placeholder):
        yield from (value.args, value.state, value.items)
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple):
        yield from value


class _Machine:
    """The pickle stack machine. A malformed step raises a built-in error."""

    def __init__(self) -> None:
        self.result = Pickle()
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, code: str, argument: Any) -> None:
        stack = self.stack
        if type(argument) is int and argument.bit_length() > 64:
            argument = Placeholder("int")
        if code in _LITERALS:
            stack.append(argument)
        elif code in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self.memo[argument])
        elif code == "MARK":
            self.marked.append(stack)
            self.stack = []
        elif code in _TUPLES:
            stack.append(tuple(self._pop(_TUPLES[code])))
        elif code == "POP" and not stack:
            self._pop_marked()
        elif code in ("POP", "STOP"):
            self.result.value = stack.pop()
        elif code == "POP_MARK":
            self._pop_marked()
        elif code == "BUILD":
            self._build(stack.pop(), stack[-1])
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            values = self._pop(1) if code == "APPEND" else self._pop_marked()
            self._append(self.stack[-1], values)
        elif code in ("SETITEM", "SETITEMS"):
            values = self._pop(2) if code == "SETITEM" else self._pop_marked()
            self._set(self.stack[-1], values)
        elif code not in ("PROTO", "FRAME"):
            made = self._make(code, argument)
            self.stack.append(made)

    def _make(self, code: str, argument: Any) -> object:
        match code:
            case "NEWTRUE" | "NEWFALSE":
                return code == "NEWTRUE"
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return tuple(self._pop_marked())
            case "LIST" | "FROZENSET":
                return self._pop_marked()
            case "DICT":
                self._set(made := dict[Any, Any](), self._pop_marked())
                return made
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "REDUCE" | "NEWOBJ":
                return _call(*self._pop(2))
            case "NEWOBJ_EX":
                callee, args, keywords = self._pop(3)
                return _call(callee, (args, keywords))
            case "INST":
                return _call(self._global(*argument.split(" ", 1)), tuple(self._pop_marked()))
            case "OBJ":
                callee, *args = self._pop_marked()
                return _call(callee, tuple(args))
            case "BINPERSID":
                self.result.persistent.append(Placeholder(PERSISTENT, (self.stack.pop(),)))
                return self.result.persistent[-1]
        raise ValueError(code)  # Extension codes and out-of-band buffers need the writer's process.

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        values, self.stack = self.stack, self.marked.pop()
        return values

    def _global(self, module: object, name: object) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError
        self.result.globals.add(dotted := f"{module[:LONGEST_NAME]}.{name[:LONGEST_NAME]}")
        return Global(dotted)

    @staticmethod
    def _build(state: object, target: object) -> None:
        if not isinstance(target, Placeholder) or target.state is not None:
            raise TypeError
        target.state = state

    def _append(self, target: object, values: list[Any]) -> None:
        if isinstance(target, list):
            target += values
        elif isinstance(target, Placeholder):
            pairs = enumerate(values, len(target.items or ()))
            self._set(target, [part for pair in pairs for part in pair])
        else:
            raise TypeError

    @staticmethod
    def _set(target: object, flat: list[Any]) -> None:
        if isinstance(target, Placeholder):
            target.items = target.items or {}
            target = target.items
        if not isinstance(target, dict):
            raise TypeError
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            # Hashing a tuple follows all that it holds, however deep or often repeated.
            target[key if isinstance(key, str | int) else Placeholder(KEY, (key,))] = value


def _call(callee: object, args: object) -> Placeholder:
    if not isinstance(args, tuple):
        raise TypeError
    if isinstance(callee, Global):
        return Placeholder(callee.name, args)
    return Placeholder("(computed)", (callee, args))
