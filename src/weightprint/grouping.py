"""Putting things in groups: by a key, or by the links between them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def shared_groups(
    a: Iterable[T], b: Iterable[T], key: Callable[[T], K]
) -> Iterator[tuple[list[T], list[T]]]:
    """The members of `a` and of `b` under each key that both have."""
    groups = grouped(b, key)
    for value, members in grouped(a, key).items():
        if value in groups:
            yield members, groups[value]


class DisjointSets:
    """Union-find over names."""

    def __init__(self, names: Iterable[str], links: Iterable[tuple[str, str]] = ()) -> None:
        self._sets = {name: [name] for name in names}
        for link in links:
            self.join(*link)

    def join(self, a: str, b: str) -> bool:
        """Whether the two were apart."""
        small, large = sorted((self._sets[a], self._sets[b]), key=len)
        if small is large:
            return False
        large += small
        self._sets |= dict.fromkeys(small, large)
        return True

    def leader(self, name: str) -> str:
        """The same name for every member of a set."""
        return self._sets[name][0]
