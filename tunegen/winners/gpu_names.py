"""Which GPU a user means by a name, a part of one, or an architecture."""

import re
from collections.abc import Collection

from tunegen.errors import InvalidValue
from tunegen.kernels.gpus import Gpu
from tunegen.names import canonical_name

# A GPU that has no winners yet is still served, if its name tells its architecture. Old ones are refused.
_MODELS = {
    "sm_60": r"p100",
    "sm_70": r"v100s?",
    "sm_75": r"t4|(rtx)?20[6-8]0(ti)?",
    "sm_80": r"a100|a800|a30",
    "sm_86": r"a2|a10g?|a16|a40|a[2-6][05]00|(rtx)?30[5-9]0(ti)?",
    "sm_87": r"orin",
    "sm_89": r"l4|l20|l40s?|ada|(rtx)?40[5-9]0(ti|d)?",
    "sm_90a": r"h20|h100|g?h200|h800",
    "sm_100a": r"b100|g?b200",
    "sm_103a": r"g?b300",
    "sm_110a": r"thor",
    "sm_120a": r"(rtx)?50[5-9]0(ti|d)?|(rtx ?)?pro ?[1-6]?[05]00d?",
    "sm_121a": r"gb10|(dgx ?)?spark",
}


def label(gpu: Gpu) -> str:
    """Tells apart GPUs of one name. `find_gpu` takes it, or some of its words."""
    return f"{gpu.name} ({gpu.arch}, {gpu.sms} SMs)"


def find_gpu(text: str, known: Collection[Gpu]) -> Gpu:
    """Whole words count before parts of words, so that A10 is never taken for an A100."""
    if re.fullmatch(r"sm_?[0-9]+[a-z]?", canonical_name(text)):
        return Gpu.of_architecture(text)
    if re.fullmatch(r"(cuda:?)?[0-9]{1,2}|cuda", text.strip().lower()):  # or 0 would be a part of H100
        raise InvalidValue(f"{text!r} is a device, not a kind of GPU; give one such as H100 or sm_90, or none for this")
    words = _words(text)
    matches = (
        [gpu for gpu in known if text in (gpu.name, label(gpu))]
        or [gpu for gpu in known if words and words == _words(gpu.name)]
        or [gpu for gpu in known if words and set(words) <= set(_words(label(gpu)))]
        or _by_model(text)
        or [gpu for gpu in known if words and "".join(words) in "".join(_words(gpu.name))]
    )
    if len(matches) == 1:
        return matches[0]
    names = "; ".join(map(label, sorted(matches or known))) or "none yet"
    if matches:
        raise InvalidValue(f"the GPU {text!r} could be any of: {names}. Give more of its name, or its SM count")
    raise InvalidValue(f"the GPU {text!r} is unknown; give an architecture such as sm_86, or one with winners: {names}")


def _by_model(text: str) -> list[Gpu]:
    """The choice of a kernel follows the count of SMs, which may be given, as in `L4 58 SMs`."""
    name = " ".join(_words(text))
    archs = [arch for arch, models in _MODELS.items() if re.search(rf"\b({models})\b", name)]
    sms = re.search(r"\b([1-9][0-9]{0,3}) ?sms\b", name)
    return [Gpu(text.strip(), arch, int(sms[1]) if sms else Gpu.of_architecture(arch).sms) for arch in archs]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
