"""The bases, and the right answer for each thing that is done to them. No torch is needed here."""

from benchmarks.ancestry.recipes import Base

HALVES = {
    "calibration": (
        Base("minilm", "sentence-transformers/all-MiniLM-L6-v2", "masked", 2e-4),
        Base("distilgpt2", "distilbert/distilgpt2", "causal", 4e-4),
    ),
    "held-out": (Base("smollm2", "HuggingFaceTB/SmolLM2-135M", "causal", 6e-4),),
}
DTYPES = ("float32", "bfloat16")

CASES = {
    "tune": "trained",
    "light-tune": "trained",
    "lora-1": "low-rank (rank 1)",
    "lora-8": "low-rank (rank 8)",
    "lora-64": "low-rank (rank 64)",
    "fact-edit": "low-rank (rank 1)",
    "one-direction": "direction-removed (rank 1)",
    "three-directions": "direction-removed (rank 3)",
    "norm-preserving": "direction-removed (rank 1)",
    "tokens": "rows-edited",
    "2:4": "pruned (2:4)",
    "magnitude": "pruned (unstructured)",
    "Q4_0": "quantized (Q4_0)",
    "noise": "unknown",
}
ONE_WAY = ("one-direction", "three-directions", "norm-preserving", "2:4", "magnitude")
"""Those whose direction the operation shows."""
