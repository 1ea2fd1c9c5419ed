"""Rows that were stored before an op gained a field or a space changed, in today's terms.

Files keep what was written to them, so that an older checkout, or a folder without the edit, still reads them.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from tunegen.errors import InvalidValue
from tunegen.kernels.gpus import current_name
from tunegen.kernels.space import Config
from tunegen.ops import OPS, families_of
from tunegen.problems import Value
from tunegen.winners.tables import Key, canonical
from tunegen.winners.winner import Winner

Fields = Mapping[str, Value]
Row = TypeVar("Row", bound=Any)  # a winner or a trial

_parse_fields = msgspec.json.Decoder(dict[str, Value]).decode


def upgraded(row: Row) -> Row:
    """A row whose op or family is not loaded stays as it is."""
    fields, config = upgraded_fields(row.op, row.problem), upgraded_config(row.op, row.template, row.config)
    gpu = dataclasses.replace(row.gpu, arch=current_name(row.gpu.arch))
    return dataclasses.replace(row, problem=fields, config=config, gpu=gpu)


def upgraded_fields(op_name: str, fields: Fields) -> Fields:
    """A missing field has the value that it gets in a call that leaves it out."""
    op = OPS.get(op_name)
    if op and fields.keys() < op.fields.keys():
        with suppress(InvalidValue):
            return dict(sorted(op.problem(**fields).fields.items()))
    return fields


def upgraded_config(op_name: str, template: str, config: Config) -> Config:
    family = families_of(OPS[op_name]).get(template) if op_name in OPS else None
    return family.space.upgraded(config) if family else config


def upgraded_key(stored: Key) -> tuple[Key, Fields]:
    """With its fields, or with none if they are damaged: reading the row itself says how."""
    try:
        fields = _parse_fields(stored[1])
    except (ValueError, TypeError):
        return stored, {}
    op, _, name, arch, sms = stored
    complete = upgraded_fields(op, fields)
    if complete is fields and current_name(arch) == arch:
        return stored, fields
    return (op, canonical(complete), name, current_name(arch), sms), complete


def newest_first(spellings: Iterable[Key]) -> list[Key]:
    """Of the stored keys of one problem, the one with most fields was written last."""
    return sorted(spellings, key=lambda key: (-len(key[1]), key))


class UpgradedWinners(Mapping[Key, Winner]):
    """A table's or a database's winners, under today's keys. A row is upgraded when it is asked for."""

    def __init__(self, stored: Mapping[Key, Winner]) -> None:
        self.stored = stored
        self._old_keys: dict[Key, Key] = {}

    @functools.cached_property
    def fields(self) -> dict[Key, Fields]:
        """A lookup that finds its key as it is never needs these."""
        fields_by_key = {}
        for old in self.stored:
            key, fields = upgraded_key(old)
            fields_by_key[key] = fields
            if key is not old and key not in self.stored:
                self._old_keys[key] = newest_first([old, self._old_keys.get(key, old)])[0]
        return fields_by_key

    def __contains__(self, key: object) -> bool:
        return key in self.stored or key in self.fields

    def __getitem__(self, key: Key) -> Winner:
        if key not in self:
            raise KeyError(key)
        return upgraded(self.stored[self._old_keys.get(key, key)])

    def __iter__(self) -> Iterator[Key]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)
