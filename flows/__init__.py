"""Weightprint's Prefect flows: which tasks run, in what order."""

import logging

from weightprint.flows.comparing import compare_models
from weightprint.flows.indexing import index_model
from weightprint.flows.reindexing import reindex_catalog
from weightprint.flows.verifying import verify_model
from weightprint.tasks.failures import drop_traceback

__all__ = ["compare_models", "index_model", "reindex_catalog", "verify_model"]

logging.getLogger("prefect.flow_runs").addFilter(drop_traceback)
