"""Find the tensor of a base that an adapter means."""

import re
from collections.abc import Collection, Iterable

from weightprint.formats.roles import roles_of
from weightprint.formats.roles.names import BY_HEAD, ROTARY_PAIRS
from weightprint.grouping import grouped

COMPONENTS = (
    (
        ("lora_unet_", "lora_transformer_", "unet.", "transformer.", "diffusion_model."),
        ("unet.", "transformer.", "model.diffusion_model.", "diffusion_model."),
    ),
    (
        ("lora_te_", "lora_te1_", "text_encoder."),
        ("text_encoder.", "cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
    ),
    (("lora_te2_", "text_encoder_2."), ("text_encoder_2.",)),
)
"""For each network of a diffusion model, its prefixes in an adapter, and in a whole checkpoint."""
WRAPPER = re.compile(r"(?<![^_])((language|text|vision)_)?model_")
"""Levels of a name that come and go with the class, and with the version of `transformers`."""


class Targets:
    """Finds a base's tensor under the name that a loaded model gives it."""

    def __init__(self, names: Collection[str], wanted: Iterable[str]) -> None:
        self._names = names
        self._roles = roles_of(wanted)
        self._by_role = grouped(names, roles_of(names).__getitem__)
        self._by_flat_name = grouped(names, _flat)
        self._by_rest = grouped(names, lambda name: name.partition(".")[2])

    def find(self, name: str) -> str | None:
        """A task's class adds a prefix that the base's file may lack, and GGUF renames all."""
        for spelling in (name, name.partition(".")[2]):
            if spelling in self._names:
                return spelling
        role = self._roles[name]
        found = self._by_rest.get(name) or self._by_spelling(name)
        if not found and role.projection != "other" and not name.startswith("lora_"):
            found = [own for own in self._by_role.get(role, []) if _rows_agree(name, own)]
        return found[0] if len(found) == 1 else None

    def _by_spelling(self, name: str) -> list[str]:
        """The base may be one network of a diffusion model. kohya writes `_` for each dot."""
        spellings = (
            _flat(prefix + name.removeprefix(own))
            for owns, prefixes in COMPONENTS
            for own in owns
            if name.startswith(own)
            for prefix in (*prefixes, "")
        )
        return next(filter(None, map(self._by_flat_name.get, [*spellings, _flat(name)])), [])


def _rows_agree(wanted: str, found: str) -> bool:
    """Whether two libraries order one weight's rows alike. GGUF's QKV is read as its source's."""
    layouts = [ROTARY_PAIRS] if found.startswith("blk.") else [ROTARY_PAIRS, BY_HEAD]
    return all(bool(layout.search(wanted)) == bool(layout.search(found)) for layout in layouts)


def _flat(name: str) -> str:
    return WRAPPER.sub("", name.replace(".", "_"))
