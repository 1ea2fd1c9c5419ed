"""What a user can set, with `--additional-config '{"tunegen": {...}}'`."""

from typing import Literal

import msgspec
from vllm.config import VllmConfig

from tunegen.errors import InvalidValue
from tunegen.vllm_plugin import NAME


class Options(msgspec.Struct, forbid_unknown_fields=True):
    activations: Literal["fp8", "int8"] | None = None


def read_options(config: VllmConfig) -> Options:
    if not isinstance(config.additional_config, dict):
        raise InvalidValue(f"tunegen needs additional_config to be a dict, not {config.additional_config!r:.80}")
    try:
        return msgspec.convert(config.additional_config.get(NAME, {}), Options)
    except msgspec.ValidationError as error:
        hint = 'it can be {"activations": "fp8"} or {"activations": "int8"}'
        raise InvalidValue(f"the additional config for {NAME} cannot be used ({error}); {hint}") from None
