"""What a checkpoint says of itself, in its config, its card and its GGUF keys."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightprint.errors import FormatError
from weightprint.formats.model import Adapter, Hints
from weightprint.formats.roles import role_of
from weightprint.sources.spec import public_form

HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv")
TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
RELATIONS = ("finetune", "quantized", "merge", "adapter")
MAX_PARENTS = 256  # the widest public merges name a few dozen

_NUMBERED = re.compile(r"\.\d+\.")
_HUB_URL = re.compile(r"^https?://(?:www\.)?(?:huggingface\.co|hf\.co)/")
_PREDICTS_TOKENS = re.compile(r"CausalLM|LMHead|ConditionalGeneration|MaskedLM")


def from_config(config: Mapping[str, Any]) -> Hints:
    text = _text_config(config)
    heads = _count(text.get(key) for key in HEAD_KEYS)
    kv_heads = _count(text.get(key) for key in KV_HEAD_KEYS)
    if text.get("multi_query") is True and not text.get("new_decoder_architecture"):
        kv_heads = 1
    kinds = (config.get(key) for key in ("model_type", "_class_name", "architecture"))
    return Hints(next(_texts(kinds), None), heads, kv_heads or heads)


def from_gguf(metadata: Mapping[str, object]) -> Hints:
    architecture = next(_texts([metadata.get("general.architecture")]), None)
    heads = _count([metadata.get(f"{architecture}.attention.head_count")])
    kv_heads = _count([metadata.get(f"{architecture}.attention.head_count_kv")])
    parents = (_gguf_parent(metadata, f"general.base_model.{n}.") for n in range(MAX_PARENTS))
    declared = _license(metadata.get("general.license"), metadata.get("general.license.name"))
    key_heads = _count([metadata.get(f"{architecture}.ssm.group_count")])
    hints = Hints(architecture, heads, kv_heads or heads, _model_ids(parents))
    return replace(hints, license=declared, linear_key_heads=key_heads)


def with_card(hints: Hints, card: Mapping[str, Any]) -> Hints:
    """A card speaks of these very files, so it overrules what a converter copied into them."""
    declared = _license(card.get("license"), card.get("license_name"))
    hints, parents = replace(hints, license=declared or hints.license), card.get("base_model")
    if not (claimed := _model_ids(parents if isinstance(parents, list) else [parents])):
        return hints
    relation = next(_texts([card.get("base_model_relation")]), "").lower()
    return replace(
        hints, claimed_parents=claimed, claimed_relation=relation if relation in RELATIONS else None
    )


def with_trainer_state(hints: Hints, state: Mapping[str, Any]) -> Hints:
    return replace(hints, step=_count([state.get("global_step")]))


def with_adapter(hints: Hints, adapter: Adapter) -> Hints:
    parents = _model_ids([adapter.base]) or hints.claimed_parents
    return replace(hints, claimed_parents=parents, claimed_relation="adapter")


def headless_embedding(names: Iterable[str]) -> str | None:
    """The token table of a model that stores no output head."""
    roles = {name: role_of(name) for name in names if not _NUMBERED.search(name)}
    if any(role.part == "output" and not role.is_bias for role in roles.values()):
        return None
    embeddings = sorted(name for name, role in roles.items() if role.projection == "embedding")
    return min(embeddings, key=lambda name: roles[name].stack not in ("", "decoder"), default=None)


def tied_head(names: Iterable[str], config: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """The head that `transformers` would tie to the embedding, and any warning."""
    embedding, classes = headless_embedding(names), config.get("architectures")
    if not embedding or (classes and not _PREDICTS_TOKENS.search(str(classes))):
        return {}, []
    if _text_config(config).get("tie_word_embeddings") is False:
        return {}, [
            "config.json says that the head is not tied to the embedding, but there is no "
            "lm_head.weight: the checkpoint may be incomplete."
        ]
    return {"lm_head.weight": embedding}, []


def parse_adapter(location: str, config: Mapping[str, Any]) -> Adapter:
    """Absent keys take PEFT's own defaults."""
    try:
        return Adapter(
            base=next(_texts([config.get("base_model_name_or_path")]), None),
            kind=str(config.get("peft_type") or "LORA"),
            revision=next(_texts([config.get("revision")]), None),
            alpha=float(config.get("lora_alpha", Adapter(None).alpha)),
            alpha_pattern={k: float(v) for k, v in (config.get("alpha_pattern") or {}).items()},
            rslora=bool(config.get("use_rslora")),
            dora=bool(config.get("use_dora")),
            fan_in_fan_out=bool(config.get("fan_in_fan_out")),
        )
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{location}: an alpha is not a number ({error}).") from None


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal config nests its language model's."""
    nested = (config[key] for key in TEXT_CONFIG_KEYS if isinstance(config.get(key), dict))
    return {**config, **next(nested, {})}


def _count(values: Iterable[object]) -> int | None:
    """The first positive integer. Of a list with one for each layer, the largest."""
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        if counts := [item for item in items if type(item) is int and item > 0]:
            return max(counts)
    return None


def _texts(values: Iterable[object]) -> Iterator[str]:
    texts = (value.strip() for value in values if isinstance(value, str))
    return (text.encode(errors="replace").decode() for text in texts if text)


def _model_ids(values: Iterable[object]) -> tuple[str, ...]:
    ids = (_HUB_URL.sub("", public_form(text)).rstrip("/") for text in _texts(values))
    return tuple(dict.fromkeys(i for i in ids if i not in ("", "null", "~", "None")))[:MAX_PARENTS]


def _license(identifiers: object, name: object) -> str | None:
    """A licence that the Hub does not list is declared as `other`, and has a name of its own."""

    def listed(value: object) -> list[str]:
        texts = _texts(value if isinstance(value, list | tuple) else [value])
        # llama.cpp's converter joins a card's list with commas.
        parts = (part for text in texts for part in public_form(text).lower().split(","))
        return [part for part in _texts(parts) if part not in ("null", "~", "none")]

    found: list[str] = []
    for each in listed(identifiers) or listed(name):
        found += (each == "other" and listed(name)) or [each]
    return ", ".join(sorted(set(found))) or None


def _gguf_parent(metadata: Mapping[str, object], prefix: str) -> object:
    """Only the URL keeps a Hub id as it was: the converter puts the name in title case."""
    url, name = metadata.get(f"{prefix}repo_url"), metadata.get(f"{prefix}name")
    if url or not isinstance(name, str):
        return url
    owner = _texts([metadata.get(f"{prefix}organization")])
    return "/".join([*owner, name]).replace(" ", "-")
