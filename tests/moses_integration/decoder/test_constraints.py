"""Forced translations, zones, walls and option providers, against an exhaustive search."""

import math
import random
from itertools import pairwise, permutations

import numpy as np
import pytest

from moses_integration.config.reader import build_default_config
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.decoder.settings import SearchSettings
from moses_integration.decoder.source import Constraints, ForcedTranslation, OverlapPolicy, SourceBatch, SourceSentence
from moses_integration.runtime.validation import ValidationError
from tests.helpers import make_corpus
from tests.moses_integration.decoder.test_decoder import PositionScorer, write_random_model


def make_batch(*sentences):
    return SourceBatch.from_source_sentences(
        [SourceSentence.from_tokens(text.split(), constraints) for text, constraints in sentences]
    )


def draw_constraints(rng, length):
    def draw_span():
        start = rng.randrange(length)
        return start, rng.randint(start + 1, min(start + 3, length))

    translations = []
    for _ in range(rng.randint(0, 2)):
        span = draw_span()
        policy = rng.choice(list(OverlapPolicy))
        for _ in range(rng.randint(1, 2)):
            target = rng.choices("xyzq", k=rng.choice([1, 1, 2]))
            translations.append(ForcedTranslation(*span, target, rng.uniform(0.1, 1), policy))
    zones = [draw_span() for _ in range(rng.randint(0, 2))]
    return Constraints(translations, zones, rng.sample(range(length + 1), rng.randint(0, 2)))


def list_options(tokens, start, end, constraints, weights, tables):
    """Return (target, score) for each option of a span."""

    def is_allowed(target):
        overlapping = [forced for forced in constraints.translations if forced.start < end and start < forced.end]
        tested = [forced for forced in overlapping if forced.policy == OverlapPolicy.CONSTRAINT][:1]
        tested += [forced for forced in overlapping if forced.policy in (OverlapPolicy.EXCLUSIVE, OverlapPolicy.STRICT)]
        unmatched = target  # each target word is one letter
        for span_start, span_end, policy in dict.fromkeys((*forced[:2], forced.policy) for forced in tested):
            if policy == OverlapPolicy.EXCLUSIVE or start > span_start or end < span_end:
                return False
            alternatives = [other for other in tested if (*other[:2], other.policy) == (span_start, span_end, policy)]
            text = unmatched if policy == OverlapPolicy.STRICT else target
            matches = [" ".join(other.target) for other in alternatives if " ".join(other.target) in text]
            if not matches:
                return False
            if policy == OverlapPolicy.STRICT:
                unmatched = unmatched.replace(max(matches, key=len), "_", 1)
        return True

    options = [
        (target, np.dot(weights[f"TranslationModel{index}"], np.log(scores)))
        for index, table in enumerate(tables)
        for (source, target), scores in table.items()
        if source == " ".join(tokens[start:end]) and is_allowed(target)
    ]
    options += [
        (" ".join(forced.target), np.mean(weights["TranslationModel0"]) * math.log(forced.probability))
        for forced in constraints.translations
        if forced[:2] == (start, end)
    ]
    return options or [(tokens[start], -100 * weights["UnknownWordPenalty0"][0])] * (end == start + 1)


def is_valid_order(spans, constraints, limit):
    """Return whether a complete sequence of source spans respects the distortion limit, the zones and the walls."""
    steps = {position: step for step, span in enumerate(spans) for position in range(*span)}
    first_uncovered_positions = [min(start for start, _ in spans[step:]) for step in range(len(spans))]
    if any(abs(start - last_end) > limit for (_, last_end), (start, _) in pairwise([(0, 0), *spans])):
        return False
    if any(
        start > first_uncovered and end - first_uncovered > limit
        for (start, end), first_uncovered in zip(spans, first_uncovered_positions, strict=True)
    ):
        return False
    for zone_start, zone_end in constraints.zones:
        zone_steps = sorted({steps[position] for position in range(zone_start, zone_end)})
        is_contiguous = zone_steps[-1] - zone_steps[0] == len(zone_steps) - 1
        ends_last = spans[steps[zone_end - 1]][1] == zone_end or steps[zone_end - 1] == zone_steps[-1]
        exceeds_limit = any(
            spans[step][0] > first_uncovered_positions[step] and zone_end - first_uncovered_positions[step] > limit
            for step in zone_steps
        )
        if not is_contiguous or not ends_last or exceeds_limit:
            return False
    for wall in constraints.walls:
        scope = range(len(steps))
        for zone in (range(*zone) for zone in constraints.zones if zone[0] < wall < zone[1]):
            if not set(zone) >= set(scope):
                scope = zone
        if any(steps[left] > steps[right] for left in scope for right in scope if left < wall <= right):
            return False
    return True


def search_exhaustively(tokens, constraints, limit, scorer_weights, config, tables, reordering, lms):
    """Return the best score of each translation."""
    weights = config.weights
    best_scores = {}
    options = {
        (start, end): list_options(tokens, start, end, constraints, weights, tables)
        for start in range(len(tokens))
        for end in range(start + 1, len(tokens) + 1)
    }

    def generate_orders(uncovered):
        if not uncovered:
            yield []
        for span in options:
            if options[span] and uncovered.issuperset(range(*span)):
                yield from ([span, *rest] for rest in generate_orders(uncovered.difference(range(*span))))

    def extend_hypothesis(spans, last_span, forward_scores, text, score):
        if not spans:
            score += math.log(10) * sum(weights[f"LM{k}"][0] * lm.score(text) for k, lm in enumerate(lms))
            best_scores[text] = max(score, best_scores.get(text, -math.inf))
            return
        start, end = spans[0]
        orientation = 0 if start == last_span[1] else 1 if end == last_span[0] else 2
        for target, step_score in options[start, end]:
            pair = " ".join(tokens[start:end]), target
            scores = np.log(reordering.get(pair, [1] * 6)) * weights["LexicalReordering0"]
            step_score += scores[orientation] + forward_scores[orientation]
            step_score += weights["PhrasePenalty0"][0] - weights["WordPenalty0"][0] * len(target.split())
            step_score -= weights["Distortion0"][0] * abs(start - last_span[1])
            step_score += np.dot(scorer_weights, PositionScorer.compute_values(start, end, target.split()))
            extend_hypothesis(spans[1:], spans[0], scores[3:], f"{text} {target}".strip(), score + step_score)

    for spans in generate_orders(set(range(len(tokens)))):
        if is_valid_order(spans, constraints, limit):
            extend_hypothesis(spans, (0, 0), [0, 0, 0], "", 0.0)
    return best_scores


@pytest.mark.parametrize("seed", range(6))
def test_n_best_lists_equal_exhaustive_search(write, seed):
    rng = random.Random(seed)
    config, tables, reordering, lms = write_random_model(rng, write, lm_count=seed % 2)
    sentences = [rng.choices("abc", k=rng.randint(2, 4)) for _ in range(20)]
    constraints = [draw_constraints(rng, len(tokens)) for tokens in sentences]
    batch = make_batch(*zip(map(" ".join, sentences), constraints, strict=True))
    limit = [2, 3, 6][seed % 3]
    scorers = [PositionScorer()] if seed > 2 else []
    scorer_weights = [0.7, -0.2] if scorers else [0, 0]
    lists = BuiltinDecoder(config).translate(
        batch,
        SearchSettings(50_000, limit, 100),
        weights={PositionScorer.name: scorer_weights},
        scorers=scorers,
        threads=2,
    )
    for index, (start, end) in enumerate(pairwise(lists.offsets.tolist())):
        expected = search_exhaustively(
            sentences[index], constraints[index], limit, scorer_weights, config, tables, reordering, lms
        )
        total_scores = lists.total_scores[start:end]
        assert len(total_scores) >= min(3, len(expected))
        assert total_scores == pytest.approx([expected[" ".join(text)] for text in lists.text[start:end]], abs=2e-3)
        assert total_scores == pytest.approx(sorted(expected.values(), reverse=True)[: len(total_scores)], abs=2e-3)


@pytest.fixture
def decoder(write):
    entries = ["a ||| A", "b ||| B", "c ||| C", "d ||| D", "a b ||| A+ B+"]
    return BuiltinDecoder(
        build_default_config([write("table", [f"{entry} ||| 0.5 0.5 0.5 0.5" for entry in entries])], 4, None, None)
    )


def test_zones_and_walls_permit_exactly_the_valid_orders(decoder):
    rng = random.Random(1)
    tokens = list("uvwxyz")  # unknown, so each is copied and the translation shows their order
    for _ in range(20):
        zones = [tuple(sorted(rng.sample(range(7), 2))) for _ in range(rng.randint(0, 2))]
        constraints = Constraints([], zones, rng.sample(range(7), rng.randint(0, 2)))
        limit = rng.choice([3, 4, 6])
        lists = decoder.translate(make_batch((" ".join(tokens), constraints)), SearchSettings(10_000, limit, 720))
        orders = ([(position, position + 1) for position in order] for order in permutations(range(6)))
        valid_orders = [spans for spans in orders if is_valid_order(spans, constraints, limit)]
        assert sorted(lists.text) == [[tokens[start] for start, _ in spans] for spans in valid_orders]


@pytest.mark.parametrize("pop_limit", [1, 3, 50])
def test_search_completes_under_crossing_zones_with_low_pop_limit(decoder, pop_limit):
    rng = random.Random(pop_limit)
    zones = [[(start, start + 3) for start in rng.sample(range(9), 4)] for _ in range(30)]
    batch = make_batch(*(("c d " * 6, Constraints(zones=sentence_zones)) for sentence_zones in zones))
    lists = decoder.translate(batch, SearchSettings(pop_limit), weights={"Distortion0": [-1.0]})
    for phrases, sentence_zones in zip(lists.get_best_traces(), zones, strict=True):
        spans = [(phrase.start, phrase.end) for phrase in phrases]
        assert len(spans) == 12
        assert is_valid_order(spans, Constraints(zones=sentence_zones), 6)


def test_forced_span_may_exceed_max_phrase_length_and_coverage_mask(decoder):
    constraints = Constraints([ForcedTranslation(1, 101, ["long"]), ForcedTranslation(101, 102, [])], [(0, 102)], [90])
    lists = decoder.translate(make_batch(("c " * 103, constraints)), SearchSettings(distortion_limit=-1))
    assert list(lists.text) == [["C", "long", "C"]]


@pytest.mark.parametrize(
    ("policy", "second_target", "expected"),
    [
        (OverlapPolicy.CONSTRAINT, "other", ["A+", "B+"]),
        (OverlapPolicy.STRICT, "other", ["A+", "other"]),
        (OverlapPolicy.STRICT, "A+", ["A+", "A+"]),
        (OverlapPolicy.STRICT, "B+", ["A+", "B+"]),
    ],
)
def test_only_strict_policy_tests_every_covered_span(decoder, policy, second_target, expected):
    forced = [ForcedTranslation(k, k + 1, [word], 1e-9, policy) for k, word in enumerate(["A+", second_target])]
    assert list(decoder.translate(make_batch(("a b", Constraints(forced)))).text) == [expected]


def test_option_provider_adds_options_to_each_sentence(decoder):
    class TermProvider:
        def provide_options(self, sentence):
            for position, token in enumerate(sentence.tokens):
                if token == "b":
                    yield ForcedTranslation(position, position + 1, ["B+"], 0.01, OverlapPolicy.STRICT)

    batch = SourceBatch.from_corpus(make_corpus("c b", "", "a b", "d")).with_options(TermProvider())
    lists = decoder.translate(batch, threads=2)
    assert list(lists.text) == [["C", "B+"], [], ["A+", "B+"], ["D"]]
    assert lists.features["TranslationModel0"][0] == pytest.approx([math.log(0.5) + math.log(0.01) / 4] * 4)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (Constraints(zones=[(1, 1)]), "span 1:1"),
        (Constraints([ForcedTranslation(1, 3, ["x"])]), "span 1:3"),
        (Constraints(walls=[-1]), "wall must be between 0 and 2"),
        (Constraints([ForcedTranslation(0, 1, ["x"], math.nan)]), "probability"),
        (Constraints([ForcedTranslation(0, 1, "word")]), "sequence of tokens"),
    ],
)
def test_invalid_constraint_is_rejected(constraints, message):
    with pytest.raises(ValidationError, match=f"sentence 2: .*{message}"):
        make_batch(("a", Constraints()), ("a b", constraints))


def test_token_substitution_keeps_permutation_and_constraints_consistent():
    constraints = Constraints([ForcedTranslation(1, 2, ["X"])], [(0, 1)], [2])
    sentence = SourceSentence(["ab", "x§1", "x"], ["x", "x", "ab"], [2, 1, 0], constraints)
    batch = SourceBatch.from_source_sentences([sentence, sentence])[1:]
    substituted, original_positions = batch.substitute_tokens(lambda token: ["a", "b"] * (token == "ab"), max_tokens=4)
    shifted = Constraints([ForcedTranslation(2, 3, ["X"])], [(0, 2)], [3])
    assert substituted.get_source_sentence(0) == (["a", "b", "x§1", "x"], ["x", "x", "a", "b"], [2, 3, 1, 0], shifted)
    assert original_positions.tolist() == [0, 0, 1, 2]
    assert batch.substitute_tokens(lambda token: ["a", "b"], max_tokens=4)[0].get_source_sentence(0) == sentence
