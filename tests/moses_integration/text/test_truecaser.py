import random

from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from moses_integration.text.truecaser import Truecaser, detect_model_case
from tests.helpers import make_corpus


def test_truecaser_changes_sentence_initial_words():
    corpus = make_corpus("The House sees the House", "¿ House of Europe ? We know we do", "Europe : The end")
    expected = ["the House sees the House", "¿ House of Europe ? we know we do", "Europe : the end"]
    truecased = Truecaser.train(corpus)(corpus)
    assert list(map(" ".join, truecased)) == expected
    corpora = {"keep": corpus, "true": truecased, "lower": corpus.map_words(str.lower)}
    assert [detect_model_case(cased.count_words(), corpus) for cased in corpora.values()] == list(corpora)


def test_truecaser_matches_moses_scripts(run_script, write, tmp_path):
    words = [*["the"] * 9, "The", "THE", *["House"] * 5, "house", "Rare", *'.:?"([,', "12"]
    rng = random.Random(1)
    train = Corpus.from_sentences(rng.choices(words, k=8) for _ in range(300))
    test = Corpus.from_sentences(rng.choices([*words, "HOUSE", "rare", "New"], k=8) for _ in range(300))
    model = tmp_path / "model"
    run_script("recaser/train-truecaser.perl", "--corpus", write("train", train.to_bytes()), "--model", model)
    expected = run_script("recaser/truecase.perl", "--model", model, lines=test.format_lines().to_strings())
    trained = Truecaser.train(train)
    moses_lines = [line for line in read_lines(model) if not line.startswith("&")]  # Perl counts an escape's letters
    expected_entries = sorted(line.split()[:2] for line in moses_lines)
    assert sorted(line.split()[:2] for line in trained.format_lines()) == expected_entries
    for truecaser in (trained, Truecaser.read(model)):
        assert truecaser(test).format_lines().to_strings() == expected


def test_truecase_sentence_starts_keeps_other_words(write):
    truecaser = Truecaser.read(write("model", ["the (2/2)", "House (1/1)"]))
    corpus = Corpus.from_sentences([["¿", "The", "house", "?", "The", "THE"]])
    assert list(truecaser.truecase_sentence_starts(corpus)) == [["¿", "the", "house", "?", "the", "THE"]]
