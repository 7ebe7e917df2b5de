"""Every error that Weightprint raises on purpose.

    WeightprintError
    ├── UsageError
    │   └── MissingExtraError
    ├── SourceError
    │   ├── SourceNotFoundError
    │   │   └── SourceHiddenError
    │   ├── AccessDeniedError
    │   ├── SourceChangedError
    │   └── TransientSourceError
    ├── FormatError
    ├── VerificationError
    └── StoreError
        ├── StoreChangedError
        ├── StoreFullError
        └── DamagedStoreError
            └── MissingFileError

A message names the file, the cause and what to do. It never holds a token or a signed URL.
"""

from collections.abc import Iterable, Sequence

LISTED_OFFENDERS = 5


class WeightprintError(Exception):
    """The base of the tree."""


class UsageError(WeightprintError):
    """An option, a setting or a model name cannot be used as given."""


class MissingExtraError(UsageError):
    """A feature needs an optional dependency that is not installed."""

    @classmethod
    def for_extra(cls, feature: str, extra: str) -> "MissingExtraError":
        return cls(
            f"{feature} needs the {extra} extra. In Weightprint's folder: pip install '.[{extra}]'"
        )


class SourceError(WeightprintError):
    """The bytes of a checkpoint could not be fetched."""


class SourceNotFoundError(SourceError):
    """No such file, folder, object, repository or revision."""


class SourceHiddenError(SourceNotFoundError):
    """The source is either gone or private: its server will not tell a stranger which."""


class AccessDeniedError(SourceError):
    """The source refused the credentials, or needs some."""


class SourceChangedError(SourceError):
    """A file changed while it was being read."""


class TransientSourceError(SourceError):
    """A passing fault outlasted the reader's own retries. Trying again later may work."""


class FormatError(WeightprintError):
    """The bytes are not a whole checkpoint that Weightprint can read."""


class VerificationError(WeightprintError):
    """A model did not pass the gate. Only the `verify-model` flow raises it, to fail its run."""


class StoreError(WeightprintError):
    """The catalogue or a fingerprint file could not be read or written."""


class StoreChangedError(StoreError):
    """Another run removed or replaced what this one was using. The store itself is whole."""

    @classmethod
    def of(cls, what: str) -> "StoreChangedError":
        return cls(f"Another command removed or replaced {what} during this run. Run it again.")


class StoreFullError(StoreError):
    """The catalogue's disk has no room for a change."""


class DamagedStoreError(StoreError):
    """The store could be reached, but something in it is missing or corrupt."""

    @classmethod
    def of(cls, what: str, fault: str = "is damaged") -> "DamagedStoreError":
        return cls(f"{what} {fault}. Run `weightprint check` to see how to repair the store.")


class MissingFileError(DamagedStoreError):
    """A fingerprint file is gone. That is damage, unless another run has just removed it."""


def first_error(error: BaseException) -> BaseException:
    """The error itself or, of a task group's, the first that a task raised."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def root_cause(error: BaseException) -> BaseException:
    """The first error of a chain, which other libraries have wrapped in their own."""
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return error


def first_few(names: Iterable[str]) -> str:
    """List the first names and count the rest, to keep a message short."""
    names = list(names)
    rest = len(names) - LISTED_OFFENDERS
    return ", ".join(names[:LISTED_OFFENDERS]) + (f" and {rest} more" if rest > 0 else "")


def first_causes(causes: Sequence[str]) -> str:
    """A line each for the first few, and a count of the rest."""
    rest = len(causes) - LISTED_OFFENDERS
    return "\n".join(causes[:LISTED_OFFENDERS]) + (f"\nAnd {rest} more." if rest > 0 else "")


def as_one(errors: Sequence[Exception]) -> Exception:
    """An unexpected error as it is; otherwise one of the first's type that tells every cause."""
    for error in errors:
        if not isinstance(error, WeightprintError):
            return error
    causes = list(dict.fromkeys(map(str, errors)))
    return errors[0] if len(causes) == 1 else type(errors[0])(first_causes(causes))
