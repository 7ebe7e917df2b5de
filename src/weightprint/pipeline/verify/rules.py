"""The rules of a policy that concern the model and one parent. What cannot be shown fails."""

from collections.abc import Iterator

from weightprint.errors import first_few
from weightprint.results import Failure, Verification

from .drift import excess_drift
from .policy import Policy
from .sameness import equal_buffers, equal_scales, naming_of
from .subjects import Subject


def pair_failures(
    policy: Policy, result: Verification, base: Subject, model: Subject
) -> Iterator[Failure]:
    limit, same_files = policy.max_drift, policy.side_files_unchanged
    reasons = {
        "max_drift": None if limit is None else excess_drift(limit, result.pair, base, model),
        "nothing_unread": _unread(base, model) if policy.nothing_unread else None,
        "side_files_unchanged": _changed(result, base, model) if same_files else None,
    }
    return (Failure(rule=rule, reason=reason) for rule, reason in reasons.items() if reason)


def _gone(*subjects: Subject | None) -> str | None:
    names = dict.fromkeys(each.name for each in subjects if each and not each.inventory)
    return f"Only a fingerprint is left of {first_few(names)}." if names else None


def _unread(base: Subject, model: Subject) -> str | None:
    if gone := _gone(base, model, model.applied_to):
        return gone
    if model.inventory and not model.inventory.is_listed:
        return f"The folder of {model.name} cannot be listed, so it may hold more than was read."
    reading, naming = model.reading, naming_of(base, model)
    compared = set(equal_buffers(base, model, naming, rounded=True).values())
    compared.update(equal_scales(base, model, naming).values())
    skipped = (tensor.name for tensor in reading.skipped if tensor.name not in compared)
    unread = dict.fromkeys((*reading.ignored_files, *reading.adapter_files, *skipped))
    return f"Not read: {first_few(unread)}." if unread else None


def _changed(result: Verification, base: Subject, model: Subject) -> str | None:
    if changed := first_few(f"{side.file} ({side.change})" for side in result.side_files):
        return f"Side files differ from those of {base.name}: {changed}."
    for each in (base, model):
        if each.inventory and not each.inventory.side_files.is_complete:
            return f"The side files of {each.name} cannot all be listed and read."
    return _gone(base, model)
