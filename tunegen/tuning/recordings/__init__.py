"""Recordings: search spaces measured in full, which stand in for a GPU."""

import gzip
import io
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.files import StrPath, read_at_most, text_stream, user_path
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.recordings.other_tuners import read_json
from tunegen.tuning.recordings.sweeps import Scored, read_sweep
from tunegen.tuning.search.candidates import CandidateSet

MOST_BYTES = 2**29
MOST_PIPED_BYTES = 2**28  # a pipe cannot be measured before it is held
MOST_CONFIGS = 1_000_000


class Recording:
    """The score of every candidate: a time, or None where it failed. One recorded twice has its last score."""

    def __init__(self, measurements: Iterable[Scored]) -> None:
        measurements = list(measurements)
        self.legal = CandidateSet(candidate for candidate, _ in measurements)
        self.candidates = self.legal.candidates
        self._scores = {self.legal.find(candidate): score for candidate, score in measurements}
        self.best = min((score for score in self._scores.values() if score is not None), default=None)
        self.failed = sum(score is None for score in self._scores.values())

    def score(self, candidate: Candidate) -> float | None:
        """None too for a candidate that was not recorded."""
        return self._scores.get(self.legal.find(candidate))


def read_recording(given: StrPath) -> Recording:
    """Read a tunegen sweep, a Kernel Tuner cache or a T4 file, gzipped or not. The content tells which it is."""
    path = user_path(given)
    try:
        with path.open("rb") as file:
            text = text_stream(_unpacked(file, path), "backslashreplace")  # so that unlike names stay unlike
            is_json = text.read(2**16).lstrip().startswith(("{", "["))
            text.seek(0)
            recording = Recording((read_json if is_json else read_sweep)(text, MOST_CONFIGS))
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise InvalidValue(f"{given}: {getattr(error, 'strerror', None) or error}") from None
    if not recording.candidates:
        raise InvalidValue(f"{given}: no config is recorded in it")
    return recording


def _unpacked(file: Any, path: Path) -> Any:
    """Its size is checked before any of it is kept."""
    if not path.is_file():
        file = io.BytesIO(read_at_most(file, MOST_PIPED_BYTES, "it"))
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if packed:
        file = gzip.GzipFile(fileobj=file)
        while file.tell() <= MOST_BYTES and file.read(2**20):
            pass
    if (file.tell() if packed else file.seek(0, io.SEEK_END)) > MOST_BYTES:
        raise InvalidValue(f"it holds more than the limit of {MOST_BYTES >> 20:,} MiB")
    return file
