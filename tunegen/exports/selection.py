"""Which winners an export holds."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.kernels.driver import NoGpu
from tunegen.kernels.family import Family
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.ops.products import op_for
from tunegen.problems import Problem
from tunegen.winners.catalog import CATALOG, Catalog
from tunegen.winners.filters import GpuNames
from tunegen.winners.freshness import problem_of
from tunegen.winners.winner import Winner


@dataclass(frozen=True)
class Selection:
    op: str | None
    problems: tuple[Problem, ...]
    gpus: tuple[str, ...]
    db: StrPath | None
    family: Family | None = None
    mine: bool = False

    @classmethod
    def of(
        cls,
        op: str | None,
        problems: Iterable[Mapping[str, Any]],
        gpu: GpuNames,
        db: StrPath | None,
        family: Family | None = None,
        mine: bool = False,
    ) -> Self:
        op = family.space.op if family and op is None else op
        gpus = () if gpu is None else (gpu,) if isinstance(gpu, str) or not isinstance(gpu, Iterable) else tuple(gpu)
        if not (problems := list(problems)):
            return cls(op, (), gpus, db, family, mine)
        if strays := [fields for fields in problems if not isinstance(fields, Mapping)]:
            raise InvalidValue(f"problems must be a list of dicts of fields, but it holds {strays[0]!r}")
        bucketed = tuple(get_op(op or op_for(fields)).problem(**fields).bucketed() for fields in problems)
        return cls(op, bucketed, gpus, db, family, mine)

    @property
    def catalog(self) -> Catalog:
        return CATALOG.at(self.db, self.family.name if self.family else None)

    @property
    def is_everything(self) -> bool:
        return not (self.op or self.problems or self.gpus or self.mine)

    def winners(self) -> list[Winner]:
        """What a table holds. It warns of what was asked for in vain, as the table would look fine without."""
        wanted = [problem.fields for problem in self.problems]
        winners = [winner for winner in self._rows() if not wanted or winner.problem in wanted]
        held = [winner.problem for winner in winners]
        if not winners:
            warnings.warn("no winner matches, so the table is empty; `tunegen list` shows them all", stacklevel=3)
        elif missing := [problem for problem in dict.fromkeys(self.problems) if problem.fields not in held]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            warnings.warn(f"the table has no winner for {missing[0]}{others}; tune first", stacklevel=3)
        return winners

    def targets(self) -> list[tuple[Problem, Gpu]]:
        """What code must serve. A problem that was asked for is served as `lookup` would, with or without a row."""
        if self.problems:
            return [(problem, gpu) for gpu in self._gpus() for problem in self.problems]
        rows = [(problem_of(row), row) for row in self._rows()]
        for name in sorted({row.op for problem, row in rows if problem is None}):
            warnings.warn(f"winners of {name!r} are left out: load that op's folder with --from", stacklevel=1)
        return [(problem, row.gpu) for problem, row in rows if problem]

    def _gpus(self) -> list[Gpu]:
        """Those that were named; or those with winners for the op, and the current one if there is any."""
        if self.gpus:
            return sorted(set(map(self._named_gpu, self.gpus)))
        gpus = {row.gpu for row in self._rows()}
        try:
            gpus.add(self.catalog.resolve_gpu(None))
        except NoGpu:
            if not gpus:
                raise
        return sorted(gpus)

    def _named_gpu(self, name: str) -> Gpu:
        """Code knows a GPU by the driver's name for it, which only rows tell."""
        catalog = CATALOG.at(self.db)
        gpu = catalog.resolve_gpu(name)
        return gpu if catalog.visible_winners(name) else Gpu.of_architecture(gpu.arch)

    def _rows(self) -> list[Winner]:
        ops = dict.fromkeys(problem.op.name for problem in self.problems) or [self.op]
        return [row for op in ops for row in self.catalog.visible_winners(self.gpus, op, self.mine)]
