"""What each kind of GPU offers a kernel."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tunegen.errors import InvalidValue
from tunegen.names import canonical_name


class Architecture(NamedTuple):
    shared_kib: int  # the most that one block can have
    typical_sms: int
    features: frozenset[str]


def _architecture(shared_kib: int, typical_sms: int, features: str) -> Architecture:
    return Architecture(shared_kib, typical_sms, frozenset(features.split()))


_SINCE_HOPPER = "fp8 dependent_launch cluster tma"

ARCHITECTURES = {
    "sm_80": _architecture(163, 108, "int4_mma"),
    "sm_86": _architecture(99, 82, "int4_mma"),
    "sm_87": _architecture(163, 16, "int4_mma"),
    "sm_89": _architecture(99, 128, "int4_mma fp8"),
    "sm_90a": _architecture(227, 132, f"{_SINCE_HOPPER} wgmma"),
    "sm_100a": _architecture(227, 148, f"{_SINCE_HOPPER} fp4"),
    "sm_103a": _architecture(227, 148, f"{_SINCE_HOPPER} fp4"),
    "sm_110a": _architecture(227, 20, f"{_SINCE_HOPPER} fp4"),
    "sm_120a": _architecture(99, 170, f"{_SINCE_HOPPER} fp4"),
    "sm_121a": _architecture(99, 48, f"{_SINCE_HOPPER} fp4"),
}
# Any other GPU gets what all GPUs of its age have, within the least shared memory that any of them has.
_OTHER_OLDER, _OTHER_NEWER = _architecture(99, 64, ""), _architecture(99, 64, _SINCE_HOPPER)
ARCH_WITHOUT_A_GPU = "sm_90a"  # what render and a dry run assume


def architecture_name(text: str) -> str:
    """The name that NVRTC gets for `sm_90`, `SM90a` and the like."""
    match = re.fullmatch(r"sm_?([0-9]{2,3})[af]?", canonical_name(text))
    if match and int(match[1]) < 80:
        raise InvalidValue(f"sm_{match[1]} is too old: tunegen needs sm_80 (A100, RTX 30 series) or later")
    name = current_name(f"sm_{match[1]}") if match else ""
    if name in ARCHITECTURES or (match and name in _compilers_architectures()):
        return name
    known = ", ".join(ARCHITECTURES)
    raise InvalidValue(f"{text!r:.60} is not an architecture that tunegen or this NVRTC knows; try one of {known}")


def current_name(arch: str) -> str:
    """A stored `sm_103` is from before tunegen used that GPU's own instructions, and names the same GPU."""
    return f"{arch}a" if f"{arch}a" in ARCHITECTURES else arch


def _compilers_architectures() -> list[str]:
    from cuda.bindings import nvrtc

    try:
        return [f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    except RuntimeError:  # NVRTC is missing
        return []


def _traits(arch: str) -> Architecture:
    if arch in ARCHITECTURES:
        return ARCHITECTURES[arch]
    return _OTHER_NEWER if int(arch.removeprefix("sm_").rstrip("a")) >= 90 else _OTHER_OLDER


@dataclass(frozen=True, order=True)
class Gpu:
    """A kind of GPU, as winners are keyed. `arch` decides which features its kernels may use."""

    name: str
    arch: str
    sms: int

    @classmethod
    def of_architecture(cls, text: str) -> "Gpu":
        """A typical GPU of that architecture, which has no winners of its own."""
        arch = architecture_name(text)
        return cls(arch, arch, _traits(arch).typical_sms)

    @property
    def shared_bytes(self) -> int:
        return _traits(self.arch).shared_kib * 1024

    def has(self, feature: str) -> bool:
        return feature in _traits(self.arch).features
