"""The `--json` form of any result."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import takewhile
from numbers import Integral, Real
from typing import Any

from weightprint.results import Pair

PLAIN = frozenset((str, int, bool, type(None)))
SUMMARY_FIELDS = tuple(takewhile("tensors".__ne__, (field.name for field in fields(Pair))))


def to_json(result: object) -> Any:
    """A result as the dicts, lists and scalars that `json.dumps` takes.

    Pairs in a list leave out their detail. NaN and infinity, which JSON lacks, become None.
    """
    kind: Any = type(result)
    if kind in PLAIN:
        return result
    if isinstance(result, float):
        return float(result) if math.isfinite(result) else None
    if isinstance(result, list | tuple):
        if PLAIN.issuperset(map(type, result)):
            return list(result)
        return [_summary(item) if isinstance(item, Pair) else to_json(item) for item in result]
    if is_dataclass(result):
        return {name: to_json(getattr(result, name)) for name in _field_names(kind)}
    if isinstance(result, Mapping):
        return {key: to_json(value) for key, value in result.items()}
    if not isinstance(result, Real):
        return result
    return int(result) if isinstance(result, Integral) else to_json(float(result))


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def _summary(pair: Pair) -> dict[str, Any]:
    return {name: to_json(getattr(pair, name)) for name in SUMMARY_FIELDS}
