"""The fine-tunes and the merges of the exam. No torch is needed here."""

from dataclasses import dataclass, field, replace

from benchmarks.ancestry.recipes import Base, Job

BASES = {
    "minilm": Base("minilm", "sentence-transformers/all-MiniLM-L6-v2", "masked", 2e-4),
    "smollm2": Base("smollm2", "HuggingFaceTB/SmolLM2-135M", "causal", 1.5e-3),
}
"""The second is a Llama, and so has no biases. Both have had a part in setting thresholds."""
CUTS = {"smollm2": {"num_hidden_layers": 4, "vocab_size": 8192}}
"""Only the first layers and tokens are kept, to make the exam quick."""
DTYPES = ("float32", "bfloat16")
WEIGHTS = "model.safetensors"


def jobs(base: Base) -> list[Job]:
    def job(name: str, parent: str, task: str, seed: int, rate: float = 1, **more: object) -> Job:
        return replace(Job(name, parent, task, seed, 16, rate * base.rate, seed=seed), **more)

    return [
        job("a", "root", "prose", 1),
        job("b", "root", "code", 2, 1.4, decay=0.01),
        job("c", "root", "prose", 3, 0.8, decay=0.1),
        job("a-reseeded", "root", "prose", 4, data=1),
        job("a1", "a", "code", 5, 0.6),
        job("lora", "root", "prose", 6, 8, lora_rank=8),
        job("run", "root", "code", 7, steps=18, save_every=6),
    ]


def retrained(base: Base) -> list[Job]:
    """Fine-tunes of merges, which are no merges themselves."""
    return [
        Job(f"{parent}-tuned", parent, "code", 8, 8, base.rate / 2, seed=8)
        for parent in ("linear", "ties")
    ]


@dataclass(frozen=True)
class Recipe:
    name: str
    method: str
    """As mergekit names it."""
    expected: str | None
    models: dict[str, dict] = field(default_factory=dict)
    """Each model's parameters."""
    base: str | None = "root"
    parameters: dict = field(default_factory=dict)

    @property
    def parents(self) -> set[str]:
        return {*self.models, *filter(None, [self.base])}


def _weighted(density: float | None = None, **weights: float) -> dict[str, dict]:
    more = {} if density is None else {"density": density}
    return {name: {"weight": weight} | more for name, weight in weights.items()}


GRADIENT = [
    {"filter": "attention", "value": [0, 0.5, 0.3, 0.7, 1]},
    {"filter": "self_attn", "value": [0, 0.5, 0.3, 0.7, 1]},
    {"value": 0.4},
]
RECIPES = (
    Recipe("linear", "linear", "linear", _weighted(a=0.6, b=0.4), None),
    Recipe("arithmetic", "task_arithmetic", "task-arithmetic", _weighted(a=0.8, c=0.7)),
    Recipe("arithmetic-3", "task_arithmetic", "task-arithmetic", _weighted(a=0.3, b=0.2, c=0.2)),
    Recipe("slerp", "slerp", "slerp", {"b": {}}, "c", {"t": 0.5}),
    Recipe("slerp-graded", "slerp", "slerp", {"b": {}}, "a", {"t": GRADIENT}),
    Recipe("ties", "ties", "ties", _weighted(0.5, a=0.5, b=0.5)),
    Recipe("ties-3", "ties", "ties", _weighted(0.2, a=1, b=0.6, c=1)),
    Recipe("ties-lora", "ties", "ties", _weighted(0.7, c=0.6, lora=0.4)),
    Recipe("dare-ties", "dare_ties", "dare", _weighted(0.53, a=0.4, b=0.3, c=0.3)),
    Recipe("dare-light", "dare_ties", "dare", _weighted(0.8, b=0.6, lora=0.6)),
    Recipe("dare-linear", "dare_linear", "dare", _weighted(0.3, a=0.5, c=0.5)),
)
