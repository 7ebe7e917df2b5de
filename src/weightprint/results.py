"""What Weightprint answers. Field names are the JSON field names. This module imports no NumPy."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["related", "unrelated", "inconclusive"]
Kind = Literal["identical", "quantized", "modified"]
Side = Literal["a", "b"]
OTHER_SIDE: dict[Side, Side] = {"a": "b", "b": "a"}
PROJECTIONS = ("embedding", "q", "k", "v", "o", "router", "gate", "up", "down", "other")
"""Those that a diff tells apart, in the order in which a model applies them."""
ClaimStatus = Literal["confirmed", "doubtful", "contradicted", "unchecked"]
ClaimOrigin = Literal["card", "run", "user"]
Basis = Literal["measured", "declared", "both"]
Change = Literal[
    "renamed",
    "layers-dropped",
    "layers-added",
    "vocabulary-resized",
    "permuted",
    "rotated",
    "rescaled",
    "narrowed",
    "experts-added",
]
OperationType = Literal[
    "trained", "low-rank", "direction-removed", "rows-edited", "pruned", "quantized", "unknown"
]
MergeMethod = Literal["linear", "task-arithmetic", "slerp", "ties", "dare"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorChange:
    """A tensor of `a` and its counterpart in `b`. Each part of a fused tensor has its own."""

    a: str
    b: str
    drift: float | None
    rows_changed: int | None
    """Rows that differ beyond storage rounding. None where rows cannot be lined up."""
    rows: int
    """Rows compared."""
    changed_rows: tuple[int, ...] = ()
    """Which rows of `b` changed, in order, when at most 64 did."""
    stack: str = ""
    layer: int | None = None
    projection: str = "other"
    head_drift: tuple[float, ...] = ()
    """Drift of each attention head, for Q, K, V and O."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RowChange:
    """One of the most changed rows, by its place in `b`."""

    tensor: str
    row: int
    drift: float
    token: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Shift:
    """The rows of one projection in one layer, with the NARS truth value of "this changed"."""

    stack: str
    """Which run of layers, such as `encoder`; empty where the model has only one."""
    layer: int | None
    projection: str
    rows: int
    shifted: int
    frequency: float
    confidence: float
    drift: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Diff:
    """The reasoning diff of one pair, or revised over several."""

    thresholds: tuple[float, ...]
    """For each pair, the drift above which a row counts as shifted."""
    layers: tuple[Shift, ...]
    """By layer and projection."""
    projections: tuple[Shift, ...]
    """By projection, over all layers."""
    scaffold_layers: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Fork:
    """Where the histories of two trained models part."""

    position: float
    """a's share of their squared distance: 0 if `a` is the ancestor, 1 if `b` is, and between for
    siblings. Checkpoints of one run fall outside that range, on the side of the earlier."""
    error: float
    """The standard error of `position`."""
    decayed: Side | None = None
    """The side that weight decay has shrunk, and that therefore is not the other's ancestor."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """One thing that was done to a model."""

    type: OperationType
    tensors: tuple[str, ...]
    """The tensors of `b` in which it was seen."""
    rank: int | None = None
    """For `low-rank`, the rank that stands above rounding. For `direction-removed`, how many."""
    pattern: str | None = None
    """For `pruned`, such as `2:4`. For `quantized`, the storage type."""
    drift: float | None = None
    """Over `tensors`, and exact."""
    upstream: Side | None = None
    """The side that it was done to, where the operation itself shows that."""
    evidence: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    """What was done to get from `a` to `b`, from the weights themselves."""

    a: str
    b: str
    operations: tuple[Operation, ...]
    top_rows: tuple[RowChange, ...] = ()
    """Exact, among the tensors that were read."""
    top_tokens: tuple[RowChange, ...] = ()
    upstream: Side | None = None
    bytes_read: int = 0
    unread: tuple[str, ...] = ()
    """Tensors of `b` that differ, and that were left out of the sample."""
    evidence: tuple[str, ...] = ()
    """What was read, and what `operations` leaves out."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    """How two models are related. Only `compare` fills the fields from `tensors` on."""

    a: str
    b: str
    verdict: Verdict
    kind: Kind | None = None
    changes: tuple[Change, ...] = ()
    upstream: Side | None = None
    similarity: float | None = None
    drift: float | None = None
    norm_ratio: float | None = None
    """‖B‖/‖A‖ over the matched tensors."""
    layer_map: tuple[tuple[int, int], ...] = ()
    evidence: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    coverage: tuple[float, float] = (0.0, 0.0)
    """The share of a's weights, and of b's, that found a counterpart."""
    smallest_visible_change: float | None = None
    """For `quantized`: a smaller drift than this could hide in the rounding."""
    upstream_reason: str = ""
    """The sentence of `evidence` that says why `upstream` is what it is."""
    confidence: float | None = None
    """How sure it is that the other side is not the upstream one, where training shows that."""
    fork: Fork | None = None
    """None where the two do not differ by training, or are too far apart to tell."""
    tensors: tuple[TensorChange, ...] = ()
    frozen: tuple[str, ...] = ()
    """Tensors of `b` that did not change beyond storage rounding."""
    top_rows: tuple[RowChange, ...] = ()
    top_tokens: tuple[RowChange, ...] = ()
    diff: Diff | None = None
    explanation: Explanation | None = None
    """What `explain` found for these versions, if it has been run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Edge:
    """One link of a family tree. A merge has one for each parent."""

    parent: str
    child: str
    direct: bool
    """False where an unseen relative of `parent` could stand in its place."""
    weight: float | None = None
    """The parent's share of a merge."""
    reason: str = ""
    basis: Basis = "measured"
    """`declared`: a claim says so, and the weights allow it but do not show it."""
    confidence: float | None = None
    """As in `Pair`."""
    method: MergeMethod | None = None
    """How a merge was made."""
    operations: tuple[Operation, ...] = ()
    """What `explain` found from `parent` to `child`, if it has been run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class UnseenFork:
    """Models that share changes which no catalogued model has: their parent may be missing."""

    models: tuple[str, ...]
    below: str | None = None
    """Their nearest catalogued ancestor."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerMix:
    stack: str
    layer: int | None
    weights: dict[str, float]
    residual: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Merge:
    """A model as a merge of its parents. TIES and DARE have no weights."""

    model: str
    weights: dict[str, float]
    residual: float
    """‖model − Σ weight·parent‖ / ‖model‖."""
    explained: bool
    """Whether the residual is small beside the distances between the models."""
    layers: tuple[LayerMix, ...] = ()
    evidence: tuple[str, ...] = ()
    method: MergeMethod | None = None
    parents: tuple[str, ...] = ()
    """Those of the given models that took part."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """A parent that is claimed for a model, held against the weights and the family tree."""

    model: str
    parent: str
    status: ClaimStatus
    reason: str
    origin: ClaimOrigin = "card"
    """A card, a GGUF header or an adapter's config; `trainer_state.json`; or `declare`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SkippedTensor:
    name: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A rule that a model broke: `parent`, `expect`, `exact`, or a key of the policy."""

    rule: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """What the gate read of one model, and what it left."""

    model: str
    basis: Literal["read", "proven", "stored"]
    """`proven`: content hashes vouch for an earlier reading. `stored`: the files are gone."""
    bytes_read: int = 0
    files: tuple[str, ...] = ()
    ignored_files: tuple[str, ...] = ()
    adapter_files: tuple[str, ...] = ()
    """Of an adapter beside the weights, which a loader would apply."""
    skipped: tuple[SkippedTensor, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class SideFileChange:
    """A config, a tokenizer, a chat template or a code file that differs from the base's."""

    file: str
    change: Literal["added", "removed", "changed"]
    keys: tuple[str, ...] = ()
    """The top-level keys that differ, in a JSON file."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Verification:
    """Whether a model passed the gate. `pair` has the base as `a`."""

    ok: bool
    pair: Pair
    reasons: tuple[str, ...] = ()
    failures: tuple[Failure, ...] = ()
    read: tuple[Reading, ...] = ()
    """The base, the model, and then any other that the gate read."""
    side_files: tuple[SideFileChange, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """The current version of a catalogued model."""

    name: str
    id: str
    shards: int
    tensors: int
    bytes_read: int = 0
    """Weight bytes that this run read."""
    skipped: tuple[SkippedTensor, ...] = ()
    source: str = ""
    version: int = 1
    indexed_at: str = ""
    """ISO 8601, in UTC."""
    parameters: int = 0
    storage: dict[str, int] = field(default_factory=dict)
    """How many weights are held in each storage type."""
    claimed_parents: tuple[str, ...] = ()
    claimed_relation: str | None = None
    sha256: dict[str, str] = field(default_factory=dict)
    """Of each weight file, where it was asked for."""
    warnings: tuple[str, ...] = ()
    run: str | None = None
    """The output folder of the training run that saved it, if it has a `trainer_state.json`."""
    step: int | None = None
    imported: bool = False
    """Its weights were not seen: its fingerprint, or an adapter's base's, came from a pack."""
    license: str | None = None
    """As its card or GGUF header declares it. Several are joined with commas."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Packed:
    """A file of fingerprints that was written."""

    path: str
    models: tuple[str, ...]
    """The names that they have in it."""
    size: int
    """In bytes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Unread:
    """A model that may have relatives which were not found, since too little of it was read."""

    name: str
    reason: str
    damaged: bool = False
    """Whether the cause is damage to the store, in this model or in a relative."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SkippedSource:
    """A file or a folder that a search for models did not index."""

    source: str
    reason: str
    failed: bool = False
    """Whether it is a model whose indexing failed, which is an error too."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Indexed:
    """The models of one run, and their pairs with anything in the catalogue."""

    models: tuple[Model, ...]
    pairs: tuple[Pair, ...]
    unread: tuple[Unread, ...] = ()
    skipped: tuple[SkippedSource, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Lineage:
    """Families of models. `pairs` leaves out the unrelated ones."""

    models: tuple[Model, ...]
    pairs: tuple[Pair, ...]
    tree: tuple[Edge, ...]
    claims: tuple[Claim, ...] = ()
    forks: tuple[UnseenFork, ...] = ()
    unread: tuple[Unread, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Match:
    name: str
    similarity: float
    license: str | None = None
    reference: str | None = None
    """Where it was sampled, at a commit if it has one. None for a catalogued model."""
    imported: bool = False
    """Its fingerprint came from a pack, so its weights were not seen."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reference:
    """An uncatalogued model that `identify` was asked to look at, and what came of it."""

    name: str
    status: Literal["matched", "no-match", "other-shapes", "unchecked"]
    reason: str = ""
    """Why it is unchecked."""
    bytes_read: int = 0
    """Weight bytes that this run read."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Identification:
    matches: tuple[Match, ...]
    bytes_read: int
    unread: tuple[Unread, ...] = ()
    """The source, catalogued models and references, where no match would prove nothing."""
    license: str | None = None
    """The source's own."""
    catalogued: int = 0
    """How many models the catalogue has."""
    references: tuple[Reference, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Declaration:
    """What a user has said of a model's origin."""

    model: str
    parents: tuple[str, ...] = ()
    root: bool = False
    claims: tuple[Claim, ...] = ()
    """Each of `parents`, held against the weights."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Descendant:
    name: str
    basis: Basis
    """`declared` if any edge on the way down to it is only declared."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PossibleDescendant:
    name: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Descendants:
    model: str
    descendants: tuple[Descendant, ...]
    possible: tuple[PossibleDescendant, ...]
    """Models that neither the weights nor a claim rule out."""
