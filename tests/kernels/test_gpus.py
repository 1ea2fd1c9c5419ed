import pytest
from support.stored_rows import store, table, winner

import tunegen
from tunegen.errors import InvalidValue
from tunegen.kernels import gpus
from tunegen.kernels.gpus import Gpu, architecture_name
from tunegen.ops import families, get_op
from tunegen.winners.gpu_names import find_gpu


@pytest.mark.parametrize(
    ("typed", "name"),
    [("sm_90", "sm_90a"), (" SM90a", "sm_90a"), ("sm-86", "sm_86"), ("sm_103", "sm_103a"), ("sm_121f", "sm_121a")],
)
def test_an_architecture_is_read_in_any_spelling(typed, name):
    assert architecture_name(typed) == find_gpu(typed, []).arch == name


@pytest.mark.parametrize(
    ("typed", "reason"),
    [("sm_75", "too old"), ("sm_85", "not an arch"), ("sm_999", "not an arch"), ("hopper", "not an arch")],
)
def test_an_old_or_imaginary_architecture_is_refused(typed, reason):
    with pytest.raises(InvalidValue, match=f"{typed}.* is {reason}"):
        architecture_name(typed)


@pytest.mark.parametrize(
    ("arch", "kib"), [("sm_100", 227), ("sm_103", 227), ("sm_110", 227), ("sm_120", 99), ("sm_121", 99)]
)
def test_every_blackwell_has_its_features(arch, kib):
    gpu = Gpu.of_architecture(arch)
    assert all(map(gpu.has, ["fp8", "fp4", "cluster", "tma", "dependent_launch"])) and not gpu.has("wgmma")
    assert gpu.shared_bytes == kib * 1024


def test_a_gpu_that_only_the_compiler_knows_gets_the_features_of_its_age(monkeypatch):
    monkeypatch.setattr(gpus, "_compilers_architectures", lambda: ["sm_88", "sm_130"])
    older, newer = Gpu.of_architecture("sm_88"), Gpu.of_architecture("sm_130")
    assert [gpu.has("fp8") for gpu in (older, newer)] == [gpu.has("cluster") for gpu in (older, newer)] == [False, True]
    assert not newer.has("fp4")  # its instruction exists only in targets that end in a
    family, problem = families()["w4a16_decode"], get_op("w4a16").problem(m=1, n=4096, k=4096)
    assert family.is_legal(problem, newer, {**family.space.default, "SPLIT_K": 2})


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("B300", "sm_103a"),
        ("NVIDIA GB300", "sm_103a"),
        ("Jetson AGX Thor", "sm_110a"),
        ("GB10", "sm_121a"),
        ("DGX Spark", "sm_121a"),
        ("RTX PRO 6000", "sm_120a"),
        ("NVIDIA RTX PRO 4500 Blackwell", "sm_120a"),
        ("rtx5090d", "sm_120a"),
        ("RTX 6000 Ada", "sm_89"),
        ("RTX A6000", "sm_86"),
        ("Jetson Orin", "sm_87"),
        ("B100", "sm_100a"),
    ],
)
def test_a_gpu_without_winners_is_known_by_its_name(name, arch):
    assert find_gpu(name, [Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132)]).arch == arch


def test_a_winner_stored_as_sm_103_is_served_to_that_gpu(toy, tmp_path):
    row = winner(gpu=Gpu("NVIDIA B300", "sm_103", 148), stages=3)
    tunegen.use_table(table(tmp_path / "table.json", row))
    assert tunegen.lookup(gpu="sm_103", **row.problem).config == row.config
    tunegen.use_table(None)
    store(row)
    assert tunegen.lookup(gpu="B300", **row.problem)[1:] == (row.config, row.time_us, "exact")
