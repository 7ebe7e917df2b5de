"""Keep those edges of a grown tree that the forks of the pairs show not to run the other way."""

from collections.abc import Iterator
from itertools import pairwise

from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.results import Edge, Fork, UnseenFork

from .depths import fork_of
from .parents import Tree


def sure_edges(tree: Tree) -> Iterator[Edge]:
    beside_root, may_be_direct = set(_root_siblings(tree)), not _is_mid_run(tree)
    # Were an edge reversed, so would be all those above it. So one sure edge points all below.
    pointed = set(tree.merges)
    for name, parent in tree.parents.items():
        if parent in pointed or _runs_forward(tree, name):
            pointed.add(name)
        if parent != tree.root:
            if name in pointed:
                yield _inner_edge(tree, name)
        elif name not in beside_root and (fork := _fork_from_root(tree, name)):
            pointed.add(name)
            yield _first_edge(tree, name, fork, may_be_direct)
        elif name not in beside_root and _runs_downhill(tree, name):
            pointed.add(name)
            reason = f"{name} begins a run that slows down, and sets out as {parent}'s children do."
            yield Edge(parent=parent, child=name, direct=False, reason=reason)


def unseen_forks(tree: Tree, attached: set[str]) -> Iterator[UnseenFork]:
    for parent in tree.children:
        for bundle in tree.bundles(parent, th.SHARED_TRUNK):
            # A model that may descend from a sibling may have their shared change from that one.
            sure = (n for n in bundle if n in attached and n not in tree.unsure)
            trained = [name for name in sure if tree.paths.pair(parent, name).fork]
            if len(trained) > 1:
                yield UnseenFork(models=tuple(sorted(trained)), below=parent)
    if siblings := list(_root_siblings(tree)):
        yield UnseenFork(models=tuple(sorted([tree.root, *siblings])))


def _surest_fork(tree: Tree, name: str) -> Fork | None:
    """Of a model and its parent or, if it begins a run, of that whole run."""
    parent, *run = tree.run_from(name)
    forks = (fork_of(tree.paths.pair(parent, end)) for end in (run[0], run[-1]))
    return min(filter(None, forks), key=lambda fork: fork.error, default=None)


def _runs_forward(tree: Tree, name: str) -> Fork | None:
    """A fork that rules out the opposite direction. A run goes one way all along."""
    run, paths = tree.run_from(name), tree.paths
    forks = [_surest_fork(tree, name), paths.pair(name, run[-1]).fork if run[2:] else None]
    least = th.SLOWING_Z if _slows(tree, run) else th.REVERSAL_Z
    return next((fork for fork in forks if fork and rules.rules_out_b(fork, least)), None)


def _slows(tree: Tree, run: list[str]) -> bool:
    """Learning rates fall. Steps that shrink again and again are seldom a run seen backwards."""
    steps = [tree.paths.distance(*link) for link in pairwise(run)]
    return len(steps) >= th.SLOWING_STEPS and all(b < a for a, b in pairwise(steps))


def _runs_downhill(tree: Tree, name: str) -> bool:
    """Whether a run that is too faint for its forks goes the way that the root's children went.

    Training on like data follows much the same gradient, so the root's own past lies the other way.
    """
    run, paths, root = tree.run_from(name), tree.paths, tree.root
    backwards = paths.pair(run[-1], root).fork
    if not backwards or not rules.is_faint(backwards) or not _slows(tree, run):
        return False
    if rules.rules_out_b(backwards, th.SLOWING_Z):
        return False
    shown = (n for n in tree.cosines(name) if paths.pair(root, n).fork and _fork_from_root(tree, n))
    votes = [vote for n in shown if (vote := paths.downhill(root, run[-1], n)) is not None]
    return -1 not in votes and sum(votes) > max(len(votes) / 2, 1)


def _fork_from_root(tree: Tree, name: str) -> Fork | None:
    """The fork that shows a model to be the root's child, and not its sibling or its parent."""
    fork = _surest_fork(tree, name)
    if fork and rules.side_of(fork) == "a" and not rules.may_be_even(fork):
        return fork
    # Where the root is on a path between two relatives, the direction is all that is in doubt.
    if (fork := _runs_forward(tree, name)) and (tree.witnesses(name) or tree.run_from(name)[2:]):
        allowance = fork.error if fork.decayed == "b" else min(fork.error, th.NEAR_PARENT)
        return fork if fork.position - allowance < th.PARENT_POSITION else None
    return None


def _root_siblings(tree: Tree) -> Iterator[str]:
    """The root's seeming children that share a parent with it."""
    for bundle in tree.bundles(tree.root, th.ORTHOGONAL):
        forks = {name: tree.paths.pair(tree.root, name).fork for name in bundle}
        shown = [name for name, fork in forks.items() if fork and rules.are_siblings(fork)]
        # Paths that all set out together have the root's own change in common.
        is_alike = not any(map(tree.witnesses, bundle)) or 2 * len(shown) > len(bundle)
        yield from bundle if shown and is_alike else shown


def _is_mid_run(tree: Tree) -> bool:
    """Whether the root is an early checkpoint, and so stands very near to its own parent."""
    forks = filter(None, (_surest_fork(tree, name) for name in tree.children.get(tree.root, ())))
    is_behind = any(fork.position + th.SIBLING_Z * fork.error < th.MID_RUN for fork in forks)
    return is_behind or tree.is_between(tree.root)


def _is_direct(tree: Tree, name: str) -> bool:
    shares_trunk = any(cosine > th.SHARED_TRUNK for cosine in tree.cosines(name).values())
    is_trained = tree.paths.pair(tree.parents[name], name).fork is not None
    return is_trained and name not in tree.unsure and not shares_trunk


def _first_edge(tree: Tree, name: str, fork: Fork, may_be_direct: bool) -> Edge:
    root, pair = tree.root, tree.paths.pair(tree.root, name)
    reason = pair.upstream_reason
    if pair.upstream != "a":
        reason = (
            f"{root} has moved least in its family, and {name} sets out from it "
            f"(the fork is at {fork.position:.2f} ± {fork.error:.2f})."
        )
    shares = (tree.paths.angle(name, root, other).along_first for other in tree.witnesses(name))
    is_at_fork = any(abs(share) < th.STAND_IN for share in shares) and (
        fork.position < th.PARENT_POSITION or fork.decayed == "b"
    )
    return Edge(
        parent=root,
        child=name,
        direct=may_be_direct and is_at_fork and _is_direct(tree, name),
        reason=reason,
        confidence=rules.confidence(fork) if pair.fork else None,
    )


def _inner_edge(tree: Tree, name: str) -> Edge:
    parent = tree.parents[name]
    reason = f"{name} holds all of the change that made {parent}."
    if tree.is_continuation(name):
        reason = f"{name} continues the run that led to {parent}."
    return Edge(
        parent=parent,
        child=name,
        direct=_is_direct(tree, name),
        reason=reason,
        confidence=rules.confidence(tree.forks[name]),
    )
