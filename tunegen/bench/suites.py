"""The named sets of problems on which speed is stated."""

from typing import Any, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.names import canonical_name
from tunegen.ops import get_op
from tunegen.problems import Problem


class Suite(NamedTuple):
    op: str
    cases: list[dict[str, Any]]


def _layers(*batches: int) -> Suite:
    layers = [(4096, 4096, 128), (10240, 2560, 32), (4096, 14336, 128), (28672, 4096, 128)]
    return Suite("w4a16", [{"m": m, "n": n, "k": k, "group_size": group} for n, k, group in layers for m in batches])


def _eight_bits(op: str, kinds: list[dict[str, str]], *batches: int) -> Suite:
    """Each kind on the layers with groups of 128, which are wide enough for x to be rounded."""
    layers = [case for case in _layers(*batches).cases if case["group_size"] == 128]
    return Suite(op, [layer | kind for kind in kinds for layer in layers])


def _experts() -> Suite:
    """Those of Qwen3-30B-A3B, Qwen3.6-35B-A3B, Mixtral-8x7B and gpt-oss-20b."""
    sizes = [(128, 8, 2048, 768), (256, 8, 2048, 512), (8, 2, 4096, 14336), (32, 4, 2880, 2880)]
    layers: list[dict[str, Any]] = [
        dict(zip(("experts", "top_k", "hidden", "intermediate"), each, strict=True)) for each in sizes
    ]
    layers[-1] |= {"format": "mxfp4", "activation": "gpt_oss"}
    return Suite("moe", [{"m": m, **layer} for layer in layers for m in (1, 4, 16, 64, 256, 2048)])


def _untuned() -> Suite:
    """Fused layers of real models. The predictor is judged on them, so it must never be fitted to their trials."""
    layers = {
        "Qwen2.5-1.5B": [(17920, 1536), (1536, 8960)],
        "Qwen3-4B": [(6144, 2560), (19456, 2560), (2560, 9728)],
        "Phi-3-mini": [(9216, 3072), (3072, 8192)],
        "Gemma-2-9B": [(8192, 3584), (28672, 3584)],
        "Llama-2-13B": [(15360, 5120)],
        "Yi-34B": [(9216, 7168), (7168, 20480)],
    }
    sizes = [size for model in layers.values() for size in model]
    return Suite("w4a16", [{"m": m, "n": n, "k": k} for n, k in sizes for m in (1, 8, 16, 64, 256)])


_FP8_BLOCKS = {"format": "fp8", "scale_type": "float32"}  # what blocks of 128 x 128 are loaded as
_GEMV_SHAPES = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)]
_MM_FORMATS, _MM_SIZES = ("int8", "int4", "fp8", "fp16acc"), (1024, 2048, 4096)

SUITES = {
    "decode": _layers(1, 16),
    "batch": _layers(64, 256),
    "prefill": _layers(2048),
    "untuned": _untuned(),
    "w4a8": _eight_bits("w4a8", [{"activations": "fp8"}, {"activations": "int8"}], 256, 2048),
    "w8a16": _eight_bits("w8a16", [_FP8_BLOCKS, {"format": "int8"}], 1, 16, 256, 2048),
    "experts": _experts(),
    "gemv": Suite("nvfp4_gemv", [{"m": m, "k": k, "l": l} for m, k, l in _GEMV_SHAPES]),
    "mm": Suite("mm", [{"m": s, "n": s, "k": s, "format": format} for format in _MM_FORMATS for s in _MM_SIZES]),
}


def get_suite(name: str) -> Suite:
    if canonical_name(name) not in SUITES:
        raise InvalidValue(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    return SUITES[canonical_name(name)]


def first_suite_of(op: str) -> str:
    if name := next((name for name, suite in SUITES.items() if suite.op == op), None):
        return name
    raise InvalidValue(f"{get_op(op).name} has no suite; give a problem with --shape")


def problems_of(name: str, /, **options: Any) -> list[Problem]:
    """The suite's problems, with the given fields in place of its own. None leaves a field alone."""
    suite = get_suite(name)
    op = get_op(suite.op)
    given = {field: value for field, value in options.items() if value is not None}
    if op.name in ("w4a16", "w4a8") and op.fields["format"].read("format", given.get("format", "int4")) != "int4":
        given.setdefault("group_size", None)  # an fp4 format has a group size of its own
    cases = suite.cases
    if op.name == "w8a16" and "format" in given:  # each format has its own type of scales
        cases = [case for case in cases if case["format"] == op.fields["format"].read("format", given["format"])]
    return list(dict.fromkeys(op.problem(**case | given) for case in cases))
