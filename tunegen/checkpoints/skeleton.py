"""The transformers model that a checkpoint's config describes, from transformers' own classes only."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from tunegen.checkpoints.architectures import MOST_LAYERS
from tunegen.checkpoints.folder import Checkpoint
from tunegen.checkpoints.renaming import Renaming
from tunegen.checkpoints.settings import Settings
from tunegen.errors import InvalidValue, TunegenError

# The first two would call for another library, and the others can name code to fetch and run.
_DROPPED = ("quantization_config", "compression_config", "auto_map", "attn_implementation", "experts_implementation")
_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM")


class Skeleton:
    """The model without its weights. It is built when it is first asked for, since that takes seconds."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype

    @property
    def failure(self) -> TunegenError | None:
        """Why there is no model."""
        return self._outcome if isinstance(self._outcome, TunegenError) else None

    @property
    def model(self) -> Any:
        if self.failure:
            raise InvalidValue(str(self.failure))
        return self._outcome

    @functools.cached_property
    def renaming(self) -> Renaming:
        return Renaming(self.model)

    @functools.cached_property
    def _outcome(self) -> Any:
        """Where transformers does not know a multimodal model, it may know its decoder."""
        values, errors = self._checkpoint.json_object("config.json"), []
        for part in filter(None, (values, values.get("text_config"))):
            try:
                return _build(part, self._dtype)
            except TunegenError as error:
                errors.append(error)
        return errors[0] if errors else InvalidValue("config.json is empty")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise TunegenError("transformers is not installed: pip install 'tunegen[models]'") from None
    if transformers.__version__.startswith("4."):
        raise TunegenError(f"transformers {transformers.__version__} is too old: pip install -U 'tunegen[models]'")
    return transformers


def read_config(values: dict[str, Any], **options: Any) -> tuple[Any, dict[str, Any]]:
    """The config, and those of `from_pretrained`'s options that are no part of it."""
    values = _harmless(values)  # first, so that a config past a limit does not wait for the import
    transformers = import_transformers()
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        known = f"transformers {transformers.__version__} has no model_type {kind!r}"
        raise InvalidValue(f"{known}, and tunegen never runs a checkpoint's own code")
    with tempfile.TemporaryDirectory() as folder:  # only its reader of files knows all the odd forms of a config
        Path(folder, "config.json").write_text(json.dumps(values))
        try:
            return transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
        except Exception as error:  # a wrong value in a config can raise anything
            raise unbuildable(kind, error) from error


def model_class(config: Any) -> Any:
    """The class that the config names, or else the one that generates text from it."""
    transformers = import_transformers()
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    named = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    for candidate in [*named, *(mapping.get(type(config), None) for mapping in mappings)]:
        if getattr(candidate, "config_class", None) is type(config):
            return candidate
    if fallback := mappings[0].get(type(config), None) or transformers.MODEL_MAPPING.get(type(config), None):
        return fallback[0] if isinstance(fallback, tuple) else fallback
    raise InvalidValue(f"transformers has no model for the model_type {config.model_type!r}")


def unbuildable(name: str, error: Exception) -> InvalidValue:
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    return InvalidValue(f"transformers cannot build {name} from its config: {reason:.400}")


def _build(values: dict[str, Any], dtype: str) -> Any:
    config, _ = read_config(values)
    builder = model_class(config)
    try:
        with torch.device("meta"):
            return builder._from_config(config, dtype=getattr(torch, dtype), attn_implementation="eager")
    except Exception as error:
        raise unbuildable(config.model_type, error) from error


def _harmless(values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if key.endswith(("_layers", "n_layer", "depth")) and type(value) is int and value > 0:
            Settings("config.json", values).size(key, most=MOST_LAYERS)
    return {
        key: _harmless(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.lstrip("_").startswith(_DROPPED)
    }
