"""What a tensor's name says of its place in a model. Roles label and filter; they never decide."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from weightprint.formats.roles import names

# Enough for two of the largest mixtures of experts.
CACHED_NAMES = 1 << 18

_STACK_INDEX = re.compile(r"\[(\d{1,9})\]$")
_NUMBER = re.compile(r"[0-9]{1,9}")
_NORM = re.compile(r"norm|(^|[._])(ln|bn)([\d._]|$)", re.IGNORECASE)

Layer = tuple[str, int]
"""A stack and a number in it."""


@dataclass(frozen=True, slots=True)
class Role:
    """The same for one weight under its Hugging Face name and its GGUF name."""

    stack: str
    """Which run of layers: empty in a model with one, else `encoder`, `unet.up_blocks`..."""
    layer: int | None
    projection: str
    """q, k, v, o, qkv, gate, up, down, gate_up, router, embedding, position, head, norm, other."""
    expert: int | None = None
    is_bias: bool = False
    is_cross: bool = False
    """Part of cross-attention."""
    part: str = ""
    """Tells the weights of one layer apart. GGUF's word where it has one: `attn_q`, `ffn_norm`."""


@lru_cache(maxsize=CACHED_NAMES)
def role_of(name: str) -> Role:
    """The role that a name has by itself. `roles_of` is surer of a few norms."""
    stored_name, index = split_stack_index(name)
    words, is_bias = _without_ending(stored_name.split("."))
    at = next((i for i, word in enumerate(words) if _NUMBER.fullmatch(word)), None)
    if at is None:
        return _outside_layers(words, index, is_bias)
    return _in_layer(_stack(words[:at]), int(words[at]), words[at + 1 :], index, is_bias)


def layer_of(name: str) -> Layer | None:
    role = role_of(name)
    return None if role.layer is None else (role.stack, role.layer)


def roles_of(model_names: Iterable[str]) -> dict[str, Role]:
    """The role of each of one model's names.

    `post_attention_layernorm` comes before the MLP in Llama but closes the attention in Gemma 2,
    and GGUF's `post_attention_norm` is as ambiguous. Only the model's other norms tell which.
    """
    roles = {name: role_of(name) for name in model_names}
    parts = {role.part for role in roles.values()}
    renamed = {}
    if "post_attention_norm" not in parts and parts & {"pre_ffw_norm", "post_ffw_norm"}:
        renamed = {"ffn_norm": "post_attention_norm", "pre_ffw_norm": "ffn_norm"}
    elif not parts & {"ffn_norm", "post_ffw_norm"}:
        renamed = {"post_attention_norm": "ffn_norm"}
    return {
        name: replace(role, part=renamed[role.part]) if role.part in renamed else role
        for name, role in roles.items()
    }


def split_stack_index(name: str) -> tuple[str, int | None]:
    """`experts.weight[3]` as the stored tensor's name and 3."""
    found = _STACK_INDEX.search(name)
    return (name[: found.start()], int(found[1])) if found else (name, None)


def gguf_name(role: Role) -> str:
    """The name that llama.cpp gives, or would give, to the tensor that holds this role."""
    stack = next((short for short, full in names.STACKS.items() if full == role.stack), role.stack)
    block = "" if role.layer is None else f"blk.{role.layer}"
    part = "attn_o" if role.stack and role.part == "attn_output" else role.part
    part = "ffn_up" if part == "ffn_gate_up" else part
    ending = "bias" if role.is_bias else "" if part in names.BARE_PARTS else "weight"
    words = [stack, block, "cross_" * role.is_cross + part, ending]
    return ".".join(filter(None, words))


def has_gguf_names(model_names: Container[str]) -> bool:
    return "token_embd.weight" in model_names


def llama_name(role: Role) -> str | None:
    """The name that this role has in a Hugging Face Llama, if it has one."""
    if role.stack or role.is_cross or role.part not in names.LLAMA_NAMES:
        return None
    layer = "" if role.layer is None else f"model.layers.{role.layer}."
    return f"{layer}{names.LLAMA_NAMES[role.part]}.{'bias' if role.is_bias else 'weight'}"


def _without_ending(words: list[str]) -> tuple[list[str], bool]:
    *path, last = words
    if path and last in names.WEIGHT_ENDINGS | names.BIAS_ENDINGS:
        return path, last in names.BIAS_ENDINGS
    return [*path, last.removesuffix("_bias").removesuffix("_weight")], last.endswith("_bias")


def _stack(words: Sequence[str]) -> str:
    if list(words[-2:]) == ["encoder", "layer"]:  # BERT and ViT, whose encoder is the only stack
        words = words[:-2]
    return ".".join(names.STACKS.get(word, word) for word in words if word not in names.WRAPPERS)


def _look_up(words: Sequence[str], table: Mapping[str, str]) -> tuple[Sequence[str], str | None]:
    """The words before the longest ending that the table knows, and that ending's part."""
    for start in range(max(len(words) - 4, 0), len(words)):
        if part := table.get(".".join(words[start:])):
            return words[:start], part
    return words, None


def _projection(part: str) -> str:
    return names.PROJECTION_OF_PART.get(part) or ("norm" if _NORM.search(part) else "other")


def _outside_layers(words: list[str], index: int | None, is_bias: bool) -> Role:
    before, part = _look_up(words, names.OUTSIDE_LAYERS)
    stack = _stack(before)
    if part is None:
        stack, part = "", stack
    return Role(stack, None, _projection(part), index, is_bias, part=part)


def _in_layer(stack: str, layer: int, words: list[str], expert: int | None, is_bias: bool) -> Role:
    if words[:1] == ["layer"] and _NUMBER.fullmatch("".join(words[1:2])):
        words = _t5_words(stack, words[1:])
    is_cross = any(w in names.CROSS_ATTENTION or w.startswith("cross_attn_") for w in words)
    words, expert, kind = _without_experts(words, expert)
    projection, is_cross, part = _part_of_layer(tuple(words), kind, is_cross)
    return Role(stack, layer, projection, expert, is_bias, is_cross, part)


@lru_cache
def _part_of_layer(words: tuple[str, ...], kind: str, is_cross: bool) -> tuple[str, bool, str]:
    """The same in every layer and expert, so their roles share its strings."""
    before, part = _look_up(_plain_words(words), names.IN_LAYER)
    if part is None:
        before, part = before[:-1], "".join(before[-1:])
    elif part == "cross_attn_norm":
        is_cross, part = True, "attn_norm"
    return _projection(part), is_cross, ".".join([*before, part + kind])


def _t5_words(stack: str, words: list[str]) -> list[str]:
    """T5 numbers a block's sublayers, and the second is cross-attention only in the decoder."""
    if words == ["1", "layer_norm"] and stack.endswith("decoder"):
        return ["cross_attn_norm"]
    return words if words[1:] == ["layer_norm"] else words[1:]


def _without_experts(words: list[str], expert: int | None) -> tuple[list[str], int | None, str]:
    """The words as a dense model has them, the expert, and GGUF's suffix for its kind."""
    for at, word in enumerate(words):
        before, after = words[:at], words[at + 1 :]
        if word in names.SHARED_EXPERTS:
            return [*before, "ffn", *after], expert, "_shexp"
        if word in names.EXPERTS:
            if expert is None and after and _NUMBER.fullmatch(after[0]):
                expert, after = int(after[0]), after[1:]
            return [*before, "ffn", *after], expert, "_exps"
        if word.endswith(("_exps", "_shexp")):
            dense, _, kind = word.rpartition("_")
            return [*before, dense, *after], expert, f"_{kind}"
    return words, expert, "" if expert is None else "_exps"


def _plain_words(words: Iterable[str]) -> list[str]:
    plain: list[str] = []
    for word in words:
        if word in names.ATTENTION or word in names.CROSS_ATTENTION:
            word = "attn"
        elif word in names.FEED_FORWARD:
            word = "ffn"
        elif word.startswith("cross_attn_"):
            word = word.removeprefix("cross_")
        if word not in ("attn", "ffn") or plain[-1:] != [word]:
            plain.append(word)
    return plain
