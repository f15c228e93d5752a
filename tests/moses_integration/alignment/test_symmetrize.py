import pytest
from hypothesis import given
from hypothesis import strategies as st

from moses_integration.alignment.symmetrize import symmetrize
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from tests.helpers import make_alignment


@pytest.mark.parametrize("heuristic", ["grow-diag", "grow-diag-final", "grow-diag-final-and"])
def test_symmetrize_matches_moses(moses_1k, heuristic):
    lengths = [Corpus.read(moses_1k / name).lengths for name in ("corpus.en", "corpus.es")]
    forward, reverse = (WordAlignment.read(moses_1k / name, *lengths) for name in ("links.forward", "links.reverse"))
    expected = [line.strip() for line in read_lines(moses_1k / f"links.{heuristic}")]
    assert symmetrize(forward, reverse, heuristic).format_lines().to_strings() == expected


def symmetrize_naively(forward, reverse, heuristic):
    """Symmetrise two sets of (source, target) points of a sentence pair of at most 5 by 5 tokens."""
    results = {"union": forward | reverse, "tgttosrc": forward, "srctotgt": reverse, "intersection": forward & reverse}
    if heuristic in results:
        return results[heuristic]
    selected = forward & reverse
    cells = [(source, target) for target in range(5) for source in range(5)]
    steps = [(0, -1), (-1, 0), (0, 1), (1, 0), (-1, -1), (1, -1), (-1, 1), (1, 1)][: 8 if "diag" in heuristic else 4]

    def count_unaligned_words(point):
        return sum(all(other[side] != point[side] for other in selected) for side in (0, 1))

    for _ in cells:
        for source, target in cells:
            for point in [(source + i, target + j) for i, j in steps if (source, target) in selected]:
                if point in forward | reverse and count_unaligned_words(point):
                    selected.add(point)
    for candidates in (forward - reverse, reverse - forward) if "final" in heuristic else ():
        for point in cells:
            if point in candidates and count_unaligned_words(point) >= (2 if "and" in heuristic else 1):
                selected.add(point)
    return selected


@pytest.mark.parametrize("heuristic", ["grow", "grow-final", "grow-diag-final-and", "intersection", "union"])
@given(st.lists(st.tuples(*[st.dictionaries(st.integers(0, 4), st.integers(0, 4))] * 2), max_size=3))
def test_symmetrize_matches_naive_implementation(heuristic, sentences):
    forward = [{(source, target) for target, source in by_target.items()} for by_target, _ in sentences]
    reverse = [set(by_source.items()) for _, by_source in sentences]
    expected = make_alignment([symmetrize_naively(*pair, heuristic) for pair in zip(forward, reverse, strict=True)])
    assert symmetrize(make_alignment(forward), make_alignment(reverse), heuristic).to_bytes() == expected.to_bytes()
