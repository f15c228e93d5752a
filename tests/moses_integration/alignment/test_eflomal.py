from moses_integration.alignment.eflomal import AlignerModel, align_bidirectional
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from tests.helpers import ignore, make_alignment, make_corpus

SPLITS = {"train": slice(20, 220), "new": slice(20)}


def compute_error_rate(*alignments):
    """Return the alignment error rate of the first list of lines, with the second as sure points."""
    actual, expected = (
        {(index, point) for index, line in enumerate(lines) for point in line.split()} for lines in alignments
    )
    return 1 - 2 * len(actual & expected) / (len(actual) + len(expected))


def test_aligner_error_rate_on_europarl_sample(cli, shared, write):
    gold = shared / "data" / "gold-word-links" / "europarl"
    europarl = shared / "data" / "europarl-en-es"
    paths = [
        write(code, read_lines(europarl / f"train.{code}.xz")[:3000] + read_lines(f"{gold}.{code}"))
        for code in ("en", "es")
    ]
    actual = cli("align-words", *paths).stdout.splitlines()[-200:]
    assert compute_error_rate(actual, read_lines(f"{gold}.links")) < 0.35


def test_aligner_accepts_maximum_sentence_length():
    long_line = " ".join(f"w{index}" for index in range(1000))
    source = make_corpus(long_line, "a", long_line)
    target = make_corpus("a", long_line, long_line)
    for alignment in align_bidirectional(source, target, 1, 2, ignore):
        assert len(alignment) == 3
        assert alignment[0:1].points[:, 1].sum() == alignment[1:2].points[:, 0].sum() == 0


def test_aligner_learns_reversal_with_any_thread_count():
    words = ["NULL", "UNKNOWN_WORD", "c", "d", "e", "f", "g"]
    sentences = [[words[(k + step * (1 + k // 7 % 6)) % 7] for step in range(3)] for k in range(60)]
    source = Corpus.from_sentences([[], *sentences])
    target = Corpus.from_sentences([["x"], *(sentence[::-1] for sentence in sentences)])
    for threads in (1, 2):
        for alignment in align_bidirectional(source, target, 1, threads, ignore):
            assert alignment.format_lines().to_strings() == ["", *["2-0 1-1 0-2"] * 60]


def test_saved_aligner_aligns_new_pairs(cli, demo_corpus, write, tmp_path):
    source, target, _ = map(read_lines, demo_corpus)
    train_paths, new_paths = (
        [write(f"{name}.en", source[rows]), write(f"{name}.es", target[rows])] for name, rows in SPLITS.items()
    )
    model = tmp_path / "aligner"
    assert cli("align-words", *train_paths, "--save", model).stdout == cli("align-words", *train_paths).stdout

    jointly_aligned = read_lines(demo_corpus[2])[SPLITS["new"]]
    with_model, without_model = (
        cli("align-words", *new_paths, *options).stdout.splitlines() for options in (("--model", model), ())
    )
    assert compute_error_rate(with_model, jointly_aligned) < 0.15 < compute_error_rate(without_model, jointly_aligned)
    edge_cases = write("edge.en", ["", "xyzzy", "The REPORT"]), write("edge.es", ["a", "plugh", "informe el"])
    empty, _, crossing = cli("align-words", *edge_cases, "--model", model).stdout.splitlines()
    assert not empty
    assert "1-0" in crossing.split()

    def get_error(*arguments):
        return cli("align-words", *arguments, status=1).stderr

    assert "swapped" in get_error(*new_paths[::-1], "--model", model)
    assert "is not trained further" in get_error(*new_paths, "--model", model, "--save", model)
    truncated = write("truncated", model.read_bytes()[:-9])
    assert "truncated is not a treephrase word aligner" in get_error(*new_paths, "--model", truncated)


def test_build_priors_maps_counts_to_new_vocabulary():
    forward = make_alignment([[(0, 0), (1, 1)], [], [(0, 0)]])
    reverse = make_alignment([[(0, 0)], [], []])
    model = AlignerModel.from_alignments(make_corpus("a b", "c", "b"), make_corpus("x y", "", "y z"), forward, reverse)
    prior, _ = model.build_priors(make_corpus("new b"), make_corpus("z new y"))
    assert (prior.offsets.tolist(), prior.given.tolist(), prior.counts.tolist()) == ([0, 1, 1, 2], [2, 1], [1, 2])
    assert prior.word_totals.tolist() == [0, 2, 1]  # the last is NULL
    assert prior.by_fertility[:, :2].tolist() == [[0, 0], [0, 2]]
    assert (prior.jumps.sum(), prior.n_other_words, model.n_pairs) == (5, 1, 2)
