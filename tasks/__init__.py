"""The steps of the pipeline as Prefect tasks, for Weightprint's flows and for your own."""

from weightprint.pipeline.index.types import IndexRequest
from weightprint.tasks.artifacts import publish_pair, publish_summary
from weightprint.tasks.events import announce_model
from weightprint.tasks.fanout import fingerprint_shards
from weightprint.tasks.steps import (
    compare_pair,
    fingerprint_shard,
    merge_shards,
    plan_model,
    record_lineage,
)

__all__ = [
    "IndexRequest",
    "announce_model",
    "compare_pair",
    "fingerprint_shard",
    "fingerprint_shards",
    "merge_shards",
    "plan_model",
    "publish_pair",
    "publish_summary",
    "record_lineage",
]
