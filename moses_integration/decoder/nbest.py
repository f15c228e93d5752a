"""Extraction of the n best derivations from a search graph, with Moses' algorithm.

A path is a sequence of hypotheses from the last phrase back to the first. Every path except the best is a deviation
from a better path: it shares a prefix with that parent, replaces one hypothesis by its `next_recombined`, and then
follows the predecessors. A heap therefore yields the paths in order of score. For each path, the heap holds only the
best deviation that has not been popped.
"""

import heapq
from typing import NamedTuple

import numpy as np

from moses_integration.decoder.search import INITIAL_HYPOTHESIS, NO_INDEX, PruningSettings, search_sentence
from moses_integration.decoder.search_space import SearchSpace
from moses_integration.runtime.hashing import GOLDEN_RATIO, create_index, insert_key, mix_hash
from moses_integration.runtime.jit import inline_kernel, kernel

_N_BEST_FACTOR = 20  # as Moses' ``n-best-factor``: the maximum number of paths for each requested distinct translation

_PATH_STEP = np.dtype(
    [
        ("hypothesis", np.int32),
        ("deviation_cost", np.float32),  # the score lost by deviating here, or infinity if no deviation remains
        ("text_hash", np.uint64),  # of the target words of this step and the earlier steps of the path
    ],
    align=True,
)


class _Deviation(NamedTuple):
    """A path that deviates from the path `parent` at `step_index`. Its `cost` is its negated score."""

    cost: float
    parent: int
    step_index: int


@kernel
def find_best_derivations(
    search_space: SearchSpace, sentence: int, token_count: int, pruning: PruningSettings, rules: np.ndarray, n_best: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search one sentence, and return its best derivations with distinct target text, best first.

    Args:
        search_space: The translation options of a batch of sentences.
        sentence: The index of the sentence in `search_space`.
        token_count: The length of the sentence.
        pruning: The limits of the search.
        rules: The sentence's zones and walls, from `build_reordering_rules`.
        n_best: The maximum number of derivations.

    Returns:
        The option indices of all derivations, concatenated in target order, int32; the number of options of each
        derivation, int64; and the score of each derivation, float64.
    """
    hypotheses, best_hypothesis = search_sentence(search_space, sentence, token_count, pruning, rules)
    paths = np.empty((n_best * _N_BEST_FACTOR, token_count), _PATH_STEP)
    path_lengths = np.empty(len(paths), np.int64)
    path_costs = np.empty(len(paths))
    option_indices = np.empty(n_best * token_count, np.int32)
    lengths = np.empty(n_best, np.int64)
    scores = np.empty(n_best)
    seen_texts = create_index(n_best)
    derivation_count = option_count = 0
    heap = [_Deviation(-np.float64(hypotheses[best_hypothesis]["score"]), NO_INDEX, 0)]
    for path in range(len(paths)):
        if not heap or derivation_count == n_best:
            break
        cost, parent, step_index = heapq.heappop(heap)
        hypothesis_index = best_hypothesis
        if parent != NO_INDEX:
            hypothesis_index = hypotheses[paths[parent, step_index]["hypothesis"]]["next_recombined"]
            paths[parent, step_index]["deviation_cost"] = np.inf
        length, text_hash = _write_path(search_space, hypotheses, paths, path, parent, step_index, hypothesis_index)
        path_lengths[path] = length
        path_costs[path] = cost
        for updated_path in (parent, path):
            best_step = (
                _find_best_deviation(paths, updated_path, path_lengths[updated_path])
                if updated_path != NO_INDEX
                else NO_INDEX
            )
            if best_step != NO_INDEX:
                deviation_cost = path_costs[updated_path] + paths[updated_path, best_step]["deviation_cost"]
                heapq.heappush(heap, _Deviation(deviation_cost, updated_path, best_step))

        if insert_key(seen_texts, text_hash, derivation_count) == derivation_count:
            for k in range(length):
                option_indices[option_count + k] = hypotheses[paths[path, length - 1 - k]["hypothesis"]]["option"]
            option_count += length
            lengths[derivation_count] = length
            scores[derivation_count] = -cost
            derivation_count += 1
    return option_indices[:option_count], lengths[:derivation_count], scores[:derivation_count]


@inline_kernel
def _write_path(
    search_space: SearchSpace,
    hypotheses: np.ndarray,
    paths: np.ndarray,
    path: int,
    parent: int,
    step_index: int,
    hypothesis_index: int,
) -> tuple[int, np.uint64]:
    """Write ``paths[path]``: the steps of `parent` before `step_index`, then `hypothesis_index` and its predecessors.

    Returns:
        The length of the path, and a polynomial hash of its target words that is independent of their segmentation.
    """
    text_hash = np.uint64(0)
    for k in range(step_index):
        text_hash = paths[path, k]["text_hash"] = paths[parent, k]["text_hash"]
        paths[path, k]["hypothesis"] = paths[parent, k]["hypothesis"]
        paths[path, k]["deviation_cost"] = np.inf
    while hypothesis_index != INITIAL_HYPOTHESIS:
        option = search_space.options[hypotheses[hypothesis_index]["option"]]
        for position in range(option["target_end"] - 1, option["target_start"] - 1, -1):
            text_hash = text_hash * GOLDEN_RATIO + mix_hash(search_space.target_ids[position] + 1)
        recombined = hypotheses[hypothesis_index]["next_recombined"]
        step = paths[path, step_index]
        step["hypothesis"] = hypothesis_index
        step["deviation_cost"] = (
            np.inf
            if recombined == NO_INDEX
            else hypotheses[hypothesis_index]["score"] - hypotheses[recombined]["score"]
        )
        step["text_hash"] = text_hash
        step_index += 1
        hypothesis_index = hypotheses[hypothesis_index]["predecessor"]
    return step_index, text_hash


@inline_kernel
def _find_best_deviation(paths: np.ndarray, path: int, length: int) -> int:
    """Return the index of the step of ``paths[path]`` with the lowest deviation cost, or `NO_INDEX` if none remains."""
    best_step = NO_INDEX
    min_cost = np.float32(np.inf)
    for step_index in range(length):
        cost = paths[path, step_index]["deviation_cost"]
        best_step = step_index if cost < min_cost else best_step
        min_cost = min(cost, min_cost)
    return best_step
