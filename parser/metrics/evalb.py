"""Labelled bracket scores, after Sekine and Collins' EVALB."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from parser.metrics.attachment import AttachmentScores
from parser.trees.tree import PUNCTUATION_TAGS, ROOT_LABELS, Span, Tree, replace_leaves, strip_function_tags

_TRACE_TAG = "-NONE-"
_LENGTH_BUCKETS = {"1-10": 10, "11-20": 20, "21-30": 30, "31-40": 40, "41+": math.inf}  # the maximum length by name


@dataclass(frozen=True)
class EvalbParameters:
    """The content of an EVALB parameter file. The defaults are Collins', with all common root labels deleted.

    Attributes:
        labeled: ``LABELED``, whether a bracket's label must match too.
        cutoff: ``CUTOFF_LEN``, the maximum sentence length of the second summary.
        deleted: ``DELETE_LABEL``, the labels and tags that are not scored.
        deleted_for_length: ``DELETE_LABEL_FOR_LENGTH``, the tags whose words do not count towards a sentence's length.
        equal_labels: ``EQ_LABEL``, the canonical form of each label that has an equivalent.
        equal_words: ``EQ_WORD``, the same for words.
    """

    labeled: bool = True
    cutoff: int = 40
    deleted: frozenset[str] = ROOT_LABELS | PUNCTUATION_TAGS | {_TRACE_TAG}
    deleted_for_length: frozenset[str] = frozenset({_TRACE_TAG})
    equal_labels: Mapping[str, str] = field(default_factory=lambda: {"PRT": "ADVP"})
    equal_words: Mapping[str, str] = field(default_factory=dict)


def read_evalb_parameters(lines: Iterable[str], file_name: str = "parameters") -> EvalbParameters:
    """Read an EVALB parameter file. ``DEBUG`` and ``MAX_ERROR`` have no effect.

    Args:
        lines: The lines of the file.
        file_name: The file's name, for error messages.

    Returns:
        The parameters.

    Raises:
        ValueError: A line is neither a parameter nor a comment.
    """
    integers = {"LABELED": 1, "CUTOFF_LEN": 40, "DEBUG": 0, "MAX_ERROR": 0}
    label_sets: dict[str, set[str]] = {"DELETE_LABEL": set(), "DELETE_LABEL_FOR_LENGTH": set()}
    equivalences: dict[str, dict[str, str]] = {"EQ_LABEL": {}, "EQ_WORD": {}}
    for line_number, line in enumerate(lines, 1):
        match line.split():
            case [key, value] if key in integers and value.isdecimal():
                integers[key] = int(value)
            case [key, label] if key in label_sets:
                label_sets[key].add(label)
            case [key, first, second] if key in equivalences:
                equivalences[key][second] = equivalences[key].get(first, first)
            case [key, *_] if not key.startswith("#"):
                raise ValueError(f"{file_name}, line {line_number}: {line.strip()!r} is not a valid EVALB parameter")
    return EvalbParameters(
        labeled=bool(integers["LABELED"]),
        cutoff=integers["CUTOFF_LEN"],
        deleted=frozenset(label_sets["DELETE_LABEL"]),
        deleted_for_length=frozenset(label_sets["DELETE_LABEL_FOR_LENGTH"]),
        equal_labels=equivalences["EQ_LABEL"],
        equal_words=equivalences["EQ_WORD"],
    )


@dataclass(frozen=True)
class BracketScores:
    """EVALB's summary. Only valid sentences are scored, and scores other than `average_crossing` are percentages.

    Attributes:
        sentences: The number of sentences.
        errors: The number whose gold and test words differ.
        skipped: The number with an empty test tree.
        valid: The number of the others.
        recall: The recall of brackets.
        precision: The precision of brackets.
        f1: Their harmonic mean.
        complete_match: The sentences whose brackets all match.
        average_crossing: The mean number of a sentence's test brackets that cross a gold bracket.
        no_crossing: The sentences with no crossing bracket.
        two_or_less_crossing: The sentences with at most two.
        tagging_accuracy: The words with the correct POS tag.
    """

    sentences: int
    errors: int
    skipped: int
    valid: int
    recall: float
    precision: float
    f1: float
    complete_match: float
    average_crossing: float
    no_crossing: float
    two_or_less_crossing: float
    tagging_accuracy: float


@dataclass(frozen=True)
class ParseEvaluation:
    """The scores of a parser's output.

    Attributes:
        all: The bracket scores of all sentences.
        within_cutoff: Those of the sentences of at most `EvalbParameters.cutoff` words.
        by_length: Those of each range of sentence lengths, such as ``11-20``.
        attachment: The attachment scores, for dependency trees.
    """

    all: BracketScores
    within_cutoff: BracketScores
    by_length: dict[str, BracketScores]
    attachment: AttachmentScores | None = None


def score_trees(
    gold: Sequence[Tree], test: Sequence[Tree], parameters: EvalbParameters | None = None
) -> ParseEvaluation:
    """Compute the bracket scores of a corpus.

    Args:
        gold: The gold trees.
        test: The tree to score for each of them.
        parameters: EVALB's parameters. None selects the defaults, and also deletes a nonstandard root label.

    Returns:
        The scores, without `attachment`.

    Raises:
        ValueError: `gold` and `test` differ in length.
    """
    parameters = parameters or EvalbParameters(
        deleted=EvalbParameters.deleted | _detect_root_label(gold, test) | _detect_root_label(test, gold)
    )
    cutoff_counts: Counter[str] = Counter()
    bucket_counts: dict[str, Counter[str]] = {bucket: Counter() for bucket in _LENGTH_BUCKETS}
    for gold_tree, test_tree in zip(gold, test, strict=True):
        counts = {"sentences": 1} | compare_trees(gold_tree, test_tree, parameters)
        length = sum(tag not in parameters.deleted_for_length for tag in gold_tree.tags)
        bucket_counts[next(name for name, max_length in _LENGTH_BUCKETS.items() if length <= max_length)].update(counts)
        if length <= parameters.cutoff:
            cutoff_counts.update(counts)
    by_length = {bucket: compute_bracket_scores(counts) for bucket, counts in bucket_counts.items()}
    total_counts: Counter[str] = sum(bucket_counts.values(), Counter())
    return ParseEvaluation(compute_bracket_scores(total_counts), compute_bracket_scores(cutoff_counts), by_length)


def _detect_root_label(trees: Sequence[Tree], other_trees: Sequence[Tree]) -> set[str]:
    """Return the nonstandard root label of `trees` as a set, which is empty if they have none.

    Such a label is the top of all `trees`, is unary in at least one, and occurs nowhere else, nor in `other_trees`.
    """
    tree_spans = [tree.spans for tree in trees if tree.words and tree.spans]
    top_labels = {strip_function_tags(spans[0][0]) for spans in tree_spans}
    has_unary_top = any(len(spans) > 1 and spans[1][1:] == spans[0][1:] for spans in tree_spans)
    if len(top_labels) != 1 or top_labels <= ROOT_LABELS or not has_unary_top:
        return set()
    other_spans = [*(spans[1:] for spans in tree_spans), *(tree.spans for tree in other_trees)]
    return top_labels - {strip_function_tags(label) for spans in other_spans for label, _, _ in spans}


def compare_trees(gold: Tree, test: Tree, parameters: EvalbParameters) -> dict[str, int]:
    """Compute the sufficient statistics of one sentence.

    Args:
        gold: The gold tree.
        test: The tree to score.
        parameters: EVALB's parameters.

    Returns:
        The counts that `compute_bracket_scores` needs, such as the ``gold``, ``test`` and ``matched`` brackets.
    """
    if not test.words:
        return {"skipped": 1}
    # EVALB rejects a sentence in which the parser tags a word as punctuation. Here the gold tags select the words.
    overt_leaves = [(word, tag) for word, tag in zip(gold.words, gold.tags, strict=True) if tag != _TRACE_TAG]
    has_same_words = [word for word, _ in overt_leaves] == list(test.words)
    test = _normalize_tree(test, [tag for _, tag in overt_leaves] if has_same_words else test.tags, parameters)
    gold = _normalize_tree(gold, gold.tags, parameters)
    if gold.words != test.words:
        return {"errors": 1}
    matched = (Counter(gold.spans) & Counter(test.spans)).total()
    crossing = sum(any(_is_crossing(test_span, gold_span) for gold_span in gold.spans) for test_span in test.spans)
    return {
        "valid": 1,
        "matched": matched,
        "gold": len(gold.spans),
        "test": len(test.spans),
        "complete": matched == len(gold.spans) == len(test.spans),
        "crossing": crossing,
        "no_crossing": crossing == 0,
        "two_or_less_crossing": crossing <= 2,
        "words": len(gold.words),
        "correct_tags": sum(expected == actual for expected, actual in zip(gold.tags, test.tags, strict=True)),
    }


def _normalize_tree(tree: Tree, reference_tags: Iterable[str], parameters: EvalbParameters) -> Tree:
    """Apply the deletions and equivalences of `parameters` to `tree`. Words are deleted by their `reference_tags`."""

    def normalize_label(label: str) -> str:
        label = strip_function_tags(label)
        return parameters.equal_labels.get(label, label)

    leaves = [
        [] if tag in parameters.deleted else [parameters.equal_words.get(word, word)]
        for word, tag in zip(tree.words, reference_tags, strict=True)
    ]
    tree = replace_leaves(tree, leaves)
    spans = [
        (normalize_label(label) if parameters.labeled else "", start, end)
        for label, start, end in tree.spans
        if strip_function_tags(label) not in parameters.deleted
    ]
    return replace(tree, tags=[normalize_label(tag) for tag in tree.tags], spans=spans)


def _is_crossing(a: Span, b: Span) -> bool:
    return a[1] < b[1] < a[2] < b[2] or b[1] < a[1] < b[2] < a[2]


def compute_bracket_scores(counts: Counter[str]) -> BracketScores:
    """Return the scores for `counts`, the summed results of `compare_trees` and the number of ``sentences``."""

    def to_percent(numerator: int, denominator: int) -> float:
        return 100 * numerator / denominator if denominator else 0.0

    valid_count = counts["valid"]
    return BracketScores(
        sentences=counts["sentences"],
        errors=counts["errors"],
        skipped=counts["skipped"],
        valid=valid_count,
        recall=to_percent(counts["matched"], counts["gold"]),
        precision=to_percent(counts["matched"], counts["test"]),
        f1=to_percent(2 * counts["matched"], counts["gold"] + counts["test"]),
        complete_match=to_percent(counts["complete"], valid_count),
        average_crossing=counts["crossing"] / max(valid_count, 1),
        no_crossing=to_percent(counts["no_crossing"], valid_count),
        two_or_less_crossing=to_percent(counts["two_or_less_crossing"], valid_count),
        tagging_accuracy=to_percent(counts["correct_tags"], counts["words"]),
    )
