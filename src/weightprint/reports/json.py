"""The `--json` form of any result."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from itertools import takewhile
from numbers import Integral, Real
from typing import Any

from weightprint.results import Pair

SUMMARY_FIELDS = tuple(takewhile("tensors".__ne__, (field.name for field in fields(Pair))))


def to_json(result: object) -> Any:
    """A result as the dicts, lists and scalars that `json.dumps` takes.

    Pairs in a list leave out their detail. NaN and infinity, which JSON lacks, become None.
    """
    if is_dataclass(result):
        return {field.name: to_json(getattr(result, field.name)) for field in fields(result)}
    if isinstance(result, Mapping):
        return {key: to_json(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [_summary(item) if isinstance(item, Pair) else to_json(item) for item in result]
    if isinstance(result, bool) or not isinstance(result, Real):
        return result
    if isinstance(result, Integral):
        return int(result)
    return float(result) if math.isfinite(result) else None


def _summary(pair: Pair) -> dict[str, Any]:
    return {name: to_json(getattr(pair, name)) for name in SUMMARY_FIELDS}
