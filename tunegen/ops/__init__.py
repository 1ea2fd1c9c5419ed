"""The ops and families that tunegen knows: the built-in ones, and any registered since."""

import functools
from pathlib import Path

from tunegen.errors import InvalidValue
from tunegen.files import SEARCH_SPACES, TEMPLATES
from tunegen.kernels.family import Family
from tunegen.kernels.space import read_space
from tunegen.names import canonical_name
from tunegen.ops.mm import Mm
from tunegen.ops.moe import Moe
from tunegen.ops.neighbours import RmsNorm, SiluMul
from tunegen.ops.nvfp4_gemv import Nvfp4Gemv
from tunegen.ops.w4a8 import W4A8
from tunegen.ops.w4a16 import W4A16
from tunegen.ops.w8a16 import W8A16
from tunegen.problems import Op

OPS: dict[str, Op] = {op.name: op for op in (W4A16(), W8A16(), W4A8(), Nvfp4Gemv(), Mm(), Moe(), RmsNorm(), SiluMul())}
BUILT_IN = dict(OPS)
"""A user's folder may have taken one of these names in `OPS`, before a release did."""


def read_families(spaces: Path, templates: Path) -> dict[str, Family]:
    """A family for each `<name>.toml` in `spaces`, whose template is `<name>.cu.j2`."""
    return {
        path.stem: Family(path.stem, templates / f"{path.stem}.cu.j2", read_space(path))
        for path in sorted(spaces.glob("*.toml"))
    }


@functools.cache
def families() -> dict[str, Family]:
    return read_families(SEARCH_SPACES, TEMPLATES)


def get_op(name: str) -> Op:
    if op := OPS.get(canonical_name(name)):
        return op
    raise InvalidValue(f"there is no op {name!r}; the ops are {', '.join(OPS)}, and any loaded with --from DIR")


def built_in(name: str) -> str:
    """`name`, for a front end that needs it to mean the built-in op."""
    if name in BUILT_IN and OPS.get(name) is not BUILT_IN[name]:
        raise InvalidValue(f"this call needs the built-in op {name}, which a loaded folder replaces; rename that op")
    return name


def families_of(op: Op) -> dict[str, Family]:
    """Its own, and those of any op that stands in for it."""
    names = (op.name, op.stand_in and op.stand_in.name)
    return {name: family for name, family in families().items() if family.space.op in names}


def built_in_families(op: Op) -> dict[str, Family]:
    return {name: family for name, family in families_of(op).items() if family.is_built_in}


def get_family(op: Op, name: str) -> Family:
    known = families_of(op)
    if family := known.get(name) or {canonical_name(each): known[each] for each in known}.get(canonical_name(name)):
        return family
    raise InvalidValue(f"{op.name} has no template {name!r}; it has {', '.join(known)}")
