"""The values that name an operation. `benchmarks.operations` sets them on its first half."""

NOISE_EDGE = 1.25
"""A singular value counts above this many times the most that rounding gives. Rounding errors
have heavier tails than the Marchenko–Pastur law assumes."""
LOW_RANK = 2 / 3
"""Of the singular values, the most that may stand above rounding in a low-rank change."""
FADING_RANK = 1 / 3
"""The same where they fade into the rounding, so that there are probably more."""
CLEAR_GAP = 3.0
"""The last that stands above rounding is this many times the next: they do not fade into it."""
WIDE_GAP = 50.0
"""The same, for a rank to count as exact. Light training in BF16 has shown gaps of 15."""
STRUCTURE = 1.15
"""Gradients are dominated by a few directions: the first singular value of a trained change is at
least this many times the most that independent noise of the same size gives. Fine-tunes of
pretrained models show 1.6 to 17, and those of a model 96 wide 1.2."""
LEAST_SHARE = 0.5
"""A rank that fades into rounding names nothing unless it holds this share of the change."""
SCALED_SHARE, SCALED_WIDTH = 0.15, 64
"""Lines were scaled if that explains this share of the change outside its leading directions.
Chance gives 1.5 over the width. Fine-tunes of MiniLM show up to 0.013, DoRA and IA³ 0.2 to 1."""
UNEVEN_NOISE = 2.0
"""A quantizer that may be calibrated is allowed this many times the error of plain rounding."""

FEW_DIRECTIONS = 8
"""Half of the sums in a fingerprint's sketch, which could not tell more apart."""
PARALLEL = 0.97
"""The cosine between what a direction lost and what it held. In 16 dimensions chance gives that
less than once in a billion times."""
LEAST_REMOVED = 0.02
"""Of what the direction held. Some tools weaken the removal towards the first and last layers."""
MOSTLY = 0.8
"""An operation accounts for a change if it accounts for this share of its squared norm."""
LEFT_OVER = 0.25
"""Of what a direction held, or of what any line holds: with less left, it was emptied."""

FEW_LINES = 0.1
"""Of a matrix's rows, the most that an edit of rows changes."""
FEW_TOKENS = 16
"""Training moves more rows of a token table than this, if it moves any."""
LEAST_PRUNED = 0.01
"""Of the values, the least that must have become zero."""
ROUNDED_ZEROS = 3
"""The share of values that round to zero, over the rounding's relative error: 1.4 for normal
weights, and 2.4 for Laplace's."""
ZEROS_MOVED = 2
"""Values that were pruned moved more than this many times as far as the others, in mean square."""
FULL_GROUPS = 0.75
"""An N:M pattern keeps at least this share of the N in M that it may. The rest were zero before."""
FEWER_LEVELS = 0.6
"""Values on a grid: the share that are distinct is at most this many times the other side's."""
MOST_DECAY = 0.9
"""The least factor that weight decay alone is taken to leave."""
