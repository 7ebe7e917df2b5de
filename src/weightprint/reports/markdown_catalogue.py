"""A store's whole catalogue as Markdown, for Prefect's dashboard. Doubts come first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from weightprint.grouping import grouped
from weightprint.reports import wording
from weightprint.reports.families import IN_DOUBT, Family, FamilyLink, families
from weightprint.reports.markdown import (
    KEY,
    blocks,
    bullets,
    claims_table,
    escape,
    graph,
    section,
    table,
)
from weightprint.reports.verdicts import doubts_sentence, in_doubt
from weightprint.reports.wording import counted
from weightprint.results import Lineage, Model

# The browser lays out each graph in turn. Later families have only their table.
MOST_GRAPHS = 12
# Of one table. At some 150 bytes a row, the text stays within what a browser draws at once.
MOST_LISTED = 1000


def catalogue_markdown(lineage: Lineage, store: str) -> str:
    """`store` says where the catalogue is."""
    if not lineage.models and not lineage.unread:
        return blocks("# Catalogue", escape(f"{store} holds no model. Run index-model to add one."))
    models = {model.name: model for model in lineage.models}
    found = families(lineage)
    related = [family for family in found if family.links]
    unread = {each.name: each.reason for each in lineage.unread}
    unsure = [pair for pair in lineage.pairs if pair.verdict == "inconclusive"]
    unsettled = {*unread, *(name for pair in unsure for name in (pair.a, pair.b))}
    alone = [models[n] for f in found if not f.links for n in f.members if n not in unsettled]
    damaged = sum(each.damaged for each in lineage.unread)
    doubts = in_doubt(lineage.claims)
    others = [claim for claim in lineage.claims if claim.status not in IN_DOUBT]
    size = f"{counted(len(models), 'model')} and {counted(len(related), 'family', 'families')}"
    return blocks(
        "# Catalogue",
        f"**{doubts_sentence(doubts)}**" if doubts else "",
        f"**The store is damaged, so the claims of {counted(damaged, 'model')} were not judged.**"
        if damaged
        else "",
        "" if doubts or damaged else "No claim is doubtful or contradicted.",
        escape(f"{size} in {store}. This page is rewritten as the catalogue changes."),
        section("Claims in doubt", claims_table(doubts, MOST_LISTED)),
        section(wording.UNREAD, table(["model", "why"], unread.items(), MOST_LISTED)),
        section(
            "Families",
            KEY if related else "",
            *(
                _family(family, models, lineage, is_drawn=place < MOST_GRAPHS)
                for place, family in enumerate(related)
            ),
        ),
        section(
            "Inconclusive pairs",
            table(
                ["model", "against", "why"],
                ((pair.a, pair.b, " ".join(pair.evidence)) for pair in unsure),
                MOST_LISTED,
            ),
        ),
        section(
            "No relative found",
            table(["model", "parameters", "licence"], map(_facts, alone), MOST_LISTED),
        ),
        section("Other claims", claims_table(others)),
    )


def _facts(model: Model) -> tuple[str, str, str]:
    return wording.marked(model), wording.magnitude(model.parameters), model.license or ""


def _family(family: Family, models: Mapping[str, Model], lineage: Lineage, is_drawn: bool) -> str:
    ends = grouped(family.links, lambda link: link.end)
    head = next((root for root in family.roots if root not in ends), family.members[0])

    def row(name: str) -> tuple[str, ...]:
        model, origins = models[name], [link.described for link in ends.get(name, ())]
        step = f" (step {model.step})" if model.step is not None else ""
        origin = "; ".join(origins) or "no known parent"
        return wording.marked(model) + step, origin, model.license or ""

    drawn = _folded(family, models)
    forks = (fork for fork in lineage.forks if fork.models[0] in family.members)
    return blocks(
        f"### {escape(head)}: {counted(len(family.members), 'model')}",
        graph(drawn, head if head in drawn.members else drawn.members[0])
        if is_drawn and drawn.links
        else "",
        table(
            ["model", "origin", "licence"], map(row, _downwards(family, head, models)), MOST_LISTED
        ),
        bullets([wording.fork_sentence(fork) for fork in forks]),
    )


def _downwards(family: Family, head: str, models: Mapping[str, Model]) -> Iterator[str]:
    """Each model after its parent, and a run's checkpoints in order of step."""
    children = grouped(family.links, lambda link: link.start)
    waiting, seen = [*_by_step(family.members, models)[::-1], head], set()
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            yield name
            waiting += _by_step([link.end for link in children.get(name, ())], models)[::-1]


def _by_step(names: Sequence[str], models: Mapping[str, Model]) -> list[str]:
    return sorted(names, key=lambda name: (models[name].run or "", models[name].step or 0))


def _folded(family: Family, models: Mapping[str, Model]) -> Family:
    """With one node for the checkpoints of each training run."""
    node = {name: name for name in family.members}
    saved = _by_step([name for name in family.members if models[name].run], models)
    for run in grouped(saved, lambda name: models[name].run).values():
        if len(run) > 1:
            steps = f"steps {models[run[0]].step} to {models[run[-1]].step}"
            node |= dict.fromkeys(run, f"{len(run)} checkpoints, {steps} ({run[-1]})")
    hidden = {name: models[name].step for name in node if node[name] != name}
    links: dict[tuple[str, str], FamilyLink] = {}
    for link in family.links:
        if (moved := link.between(node)).start != moved.end:
            notes = "".join(f", {note}" for note in link.step_notes(hidden))
            links.setdefault((moved.start, moved.end), replace(moved, steps=notes))
    return replace(family, members=tuple(dict.fromkeys(node.values())), links=tuple(links.values()))
