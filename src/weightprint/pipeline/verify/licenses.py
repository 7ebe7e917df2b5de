"""The `denied_licenses` rule. An ancestor whose licence is not known fails it too."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from weightprint.errors import first_few
from weightprint.pipeline.family import TracedFamily
from weightprint.pipeline.relatives import ends
from weightprint.store.store import Store

from .denial import Denial

UNKNOWN = (None, "unknown")
"""The second is the Hub's own identifier for it."""
# A card may list several, and a GGUF header may hold an SPDX expression.
_BETWEEN_IDENTIFIERS = re.compile(r"[,()]|\s(?:and|or|with)\s")
_SPDX_RANGE = re.compile(r"-(only|or-later)$")
_ON_THE_HUB = re.compile(
    r"""(afl|apache|artistic|bsl|ecl|epl|etalab|eupl|lppl|mpl|ofl|osl|cc0|openmdw)-[\d.]+c?
    | [al]?gpl(-[\d.]+)? | lgpl-lr | gfdl | bsd(-[23]-clause(-clear)?)? | llama[\d.]+ | gemma
    | cc(-by(-nc)?(-sa|-nd)?-[\d.]+)? | cdla-(sharing|permissive)-[\d.]+ | apple-(amlr|ascl)
    | openrail(\+\+)? | (bigscience|creativeml|bigcode)-openrail-m | bigscience-bloom-rail-1\.0
    | mit | isc | ms-pl | ncsa | zlib | wtfpl | unlicense | postgresql | c-uda | odc-by | odbl
    | pddl | deepfloyd-if-license | unknown""",
    re.VERBOSE,
)
"""From the Hub's table of licences. One that it has added since counts as `other`."""


def license_denials(
    denied: Sequence[str], store: Store, family: TracedFamily, denial: Denial
) -> Iterator[str]:
    """A relative that declares a denied licence has to be ruled out as a denied base does."""
    model, tree = denial.model, family.ancestry
    doubtful = store.catalogue.current(set().union(*map(ends, family.pairs)))
    licenses = {name: v.model.license for name, v in {**doubtful, **family.versions}.items()}
    for name, declared in sorted(licenses.items()):
        if declared and is_denied(declared, denied):
            if name == model:
                yield f"{name} declares {declared}."
            elif reason := denial.reason(name):
                yield f"{name} declares {declared}. {reason}"
    line = [name for name in family.versions if tree.original(name) in denial.line]
    above = [name for name in line if name != model]
    # Any copy of an ancestor may tell its licence, except the model that is being judged.
    known = {tree.original(name) for name in above if licenses[name] not in UNKNOWN}
    if unknown := sorted(name for name in above if tree.original(name) not in known):
        yield (
            f"No licence is recorded for {first_few(unknown)}, in the ancestry of {model}. "
            "Declare it in the card, and index the model again."
        )
    for claim in family.claims():
        if claim.model in line and claim.parent and claim.status == "unchecked":
            yield (
                f"{claim.model} claims {claim.parent} as a parent, which is unchecked, so its "
                f"licence cannot be ruled out. {claim.reason}"
            )


def is_denied(declared: str, denied: Sequence[str]) -> bool:
    """Whether any of a model's licences matches one of these globs, in any case."""
    named = _identifiers(declared)
    plain = {_SPDX_RANGE.sub("", each) for each in named}
    # A card's `other` is recorded by its `license_name`, which must not hide it.
    kinds = {each if _ON_THE_HUB.fullmatch(each) else "other" for each in plain}
    globs = {glob for entry in denied for glob in _identifiers(entry)}
    return not kinds.isdisjoint(globs) or any(
        fnmatchcase(each, glob) for each in named | plain for glob in globs
    )


def _identifiers(text: str) -> set[str]:
    """In the Hub's spelling, so that `CC BY-NC 4.0` is `cc-by-nc-4.0`."""
    parts = (part.strip() for part in _BETWEEN_IDENTIFIERS.split(text.lower()))
    return {re.sub(r"[\s_]+", "-", part) for part in parts if part}
