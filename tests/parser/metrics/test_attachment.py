"""Attachment scores of analyses with other tokens and sentences, with values from the CoNLL 2018 definition."""

import pytest

import treephrase
from parser.trees.conll import read_conll
from tests.helpers import format_conllu_sentence

FIRST_SENTENCE = format_conllu_sentence("1 Er PRON 2 nsubj", "2 geht VERB 0 root")
SECOND_SENTENCE = format_conllu_sentence(
    "1 Geh VERB 0 root", "2-3 zum", "2 zu ADP 4 case", "3 dem DET 4 det", "4 A-Test NOUN 1 obl:arg"
)


@pytest.mark.parametrize(
    ("test", "uas", "las", "valid_count"),
    [
        (FIRST_SENTENCE + SECOND_SENTENCE.replace("obl:arg", "obl"), 100, 100, 2),
        (
            FIRST_SENTENCE + format_conllu_sentence("1 Geh VERB 0 root", "2 zum ADP 3 case", "3 A-Test NOUN 1 obj"),
            800 / 11,
            600 / 11,
            1,
        ),
        (FIRST_SENTENCE + SECOND_SENTENCE.replace("dem", "das").replace("\tzu\t", "\tZu\t"), 500 / 6, 500 / 6, 1),
        (
            FIRST_SENTENCE + SECOND_SENTENCE.replace("A-Test", "A-") + format_conllu_sentence("1 Test NOUN 0 root"),
            600 / 13,
            600 / 13,
            1,
        ),
        (
            format_conllu_sentence("1 Er PRON 0 root") + format_conllu_sentence("1 geht VERB 0 root") + SECOND_SENTENCE,
            500 / 6,
            500 / 6,
            1,
        ),
        (
            FIRST_SENTENCE
            + format_conllu_sentence("1 Geh VERB 0 root", "2 zu ADP 4 case", "3 dem DET 4 det", "4 A-Test NOUN 1 obl"),
            100,
            100,
            2,
        ),
        ("# text =\n\n" + SECOND_SENTENCE, 80, 80, 1),
    ],
    ids=["equal", "unsplit token", "other words", "other tokens", "other sentences", "words as tokens", "failed parse"],
)
def test_attachment_aligns_words_by_characters(write, test, uas, las, valid_count):
    scores = treephrase.evalb(write("gold", FIRST_SENTENCE + SECOND_SENTENCE), write("test", test))
    assert (scores.attachment.words, scores.attachment.uas, scores.attachment.las) == pytest.approx((6, uas, las))
    assert (scores.all.sentences, scores.all.valid) == (2, valid_count)


def test_attachment_rejects_different_text(write):
    gold = write("gold", FIRST_SENTENCE + SECOND_SENTENCE)
    with pytest.raises(ValueError, match=r"gold, line 4 continues with 'A-Test' where .*test, line 4 .* 'B-Test'"):
        treephrase.evalb(gold, write("test", FIRST_SENTENCE + SECOND_SENTENCE.replace("A-", "B-")))
    with pytest.raises(ValueError, match=r"gold, line 4 .* where .*test ends"):
        treephrase.evalb(gold, write("test", FIRST_SENTENCE))


def test_read_conll_removes_space_only_for_space_after():
    text = format_conllu_sentence(
        "1 a X 0 root CorrectSpaceAfter=No", "2 b X 1 dep Typo=Yes|SpaceAfter=No", "3 c X 1 dep"
    )
    assert [sentence.text for sentence in read_conll(text.encode())] == ["a bc"]
