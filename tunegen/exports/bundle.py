"""The compiled kernels of a code export, and the problems that each serves."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tunegen.cores import usable_cores
from tunegen.errors import InvalidValue
from tunegen.exports.selection import Selection
from tunegen.kernels.compiler import cached_binary, nvrtc_version
from tunegen.kernels.family import Kernel
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import ROWS, Launch
from tunegen.ops import families
from tunegen.problems import Problem, Size, Value


class Device(NamedTuple):
    """How exported code knows a GPU. One with no name stands for every GPU of its compute capability."""

    capability: int
    name: str
    sms: int

    @classmethod
    def of(cls, gpu: Gpu) -> "Device":
        capability = int(gpu.arch.removeprefix("sm_").rstrip("a"))
        return cls(capability, "", 0) if gpu.name == gpu.arch else cls(capability, gpu.name, gpu.sms)


@dataclass(frozen=True)
class Entry:
    problem: Problem
    gpu: Gpu
    kernel: Kernel
    match: str

    def with_launch(self, launch: Launch) -> "Entry":
        return replace(self, kernel=replace(self.kernel, launch=launch))

    @property
    def rows(self) -> tuple[int, int]:
        """The least and the greatest `m` that it serves."""
        ends, op = [end.fields.get(ROWS, 1) for end in self.problem.bucket_ends()], self.problem.op
        field = op.fields.get(ROWS)
        endless = op.buckets and self.problem.m == op.buckets[-1]
        return ends[0], field.most if endless and isinstance(field, Size) else ends[-1]

    @property
    def values(self) -> dict[str, Value]:
        """The fields and variants that a call must have, besides `m`."""
        return {name: value for name, value in self.problem.values if name != ROWS}

    @property
    def implied(self) -> list[str]:
        """The values that a call may leave out, because they are the defaults that go with the others."""
        return [name for name in self.values if self.problem.try_replace({name: None}) == self.problem]

    @property
    def description(self) -> str:
        knobs = " ".join(f"{knob}={value}" for knob, value in self.kernel.config.items())
        return f"{self.kernel.family} {knobs} ({self.match})"


@dataclass(frozen=True)
class Bundle:
    entries: list[tuple[Entry, int, int]]  # each with the index of its device and of its cubin
    devices: list[Device]
    cubins: list[bytes]
    nvrtc: str


def build(selection: Selection, variants: Iterable[Mapping[str, Any]]) -> Bundle:
    targets = selection.targets()
    if not targets:
        raise InvalidValue("there are no winners to export; tune a problem, or name one with --shape")
    entries = [_entry(problem, gpu, selection) for problem, gpu in _with_variants(targets, variants)]
    version = nvrtc_version()
    with ThreadPoolExecutor(usable_cores()) as pool:
        binaries = list(pool.map(lambda entry: cached_binary(entry.kernel, entry.gpu.arch), entries))
    cubins = list(dict.fromkeys(binary.cubin for binary in binaries))
    devices = list(dict.fromkeys(Device.of(entry.gpu) for entry in entries))
    indexed = [
        (entry.with_launch(launch), devices.index(Device.of(entry.gpu)), cubins.index(cubin))
        for entry, (cubin, launch) in zip(entries, binaries, strict=True)
    ]
    return Bundle(indexed, devices, cubins, version)


def _entry(problem: Problem, gpu: Gpu, selection: Selection) -> Entry:
    choice = selection.catalog.choose(problem, gpu)
    return Entry(problem, gpu, families()[choice.template].render(problem, gpu, choice.config), choice.match)


def _with_variants(
    targets: list[tuple[Problem, Gpu]], variants: Iterable[Mapping[str, Any]]
) -> list[tuple[Problem, Gpu]]:
    """The targets, then each variant of those that can have it."""
    result = list(targets)
    for variant in variants:
        if not isinstance(variant, Mapping):
            raise InvalidValue(f"variants must be a list of dicts, but it holds {variant!r}")
        able = [(problem, gpu) for problem, gpu in targets if variant.keys() <= problem.op.variants.keys()]
        if not able:
            known = sorted({name for problem, _ in targets for name in problem.op.variants})
            raise InvalidValue(
                f"no exported op has the variant {dict(variant)}; they have {', '.join(known) or 'none'}"
            )
        varied = [(changed, gpu) for problem, gpu in able if (changed := problem.try_replace(variant))]
        result += varied or [(problem.replace(**variant), gpu) for problem, gpu in able]  # raises, saying why
    return list(dict.fromkeys(result))
