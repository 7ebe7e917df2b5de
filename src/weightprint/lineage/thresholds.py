"""Every value that steers a decision in `lineage`, with where it comes from.

Limits on time and memory stand beside the code that they bound. How far a storage type rounds is
that type's own knowledge: see `formats.encodings`.
"""

# Whether two matrices match

MATCH_Z = 7.0
"""The least z-score of a match. A normal variable exceeds it about once in 10¹² tries."""
MIN_LINES = 8
"""A matrix with fewer rows or columns cannot reach `MATCH_Z`."""
CLOSE_SIMHASH = 40
"""Of 256 bits, how many may differ: a cosine of about 0.88, and 11 deviations from chance."""
PROBE_Z = 4.0
"""The z-score at which a matrix's first lines nominate a partner. All its lines then decide."""
RIVAL_SHARE = 0.5
"""A second match of one tensor is a copy if its cosine is this share of the first's.
Neighbouring layers of one model correlate too, but far more weakly."""
STRAY_SHARE = 0.3
"""A match with less than this share of the median cosine is such a neighbouring layer."""
ALIKE = 0.7
"""The least cosine at which two leftover vectors are paired."""

# Tables that any model can compute, and that therefore show no kinship

SMOOTH = 0.5
"""Neighbouring lines correlate near 1 in masks and position tables, near 0 in learned matrices."""
SPIKE_SHARE, SPIKE_KURTOSIS = 0.25, 10
"""A row with one spike has a kurtosis equal to its length. This share of that, and at least this
kurtosis, makes a matrix a candidate for a one-hot table."""
EMPTY_BIN = 0.05
"""It is one if its median bin holds less than this of a row's norm. A dense row gives 0.17."""
FLAT_KURTOSIS = 1.7
"""Sine tables have 1.5 and Hadamard matrices 1; a uniform initialisation already has 1.8."""
EVEN = 0.97
"""The rows of such a table have one norm: the lower quartile is this share of the upper."""

# Lines that were permuted or negated

LIKE_GRAM = 0.35
"""The cosine between two Gram matrices that nominates a partner: four deviations above chance.
A third of a matrix's lines, picked out, still gives 0.58."""
FALSE_HITS = 0.01
"""The share of a stranger's lines that may find a near twin by chance."""
IN_PLACE = 0.7
"""The cosine at which two lines correspond. Unrelated sketches reach it once in 400 times."""
SETTLED = 0.97
"""Matrices and lines with a higher cosine are not searched further."""
MOVED_SHARE, MOVED_LINES = 0.05, 5
"""Fewer moved or negated lines than these are edits, and are reported as changed rows."""

# Matrices that only their norms can match

PROFILE_LINES = 32
"""A shorter run of norms can agree by chance."""
PROFILE_MARGIN = 0.3
"""How far the correlation must stand above that at any other offset. Queries and keys repeat
a pattern in every head, in strangers too, and that correlates at every offset of a head."""
SAME_GRAM = 0.45
"""The cosine between Gram matrices that confirms such a match: five deviations above chance."""
SAME_ORDER = 0.6
"""Norms in the same order correlate above 0.9 after a fine-tune, and near 0 when rotated."""
SAME_NORMS, OTHER_NORMS = 0.02, 0.15
"""A fine-tune moves the sorted norms by less than the first; factors of 0.5 to 2 by over 0.3."""
SHUFFLE_GAIN = 10
"""Norms were permuted if sorting brings them this many times closer."""

# Models of two widths. Set on the Llama family of `benchmarks.reshaped`.

SHARED_TOKENS = 0.9
"""Token tables are compared by column if one has this share of the other's rows."""
COMMON_PATTERNS, MATRICES_PER_PATTERN = 8, 8
"""Principal components of the norms that are set aside: this many, or one for so many matrices."""
NARROWED_Z, NARROWED_NORMS = 5.0, 0.3
"""The least z-score and the least correlation of what is left. A line that keeps a quarter of its
values gives 0.5, and chance reaches that z-score once in three million pairs of matrices."""
LIKE_KEPT, LIKE_KEPT_IN_PLACE = (4, 4), (1.25, 2)
"""Lines that were cut have the median norm and the scatter of norms of those that were kept, within
these factors. The second pair holds where padding could have left the kept lines as they stand."""
PADDED_IN_PLACE = 0.3
"""That is where this share kept their places: padding a fused QKV leaves a third."""
DRAWN_SCATTER = 2
"""Norms that scatter less than this many times as far as chance has them may be freshly drawn."""
OWN_LINE_GAP = 10
"""A line has no counterpart if its 1 − cosine is this many times that of the median line."""
EXTRAS_SHARE = 0.5
"""The share of narrowed matrices, by size, that must agree on what their extra lines are."""
DIMENSION_FREEDOM = 40
"""The SimHash of one column has 14 degrees of freedom, and comes close by chance as often as 50
independent bits do. Trained tables favour some directions, and so count for fewer."""

# The verdict

SEVERAL = 3
"""How many distinct matrices prove kinship or a rotation. A table or two can agree by design."""
LONE_Z = 12.0
"""One or two matches cast doubt on `unrelated` only when far beyond what strangers reach."""
LONE_PROFILE = 0.95
"""The same for norms. The token norms of strangers trained on the same data correlate by 0.8."""
PROFILE_SHARE, PROFILE_QUORUM = 0.25, (4, 12)
"""Norms must agree in this share of the matrices, within these bounds. Token and position tables
have like norms in strangers, and a model has up to three of those."""
UNREAD_LIMIT = 0.5
"""With more of a model unread than read, finding nothing shows nothing."""
CORNER_COSINE = 0.16
"""A reference is matched in full if two sampled corners have this cosine: five standard errors of
chance for 32 × 32 values, and well under what their sketches need to reach `MATCH_Z`."""
FULL_MATCH_SHARE = 0.75
"""Of the most matrices that any reference matches. Formats sample a few others (a GGUF file has no
Q or K to give), while a model that shares two of a pipeline's three networks stays under it."""
PASS_SCORE = 20.0
"""The score that passes the catalogue's screen. About one stranger in 100,000 reaches it."""
INVARIANT_FREEDOM = 0.6
"""The share of an invariant's bits that vary freely: a Gram matrix repeats its main direction."""

# The kind

TYPICAL_TOLERANCE, TYPICAL_OF = 1.1, 4
"""How far the median of at least this many matrices may exceed an exactly known rounding error.
Honest Q4_0 to Q8_0 files give 0.86 to 1.03, with an importance matrix too."""
LINE_TOLERANCE = 3.0
"""Sixteen bins overstate one line's error threefold less than once in 10²⁰ times."""
NOISE_DEVIATIONS = 4
"""Standard errors of the sketches' estimate that are allowed on top of a type's tolerance."""
ROUNDING_SHARE = 0.25
"""Rounding shows its whole expected squared error. Under this share of it, none took place."""
RESOLUTION = 1e-4
"""Sketches are stored as int16, so equal lines can differ by this share of their norm."""
SCALED, SCALED_LINES = 0.03, 0.1
"""A matrix may be rescaled if the norms of this share of its lines moved by over 3%."""
SCALE_SHARE = 0.35
"""Undoing a rescaling leaves at most this share of ‖B−A‖²; training leaves over half."""
LINED_UP = 0.25
"""Under a disguise, a vector kept its order if ‖b−a‖² is under this share of its variance."""
VOCABULARY_ASPECT = 0.25
"""A token table has at least this many rows for each column. A classifier's head has fewer."""
FAINT_ROW = 0.05
"""A row's drift is taken against at least this share of the typical norm, so that a nearly
empty row does not outrank every real change."""
SCAFFOLD_SHARE = 0.3
"""The share of shifted rows that the Base17 indexer's reasoning diff calls a change."""

# Calibrated quantization. Errors are in units of plain rounding. Set on SmolLM2-135M-Instruct, with
# `benchmarks.calibrated`.

SPREAD_ROWS, ORDINARY_ROWS = 32, 0.9
"""The covariance of 16 bins takes this many rows. This share of them, the nearest, estimates it."""
COMPENSATED_BULK = (1.1, 2.0)
"""The median matrix's error in its median direction. Plain rounding gives 1.01, and GPTQ 1.2 to
1.6."""
COMPENSATED_EXCESS = 1.25
"""The median matrix's whole error over that. GPTQ gives 1.04, and a merged LoRA adds to it."""
COMPENSATED_TOLERANCE = 1.5
"""The whole error of any one matrix, over the square of that typical error: less damping widens the
worst matrix faster than the median one. Dampings of 0.1% to 10% give 1.0 to 1.3."""
DOMINANT = 2.0
"""A direction dominates a matrix's error with this many times the variance that chance allows."""
RUNAWAY_ROWS, RUNAWAY_ERROR, RUNAWAY_GAIN = 3, 40, 0.25
"""In such a matrix, this many rows may have up to this error, if their squared norms grew by this
share of their squared distances. Rows with a super weight reach 15, and grow by all of it. At four
bits the grid's own ends stop them at about 7.5·√12 = 26."""
SMOOTHED_SHARE = 0.8
"""Scales were applied if undoing them leaves under this share of ‖B−A‖². Fitted to rounding or to
training, they leave nearly all."""
SMOOTHED_LOSS = 1.0
"""With the scales undone, rounding must be smaller than the matrix. Four-bit AWQ reaches a half."""
SMOOTHING_ROUNDING = 2**-8
"""A scaled gain and a scaled weight are each rounded to BF16 before the weight is quantized."""

# Changes that go one way

SILENT = 0.25
"""A layer with a matrix this much smaller than any of its kind passes its input on unchanged."""
FAMILY_LIKENESS = 0.2
"""Layers trained together favour the same hidden dimensions: their norms correlate this much."""
FOREIGN = 0.25
"""The share of that correlation below which a layer was not trained with the others."""
FRESH_SCATTER = 0.1
"""Rows that scatter by less than this share of the usual variance started from one value."""
MEAN_ROW_Z = 3
"""Trained embeddings have a mean row that stands this many standard errors from zero."""
KEPT_MATRICES = 0.75
"""The share of changed matrices that must show a removal. Pruning and projection show in all."""
REMOVED_RANGE = (1 / 3, 3)
"""A removal takes ‖B−A‖² off the squared norm. Sixteen bins misjudge a rank-1 change this much."""
PRUNED_QUARTIC = 2.5
"""Zeroing small weights lowers Σw⁴ by at most this times σ²·ΔΣw²: by 0.1 at 30% sparsity, and by
1 at 2:4. A change that is independent of the weights gives 6."""
EXPECTED_RISES = 20
"""If chance should have raised the norms of this many lines and none rose, it was no training."""

# Direction from training. Set on the calibration half of `benchmarks.ancestry`.

FORK_MATRICES = 4
"""The spread of fewer changed matrices gives no standard error."""
PARALLEL_SHARE = 0.5
"""Of a change, what lies along the lines: 1 if they were scaled, and about 1/length in training."""
SCALED_WHOLE = 0.9
"""A matrix was scaled, and hardly trained, if one factor explains this share of ‖B−A‖²."""
PENALTY_GROWTH, PENALTY_DRIFT = 2, 0.01
"""Training adds about ‖B−A‖² to the squared norm. Only the short last steps of a run, of a tenth
of this drift or less, add over the first times that."""
FAR_DRIFT = 0.2
"""Beyond it, long training has reshaped the norms: distilled students give 0.35 to 0.45."""
SHARED_START = 0.5
"""Two runs from one random initialisation can keep this cosine."""
QUANTIZED_SHARE = 0.1
"""The share of the squared distance that quantization may cause. Its noise looks like training."""
LEAST_POSITION, PARENT_POSITION = -0.3, 0.25
"""The range of an ancestor's fork position. Fine-tunes give −0.3 to 0.2."""
NEAR_PARENT = 0.1
"""In a family whose paths part at the ancestor, one standard error more is allowed, up to this."""
SIDE_Z = 2.8
"""Standard errors between a position and 1/2, the position of siblings that moved as far."""
UNEVEN_Z = 2.33
"""The same from 1/3, where one sibling has half the other's squared drift: a one-sided 1% test."""
REVERSAL_Z = 3.6
"""Standard errors between a position and 1, to rule out the opposite direction."""
OUTLIER_Z = 3
"""A fork's error is taken to be wide enough that it lies no more errors behind an ancestor."""
SIBLING_POSITION, SIBLING_Z = 0.2, 2
"""Two models are siblings if the fork lies this many standard errors beyond that from each."""
LEAST_ERROR, DRIFT_ERROR = 0.03, 3e-4
"""Training also scales rows on purpose, alike in all matrices. That adds an error of the first,
and of the second over the drift."""
MATRIX_ERROR, MATRIX_DRIFT_ERROR = 0.1, 2e-3
"""Training scales whole matrices on purpose too. A position that is fitted across matrices may be
off by the first over the coefficient of variation of their squared drifts, plus the second over
the drift of those that moved most."""
ROUNDED_DECAY = 0.1
"""16-bit floats round weight decay away in rows that barely moved. That biases a matrix's position
by about this times (decay / d)·√(rounding / d), over the coefficient of variation of d."""
DECAY_GROWTH = 1.0
"""A significant loss of squared norm, beyond what the position explains, shows weight decay if it
is this many times ‖B−A‖²."""

# The tree. Angles are measured after whitening: see `tree.geometry`.

REPLACED = 0.7
"""Two matrices were drawn apart if ‖B−A‖² is this share of ‖A‖² + ‖B‖²: a cosine under 0.3."""
LEAST_MISSING, MISSING_SHARE = 0.1, 0.25
"""How much of its parent's last change a child may lack, after a short step and after a long one.
Children lack under 0.03 of it, and siblings trained on the same data over 0.6."""
RUN_SHARE = 0.08
"""The next checkpoint of a run extends the last step by 0.15 to 0.3 of it."""
RERUN_SCATTER = 0.04
"""The same run at twice the learning rate is a sibling, though it can hold all of the first one's
change. Its cosines scatter by 0.055 or more between matrices, and a child's by under 0.025."""
RERUN_SHARE, EVEN_SCATTER, RERUN_COSINE = 0.5, 0.03, -0.7
"""A step that extends the last by more than this share is such a rerun, unless its cosines are
even and it turns aside, as during a warm-up."""
SLOWING_STEPS, SLOWING_Z = 3, 2.0
"""Where this many steps of a run each are shorter than the last, these standard errors will do."""
LEAST_PULL = 0.25
"""How far a child follows a faint run's gradient, as a share of that run: 0.5 or more on like data.
What ordinary training undoes of its parent's looks the same, and comes to under 0.1."""
MID_RUN = -0.25
"""A fork further behind a model shows that it was already on its way: it is a checkpoint."""
COSINE_ERROR = 0.03
"""The cosine that changes on unrelated data reach, taken as the standard error of an angle."""
LONGEST_REACH = 12
"""Beside a change this many times longer, that cosine alone accounts for a third of a short one."""
ORTHOGONAL = 0.06
"""Two branches with a smaller cosine part at the model itself."""
STAND_IN = 0.02
"""The share of a direct edge's squared length that an unseen parent could account for. So a
relative that moved under a seventh as far as the child can still pass for its parent."""
OPPOSED = -0.12
"""Two branches with a lower cosine lie on a line through the model: one is not its child."""
STRAIGHT = -0.6
"""With a lower cosine, the model is an average of the two, trained a little or not at all."""
SHARED_TRUNK = 0.3
"""Siblings trained on the same data reach a cosine of 0.2. More suggests a missing parent."""
BORROWED_PART, BORROWED_Z = 0.4, 3
"""The same for one layer or projection, where such siblings reached 0.2 as well, and the standard
errors by which a cosine must pass either limit."""
THINNED_HELD, THINNED_STRUCTURE = 0.2, 0.75
"""A model with under the second share of a relative's structure may hold the first share of its
change. Siblings have 0.85 or more, and merges hold up to 0.07 of a sibling that took no part."""
REVERTED_SHARE, REVERTED_OF = 0.1, 50
"""A child has its grandparent's exact value in under this share of at least this many places where
its parent is three rounding steps from it. DARE and TIES drop changes, and so have far more."""
CLEARLY_NEARER = 2
"""A narrowed model hangs below a fine-tune, and not below that one's ancestor, only if its
1 − cosine is this many times smaller: it then holds more of the fine-tune's change than it adds."""
NEARLY_NEAREST = 1.03
"""A claimed parent may be this many times further off than the nearest relative: drift's error."""

# Merges

UNEXPLAINED = 0.05
"""A fit explains a model if it leaves under this share of the squared distance to the nearest
parent. A parent amid eight children, the likeliest impostor, leaves an eighth."""
MERGE_ROUNDING = 0.25
"""In the tree, a merge must fit to within rounding, and that rounding must be under this share of
the squared distance to its nearest parent. A checkpoint only lies near such a fit."""
LONGEST_TASK_VECTOR = 3
"""The largest sum of weights that task arithmetic is searched for."""
SPLICED_SHARE = 0.9
"""Parents of a splice differ in this share of matrices: all but an untrained head or table."""
LEAST_WEIGHT = 0.02
"""A model with a smaller weight is no parent. BF16's rounding moves a weight about this much."""
WORTH_FITTING = 0.75
"""The share of that distance left at which a closer fit is tried. A splice of two leaves half."""

# The method of a merge. Set on the families of `benchmarks.merges`, and the tests' models.

METHOD_Z = 2.0
"""Standard errors by which a median over matrices must pass any limit below."""
ARC, ARC_Z = 6e-4, 4
"""mergekit's SLERP is linear where 1 − cos θ is under 0.0005. A tensor tells the two apart if it is
a little beyond that, and they differ by this many standard errors."""
AT_THE_BASE = 0.15
"""A parent is the base if the others' paths part there at a smaller cosine. A sibling gives 0.5."""
WHITE = 0.12
"""The share of the parents' structure under which a residual holds no training. TIES leaves under
0.08 of it, and training over 0.5."""
LEAST_SPARSE = 0.06
"""The least weight of a parent in TIES or DARE. A sibling on the same data reaches 0.03."""
LEAST_HELD = 0.1
"""The least share of each parent's whitened change that DARE must hold; TIES must hold twice that.
With a parent missing, a model trained like it reaches 0.08 in DARE, and 0.18 in TIES."""
HOLDS_RESIDUAL, TRAINED_STEP = 0.4, 0.5
"""A model that lacks less than the first share of a merge's residual has it from that merge. It was
trained from it if their difference has the second share of the parents' structure."""
PARENT_PRICE = 0.004
"""The share of the squared residual that one more parent must explain."""
LEAST_GROWTH = 0.3
"""What DARE drops grows with the parents' changes, with a slope over 0.65. Other noise, such as an
undone quantization, has a slope near 0."""
LEADING, LEADING_CHANGES = 2, 200
"""A change to a vector leads if it is this many times the others' sum. This many are needed."""
TIES_LOSS, DARE_LOSS = 0.005, 0.025
"""TIES loses under 0.001 of the leading changes, and DARE at least half of 1 − density."""
TIES_STRUCTURE, TELLING_STRUCTURE = 0.006, 0.05
"""TIES leaves 0.015 or more of the structure, and DARE under 0.003. Where the parents have less
structure than the second value, as after long training, TIES may leave none either."""
TIES_RESIDUAL, TIES_GAIN = 0.7, 0.15
"""TIES leaves a larger residual only at a density under 0.3. It then holds more of the rows that
changed most, with a slope of 0.4 or more. DARE gives under 0.07."""
