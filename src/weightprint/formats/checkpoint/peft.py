"""What the tensors of a PEFT adapter do to which weights of its base."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from weightprint.errors import FormatError, first_few
from weightprint.formats.encodings.base import Floats
from weightprint.formats.encodings.rows import read_rows
from weightprint.formats.model import Adapter, Checkpoint, Matrix
from weightprint.formats.roles import roles_of
from weightprint.grouping import grouped
from weightprint.sources.base import Source

from .side_files import read_json

FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.\w+)?(?<!bias)")
"""`peft` leaves the adapter's name out, but some trainers keep it."""
ADAPTER_PART = re.compile(r"lora_|trainable_tokens|\.token_adapter\.")
WRAPPERS = re.compile(
    r"^base_model\.model\.|\.base_layer(?=\.)|\.modules_to_save(\.default)?(?=\.)"
)
UNSUPPORTED_SETTINGS = (
    "use_qalora",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
)
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""These values of `init_lora_weights` subtract from the base what the adapter starts with."""


@dataclass(frozen=True, slots=True)
class Update:
    """One module's change: scale × B @ A."""

    module: str
    a: Matrix
    b: Matrix
    shape: tuple[int, int]
    rank: int
    scale: float
    is_embedding: bool

    async def factors(self, source: Source) -> tuple[Floats, Floats]:
        a, b = [await read_rows(source, one, 0, one.rows) for one in (self.a, self.b)]
        a, b = (np.nan_to_num(factor, posinf=0, neginf=0) for factor in (a, b))
        return b.reshape(-1, self.rank) * np.float32(self.scale), a.reshape(self.rank, -1)


def refusal(source: Source, cause: str) -> FormatError:
    return FormatError(
        f"{source.location}: this adapter cannot be applied to its base: {cause}. "
        "Merge it with peft's merge_and_unload, and index the result."
    )


async def read_updates(source: Source, checkpoint: Checkpoint, adapter: Adapter) -> list[Update]:
    """Raises `FormatError` unless the adapter is plain LoRA, with or without whole tensors."""
    await _check_settings(source, checkpoint, adapter)
    found: dict[str, dict[str, Matrix]] = defaultdict(dict)
    unknown = [entry.name for entry in checkpoint.skipped if entry.unread_values]
    for matrix in checkpoint.matrices:
        if match := FACTOR.fullmatch(matrix.name.removesuffix(".weight")):
            found[WRAPPERS.sub("", match["module"])][match["side"]] = matrix
        elif ADAPTER_PART.search(matrix.name):
            unknown.append(matrix.name)
    if unknown:
        raise refusal(source, f"it holds {first_few(unknown)}")
    updates = []
    for module, sides in sorted(found.items()):
        if len(sides) < 2:
            raise refusal(source, f"{module} has only one of lora_A and lora_B")
        a, b = sides["A"], sides["B"]
        rank, outputs = (checkpoint.stored[one.name].shape[:1] or (1,) for one in (a, b))
        if rank[0] * outputs[0] != b.size:
            raise refusal(source, f"the factors of {module} differ in rank")
        scale = _alpha(source, adapter, module) / (
            math.sqrt(rank[0]) if adapter.rslora else rank[0]
        )
        shape = outputs[0], a.size // rank[0]
        updates.append(Update(module, a, b, shape, rank[0], scale, "lora_embedding_" in a.name))
    return updates


async def _check_settings(source: Source, checkpoint: Checkpoint, adapter: Adapter) -> None:
    if adapter.kind.upper() != "LORA":
        raise refusal(source, f"it is {adapter.kind}, not LoRA")
    if adapter.dora:
        raise refusal(source, "DoRA rescales the base's own weights")
    name = posixpath.join(posixpath.dirname(checkpoint.files[0]), "adapter_config.json")
    config = await read_json(await source.open(name))
    if used := [setting for setting in UNSUPPORTED_SETTINGS if config.get(setting)]:
        raise refusal(source, f"it uses {first_few(used)}")
    if (start := str(config.get("init_lora_weights")).lower()).startswith(CHANGES_THE_BASE):
        raise refusal(source, f"it was trained on a base that {start} had changed")


def _alpha(source: Source, adapter: Adapter, module: str) -> float:
    try:
        patterns = adapter.alpha_pattern.items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matching, adapter.alpha)
    except re.error as error:
        raise refusal(source, f"its alpha_pattern is not valid ({error})") from None
    if not math.isfinite(alpha):
        raise refusal(source, f"its alpha is {alpha}")
    return alpha


class Targets:
    """Finds a base's tensor under the name that a loaded model gives it."""

    def __init__(self, names: Collection[str], wanted: Iterable[str]) -> None:
        self._names = names
        self._roles = roles_of(wanted)
        self._by_role = grouped(names, roles_of(names).__getitem__)

    def find(self, name: str) -> str | None:
        """A task's class adds a prefix that the base's file may lack, and GGUF renames all."""
        for spelling in (name, name.partition(".")[2]):
            if spelling in self._names:
                return spelling
        prefixed = [other for other in self._names if other.partition(".")[2] == name]
        role = self._roles[name]
        found = prefixed or (self._by_role.get(role, []) if role.projection != "other" else [])
        return found[0] if len(found) == 1 else None
