"""Choosing the weights of a mixture of phrase tables by the cross-entropy of a dev set's phrase pairs (Sennrich 2012).

The first table gives two dev pairs the probabilities 0.5 and 0, and the second 0 and 0.5. The first pair is three times
as frequent:

>>> probabilities = np.array([[[0.5, 0.5], [0.0, 0.0]], [[0.0, 0.0], [0.5, 0.5]]])
>>> dev_pairs = DevPairs.from_probabilities(probabilities, frequencies=np.array([3, 1]))
>>> dev_pairs.optimize_weights().round(2).tolist()
[0.75, 0.25]
"""

from dataclasses import dataclass

import numpy as np

from moses_integration.phrase_table.phrase_pairs import PAIR_COUNT

_MAX_LOG_RATIO = np.log(1e4)  # between the largest and the smallest weight
_MIN_LOG_STEP = 1e-3
_MIN_IMPROVEMENT = 1e-10  # bits
_MIN_PROBABILITY = 1e-44


@dataclass(frozen=True)
class DevPairs:
    """The distinct phrase pairs of a dev set that at least one table has.

    With the table weights w, a pair's probability in one direction is the sum of w times its `numerators`, divided by
    the sum of w times its `denominators`.

    Attributes:
        numerators: [pairs, (p(f|e), p(e|f)), tables].
        denominators: The same shape.
        frequencies: The number of instances of each pair in the dev set.
    """

    numerators: np.ndarray
    denominators: np.ndarray
    frequencies: np.ndarray

    @classmethod
    def from_counts(cls, counts: np.ndarray, frequencies: np.ndarray) -> DevPairs:
        """Describe a combination by weighted counts. Pairs that no table has are dropped.

        Args:
            counts: [pairs, tables, (c(e), c(f), c(f,e))]. A table may have a phrase's count without having the pair.
            frequencies: The number of instances of each pair in the dev set.

        Returns:
            The pairs.
        """
        is_known = counts[:, :, PAIR_COUNT].any(axis=1)
        known_counts = counts[is_known].transpose(0, 2, 1).astype(np.float64)
        return cls(known_counts[:, [PAIR_COUNT] * 2], known_counts[:, :PAIR_COUNT], frequencies[is_known])

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, frequencies: np.ndarray) -> DevPairs:
        """Describe a linear interpolation. Pairs that no table has are dropped.

        Args:
            probabilities: [pairs, tables, (p(f|e), p(e|f))], which are 0 if the table lacks the pair.
            frequencies: The number of instances of each pair in the dev set.

        Returns:
            The pairs.
        """
        is_known = probabilities.any(axis=(1, 2))
        numerators = probabilities[is_known].transpose(0, 2, 1)
        return cls(numerators, np.ones_like(numerators), frequencies[is_known])

    def compute_cross_entropy(self, weights: np.ndarray) -> float:
        """Return the bits per dev instance, averaged over both directions, with one of `weights` for each table."""
        numerators, denominators = (
            np.einsum("pdt,t->pd", terms, weights) for terms in (self.numerators, self.denominators)
        )
        probabilities = np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)
        log_probabilities = np.log2(np.maximum(probabilities, _MIN_PROBABILITY))
        return -float((self.frequencies @ log_probabilities).mean() / max(self.frequencies.sum(), 1))

    def optimize_weights(self) -> np.ndarray:
        """Minimise the cross-entropy by a compass search over the logarithms of the weights.

        Returns:
            One weight for each table. They sum to 1, and no weight exceeds 10,000 times another. Without pairs, they
            are uniform.
        """
        log_weights = np.zeros(self.numerators.shape[-1])
        directions = np.vstack([np.eye(len(log_weights)), -np.eye(len(log_weights))])
        best_cross_entropy = self.compute_cross_entropy(np.exp(log_weights))
        step = 1.0
        while step >= _MIN_LOG_STEP:
            candidates = log_weights + step * directions
            candidates = np.maximum(candidates - candidates.max(axis=1, keepdims=True), -_MAX_LOG_RATIO)
            cross_entropies = [self.compute_cross_entropy(np.exp(candidate)) for candidate in candidates]
            if min(cross_entropies) < best_cross_entropy - _MIN_IMPROVEMENT:
                best_cross_entropy = min(cross_entropies)
                log_weights = candidates[np.argmin(cross_entropies)]
            else:
                step /= 2
        weights = np.exp(log_weights)
        return weights / weights.sum()
