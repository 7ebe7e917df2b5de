"""A checkpoint as logical matrices, whatever its format. Plain data, so a plan can be stored."""

import math
from dataclasses import dataclass, field

EMPTY = "zero-size tensor"
"""Why a tensor without values is skipped. It is stored in manifests."""


@dataclass(frozen=True, slots=True)
class Span:
    """A byte range of one of the source's files."""

    file: str
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Tile:
    """A box within a tensor, stored apart from the rest of it."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: Span


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of values that follow each other with the last axis changing fastest."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many values lie from a view's first to its last, both included."""
    steps = (stride * (length - 1) for length, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One entry of a header."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    span: Span
    strides: tuple[int, ...] = ()
    """For each axis, how many values lie between neighbours on it. Empty for row-major order."""
    tiles: tuple[Tile, ...] = ()
    """Its parts, if it is joined from any, such as ranks' chunks. `span` is then the first's."""
    marker: str = ""
    """What the header's metadata says of its layout, as JSON."""

    def __post_init__(self) -> None:
        # Row-major strides may be spelled out. That of an axis of length 1 means nothing.
        if self.strides and all(
            length == 1 or stride == math.prod(self.shape[axis + 1 :])
            for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        ):
            object.__setattr__(self, "strides", ())

    @property
    def is_contiguous(self) -> bool:
        """Whether `span` holds its values, in row-major order and nothing else."""
        return not self.strides and not self.tiles

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Header:
    """What one file says it holds. Shapes are in NumPy's order."""

    tensors: tuple[StoredTensor, ...]
    metadata: dict[str, object] = field(default_factory=dict)
    """`__metadata__`, or GGUF's keys. A long array stays in the file, and is here its `Span`."""
    skipped: tuple["Skipped", ...] = ()
    """What else the file holds that is, or could be taken for, a tensor."""
    warnings: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """The other files in which its tensors lie."""
    code: frozenset[str] = frozenset()
    """The functions and classes that its own loader would call, beyond those that make data."""


@dataclass(frozen=True, slots=True)
class Encoding:
    """Names the decoder of a matrix and holds its parameters."""

    kind: str
    """A plain dtype (`BF16`), a GGUF block type (`Q4_K`) or a packed scheme (`GPTQ`)."""
    options: dict[str, int | float | str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Matrix:
    """One weight: `rows` stored rows that decode to `columns` values each.

    A vector or a scalar is a single row. Its logical form is the Hugging Face one.
    """

    name: str
    """As in the files. One matrix of a stack has its index appended: `name[3]`."""
    shape: tuple[int, ...]
    """The logical shape, before flattening."""
    rows: int
    columns: int
    encoding: Encoding
    spans: tuple[Span, ...]
    """The values first, then whatever the decoder needs besides, such as scales."""
    transposed: bool = False
    """Stored rows are logical columns."""
    row_order: tuple[int, ...] = ()
    """How a converter reordered the stored rows (a vector's values); empty if it did not.

    Four numbers are the axes of a run of stored rows, whose middle two were swapped; several runs
    may follow each other. Three are the groups, Q heads a group and head width of a fused QKV
    that was sorted into all Q, all K and all V.
    `encodings.logical_order` turns it into the logical index of each.
    """

    @property
    def is_vector(self) -> bool:
        return self.rows == 1

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def stored_bytes(self) -> int:
        return sum(span.length for span in self.spans)


@dataclass(frozen=True, slots=True)
class Skipped:
    """A tensor that was left out, and why."""

    name: str
    reason: str
    unread_values: int = 0
    """How many weights went unread with it: 0 for a mask, a counter or another non-weight."""


@dataclass(frozen=True, slots=True)
class Hints:
    """What a checkpoint says of itself. It labels reports and never decides a verdict."""

    architecture: str | None = None
    heads: int | None = None
    kv_heads: int | None = None
    claimed_parents: tuple[str, ...] = ()
    claimed_relation: str | None = None
    """The card's `base_model_relation`: finetune, quantized, merge or adapter."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Tensors that are absent because they are tied, each with the tensor that stands for it."""
    step: int | None = None
    """The `global_step` of a `trainer_state.json` beside the weights."""
    unconverted: str | None = None
    """Why honest weights may differ from their original: a conversion that is not undone."""
    license: str | None = None
    """The declared licence's identifier, in lower case. Several are joined with commas."""
    linear_key_heads: int | None = None
    """Of linear attention, in a GGUF file."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter's settings, in PEFT's terms. Ranks are taken from the factors themselves."""

    base: str | None
    """`base_model_name_or_path`."""
    kind: str = "LORA"
    """`peft_type`."""
    revision: str | None = None
    alpha: float = 8
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    rslora: bool = False
    dora: bool = False
    fan_in_fan_out: bool = False
    tool: str = "PEFT"
    """Whose conventions it follows: PEFT, diffusers, kohya, MLX or llama.cpp."""
    scale: float | None = None
    """In place of alpha over the rank. A module's own `alpha` tensor comes before either."""
    components: dict[str, "Adapter"] = field(default_factory=dict)
    """The settings for the modules whose names start with each prefix."""
    obstacle: str | None = None
    """Why it cannot be applied, if its settings show that."""


@dataclass(frozen=True, slots=True)
class Shard:
    """The matrices whose values lie in one file."""

    file: str
    matrices: tuple[Matrix, ...]
    unchosen: tuple[Span, ...] = ()
    """The bytes of weights that the user left out, in the files that these matrices need."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Everything that the headers and the small files beside them tell."""

    shards: tuple[Shard, ...]
    skipped: tuple[Skipped, ...] = ()
    hints: Hints = Hints()
    warnings: tuple[str, ...] = ()
    adapter: Adapter | None = None
    """Set where the matrices are an adapter's own, still to be applied to its base."""
    files: tuple[str, ...] = ()
    """The weight files that were chosen, also those that hold no chosen matrix."""
    ignored_files: tuple[str, ...] = ()
    """Other copies and variants of the weights."""
    stored: dict[str, StoredTensor] = field(default_factory=dict, repr=False)
    """Every entry of the headers, chosen or not."""
    tokens: Span | None = None
    """Where a GGUF file keeps its vocabulary."""
    embedded_config: dict[str, object] = field(default_factory=dict, repr=False)
    """The header's keys, where a file stands alone and holds its own config and tokenizer."""
    code: frozenset[str] = frozenset()
    """What its pickles would call if they were loaded, beyond what makes tensors and plain data."""
    graph_files: tuple[str, ...] = ()
    """Those of `files` that hold a graph of operators, or its constants, around the weights."""

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for shard in self.shards for matrix in shard.matrices]
