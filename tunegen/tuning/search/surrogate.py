"""The surrogate: a Gaussian process that predicts the speed of one family's configs from those measured so far.

Two configs are alike to the degree exp(-distance). Each knob adds a term for differing at all and, if its values are
numbers, a term for how far apart they are. Both are needed: a block of 64 may be like one of 128 and unlike one of 48.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tunegen.tuning.search.candidates import Knobs

OPTIMISM = 2.0
"""A config's promise is its predicted speed plus this many standard deviations."""

_MOST_LEVELS = 64  # a knob with more values has them binned, to bound the cost
_NOISE = 0.02  # to start with, as a share of the speeds' variance
_LEAST_SPREAD = 0.02  # of speeds, which are at most 1: a few equal results must not make the model certain
_FIT_STEPS = 2  # each forecast goes on from the weights of the last
_LONGEST_STEP = 0.3  # of a fit, in the logarithms of the weights
_PRIOR_VARIANCE = 2  # `_covariance` of a config with itself


class _Feature(NamedTuple):
    """Whether a knob's level is in [low, high]. Configs that disagree on it are `length` times its weight apart."""

    knob: int
    low: int
    high: int
    length: float
    weight: int


class Surrogate:
    """Its arguments and results name configs by their rows in `knobs.levels`."""

    def __init__(self, knobs: Knobs) -> None:
        counts = np.array([len(values) for values in knobs.values.values()], dtype=int)
        bins = np.minimum(counts, _MOST_LEVELS)
        self._levels = (knobs.levels * bins // counts).astype(np.int8)
        features: list[_Feature] = []
        weights: list[int] = []  # to start with, a knob has 2 to share among its terms
        for knob, (values, count) in enumerate(zip(knobs.values.values(), bins, strict=True)):
            ordered = count > 2 and isinstance(values[-1], int | float)
            if count > 1:
                features += [_Feature(knob, level, level, 0.5, len(weights)) for level in range(count)]
                weights.append(1 if ordered else 2)
            if ordered:
                features += [_Feature(knob, level, count, 2 / (count - 1), len(weights)) for level in range(1, count)]
                weights.append(1)
        self._features = np.array(features, dtype=list(_Feature.__annotations__.items()))
        self._prior = np.log([*np.divide(weights, np.count_nonzero(counts > 1)), _NOISE])
        self._log_weights = self._prior.copy()  # the last is the noise's

    def rank(
        self, measured: np.ndarray, speeds: np.ndarray, pending: np.ndarray, options: np.ndarray
    ) -> Iterator[tuple[float, int]]:
        """Yield (promise, option), best first.

        Pending configs, and each option once yielded, count as if measured at their predicted speed. That lowers the
        promise of their likes, so that trials in flight together do not all ask the same question.
        """
        known, unknown = self._encode(np.concatenate([measured, pending])), self._encode(options).astype(np.float32)
        count, deviations = len(measured), speeds - speeds.mean()
        for _ in range(_FIT_STEPS):
            self._fit(known[:count], deviations)

        noise = np.exp(self._log_weights[-1])
        whiten = np.linalg.inv(np.linalg.cholesky(self._covariance(known, known) + noise * np.eye(len(known))))
        evidence = whiten[:count, :count] @ deviations
        spread = max(np.sqrt(np.mean(evidence**2)), _LEAST_SPREAD)
        explained = whiten.astype(np.float32) @ self._covariance(known.astype(np.float32), unknown)
        mean = speeds.mean() + evidence @ explained[:count]
        variance = _PRIOR_VARIANCE - np.einsum("ij,ij->j", explained, explained)

        for _ in options:
            promise = mean + OPTIMISM * spread * np.sqrt(variance.clip(0))
            best = promise.argmax()
            yield float(promise[best]), int(options[best])
            shared = self._covariance(unknown[[best]], unknown)[0] - explained[:, best] @ explained
            shared /= np.sqrt(max(variance[best], 0) + noise)
            explained = np.vstack([explained, shared])
            variance -= shared**2
            mean[best] = -np.inf

    def _encode(self, rows: np.ndarray) -> np.ndarray:
        levels = self._levels[rows][:, self._features["knob"]]
        return ((self._features["low"] <= levels) & (levels <= self._features["high"])).astype(float)

    def _lengths(self) -> np.ndarray:
        return self._features["length"] * np.exp(self._log_weights[self._features["weight"]])

    def _covariance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The 1 is for the unknown mean. For bits, |x - y| = x + y - 2xy, so the distances are a matrix product."""
        lengths = self._lengths().astype(a.dtype)
        return 1 + np.exp((2 * a * lengths) @ b.T - (a @ lengths)[:, None] - b @ lengths)

    def _fit(self, known: np.ndarray, deviations: np.ndarray) -> None:
        """Learn which knobs matter: a bounded step up the marginal likelihood, with a log-normal prior."""
        noise = np.exp(self._log_weights[-1])
        covariance = self._covariance(known, known)
        precision = np.linalg.inv(covariance + noise * np.eye(len(known)))
        residuals = precision @ deviations
        scale = max(deviations @ residuals / len(known), _LEAST_SPREAD**2)
        by_covariance = np.outer(residuals, residuals) / scale - precision
        by_distance = by_covariance * (1 - covariance)
        by_feature = ((by_distance @ (1 - known)) * known).sum(axis=0) * self._lengths()
        gradient = np.append(np.bincount(self._features["weight"], by_feature), np.trace(by_covariance) * noise / 2)
        gradient -= self._log_weights - self._prior
        self._log_weights += _LONGEST_STEP * gradient / np.hypot(gradient, 2)
