"""Model lineage from the weights.

Each name is imported on first use, so that `import weightprint` costs nothing.
"""

# ruff: noqa: F403, F405  (`__all__` is the one list of public names)

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightprint.api import *
    from weightprint.errors import *
    from weightprint.formats.checkpoint.tensors import TensorInfo
    from weightprint.formats.inspection import Inspection
    from weightprint.reading import CheckpointReader, open_checkpoint
    from weightprint.reports.json import to_json
    from weightprint.results import *
    from weightprint.settings import Settings
    from weightprint.sources.credentials import Credentials

__all__ = [
    "AccessDeniedError",
    "CheckpointReader",
    "Claim",
    "Credentials",
    "DamagedStoreError",
    "Declaration",
    "Descendants",
    "Diff",
    "Edge",
    "Explanation",
    "FormatError",
    "Identification",
    "Indexed",
    "Inspection",
    "Lineage",
    "Merge",
    "MissingExtraError",
    "Model",
    "Packed",
    "Pair",
    "Settings",
    "SourceChangedError",
    "SourceError",
    "SourceNotFoundError",
    "StoreError",
    "TensorInfo",
    "TransientSourceError",
    "UsageError",
    "Verification",
    "WeightprintError",
    "compare",
    "declare",
    "decompose",
    "descendants",
    "diff",
    "explain",
    "get_lineage",
    "identify",
    "index",
    "inspect",
    "list_models",
    "open_checkpoint",
    "pack",
    "to_json",
    "verify",
]

# Where the names above live, the cheapest to import first.
_HOMES = ("errors", "results", "reports.json", "sources.credentials", "settings", "api", "reading")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
