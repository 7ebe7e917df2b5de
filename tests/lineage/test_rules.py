"""The verdict, the kind and the direction, as tables of plain numbers."""

import pytest

from weightprint.lineage import rules, sentences
from weightprint.lineage.evidence import Differences, Matches, OneWayChanges, Training
from weightprint.results import Fork

FORK_FIELDS = ("position", "error", "decayed")
NAMES = ("old", "new")


@pytest.mark.parametrize(
    ("facts", "verdict", "rule"),
    [
        ({"scores": (9, 9, 9)}, "related", "content"),
        ({"scores": (9, 9, 9), "unread": (0.9, 0)}, "related", "content"),
        ({"scores": (9, 9)}, "unrelated", "no match"),
        ({"scores": (40,), "strong": ("q",)}, "inconclusive", "lone match"),
        ({"scores": (9, 9), "matrices": (3, 3)}, "related", "content"),
        ({"scores": (9, 9), "matrices": (3, 3), "unread": (0, 0.6)}, "inconclusive", "unread"),
        ({"by_norms": 10}, "related", "disguised"),
        ({"by_norms": 9}, "unrelated", "no match"),
        ({"by_norms": 12, "matrices": (900, 900)}, "related", "disguised"),
        ({"by_norms": 3, "matrices": (4, 4)}, "unrelated", "no match"),
        ({"by_norms": 1, "unconfirmed": 9}, "inconclusive", "norms only"),
        ({"same_values": True, "matrices": (0, 0)}, "related", "same values"),
        ({"same_values": True, "unread": (0.1, 0.1)}, "unrelated", "no match"),
        ({"unread": (0.51, 0)}, "inconclusive", "unread"),
        ({"is_testable": (True, False)}, "inconclusive", "untestable"),
    ],
)
def test_the_verdict(facts, verdict, rule):
    found = Matches(**{"matrices": (40, 40)} | facts)
    assert rules.judge_kinship(found) == (verdict, rule)
    assert sentences.kinship(found, rule, NAMES).endswith(".")


@pytest.mark.parametrize(
    ("facts", "kind", "rule"),
    [
        ({}, "identical", "equal"),
        ({"rounded": 1}, "quantized", "rounded"),
        ({"rounded": 9, "changed": ("q",)}, "modified", "changed"),
        ({"is_in_place": False}, "modified", "rearranged"),
        ({"rounded": 9, "is_in_place": False}, "modified", "rearranged"),
        ({"requantized": 1}, None, "requantized"),
        ({"requantized": 1, "is_reproducible": True}, "modified", "edited codes"),
        ({"is_complete": False}, None, "incomplete"),
        ({"rounded": 9, "is_complete": False}, None, "incomplete"),
        ({"changed": ("q",), "is_complete": False}, "modified", "changed"),
    ],
)
def test_the_kind(facts, kind, rule):
    found = Differences(equal=5, **facts)
    assert rules.classify(found) == (kind, rule)
    assert sentences.kind(found, rule).endswith(".")


@pytest.mark.parametrize(
    ("facts", "upstream"),
    [
        ({}, None),
        ({"extra_bits": (16, 32)}, "a"),
        ({"extra_bits": (-16,)}, "b"),
        ({"extra_bits": (16, 0)}, None),
        ({"extra_bits": (16,), "rounding_seen": 0.01}, None),
        ({"vocabularies": (100, 120)}, "a"),
        ({"vocabularies": (120, 100)}, "b"),
        ({"vocabularies": (100, 120), "extra_rows_trained": True}, None),
        ({"deeper": "a", "unmatched_layers": 6}, "a"),
        ({"deeper": "a", "unmatched_layers": 6, "silent_layers": 6}, "b"),
        ({"deeper": "a", "unmatched_layers": 6, "silent_layers": 1}, None),
        ({"deeper": "b", "unmatched_layers": 2, "untrained_layers": True}, "a"),
        ({"deeper": "b", "repeated_layers": 2}, "a"),
        ({"deeper": "b", "repeated_layers": 2, "unmatched_layers": 1}, None),
        ({"unit_gains": (0, 9)}, "a"),
        ({"unit_gains": (1, 9)}, None),
        ({"vocabularies": (120, 100), "deeper": "a", "unmatched_layers": 6}, None),
    ],
)
def test_the_direction(facts, upstream):
    found = OneWayChanges(**facts)
    ruling = rules.direct(found, Training())
    assert ruling.outcome == upstream
    assert sentences.direction(found, None, ruling, NAMES).endswith(".")


@pytest.mark.parametrize(
    ("facts", "fork", "training", "upstream", "rule"),
    [
        ({}, (0.02, 0.05), {}, "a", "training"),
        ({}, (0.9, 0.05), {}, "b", "training"),
        ({}, (-0.9, 0.4), {}, "a", "training"),
        ({}, (-33, 11), {}, None, "uncertain"),
        ({}, (138, 30), {}, None, "uncertain"),
        ({}, (0.02, 0.3), {}, None, "uncertain"),
        ({}, (0.2, 0.04), {}, "a", "training"),
        ({}, (0.2, 0.07), {}, None, "uncertain"),
        ({}, (0.85, 0.12), {}, None, "uncertain"),
        ({"vocabularies": (120, 100)}, (0.2, 0.07), {}, None, "disagree"),
        ({}, (0.3, 0.03), {}, None, "siblings"),
        ({}, (0.5, 0.05), {}, None, "siblings"),
        ({}, (0.02, 0.05, "a"), {}, None, "uncertain"),
        ({}, (0.02, 0.05), {"drift": 0.3}, None, "far"),
        ({"vocabularies": (100, 120)}, (0.02, 0.05), {"similarity": 0.3}, None, "shared start"),
        ({"vocabularies": (120, 100)}, (0.02, 0.05), {}, None, "disagree"),
        ({"pruned": "a"}, (0.02, 0.05), {}, "b", "pruned"),
        ({"only_shrank": "a", "expected_rises": 500}, (0.02, 0.05), {}, "b", "removal"),
        ({"only_shrank": "a", "expected_rises": 2}, (0.02, 0.05), {}, None, "no sign"),
    ],
)
def test_the_direction_from_training(facts, fork, training, upstream, rule):
    found, fork = OneWayChanges(**facts), Fork(**dict(zip(FORK_FIELDS, fork, strict=False)))
    ruling = rules.direct(found, Training(fork=fork, **training))
    assert ruling == (upstream, rule)
    assert sentences.direction(found, fork, ruling, NAMES).endswith(".")


def test_a_fork_far_outside_two_models_rules_nothing_out():
    assert not rules.rules_out_b(Fork(position=-50, error=11))
    assert rules.confidence(Fork(position=-50, error=11)) < 0.8
    assert not rules.rules_out_b(Fork(position=-12, error=2.5), least_z=2)
    assert rules.rules_out_b(Fork(position=-2, error=0.5))
