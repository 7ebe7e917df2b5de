"""The families of the exam: what each member is trained from, and how. No torch is needed here."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Base:
    name: str
    hub_id: str
    objective: str
    """`masked`, `causal` or `seq2seq`."""
    rate: float
    """A learning rate that moves the weights by a few percent in so few steps."""
    dtype: str = "float32"


HALVES = {
    "calibration": (
        Base("minilm", "sentence-transformers/all-MiniLM-L6-v2", "masked", 2e-4),
        Base("distilgpt2", "distilbert/distilgpt2", "causal", 4e-4),
        Base("smollm2", "HuggingFaceTB/SmolLM2-135M", "causal", 6e-4, "bfloat16"),
        Base("e5", "intfloat/e5-small-v2", "masked", 2e-4),
        Base("t5", "google-t5/t5-small", "seq2seq", 2e-3),
        Base("instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "causal", 6e-4, "bfloat16"),
    ),
    "held-out": (
        Base("distilbert", "distilbert/distilbert-base-cased", "masked", 2e-4),
        Base("flan-t5", "google/flan-t5-small", "seq2seq", 2e-3),
        Base("gpt2", "openai-community/gpt2", "causal", 4e-4, "bfloat16"),
        Base("roberta", "FacebookAI/roberta-base", "masked", 2e-4),
    ),
}
"""Thresholds are set on the first half alone. The second starts from other pretrained models."""

PUBLIC = {
    "calibration": (
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (
            "distilbert/distilbert-base-uncased",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ),
        ("google-bert/bert-base-cased", "dslim/bert-base-NER"),
    ),
    "held-out": (
        ("HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        ("distilbert/distilbert-base-cased", "distilbert/distilbert-base-cased-distilled-squad"),
    ),
}
"""Parents and their fine-tunes, by their publishers' own cards."""


@dataclass(frozen=True)
class Job:
    name: str
    parent: str
    task: str
    """`prose`, `code` or `classify` to train; `2:4` or `magnitude` to prune."""
    data: int = 0
    steps: int = 0
    rate: float = 0
    decay: float = 0
    optimizer: str = "adamw_torch_fused"
    seed: int = 0
    dtype: str = "float32"
    save_every: int = 0
    lora_rank: int = 0

    @property
    def models(self) -> list[str]:
        """The folders that it leaves, oldest first."""
        if not self.save_every:
            return [self.name]
        steps = range(self.save_every, self.steps + 1, self.save_every)
        return [f"{self.name}/checkpoint-{step}" for step in steps]


def jobs(base: Base) -> list[Job]:
    """The same shape for every base. Rates, lengths, decay and data are drawn from its name."""
    draw = random.Random(base.name)

    def job(name: str, parent: str, task: str, **fixed: object) -> Job:
        drawn = Job(
            name,
            parent,
            task,
            data=draw.randrange(1000),
            steps=draw.randint(16, 28),
            rate=base.rate * 2 ** draw.uniform(-1, 0.7),
            decay=draw.choice([0, 0.01, 0.01, 0.1]),
            seed=draw.randrange(1000),
            dtype=base.dtype,
        )
        return replace(drawn, **fixed)

    a = job("a", "root", "prose", decay=0)
    return [
        a,
        replace(a, name="a-reseeded", seed=a.seed + 1),
        replace(a, name="a-faster", seed=a.seed + 2, rate=1.6 * a.rate, decay=0.01),
        replace(a, name="a-swept", rate=2 * a.rate),  # The same seed, as in a search over rates.
        job("b", "root", "classify", decay=0.1),
        job("c", "root", "code", optimizer="adafactor", dtype="bfloat16"),
        job("a1", "a", "code"),
        job("a2", "a", "prose"),
        job("a1x", "a1", "classify"),
        job("b1", "b", "prose", dtype="float32"),
        job("lora", "root", "prose", lora_rank=8, rate=8 * base.rate),
        job("run", "root", "code", steps=40, save_every=10, decay=0.01),
        # Trainer's own defaults, which move the weights very little.
        job("light-run", "root", "prose", steps=32, save_every=8, rate=5e-5, decay=0),
        Job("a-sparse", "a", "2:4", dtype=base.dtype),
        Job("root-pruned", "root", "magnitude", dtype=base.dtype),
    ]


def parents(base: Base) -> dict[str, str]:
    """The true parent of every member but the root."""
    return {
        child: parent
        for job in jobs(base)
        for parent, child in zip([job.parent, *job.models], job.models, strict=False)
    }
