"""Replay: the tuner's search, run against a recording."""

import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunegen.errors import InvalidValue
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.recordings import Recording
from tunegen.tuning.search import PENDING, Search
from tunegen.tuning.search.choice import DEFAULT_SAMPLER, SamplerChoice

MOST_SEEDS = 10_000
MOST_TRIALS = 1_000_000


@dataclass(frozen=True)
class Shares:
    """A share is the best recorded score over the best found, and 0 where only failures were found."""

    mean: float
    worst: float


def replay(recording: Recording, budget: int, seeds: int, sampler: SamplerChoice = DEFAULT_SAMPLER) -> Shares:
    """Search with the seeds 0, 1, ... and `budget` trials each. A failed config costs a trial."""
    if budget < 1:
        raise InvalidValue(f"budget must be at least 1, not {budget}")
    if not 1 <= seeds <= MOST_SEEDS:
        raise InvalidValue(f"seeds must be 1 to {MOST_SEEDS:,}, not {seeds}")
    if (total := min(budget, len(recording.candidates)) * seeds) > MOST_TRIALS:
        raise InvalidValue(f"the budget times the seeds is {total:,} trials; the limit is {MOST_TRIALS:,}")
    if (best := recording.best) is None:
        raise InvalidValue("every config of the recording failed, so there is no best to find")

    def share(seed: int) -> float:
        scores = map(recording.score, trials(recording, budget, seed, sampler=sampler))
        return max((best / score for score in scores if score), default=0.0)

    shares = list(map(share, range(seeds)))
    return Shares(statistics.fmean(shares), min(shares))


def trials(
    recording: Recording,
    budget: int,
    seed: int,
    starts: Iterable[Candidate] = (),
    sampler: SamplerChoice = DEFAULT_SAMPLER,
) -> Iterator[Candidate]:
    """The candidates that one search tries. It hears of each as late as it would while the tuner compiles ahead."""
    search = Search(recording.legal, starts, seed, sampler)
    pending: deque[Candidate] = deque()
    for _ in range(budget):
        if len(pending) == PENDING:
            oldest = pending.popleft()
            search.tell(oldest, recording.score(oldest))
        if (candidate := search.ask()) is None:
            return
        pending.append(candidate)
        yield candidate
