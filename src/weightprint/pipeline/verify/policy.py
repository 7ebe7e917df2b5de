"""A team's rules for the gate, read from TOML."""

import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from weightprint.errors import UsageError


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    allowed_bases: tuple[str, ...] | None = None
    denied_bases: tuple[str, ...] = ()
    denied_licenses: tuple[str, ...] = ()
    claim_confirmed: bool = False
    max_drift: float | None = None
    nothing_unread: bool = False
    side_files_unchanged: bool = False


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(x, str) and x.strip() for x in value)


def _is_limit(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


_NAMES = (_is_names, 'a list of models, such as ["org/base"]')
_SWITCH = (lambda value: isinstance(value, bool), "true or false")
KEYS: dict[str, tuple[Callable[[object], bool], str]] = {
    "allowed_bases": _NAMES,
    "denied_bases": _NAMES,
    "denied_licenses": (_is_names, 'a list of licences, such as ["cc-by-nc-4.0"]'),
    "claim_confirmed": _SWITCH,
    "max_drift": (_is_limit, "a number, 0 or more"),
    "nothing_unread": _SWITCH,
    "side_files_unchanged": _SWITCH,
}


def read_policy(path: str) -> Policy:
    """Raises `UsageError` for an unknown key, a value of the wrong type, or no rule at all."""
    try:
        rules = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: the policy cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: the policy is not TOML in UTF-8 ({error}).") from None
    if not rules:
        raise UsageError(f"{path}: the policy has no rules. The rules are {', '.join(KEYS)}.")
    for key, value in rules.items():
        if key not in KEYS:
            raise UsageError(f"{path}: {key!r} is not a rule. The rules are {', '.join(KEYS)}.")
        is_valid, wanted = KEYS[key]
        if not is_valid(value):
            raise UsageError(f"{path}: {key} must be {wanted}.")
        if isinstance(value, list):
            rules[key] = tuple(name.strip() for name in value)
    return Policy(**rules)
