"""A claim of a model's origin that has yet to be judged."""

from dataclasses import dataclass

from weightprint.results import ClaimOrigin


@dataclass(frozen=True)
class Assertion:
    model: str
    parent: str
    origin: ClaimOrigin = "card"
    relation: str | None = None
    """`finetune`, `quantized`, `merge` or `adapter`."""
    is_catalogued: bool = True
    guessed_from: str | None = None
    """What the card wrote, if `parent` is only a namesake of it."""
