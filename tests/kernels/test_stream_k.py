"""How stream-K deals out its work, run on the CPU, and its results on a GPU."""

import itertools
import json
import subprocess

import pytest
from support.authors import gxx
from support.differential import failures
from support.kernel_cases import Case, Kind

from tunegen.files import TEMPLATES
from tunegen.kernels.compiler import compile_cubin
from tunegen.kernels.driver import device_gpu
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import extent_at
from tunegen.ops import families, get_op

HOPPER = Gpu.of_architecture("sm_90a")
MOST_RUNS = 8
DEALS = [(132, 1), (132, 3), (132, 108), (7, 5), (264, 8192)]  # blocks, and steps of a tile

PROGRAM = """
#include <algorithm>
#include <cstdio>
using namespace std;
#define DEVICE
%s
template <int BLOCKS, int STEPS>
void print_deals() {
  for (int tiles = 1; tiles <= 2 * BLOCKS + 1; ++tiles) {
    const Deal<BLOCKS, STEPS, %d> deal{tiles};
    printf("[%%d, %%d, %%d, [", BLOCKS, STEPS, tiles);
    for (int block = 0; block < BLOCKS; ++block)
      for (int turn = 0; const int steps = deal.piece(block, turn).steps; ++turn) {
        const Piece p = deal.piece(block, turn);
        printf("%%s[%%d, %%d, %%d, %%d, %%d]", block + turn ? "," : "", p.tile, p.first_step, steps, p.slot, block);
      }
    printf("], [");
    for (int tile = 0; tile < deal.left(); ++tile)
      printf("%%s[%%d, %%d, %%d]", tile ? "," : "", deal.whole() + tile, deal.first_slot(tile), deal.last_slot(tile));
    puts("]]");
  }
}
int main() { %s }
"""


@pytest.fixture(scope="module")
def deals(tmp_path_factory):
    """For each count of tiles: the pieces that blocks compute, and the slots that the second pass adds for a tile."""
    folder = tmp_path_factory.mktemp("deal")
    calls = "".join(f"print_deals<{blocks}, {steps}>();" for blocks, steps in DEALS)
    (folder / "deal.cpp").write_text(PROGRAM % ((TEMPLATES / "parts/deal.cuh.j2").read_text(), MOST_RUNS, calls))
    gxx(folder, "-ftrapv", "deal.cpp", "-o", "deal")
    return [json.loads(line) for line in subprocess.check_output([folder / "deal"]).splitlines()]


def test_every_step_of_every_tile_is_computed_once(deals):
    for _, steps, tiles, pieces, _ in deals:
        spans = sorted((tile * steps + first, count) for tile, first, count, *_ in pieces)
        assert [start for start, _ in spans] + [tiles * steps] == [0, *itertools.accumulate(n for _, n in spans)]
        assert all(first + count <= steps for _, first, count, *_ in pieces)


def test_the_second_pass_adds_just_the_slots_of_a_tiles_pieces_in_the_order_of_k(deals):
    for blocks, steps, tiles, pieces, added in deals:
        stored = [(tile, slot) for tile, _, _, slot, _ in sorted(pieces) if slot >= 0]
        assert stored == [(tile, slot) for tile, first, last in added for slot in range(first, last + 1)]
        assert len({slot for _, slot in stored}) == len(stored)
        assert all(slot < blocks + min(blocks, tiles) for _, slot in stored)
        assert all(count == steps for _, _, count, slot, _ in pieces if slot < 0)


def test_no_block_has_much_more_than_its_share(deals):
    for blocks, steps, tiles, pieces, _ in deals:
        loads = [sum(piece[2] for piece in own) for _, own in itertools.groupby(pieces, key=lambda piece: piece[4])]
        assert max(loads) <= max(tiles * steps / blocks, tiles // blocks * steps + steps / MOST_RUNS) + 1


def streaming_cases(gpu):
    """With fewer tiles than blocks, a round and a few, and whole rounds only; with ragged edges and each epilogue."""
    small = {"BLOCK_M": 32, "BLOCK_N": 64, "WARPS_N": 4, "STREAM_K": 2}
    for op, fields, knobs in [
        ("w4a16", {"m": 256, "n": 5120, "k": 1792}, {}),
        ("w4a16", {"m": 250, "n": 9000, "k": 1000, "bias": True, "reordered": True, "zero_point": True}, {}),
        ("w4a16", {"m": 128, "n": 128 * gpu.sms, "k": 256, "dtype": "float16"}, {}),
        ("w4a16", {"m": 200, "n": 1001, "k": 4096, "format": "mxfp4", "bias": True}, {"BLOCK_N": 256}),
        ("w4a16", {"m": 19, "n": 5120, "k": 2880, "format": "nvfp4"}, small),
        ("w8a16", {"m": 256, "n": 1536, "k": 2048, "bias": True}, {"BLOCK_N": 192, "WARPS_N": 12}),
    ]:
        family, problem = families()[f"{op}_wgmma"], get_op(op).problem(**fields)
        kernel = family.render(problem, gpu, {**family.space.default, "STREAM_K": 1, **knobs})
        yield Case(Kind(gpu, family, {}), problem, kernel)


def test_its_kernels_compile_with_room_for_every_slot_and_a_warp_for_every_fragment():
    for _, problem, kernel in streaming_cases(HOPPER):
        compile_cubin(kernel.source, HOPPER.arch)
        rows, columns, blocks = kernel.config["BLOCK_M"], kernel.config["BLOCK_N"], kernel.launch.passes[-2].grid[0]
        assert f"Deal<{blocks}, ceil_div(K, BLOCK_K), {MOST_RUNS}>" in kernel.source
        tiles = -(-problem.m // rows) * -(-problem.n // columns)
        slots = extent_at(kernel.launch.temporaries["pieces"], problem.m) / (4 * rows * columns)
        assert slots == blocks + min(blocks, tiles)
        across, down, _ = (extent_at(size, problem.m) for size in kernel.launch.passes[-1].grid)
        assert 16 * across >= rows // 8 * columns // 16 and down >= tiles % blocks


@pytest.mark.gpu
def test_its_results_match_float64():
    if not device_gpu(0).has("wgmma"):
        pytest.skip("needs wgmma")
    assert [str(failure) for failure in failures(list(streaming_cases(device_gpu(0))))] == []
