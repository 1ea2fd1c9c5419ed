"""A `Measurer` that answers from a recording, so that the tuner and a cluster can be rehearsed with no GPU."""

import hashlib
from collections.abc import Sequence

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.tuning.measuring import Laps, Measurement, Race, Status
from tunegen.tuning.recordings import Recording
from tunegen.tuning.search import PENDING


class RecordedMeasurer:
    """Every problem gets the recording's scores. Its rows say so, and no real kernel has their hash."""

    nvrtc = driver = "recorded"
    width = PENDING

    def __init__(self, recording: Recording, gpu: Gpu) -> None:
        self._recording, self.gpu = recording, gpu
        self._recorded = set(recording.candidates)

    def candidates(self, problem: Problem, families: Sequence[str]) -> list[Candidate]:
        return [candidate for candidate in self._recording.candidates if candidate.family in families]

    def code_hash(self, problem: Problem, candidate: Candidate) -> str | None:
        text = repr((candidate.family, sorted(candidate.config.items())))
        return hashlib.sha256(text.encode()).hexdigest()[:16] if candidate in self._recorded else None

    def trial(self, problem: Problem, candidate: Candidate, drop_losers: bool) -> Measurement:
        return self.verify(problem, candidate)

    def verify(self, problem: Problem, candidate: Candidate) -> Measurement:
        score, code_hash = self._recording.score(candidate), self.code_hash(problem, candidate) or ""
        if score is None:
            return Measurement(Status.LAUNCH_ERROR, "it failed when it was recorded", code_hash=code_hash)
        return Measurement(Status.OK, "", score, score, code_hash)

    def verify_variants(self, problem: Problem, candidate: Candidate) -> Measurement:
        return Measurement(Status.OK)

    def race(self, problem: Problem, candidates: Sequence[Candidate]) -> Race:
        scores = [score for candidate in candidates if (score := self._recording.score(candidate))]
        return Race([Laps([score], [score]) for score in scores])

    def close(self) -> None:
        pass
