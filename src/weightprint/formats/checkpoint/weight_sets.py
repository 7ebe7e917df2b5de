"""Choose one set of weight files from a folder, by their names alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from weightprint.errors import FormatError, first_few
from weightprint.formats.containers import CONTAINERS, container_named
from weightprint.formats.containers.base import Container
from weightprint.formats.containers.unsupported import FOREIGN_ENDINGS
from weightprint.formats.limits import MAX_FILES, check_limit

STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "consolidated", "adapter_model")
"""What libraries call a whole model, best first."""
VARIANTS = ("", "fp32", "bf16", "fp16")
"""The most exact first."""
MODULE_FOLDER = re.compile(r"(\d|[1-9]\d)_[A-Z]\w*")
"""Of a sentence-transformers model: a position and a class. A run's `100_steps` is not one."""
READ_FORMATS = "safetensors, GGUF, PyTorch or ONNX"

_NUMBERED = re.compile(
    r"(?s)(?P<head>.*[-_.])(?P<part>\d{1,9})-of-(?P<count>\d{1,9})(?P<tail>\..*)"
)
_INDEX = re.compile(r"\.index(\.[^./]+)?\.json$")
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|rng_state|scaler|.*optim_states")


@dataclass(frozen=True, slots=True)
class WeightSet:
    """One copy of a model: a file, numbered files, or an index that names its files."""

    files: tuple[str, ...]
    """Those that exist, or the index."""

    @property
    def name(self) -> str:
        return self.files[0]

    @property
    def is_index(self) -> bool:
        return self.name.endswith(".json")

    @property
    def is_whole_model(self) -> bool:
        """By its name, not an adapter or a stray part such as a projector."""
        is_several = self.is_index or len(self.files) > 1 or self._container.header_file is not None
        return is_several or self._words[0] in STEMS[:-1]

    def may_copy(self, other: "WeightSet") -> bool:
        """Whether, by their names, this could be the other's model in another format or variant."""
        is_whole = self.is_whole_model and (other.is_whole_model or other.is_standalone)
        return is_whole or self._words == other._words or (self.is_export and not other.is_export)

    @property
    def _words(self) -> list[str]:
        plain = re.sub(r"[-_.]\d+-of-\d+", "", posixpath.basename(self.name))
        skipped = ("index", "json", *(() if self.is_standalone else self._container.suffixes))
        return [w for w in plain.split(".") if {w, f".{w}"}.isdisjoint(skipped)] or [""]

    @property
    def _container(self) -> Container:
        return _container_of(self.name) or CONTAINERS[0]

    @property
    def is_standalone(self) -> bool:
        return self._container.is_standalone

    @property
    def is_export(self) -> bool:
        return self._container.is_export

    def rank(self) -> tuple[int, int, int, bool, bool]:
        """Lower is better."""
        (stem, *words), preference = self._words, CONTAINERS.index(self._container)
        if stem not in STEMS:
            # MLX leaves one every few steps.
            is_snapshot = bool(re.fullmatch(r"\d+_adapters", stem))
            return preference, len(STEMS), is_snapshot, not self.is_index, False
        variant = (*VARIANTS, ".".join(words)).index(".".join(words))
        lacks_parts = not set(all_parts(self.name)) <= set(self.files)
        return preference, STEMS.index(stem), variant, not self.is_index, lacks_parts


def _container_of(name: str) -> Container | None:
    """The format of a weight file, or of the shards that an index names."""
    shard, is_index = _INDEX.subn("", name)
    container = container_named(shard)
    return None if container and container.is_standalone and is_index else container


def is_weights(name: str) -> bool:
    file, container = posixpath.basename(name), _container_of(name)
    if not container or not container.holds_weights(file):
        return False
    if container.header_file:  # Its files have no names of their own.
        file = posixpath.basename(posixpath.dirname(name))
    return container.is_standalone or not _TRAINING_STATE.match(file)


def is_fallback(name: str) -> bool:
    """Whether a weight file is of a format that yields to safetensors and GGUF."""
    container = _container_of(name)
    return bool(container and container.is_fallback)


def header_file(name: str) -> str:
    """The file to read for this one: itself, or the one that describes its whole folder."""
    container = container_named(name)
    own = container.header_file if container else None
    return posixpath.join(posixpath.dirname(name), own) if own else name


def is_foreign(name: str) -> bool:
    stem, ending = posixpath.splitext(posixpath.basename(name))
    is_unread = ending.lower() in FOREIGN_ENDINGS and not is_weights(name)
    return is_unread and not _TRAINING_STATE.match(stem)


def all_parts(name: str) -> list[str]:
    """Every file of the set that `model-00002-of-00003.gguf` belongs to; else just `name`."""
    found = _NUMBERED.fullmatch(name)
    if not found or "/" in found["tail"]:
        return [name]
    head, part, count, tail = found.groups()
    check_limit(name, "the number of files", int(count), MAX_FILES)
    first = min(int(part), 1)
    width = len(part) if part.startswith("0") or len(part) > len(count.lstrip("0")) else 1
    numbers = range(first, first + int(count))
    return [f"{head}{number:0{width}}-of-{count}{tail}" for number in numbers] or [name]


def weight_sets(names: Iterable[str]) -> list[WeightSet]:
    """The sets among the weight files of one folder, best first."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(names, key=lambda name: (len(name), name)):
        found = _NUMBERED.fullmatch(name)
        groups[found.group("head", "count", "tail") if found else (header_file(name),)].append(name)
    return sorted((WeightSet(tuple(files)) for files in groups.values()), key=WeightSet.rank)


def ambiguous(location: str, choices: Collection[str]) -> FormatError:
    return FormatError(
        f"{location}: this holds {len(choices)} models, or copies of one: "
        f"{first_few(sorted(choices))}. Give the path of the one to read "
        "(on the Hub, hf://ORG/NAME/PATH)."
    )


def no_weights(location: str, names: Iterable[str]) -> FormatError:
    foreign = sorted(filter(is_foreign, names))
    for ending, (kind, advice) in FOREIGN_ENDINGS.items():
        if files := [name for name in foreign if name.lower().endswith(ending)]:
            return FormatError(
                f"{location}: there are no {READ_FORMATS} weights here, only {kind} ones "
                f"({first_few(files)}). {advice}"
            )
    return FormatError(
        f"{location}: there is no {READ_FORMATS} checkpoint here. "
        "Give a model's folder, its weight file or its index."
    )
