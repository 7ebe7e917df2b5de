"""The rules of a policy that concern the model and one parent. What cannot be shown fails."""

from collections.abc import Iterator

from weightprint.errors import first_few
from weightprint.results import Failure, Pair, Verification

from .contents import equal_buffers
from .policy import Policy
from .subjects import Subject


def pair_failures(
    policy: Policy, result: Verification, base: Subject, model: Subject
) -> Iterator[Failure]:
    limit = policy.max_drift
    reasons = {
        "max_drift": None if limit is None else _excess_drift(limit, result.pair, base, model),
        "nothing_unread": _unread(base, model) if policy.nothing_unread else None,
        "side_files_unchanged": _changed(result) if policy.side_files_unchanged else None,
    }
    return (Failure(rule=rule, reason=reason) for rule, reason in reasons.items() if reason)


def _excess_drift(limit: float, pair: Pair, base: Subject, model: Subject) -> str | None:
    is_unread = any(not each.is_whole or each.reading.adapter_files for each in (base, model))
    # A rotated or rescaled matrix can be linked to its original with no distance known.
    is_hidden = any(t.drift is None and t.rows_changed is None for t in pair.tensors)
    if pair.drift is None or is_unread or is_hidden:
        return f"The drift from {pair.a} cannot be measured over all the weights."
    if not pair.drift <= limit:
        return f"The drift from {pair.a} is {pair.drift:.4g}, over {limit:g}."
    return None


def _unread(base: Subject, model: Subject) -> str | None:
    reading = model.reading
    if reading.basis == "stored":
        return f"Only a fingerprint is left of {model.name}."
    compared = equal_buffers(base.contents, model.contents)
    skipped = (tensor.name for tensor in reading.skipped if tensor.name not in compared)
    unread = dict.fromkeys((*reading.ignored_files, *reading.adapter_files, *skipped))
    return f"Not read: {first_few(unread)}." if unread else None


def _changed(result: Verification) -> str | None:
    if gone := [reading.model for reading in result.read if reading.basis == "stored"]:
        return f"Only a fingerprint is left of {first_few(gone)}."
    changed = first_few(f"{side.file} ({side.change})" for side in result.side_files)
    return f"Side files differ from those of {result.pair.a}: {changed}." if changed else None
