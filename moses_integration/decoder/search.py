r"""Stack decoding (Koehn, Och and Marcu 2003) that prunes extensions before it queries the language models.

A hypothesis is a translation of some of the source tokens. There is one stack of hypotheses for each number of covered
tokens, and each stack is filled from the earlier ones in four steps:

1. *Collect candidates.* Rank the extensions of earlier hypotheses by a priority in which only the language model scores
   are estimates, and keep the best `pop_limit`. Hypotheses and options are both sorted, so most are never visited.
   Once a stack has overflowed, later stacks use a beam threshold derived from the score range of its candidates.
2. *Score* the candidates in full, which makes each a hypothesis in the search graph.
3. *Recombine.* Among hypotheses with the same state, only the best is extended.
4. *Prune* to the best `stack_size`, by score plus future cost.

For example, "a b" is translated with three phrase pairs, whose log probabilities are -1, -1 and -3, and a distortion
weight of 0.5. Stack 1 gets "x" at -1, and "y" at -1.5, with a distortion of 1. Stack 2 gets "x y" at -2, "z" at -3, and
"y x" at -3.5, with a further distortion of 2. These three are complete, so they recombine and form the n-best list:

>>> from moses_integration.config.reader import build_default_config
>>> from moses_integration.decoder.builtin import BuiltinDecoder
>>> from moses_integration.decoder.settings import SearchSettings
>>> from moses_integration.text.corpus import Corpus
>>> table = getfixture("tmp_path") / "table"
>>> _ = table.write_text("a ||| x ||| 0.36788 1 1 1\na b ||| z ||| 0.04979 1 1 1\nb ||| y ||| 0.36788 1 1 1\n")
>>> decoder = BuiltinDecoder(build_default_config([table], 4, None, None))
>>> weights = {"TranslationModel0": [1, 0, 0, 0], "Distortion0": [0.5], "WordPenalty0": [0], "PhrasePenalty0": [0]}
>>> lists = decoder.translate(Corpus.from_sentences([["a", "b"]]), SearchSettings(n_best=5), weights=weights)
>>> list(zip(lists.text, lists.total_scores.round(2).tolist()))
[(['x', 'y'], -2.0), (['z'], -3.0), (['y', 'x'], -3.5)]

Hot loops cast array indices to ``np.uint64``, which removes numba's check for negative indices.
"""

from typing import NamedTuple

import numpy as np

from moses_integration.config.reordering_types import NEXT, PREVIOUS
from moses_integration.decoder.coverage import (
    NO_SPAN,
    FutureCostTable,
    build_future_cost_table,
    compute_future_cost,
    cover_span,
    is_uncovered,
    overlaps_coverage,
    violates_rules,
)
from moses_integration.decoder.features.basic import compute_distortion
from moses_integration.decoder.features.language_model import score_phrase
from moses_integration.decoder.features.reordering import BLOCK, get_orientation, predict_next_orientation, push_block
from moses_integration.decoder.search_space import SearchSpace
from moses_integration.lm.automaton import get_start_state
from moses_integration.runtime.hashing import compute_table_size, extend_hash, mix_hash
from moses_integration.runtime.jit import inline_kernel, jitable

INITIAL_HYPOTHESIS = 0
"""The index of the empty hypothesis."""
NO_INDEX = -1

HYPOTHESIS = np.dtype(
    [
        ("mask", np.int64),  # with `first_uncovered`, the coverage vector
        ("score", np.float32),
        ("total_score", np.float32),  # `score` plus the future cost
        ("predecessor", np.int32),  # the hypothesis that this one extends
        ("next_recombined", np.int32),  # the next best hypothesis with the same state, or `NO_INDEX`
        ("option", np.int32),  # the last translation option, which covers the source span ``start:end``
        ("start", np.int16),
        ("end", np.int16),
        ("first_uncovered", np.int16),
    ],
    align=True,
)
CANDIDATE = np.dtype(
    [
        ("priority", np.float32),
        ("hypothesis", np.int32),
        ("option", np.int32),
        ("start", np.int16),
        ("end", np.int16),
    ],
    align=True,
)
"""The extension of `hypothesis` by `option`, which covers the source span ``start:end``."""

_RECOMBINATION_SLOT = np.dtype([("key", np.uint64), ("survivor", np.int64)], align=True)
_POSITION_BITS = 16
_BEAM_WIDTH_FACTOR = 1.15  # a stack's beam width, relative to the moving average of earlier stacks
_BEAM_WIDTH_UPDATE_RATE = 0.4  # the weight of the latest stack in that exponential moving average
_MIN_CANDIDATE_FRACTION = 0.1  # of the pop limit; with fewer candidates, collection is repeated without a threshold


class PruningSettings(NamedTuple):
    """The limits of the search for one sentence.

    Attributes:
        pop_limit: The maximum number of candidates that are scored for each stack.
        stack_size: The maximum number of hypotheses of each stack that are extended.
        distortion_limit: The maximum distortion of one extension, from 0 to `MAX_DISTORTION_LIMIT`.
        keep_recombined: Whether to keep all recombined hypotheses, which only n-best lists need.
    """

    pop_limit: int
    stack_size: int
    distortion_limit: int
    keep_recombined: bool


class _SearchGraph(NamedTuple):
    """The hypotheses of one sentence.

    Attributes:
        hypotheses: `HYPOTHESIS` [hypotheses].
        lm_states: int32 [language models, hypotheses].
        blocks: `BLOCK` [hypotheses], the top of each hypothesis' block stack, for hierarchical reordering.
        stacks: int32 [covered token count, rank], the indices of the hypotheses to extend, best first.
        stack_sizes: int64 [covered token count].
    """

    hypotheses: np.ndarray
    lm_states: np.ndarray
    blocks: np.ndarray
    stacks: np.ndarray
    stack_sizes: np.ndarray


@jitable
def search_sentence(
    search_space: SearchSpace, sentence: int, token_count: int, pruning: PruningSettings, rules: np.ndarray
) -> tuple[np.ndarray, int]:
    """Build the search graph of one sentence.

    Args:
        search_space: The translation options of a batch of sentences.
        sentence: The index of the sentence in `search_space`.
        token_count: The length of the sentence.
        pruning: The limits of the search.
        rules: The sentence's zones and walls, from `build_reordering_rules`.

    Returns:
        `HYPOTHESIS` [hypotheses], and the index of the best complete hypothesis. That index is `INITIAL_HYPOTHESIS` if
        `rules` let no hypothesis complete.
    """
    future_costs = build_future_cost_table(search_space, sentence, token_count)
    max_hypotheses = 1 + token_count * pruning.pop_limit
    graph = _SearchGraph(
        np.empty(max_hypotheses, HYPOTHESIS),
        np.empty((len(search_space.language_models.weights), max_hypotheses), np.int32),
        np.empty(max_hypotheses if search_space.is_hierarchical else 1, BLOCK),
        np.full((token_count + 1, pruning.stack_size), INITIAL_HYPOTHESIS, np.int32),
        np.ones(token_count + 1, np.int64),
    )
    candidates = np.empty(2 * pruning.pop_limit, CANDIDATE)
    lm_scores = np.empty(pruning.pop_limit)
    slots = np.empty(compute_table_size(pruning.pop_limit), _RECOMBINATION_SLOT)
    _add_initial_hypothesis(graph, search_space, future_costs)
    hypothesis_count = 1
    beam_width = np.inf  # the moving average of the distance from the best hypothesis to a stack's final threshold
    for covered_count in range(1, token_count + 1):
        best_score = graph.hypotheses[graph.stacks[covered_count - 1, 0]]["total_score"]
        for initial_threshold in (best_score - _BEAM_WIDTH_FACTOR * beam_width, -np.inf):
            candidate_count, threshold = _collect_candidates(
                graph, covered_count, search_space, future_costs, pruning, rules, initial_threshold, candidates
            )
            if candidate_count > _MIN_CANDIDATE_FRACTION * pruning.pop_limit:
                break
        if threshold > -np.inf:
            beam_width = (
                best_score - threshold
                if beam_width == np.inf
                else beam_width + _BEAM_WIDTH_UPDATE_RATE * (best_score - threshold - beam_width)
            )
        is_complete = covered_count == token_count
        _score_language_models(
            graph, hypothesis_count, candidates, candidate_count, search_space, is_complete, lm_scores
        )
        for k in range(candidate_count):
            _add_hypothesis(graph, hypothesis_count + k, candidates, k, lm_scores[k], search_space, future_costs)
        survivor_count = _recombine_hypotheses(
            graph, hypothesis_count, candidate_count, search_space, is_complete, pruning, slots, candidates
        )
        _fill_stack(graph, covered_count, candidates, survivor_count)
        hypothesis_count += candidate_count
    return graph.hypotheses, graph.stacks[token_count, 0]


@inline_kernel
def _add_initial_hypothesis(graph: _SearchGraph, search_space: SearchSpace, future_costs: FutureCostTable) -> None:
    initial = graph.hypotheses[INITIAL_HYPOTHESIS]
    initial["first_uncovered"] = initial["mask"] = initial["start"] = initial["end"] = 0
    initial["predecessor"] = initial["next_recombined"] = initial["option"] = NO_INDEX
    initial["score"] = 0
    initial["total_score"] = compute_future_cost(future_costs, 0.0, 0, 0, 0)
    block = graph.blocks[INITIAL_HYPOTHESIS]
    block["start"] = block["end"] = block["key"] = 0
    for model in range(len(graph.lm_states)):
        graph.lm_states[model, INITIAL_HYPOTHESIS] = get_start_state(search_space.language_models.automata[model])


@inline_kernel
def _score_transition(
    graph: _SearchGraph, hypothesis_index: int, start: int, end: int, search_space: SearchSpace
) -> tuple[int, int, float]:
    """Score the part of an extension that depends on its source span ``start:end``, but not on its option.

    Returns:
        The span's orientation to the last phrase; its orientation to the last block, which is the same without
        hierarchical reordering; and the hypothesis' score plus the distortion and its last option's forward reordering
        scores.
    """
    hypothesis = graph.hypotheses[np.uint64(hypothesis_index)]
    orientation = block_orientation = get_orientation(hypothesis["start"], hypothesis["end"], start, end)
    score = hypothesis["score"] - search_space.distortion_weight * compute_distortion(hypothesis["end"], start)
    if hypothesis_index != INITIAL_HYPOTHESIS:
        score += search_space.options[np.uint64(hypothesis["option"])]["reordering"][NEXT, np.uint64(orientation)]
        if search_space.is_hierarchical:
            block_orientation = get_orientation(
                graph.blocks[hypothesis_index]["start"], graph.blocks[hypothesis_index]["end"], start, end
            )
            is_left_uncovered = is_uncovered(hypothesis["first_uncovered"], hypothesis["mask"], hypothesis["start"] - 1)
            is_right_uncovered = is_uncovered(hypothesis["first_uncovered"], hypothesis["mask"], hypothesis["end"])
            next_orientation = predict_next_orientation(hypothesis["end"], start, is_left_uncovered, is_right_uncovered)
            score += search_space.hierarchical_scores[hypothesis["option"], NEXT, next_orientation]
    return orientation, block_orientation, score


@inline_kernel
def _collect_candidates(
    graph: _SearchGraph,
    covered_count: int,
    search_space: SearchSpace,
    future_costs: FutureCostTable,
    pruning: PruningSettings,
    rules: np.ndarray,
    threshold: float,
    candidates: np.ndarray,
) -> tuple[int, float]:
    """Write to `candidates` the best extensions that cover `covered_count` tokens and have a priority over `threshold`.

    Whenever `candidates` is full, its worse half is discarded, and the lowest remaining priority becomes the threshold.

    Returns:
        The number of candidates, and the final threshold.
    """
    candidate_count = 0
    for length in range(1, min(covered_count + 1, future_costs.span_indices.shape[1])):
        stack = covered_count - length
        for rank in range(graph.stack_sizes[stack]):
            hypothesis_index = graph.stacks[stack, rank]
            hypothesis = graph.hypotheses[hypothesis_index]
            if hypothesis["total_score"] < threshold:
                break
            first_uncovered = int(hypothesis["first_uncovered"])
            mask = hypothesis["mask"]
            # As in Moses, a span that skips `first_uncovered` must end within the distortion limit of it.
            max_start = min(
                first_uncovered + max(pruning.distortion_limit - length, 0), future_costs.token_count - length
            )
            for start in range(first_uncovered, max_start + 1):
                span = future_costs.span_indices[np.uint64(start), np.uint64(length)]
                if span == NO_SPAN or overlaps_coverage(first_uncovered, mask, start, length):
                    continue
                if compute_distortion(hypothesis["end"], start) > pruning.distortion_limit:
                    continue
                end = start + length
                if len(rules) and violates_rules(rules, pruning.distortion_limit, first_uncovered, mask, start, end):
                    continue
                _, orientation, base_priority = _score_transition(graph, hypothesis_index, start, end, search_space)
                orientation = min(orientation, len(search_space.ranked_options) - 1)
                new_first_uncovered, new_mask = cover_span(first_uncovered, mask, start, end)
                base_priority += compute_future_cost(
                    future_costs, search_space.distortion_weight, new_first_uncovered, new_mask, end
                )
                for index in range(search_space.span_offsets[span], search_space.span_offsets[span + 1]):
                    ranked_option = search_space.ranked_options[np.uint64(orientation), np.uint64(index)]
                    priority = base_priority + ranked_option["priority"]
                    if priority <= threshold:
                        break
                    candidate = candidates[np.uint64(candidate_count)]
                    candidate["priority"] = priority
                    candidate["hypothesis"] = hypothesis_index
                    candidate["option"] = ranked_option["option"]
                    candidate["start"] = start
                    candidate["end"] = end
                    candidate_count += 1
                    if candidate_count == len(candidates):
                        candidate_count = pruning.pop_limit
                        threshold = _select_best_candidates(candidates, len(candidates), candidate_count)
    if candidate_count > pruning.pop_limit:
        return pruning.pop_limit, _select_best_candidates(candidates, candidate_count, pruning.pop_limit)
    return candidate_count, threshold


@inline_kernel
def _score_language_models(
    graph: _SearchGraph,
    first_hypothesis: int,
    candidates: np.ndarray,
    candidate_count: int,
    search_space: SearchSpace,
    is_complete: bool,
    scores: np.ndarray,
) -> None:
    """Write candidate k's weighted language model score to ``scores[k]``, and its states to `graph`.

    Candidate k will become the hypothesis ``first_hypothesis + k``.
    """
    for k in range(candidate_count):
        scores[k] = 0
    models = search_space.language_models
    for model in range(len(models.weights)):
        automaton = models.automata[model]
        cache = models.caches[model]
        word_ids = models.word_ids[model]
        states = graph.lm_states[model]
        for k in range(candidate_count):
            option = search_space.options[np.uint64(candidates[k]["option"])]
            state = states[np.uint64(candidates[k]["hypothesis"])]
            score, state = score_phrase(
                automaton, cache, state, word_ids, option["target_start"], option["target_end"], is_complete
            )
            scores[k] += models.weights[model] * score
            states[first_hypothesis + k] = state


@inline_kernel
def _add_hypothesis(
    graph: _SearchGraph,
    hypothesis_index: int,
    candidates: np.ndarray,
    candidate_index: int,
    lm_score: float,
    search_space: SearchSpace,
    future_costs: FutureCostTable,
) -> None:
    """Score a candidate in full, and store it in `graph` at `hypothesis_index`."""
    candidate = candidates[candidate_index]
    start = np.int64(candidate["start"])
    end = np.int64(candidate["end"])
    predecessor = graph.hypotheses[np.uint64(candidate["hypothesis"])]
    option = search_space.options[np.uint64(candidate["option"])]
    orientation, block_orientation, score = _score_transition(graph, candidate["hypothesis"], start, end, search_space)
    if search_space.is_hierarchical:
        score += search_space.hierarchical_scores[candidate["option"], PREVIOUS, block_orientation]
        push_block(graph.blocks, hypothesis_index, candidate["hypothesis"], start, end)
    first_uncovered, mask = cover_span(np.int64(predecessor["first_uncovered"]), predecessor["mask"], start, end)
    future_cost = 0.0
    if first_uncovered < future_costs.token_count:
        future_cost = (
            compute_future_cost(future_costs, search_space.distortion_weight, first_uncovered, mask, end)
            + option["max_forward_score"]
        )
    hypothesis = graph.hypotheses[hypothesis_index]
    hypothesis["score"] = score + option["score"] + option["reordering"][PREVIOUS, np.uint64(orientation)] + lm_score
    hypothesis["total_score"] = hypothesis["score"] + future_cost
    hypothesis["predecessor"] = candidate["hypothesis"]
    hypothesis["next_recombined"] = NO_INDEX
    hypothesis["option"] = candidate["option"]
    hypothesis["start"] = start
    hypothesis["end"] = end
    hypothesis["first_uncovered"] = first_uncovered
    hypothesis["mask"] = mask


@inline_kernel
def _hash_state(graph: _SearchGraph, hypothesis_index: int, search_space: SearchSpace) -> np.uint64:
    """Return the recombination key of an incomplete hypothesis: a hash of all state that affects its extensions."""
    hypothesis = graph.hypotheses[hypothesis_index]
    start_offset = hypothesis["start"] - hypothesis["first_uncovered"]
    # The start of the last phrase affects later scores only if the next phrase can have the swap orientation.
    allows_swap = start_offset > 0 and not overlaps_coverage(0, hypothesis["mask"], start_offset - 1, 1)
    positions = np.int64(hypothesis["first_uncovered"])
    positions = positions << _POSITION_BITS | np.int64(hypothesis["end"])
    positions = positions << _POSITION_BITS | (start_offset if allows_swap else 0)
    key = extend_hash(hypothesis["mask"], search_space.options[hypothesis["option"]]["forward_hash"])
    key = extend_hash(key, positions)
    if search_space.is_hierarchical:
        key = extend_hash(key, graph.blocks[hypothesis_index]["key"])
    for model in range(len(graph.lm_states)):
        key = extend_hash(key, graph.lm_states[model, hypothesis_index])
    return key


@inline_kernel
def _recombine_hypotheses(
    graph: _SearchGraph,
    first_hypothesis: int,
    hypothesis_count: int,
    search_space: SearchSpace,
    is_complete: bool,
    pruning: PruningSettings,
    slots: np.ndarray,
    survivors: np.ndarray,
) -> int:
    """Write the best new hypothesis of each state to `survivors`, and link the others to it by `next_recombined`.

    `survivors` has the dtype `CANDIDATE`. `slots` is a buffer for a hash table of the states, with linear probing.

    Returns:
        The number of survivors.
    """
    slot_count = compute_table_size(hypothesis_count)
    for slot in range(slot_count):
        slots[slot]["survivor"] = NO_INDEX
    survivor_count = 0
    for hypothesis_index in range(first_hypothesis, first_hypothesis + hypothesis_count):
        key = np.uint64(0) if is_complete else _hash_state(graph, hypothesis_index, search_space)
        slot = np.int64(mix_hash(key)) & (slot_count - 1)
        while slots[slot]["survivor"] != NO_INDEX and slots[slot]["key"] != key:
            slot = (slot + 1) & (slot_count - 1)
        if slots[slot]["survivor"] == NO_INDEX:
            slots[slot]["key"] = key
            slots[slot]["survivor"] = survivor_count
            survivors[survivor_count]["hypothesis"] = NO_INDEX
            survivor_count += 1
        survivor = survivors[slots[slot]["survivor"]]
        hypothesis = graph.hypotheses[hypothesis_index]
        if survivor["hypothesis"] == NO_INDEX or (
            hypothesis["score"] > graph.hypotheses[survivor["hypothesis"]]["score"]
        ):
            hypothesis["next_recombined"] = survivor["hypothesis"]
            survivor["hypothesis"] = hypothesis_index
            survivor["priority"] = hypothesis["total_score"]
        elif pruning.keep_recombined:
            _insert_recombined(graph.hypotheses, survivor["hypothesis"], hypothesis_index)
    return survivor_count


@inline_kernel
def _insert_recombined(hypotheses: np.ndarray, better_index: int, hypothesis_index: int) -> None:
    """Insert a hypothesis into the linked list that starts at `better_index`, which is sorted by descending score."""
    worse_index = hypotheses[better_index]["next_recombined"]
    while worse_index != NO_INDEX and hypotheses[worse_index]["score"] >= hypotheses[hypothesis_index]["score"]:
        better_index = worse_index
        worse_index = hypotheses[better_index]["next_recombined"]
    hypotheses[hypothesis_index]["next_recombined"] = worse_index
    hypotheses[better_index]["next_recombined"] = hypothesis_index


@inline_kernel
def _fill_stack(graph: _SearchGraph, covered_count: int, survivors: np.ndarray, survivor_count: int) -> None:
    """Apply histogram pruning to `survivors`, and store the remainder in the stack `covered_count`, best first."""
    stack_size = min(survivor_count, graph.stacks.shape[1])
    _select_best_candidates(survivors, survivor_count, stack_size)
    _sort_candidates(survivors, stack_size)
    graph.stack_sizes[covered_count] = stack_size
    for rank in range(stack_size):
        graph.stacks[covered_count, rank] = survivors[rank]["hypothesis"]


@inline_kernel
def _select_best_candidates(candidates: np.ndarray, candidate_count: int, keep_count: int) -> float:
    """Move the best `keep_count` of the first `candidate_count` candidates to the front, by quickselect.

    Returns:
        The priority of the last kept candidate. If any candidate was discarded, it is the minimum of those kept.
    """
    low = 0
    high = candidate_count
    while keep_count < candidate_count and high - low > 1:
        first = candidates[low]["priority"]
        middle = candidates[(low + high) // 2]["priority"]
        last = candidates[high - 1]["priority"]
        pivot = max(min(first, middle), min(max(first, middle), last))  # the median of three
        boundary = low
        for k in range(low, high):  # a branchless partition, since the comparison is unpredictable
            is_better = candidates[np.uint64(k)]["priority"] > pivot
            _swap_candidates(candidates, k, boundary)
            boundary += is_better
        if boundary == low:  # the pivot is the maximum of the range, so move the candidates that equal it to the front
            for k in range(low, high):
                is_equal = not candidates[np.uint64(k)]["priority"] < pivot
                _swap_candidates(candidates, k, boundary)
                boundary += is_equal
            if boundary >= keep_count:
                break
        if boundary >= keep_count:
            high = boundary
        else:
            low = boundary
    return candidates[keep_count - 1]["priority"]


@inline_kernel
def _sort_candidates(candidates: np.ndarray, candidate_count: int) -> None:
    """Shell sort the first `candidate_count` candidates by descending priority, with Knuth's steps 1, 4, 13, ..."""
    step = 1
    while step * 9 < candidate_count:
        step = 3 * step + 1
    while step:
        for k in range(step, candidate_count):
            while k >= step and candidates[k - step]["priority"] < candidates[k]["priority"]:
                _swap_candidates(candidates, k, k - step)
                k -= step
        step //= 3


@inline_kernel
def _swap_candidates(candidates: np.ndarray, i: int, j: int) -> None:
    first = candidates[np.uint64(i)]
    second = candidates[np.uint64(j)]
    first["priority"], second["priority"] = second["priority"], first["priority"]
    first["hypothesis"], second["hypothesis"] = second["hypothesis"], first["hypothesis"]
    first["option"], second["option"] = second["option"], first["option"]
    first["start"], second["start"] = second["start"], first["start"]
    first["end"], second["end"] = second["end"], first["end"]
