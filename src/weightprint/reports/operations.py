"""Short names for what `explain` found."""

from collections.abc import Iterable

from weightprint.results import Operation


def label(operation: Operation) -> str:
    """Such as `low-rank (rank 8)` or `pruned (2:4)`."""
    detail = operation.pattern or (operation.rank and f"rank {operation.rank}")
    return f"{operation.type} ({detail})" if detail else operation.type


def labels(operations: Iterable[Operation]) -> str:
    return ", ".join(dict.fromkeys(map(label, operations)))
