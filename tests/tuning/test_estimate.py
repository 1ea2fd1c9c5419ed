import pytest
from support.stored_rows import H100, problem, store, winner

from tunegen.kernels import driver
from tunegen.ops import get_op
from tunegen.tuning import estimate as estimating
from tunegen.tuning.budget import Budget
from tunegen.tuning.estimate import estimate
from tunegen.tuning.settings import TuneSettings

LLAMA = [(4096, 4096), (1024, 4096), (6144, 4096), (14336, 4096), (28672, 4096), (4096, 14336)]


@pytest.fixture
def machine(monkeypatch):
    def have(gpu, cores):
        def device_gpu(index):
            if gpu is None:
                raise driver.NoGpu("none")
            return gpu

        monkeypatch.setattr(driver, "device_gpu", device_gpu)
        monkeypatch.setattr(estimating, "usable_cores", lambda: cores)

    return have


def layers(shapes, buckets=None):
    op = get_op("w4a16")
    return [op.problem(m=m, n=n, k=k) for n, k in shapes for m in buckets or op.buckets]


@pytest.mark.parametrize(("gpu", "cores"), [(H100, 16), (None, 2), (None, 64)])
@pytest.mark.parametrize(("problems", "measured"), [(layers(LLAMA), 5.6 * 60), (layers(LLAMA[:1], [16]), 16)])
def test_the_estimate_is_near_what_an_h100_with_16_cores_took(machine, gpu, cores, problems, measured):
    machine(gpu, cores)
    assert estimate(problems, TuneSettings(), None).seconds == pytest.approx(measured, rel=0.3)


def test_a_gpus_few_cores_slow_a_count_of_trials_but_not_a_duration(machine):
    def seconds(cores, budget):
        machine(H100, cores)
        return estimate(layers(LLAMA), TuneSettings(budget), None).seconds

    assert seconds(2, Budget(trials=500)) > 5 * seconds(16, Budget(trials=500))
    assert seconds(2, Budget(seconds=30)) == seconds(16, Budget(seconds=30))


def test_finished_problems_cost_nothing_unless_they_are_refreshed(machine, toy):
    machine(H100, 16)
    store(winner(problem(1)), winner(problem(4)))
    done, again = (estimate([problem(1), problem(4)], TuneSettings(refresh=each), None) for each in (False, True))
    assert (done.finished, again.finished) == (2, 0)
    assert done.seconds == estimate([], TuneSettings(), None).seconds < again.seconds
