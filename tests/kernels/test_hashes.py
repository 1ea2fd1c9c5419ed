import dataclasses

import pytest

from tunegen.kernels.compiler import compile_cubin
from tunegen.kernels.hashes import binary_hash, code_hash
from tunegen.kernels.launch import Launch, Pass, PerRows, TensorMap

PASS = Pass("toy", ("x", TensorMap("y", 2, (64, PerRows()), (128,), (8,))), (4, PerRows(8), 1), 32)
LAUNCH = Launch((PASS,), {"sums": PerRows(1, 64)})
SOURCE = """constexpr int SHIFT = 3;
__constant__ int offsets[4] = {1, 2, 3, 4};
__device__ int squares[4] = {0, 1, 4, 9};
__device__ int shifted(int x) { return x << SHIFT; }
extern "C" __global__ void __launch_bounds__(32) toy(const int* x, int* y) {
  __shared__ int staged[32];
  staged[threadIdx.x] = shifted(x[threadIdx.x]);
  __syncthreads();
  y[threadIdx.x] = staged[x[0]] + offsets[x[1]] + squares[x[2]];
}
"""


def hash_of(source, arch, launch=LAUNCH):
    return binary_hash(compile_cubin(source, arch)[0], launch, "13.0")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120a"])
@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("shifted", "moved", True),
        ("SHIFT", "DISTANCE", True),
        ("extern", "__device__ int unused(int x) { return -x; }\nextern", True),
        ("SHIFT = 3", "SHIFT = 4", False),
        ("3, 4}", "3, 5}", False),
        ("4, 9}", "4, 8}", False),
        ("staged[32]", "staged[64]", False),
        ("bounds__(32)", "bounds__(64)", False),
    ],
)
def test_the_binary_hash_follows_what_executes(arch, old, new, same):
    assert old in SOURCE
    assert (hash_of(SOURCE, arch) == hash_of(SOURCE.replace(old, new), arch)) == same


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120a"])
def test_a_new_constant_moves_the_symbols_but_not_the_binary_hash(arch):
    before = SOURCE.replace(" + squares[x[2]]", "")
    after = "constexpr int KNOB = 7;\n" + before.replace("<< SHIFT", "<< SHIFT + KNOB - 7")
    assert hash_of(before, arch) == hash_of(after, arch)


def test_the_binary_hash_follows_the_launch():
    wider = dataclasses.replace(LAUNCH, passes=(dataclasses.replace(PASS, threads=64),))
    assert hash_of(SOURCE, "sm_80") != hash_of(SOURCE, "sm_80", wider)


def test_a_new_field_of_the_launch_counts_only_once_it_is_set():
    extended = dataclasses.make_dataclass("Pass", [("priority", int, 0)], bases=(Pass,), frozen=True)
    unset, given = (dataclasses.replace(LAUNCH, passes=(extended(**vars(PASS), priority=p),)) for p in (0, 1))
    assert code_hash(SOURCE, unset) == code_hash(SOURCE, LAUNCH) != code_hash(SOURCE, given)


def test_a_kernel_hashes_as_it_did_in_the_first_release():
    assert code_hash(SOURCE, LAUNCH) == "c033cb40482cec77"
