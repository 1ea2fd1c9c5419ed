"""Random problems and legal configs of every family, against float64.

TUNEGEN_TEST_CASES sets how many, TUNEGEN_TEST_SEED which, TUNEGEN_TEST_OPS of which ops, and TUNEGEN_TEST_SECONDS how
long one may take. However few are asked for, each kind runs with this GPU's features and with sm_80's alone.
"""

import os
import random
from collections import Counter

import pytest
from support.differential import failures
from support.kernel_cases import draw_cases

from tunegen.kernels.driver import device_gpu
from tunegen.kernels.gpus import Gpu
from tunegen.ops import OPS

pytestmark = pytest.mark.gpu


def test_random_cases_match_float64():
    rng = random.Random(int(os.environ.get("TUNEGEN_TEST_SEED", 0)))
    gpus = [device_gpu(0), Gpu.of_architecture("sm_80")]
    ops = os.environ.get("TUNEGEN_TEST_OPS", "").split() or OPS
    cases = draw_cases(gpus, int(os.environ.get("TUNEGEN_TEST_CASES", 48)), rng, ops)
    cases = [c for c in cases if all(each.shared_bytes <= gpus[0].shared_bytes for each in c.kernel.launch.passes)]
    assert {case.problem.op.name for case in cases} == set(ops)

    failed = Counter()
    for case, fault in failures(cases):
        failed[str(case.kind)] += 1
        print(f"{case}\n    {fault}", flush=True)
    for kind, count in Counter(str(case.kind) for case in cases).items():
        print(f"{kind:40} {count:4} drawn {failed[kind]:4} failed")
    assert not failed, f"{failed.total()} of {len(cases)} cases failed"
