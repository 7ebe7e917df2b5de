"""Find the tensors in a pickled object, and tell the weights from training state."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from weightprint.errors import FormatError, first_few
from weightprint.formats import limits
from weightprint.formats.limits import check_limit, quoted
from weightprint.formats.model import Header, Skipped, StoredTensor

from .pickles import Placeholder, contents
from .tensors import Unread, View, is_tensor, tensor_of

WEIGHT_KEYS = (
    *("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network"),
    *("weights", "params", "app", "state"),
    *("ema", "model_ema", "ema_state_dict", "state_dict_ema", "params_ema"),
)
"""Where training scripts put the model, best first. This decides names, not what is read."""
_TRAINING_KEY = re.compile(
    r"(?i)(.*_)?(optim|optimi[sz]ers?|schedulers?|scaler|rng|random_states?)(_.*|[A-Z\d])?"
    r"|callbacks|loops|amp|dataloader|train_state"
)
_OPTIMIZER_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg")
_TRAINING_STATE = "training state"
_MODULE_PARTS = {"_parameters", "_buffers", "_modules"}
_LONGEST_KEY = 4096
_ATTRIBUTES = "(attributes)"
"""Begins the path of a tensor that a module holds outside its state dict."""
_OPTIMIZER_CLASS = re.compile(r"torch\.optim\.(?!swa_utils\.AveragedModel)")
_OPTIMIZER = Unread("an optimizer or a scheduler")
"""Stands for all the tensors of one that was pickled whole."""

Path = tuple[str, ...]


class Sized(Protocol):
    @property
    def size(self) -> int: ...


T = TypeVar("T", bound=Sized)


@dataclass(frozen=True, slots=True)
class Choice(Generic[T]):
    """The tensors of a pickle that are weights, by name, and what was left out."""

    weights: dict[str, T]
    skipped: list[Skipped]
    warnings: list[str]

    def header(
        self, tensors: Iterable[StoredTensor], code: frozenset[str], files: Iterable[str] = ()
    ) -> Header:
        """`tensors` are the weights that can be read. The others are listed as skipped."""
        unread = [one.skipped(key) for key, one in self.weights.items() if isinstance(one, Unread)]
        return Header(
            tuple(tensors),
            skipped=(*self.skipped, *unread),
            warnings=tuple(self.warnings),
            files=tuple(files),
            code=code,
        )


def find_tensors(location: str, root: object) -> dict[Path, View | Unread]:
    """Each tensor under the keys that lead to it. A module counts as its state dict."""
    holders, found = _holders(root), dict[Path, View | Unread]()
    steps = characters = 0

    def visit(value: Any, path: Path, above: tuple[int, ...], how: str) -> None:
        """`how` is "key" in plain containers, "module" in a module, or else an unknown class."""
        nonlocal steps, characters
        if id(value) in above:
            return
        characters += sum(map(len, path))
        check_limit(location, "the length of its names", characters, limits.MAX_HEADER_BYTES)
        if is_tensor(value):
            tensor = tensor_of(value)
            if how not in ("key", "module"):
                tensor = Unread(f"inside an object of the class {quoted(how)}", max(tensor.size, 1))
            if found.setdefault(path, tensor) is not tensor:
                raise _same_name(location, path)
            check_limit(location, "the number of tensors", len(found), limits.MAX_TENSORS)
            return
        if isinstance(value, Placeholder) and _OPTIMIZER_CLASS.match(value.name):
            found.setdefault(path, _OPTIMIZER)
            return
        check_limit(location, "its pickle's nesting", len(above) + 1, limits.MAX_NESTING)
        for place, (key, child, kind) in enumerate(_children(value)):
            steps += 1
            if steps > limits.MAX_HEADER_STEPS:
                check_limit(location, "the number of its values", steps, limits.MAX_HEADER_STEPS)
            if id(child) not in holders:
                continue
            name = str(key) if isinstance(key, str | int) else f"?{place}"
            check_limit(location, "the length of a key", len(name), _LONGEST_KEY)
            name = name.encode(errors="backslashreplace").decode()
            inner = (*path[:-1], f"{path[-1]}.{name}") if how == "module" else (*path, name)
            if kind == _ATTRIBUTES:
                inner, kind = (_ATTRIBUTES, *inner), "module"
            is_inherited = kind == "key" or how not in ("key", "module")
            visit(child, inner, (*above, id(value)), how if is_inherited else kind)

    if id(root) in holders:
        visit(root, (), (), "key")
    return found


def _holders(root: object) -> set[int]:
    """The ids of the values that lead to a tensor. The rest, such as configs, is never walked."""
    parents: dict[int, list[int]] = defaultdict(list)
    waiting, reached = [root], []
    while waiting:
        value = waiting.pop()
        if is_tensor(value):
            reached.append(id(value))
            continue
        for child in contents(value):
            if isinstance(child, Placeholder | dict | list | tuple) and child:
                if id(child) not in parents and child is not root:
                    waiting.append(child)
                parents[id(child)].append(id(value))
    holders = set(reached)
    while reached:
        new = set(parents.get(reached.pop(), ())) - holders
        holders |= new
        reached += new
    return holders


def _items(value: object) -> Iterator[tuple[object, Any]]:
    """The keys or positions, and the values, of a list, a dict or one of their subclasses."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Placeholder):
        if _is_ordered_dict(value) and value.args and isinstance(value.args[0], list):
            for pair in value.args[0]:  # as Python 2 wrote it
                is_pair = isinstance(pair, list | tuple) and len(pair) == 2
                yield (pair[0], pair[1]) if is_pair else (None, pair)
        yield from (value.items or {}).items()


def _is_ordered_dict(value: Placeholder) -> bool:
    return value.name == "collections.OrderedDict"


def _children(value: object) -> Iterator[tuple[object, Any, str]]:
    """The key of each child, the child, and how it is held: see `find_tensors`."""
    yield from ((key, child, "key") for key, child in _items(value))
    if not isinstance(value, Placeholder):
        return
    if _is_ordered_dict(value) and all(isinstance(arg, list) for arg in value.args[:1]):
        return
    state = value.state
    if not isinstance(state, dict) or not state.keys() >= _MODULE_PARTS:
        yield from ((key, child, value.name) for key, child in enumerate(value.args))
        if isinstance(state, dict):
            # A dict with attribute access may keep each of its items as an attribute too.
            own = value.items or {}
            for key, child in state.items():
                yield key, None if own.get(key) is child else child, value.name
        else:
            yield "state", state, value.name
        return
    transient = state.get("_non_persistent_buffers_set")
    if isinstance(transient, Placeholder) and transient.args:  # a set, before protocol 4
        transient = transient.args[0]
    left_out = set()
    for _, key in _items(transient):
        left_out.add(key if isinstance(key, str) else None)
        yield None, None, "key"  # so that it counts as a step
    for attribute, held in state.items():
        if attribute in _MODULE_PARTS:
            for key, child in _items(held):
                is_saved = not isinstance(key, str) or key not in left_out
                yield key, child, "module" if is_saved else _ATTRIBUTES
        else:
            yield attribute, held, _ATTRIBUTES


def _same_name(location: str, path: Path) -> FormatError:
    return FormatError(f"{location}: two tensors are both named {quoted('.'.join(path))}.")


def choose_weights(location: str, tensors: Mapping[Path, T]) -> Choice[T]:
    """Leave out training state, and name the model's tensors as its state dict does.

    Any other network, such as an average or a discriminator, is kept under its key.
    """
    kept = dict(tensors)
    left: dict[str, str] = {}
    for path, tensor in tensors.items():
        if _ATTRIBUTES in path[:1] and not isinstance(tensor, Unread):
            left[_dotted(path)] = "attributes outside the state dict"
            del kept[path]
        elif tensor is _OPTIMIZER:
            left[_dotted(path)] = _TRAINING_STATE
            del kept[path]
    root = _descend_to_model(kept, left)
    weights: dict[str, T] = {}
    for path, tensor in kept.items():
        own = path[len(root) :] if path[: len(root)] == root else path
        if weights.setdefault(_dotted(own) or "tensor", tensor) is not tensor:
            raise _same_name(location, own)
    if left and not weights:
        raise FormatError(
            f"{location}: this holds no weights, only training state ({first_few(left)})."
        )
    warnings = [
        f"Left unread as {reason}: {first_few(name for name in left if left[name] == reason)}."
        for reason in dict.fromkeys(left.values())
    ]
    skipped = [Skipped(name, reason) for name, reason in left.items() if name not in weights]
    return Choice(weights, skipped, warnings)


def _dotted(path: Path) -> str:
    return ".".join(key for key in path if key != _ATTRIBUTES)


def _descend_to_model(kept: dict[Path, T], left: dict[str, str]) -> Path:
    """The keys that lead to the model. Training state on the way moves from `kept` to `left`."""
    root: Path = ()
    while True:
        depth = len(root)
        inside = [path for path in kept if path[:depth] == root and len(path) > depth]
        branches = {path[depth] for path in inside if len(path) > depth + 1}
        optimizers = {path[depth] for path in inside if _is_slot(path[depth:])}
        key = next((key for key in WEIGHT_KEYS if key in branches - optimizers), None)
        for path in inside:
            name, is_loose = path[depth], len(path) == depth + 1
            is_state = name in optimizers or ("." not in name and _TRAINING_KEY.fullmatch(name))
            is_metric = is_loose and _is_plain_number(kept[path])
            if (key or not is_loose) and (is_state or is_metric):
                left[".".join(path[: depth + 1])] = _TRAINING_STATE
                del kept[path]
        if key is None:
            return root
        root += (key,)


def _is_plain_number(tensor: Sized) -> bool:
    """Whether it is a lone number, such as a loss. A parameter is a weight however small."""
    return tensor.size <= 1 and not (isinstance(tensor, View) and tensor.is_parameter)


def _is_slot(path: Path) -> bool:
    """Whether the first key is an optimizer's, whatever it is called, or that of its `state`."""
    if len(path) > 3 and path[1] == "state" and "opt" in path[0].lower():
        return True
    return path[-1] in _OPTIMIZER_SLOTS and len(path) in (3, 4) and path[-3] == "state"
