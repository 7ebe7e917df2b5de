"""Which of a checkpoint's weights to read."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from weightprint.errors import FormatError, UsageError, first_few
from weightprint.formats.model import Checkpoint, Shard, Skipped
from weightprint.formats.roles import Role, gguf_name, llama_name, roles_of, split_stack_index
from weightprint.grouping import grouped

Globs = str | Iterable[str]


def as_globs(globs: Globs) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs)


@dataclass(frozen=True, slots=True)
class Selection:
    """Globs match the names in the files. One that matches no name is tried on the roles."""

    include: Sequence[str] = ()
    """Read only these; with none, everything."""
    exclude: Sequence[str] = ()
    require: Sequence[str] = ()
    """It is an error if one of these matches no weight that can be read."""
    max_tensor_bytes: int | None = None
    """A tensor that takes more than this in its file is skipped, with a warning."""

    def __post_init__(self) -> None:
        for option in ("include", "exclude", "require"):
            object.__setattr__(self, option, as_globs(getattr(self, option) or ()))
        if self.max_tensor_bytes is not None and self.max_tensor_bytes < 1:
            raise UsageError(f"The size guard must be 1 byte or more, not {self.max_tensor_bytes}.")


EVERYTHING = Selection()


class Names:
    """A model's tensor names, to be matched by globs."""

    def __init__(self, names: Iterable[str]) -> None:
        self._own = {name: {name, split_stack_index(name)[0]} for name in names}

    @cached_property
    def _by_role(self) -> dict[str, set[str]]:
        return {name: _labels(role) for name, role in roles_of(self._own).items()}

    def matching(self, glob: str) -> set[str]:
        return _matching(glob, self._own) or _matching(glob, self._by_role)


def _labels(role: Role) -> set[str]:
    labels = {role.projection, gguf_name(role), llama_name(role)}
    if role.layer is not None:
        labels.add(f"layers.{role.layer}.{role.projection}")
    return {label for label in labels if label}


def _matching(glob: str, labels: Mapping[str, set[str]]) -> set[str]:
    fits = re.compile(fnmatch.translate(glob)).match
    return {name for name, own in labels.items() if glob in own or any(map(fits, own))}


def select(location: str, checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    """Move what is not chosen to `skipped`, where it counts as unread."""
    if selection == EVERYTHING:
        return checkpoint
    matrices = checkpoint.matrices
    names = Names([*(m.name for m in matrices), *(entry.name for entry in checkpoint.skipped)])
    reasons, warnings = _filtered({m.name for m in matrices}, names, selection)
    oversized = {n: why for n, why in _oversized(checkpoint, selection).items() if n not in reasons}
    _check_required(location, checkpoint, selection, oversized)
    if oversized:
        tensors = dict.fromkeys(split_stack_index(name)[0] for name in oversized)
        warnings.append(
            f"Skipped {first_few(tensors)}: over the size guard of "
            f"{selection.max_tensor_bytes:,} bytes."
        )
    reasons |= oversized
    if matrices and len(reasons) == len(matrices):
        raise UsageError(
            f"{location}: the selection leaves no tensor to read. "
            + "".join(f"{warning} " for warning in warnings)
            + f"It holds {first_few(m.name for m in matrices)}; `weightprint inspect` lists them."
        )
    spans = (span for m in matrices if m.name in reasons for span in m.spans)
    unchosen = defaultdict(list, grouped(spans, lambda span: span.file))
    shards = []
    for shard in checkpoint.shards:
        chosen = tuple(m for m in shard.matrices if m.name not in reasons)
        files = sorted({span.file for m in chosen for span in m.spans})
        shards.append(Shard(shard.file, chosen, tuple(s for f in files for s in unchosen[f])))
    left_out = (Skipped(m.name, reasons[m.name], m.size) for m in matrices if m.name in reasons)
    return replace(
        checkpoint,
        shards=tuple(shard for shard in shards if shard.matrices),
        skipped=(*checkpoint.skipped, *left_out),
        warnings=(*checkpoint.warnings, *warnings),
    )


def _filtered(
    weights: set[str], names: Names, selection: Selection
) -> tuple[dict[str, str], list[str]]:
    """The reason for each weight that the globs leave out, and a warning for each idle glob."""
    matches = {glob: names.matching(glob) for glob in (*selection.include, *selection.exclude)}
    reasons = {}
    if selection.include:
        others = weights.difference(*(matches[glob] for glob in selection.include))
        reasons = dict.fromkeys(others, "not included by the filter")
    for glob in selection.exclude:
        reasons |= dict.fromkeys(matches[glob] & weights, "excluded by the filter")
    return reasons, [f"{glob!r} matches no tensor." for glob, found in matches.items() if not found]


def _oversized(checkpoint: Checkpoint, selection: Selection) -> dict[str, str]:
    if (limit := selection.max_tensor_bytes) is None:
        return {}
    tensors = {matrix.name: split_stack_index(matrix.name)[0] for matrix in checkpoint.matrices}
    sizes: Counter[str] = Counter()
    for matrix in checkpoint.matrices:
        sizes[tensors[matrix.name]] += matrix.stored_bytes
    return {
        name: f"{sizes[tensor]:,} bytes, over the size guard of {limit:,}"
        for name, tensor in tensors.items()
        if sizes[tensor] > limit
    }


def _check_required(
    location: str, checkpoint: Checkpoint, selection: Selection, oversized: Mapping[str, str]
) -> None:
    if not selection.require:
        return
    unread = {e.name: e.reason for e in checkpoint.skipped if e.unread_values} | dict(oversized)
    present = [*(m.name for m in checkpoint.matrices), *dict(checkpoint.hints.aliases)]
    names = Names([*present, *(entry.name for entry in checkpoint.skipped)])
    absent = []
    for glob in selection.require:
        found = names.matching(glob)
        if lost := sorted(found & unread.keys()):
            raise FormatError(
                f"{location}: the required tensor {lost[0]} cannot be read: {unread[lost[0]]}."
            )
        if not found:
            absent.append(glob)
    if absent:
        raise FormatError(
            f"{location}: no tensor matches the required {first_few(absent)}. "
            "`weightprint inspect` lists what it holds."
        )
