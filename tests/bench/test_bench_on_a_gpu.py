import pytest

from tunegen.bench.running import bench
from tunegen.ops import get_op

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("op", "fields", "peers"),
    [
        ("w4a16", {"m": 1, "n": 4096, "k": 4096}, {"tinygemm", "cublas"}),
        ("w8a16", {"m": 1, "n": 4096, "k": 4096, "format": "fp8"}, {"cublas"}),
        ("w4a8", {"m": 256, "n": 4096, "k": 4096}, {"_scaled_mm", "cublas"}),
        ("nvfp4_gemv", {"m": 4096, "k": 4096}, set()),
        ("mm", {"m": 1024, "n": 1024, "k": 1024, "format": "int8"}, {"_int_mm", "cublas"}),
        ("mm", {"m": 1024, "n": 1024, "k": 1024, "format": "fp8", "b_layout": "row"}, {"_scaled_mm", "cublas"}),
    ],
)
def test_the_peers_that_come_with_torch_run(op, fields, peers):
    (comparison,) = bench([get_op(op).problem(**fields)], peers)
    assert comparison.skipped == {}
    assert comparison.times.keys() == {"tuned", "default", "floor", *peers, *["16_bit"] * (op == "w4a8")}
