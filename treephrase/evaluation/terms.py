"""Term accuracy: the fraction of the glossary terms in a source text whose translation is in the output."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from treephrase.text.glossary import split_segments
from treephrase.text.terms import TermMatch, find_subsequence


@dataclass(frozen=True)
class TermAccuracy:
    """The term accuracies on one test set, as percentages. The field names are JSON keys.

    Attributes:
        terms: The number of term occurrences in the source.
        reference: The accuracy of the first reference, which shows how well the glossary fits, or None without terms.
        systems: The mean accuracy of each system's runs, by name. It is empty without terms.
    """

    terms: int
    reference: float | None
    systems: dict[str, float]


def count_translated_terms(matches: Sequence[TermMatch], line: str) -> int:
    """Count the terms of a line whose translation is in its output.

    Any alternative counts, as whole words and in any case. A term that occurs twice needs two translations.

    Args:
        matches: The terms of the source line.
        line: Its translation, raw or tokenised.

    Returns:
        A number from 0 to the length of `matches`.
    """
    translated_count = 0
    expected_counts = Counter(frozenset(target.text for target in match.targets) for match in matches)
    for texts, expected_count in expected_counts.items():
        segments: list[str | None] = list(split_segments(line, ignore_case=True))
        count = 0
        for expected in sorted((split_segments(text, ignore_case=True) for text in texts), key=len, reverse=True):
            while count < expected_count and (start := find_subsequence(segments, expected)) is not None:
                segments[start : start + len(expected)] = [None]
                count += 1
        translated_count += count
    return translated_count


def compute_term_accuracy(terms: Sequence[Sequence[TermMatch]], lines: Sequence[str]) -> float:
    """Compute the term accuracy of one translation.

    Args:
        terms: The terms of each source line. There must be at least one.
        lines: The translation of each line.

    Returns:
        The percentage of `terms` that are translated as the glossary requires.
    """
    return 100 * sum(map(count_translated_terms, terms, lines, strict=True)) / sum(map(len, terms))
