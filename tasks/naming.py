"""Any model's name or source, in the narrow alphabets of Prefect's names and keys."""

import hashlib
import re

from weightprint.sources.spec import public_form

# Enough to recognise a model by in the dashboard's lists.
LONGEST = 100
# Long enough that no two names in one catalogue share it.
SUFFIX_DIGITS = 12


def run_name(*texts: str) -> str:
    """For a flow or task run. It keeps the end of a long path, and no signature."""
    return " and ".join(re.sub(r"[^\w./@:+=-]+", "-", public_form(t))[-LONGEST:] for t in texts)


def artifact_key(kind: str, *names: str, store: str = "") -> str:
    """The same for every run on these models of a store: the dashboard shows them as a history.

    Without a store it is the plain key, which users' programs rely on.
    """
    if not store and not names:
        return kind
    words = re.findall(r"[a-z0-9]+", " ".join(names).lower()[-LONGEST:])
    return "-".join([kind, *words, _suffix(store, *names) if store else _suffix(*names)])


def asset_key(kind: str, name: str) -> str:
    """`weightprint://KIND/NAME`, with a suffix where the name had to be changed to fit."""
    plain = re.sub(r"[^A-Za-z0-9_./@:+=-]+", "-", name)[-LONGEST:]
    return f"weightprint://{kind}/{plain if plain == name else f'{plain}~{_suffix(name)}'}"


def _suffix(*names: str) -> str:
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:SUFFIX_DIGITS]
