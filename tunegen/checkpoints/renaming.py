"""Between a checkpoint's names for modules and a transformers model's, which have moved between its versions."""

import functools
import re
from typing import Any, NamedTuple

from tunegen.errors import InvalidValue


class Place(NamedTuple):
    module: str
    part: int = 0  # where transformers joins several stored layers along N, this one's turn
    parts: int = 1


class Renaming:
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        changes = get_model_conversion_mapping(model, add_legacy=False)
        self._renamings = [change for change in changes if isinstance(change, WeightRenaming)]
        self._converters = [change for change in changes if not isinstance(change, WeightRenaming)]
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._prefix = f"{model.base_model_prefix}."

    def module(self, stored: str) -> str | None:
        """The model's name for a stored module, if it has one."""
        return self._existing(self.renamed(stored), stored)

    def layer(self, stored: str) -> Place | None:
        """Where the rows of another library's packed layer go."""
        key, converter, pattern = self._converted(f"{self.renamed(stored)}.weight")
        module = self._existing(key.removesuffix(".weight"), stored)
        if module is None or converter is None:
            return None if module is None else Place(module)
        steps = [type(step).__name__ for step in converter.operations]
        if steps != ["Concatenate"] or converter.operations[0].dim != 0:
            raise InvalidValue(f"transformers rearranges its weight ({', '.join(steps)}), which a packed one cannot be")
        return Place(module, converter.source_patterns.index(pattern), len(converter.source_patterns))

    def experts(self, stored: str, member: str) -> str | None:
        """The model's name for stored experts. `member` is one of their modules."""
        key, _, _ = self._converted(f"{self.renamed(member)}.weight")
        return self._existing(re.sub(r"(\bexperts)\..*", r"\1", key), stored)

    def renamed(self, stored: str) -> str:
        return _applied(self._renamings, stored)

    def stored(self, module: str) -> str:
        """What the model's own release calls a module."""
        return _applied(self._reversed, module)

    def stored_role(self, role: str) -> str:
        """What that release calls an expert's gate, up or down."""
        is_numbered = any("w2" in source for converter in self._converters for source in converter.source_patterns)
        return {"gate": "w1", "up": "w3", "down": "w2"}[role] if is_numbered else f"{role}_proj"

    @functools.cached_property
    def _reversed(self) -> list[Any]:
        return [change.reverse_transform() for change in reversed(self._renamings)]

    def _converted(self, key: str) -> tuple[str, Any, str | None]:
        for converter in self._converters:
            converted, pattern = converter.rename_source_key(key)
            if pattern is not None:
                return converted, converter, pattern
        return key, None, None

    def _existing(self, *names: str) -> str | None:
        """A checkpoint may be of the model without its head, or the other way round."""
        forms = (form for name in names for form in (name, self._prefix + name, name.removeprefix(self._prefix)))
        return next((form for form in forms if form in self._modules), None)


def _applied(renamings: list[Any], module: str) -> str:
    key = f"{module}.weight"
    for renaming in renamings:
        key, _ = renaming.rename_source_key(key)
    return key.rpartition(".")[0]
