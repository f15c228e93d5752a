"""Statistical input validation: wrong languages, misaligned sides and mismatched preprocessing."""

import math
import random
import re
from dataclasses import replace
from itertools import combinations, islice, pairwise

import pytest

from moses_integration.config.reader import build_default_config
from moses_integration.runtime.io import iter_lines, read_lines
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import escape
from treephrase.corpus.reader import ParallelText
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.validation import commands
from treephrase.validation.commands import ScoredText, validate_scored_text
from treephrase.validation.parallel_corpus import find_line_offset

SEGMENTED_TEXT = {
    "zh": "我们 必须 支持 这份 报告 因为 它 保护 工人 的 权利",
    "ja": "私 たち は この 報告 書 を 支持 し なけれ ば なり ませ ん",
    "th": "เรา ต้อง สนับสนุน รายงาน ฉบับ นี้ เพราะ มัน คุ้มครอง สิทธิ ของ คนงาน",
}


@pytest.fixture(scope="module")
def en(sample):
    return read_lines(sample[0])


@pytest.fixture(scope="module")
def es(sample):
    return read_lines(sample[1])


def tokenize_lines(lines):
    return [" ".join(re.findall(r"'?\w+|\S", line)) for line in lines]


def lowercase_lines(lines):
    return [line.lower() for line in lines]


def to_corpus(lines):
    return Corpus.from_sentences(map(str.split, lines))


def make_parallel_text(source, target, name="a"):
    return ParallelText((source, target), (f"{name}.src", f"{name}.tgt"))


def get_error_message(validate, *arguments, **keywords):
    """Return the message of the `ValidationError` that `validate` raises, or an empty string if it passes."""
    try:
        validate(*arguments, **keywords)
    except ValidationError as error:
        assert str(error).endswith("`trust_input`=True")
        return str(error)
    return ""


def get_corpus_error(source, target, languages=("en", "es"), tokenized=False):
    return get_error_message(commands.validate_parallel_text, make_parallel_text(source, target), languages, tokenized)


def test_parallel_text_accepts_raw_and_tokenized_sample(en, es):
    assert not get_corpus_error(en, es)
    assert not get_corpus_error(es, en, ("ES", "en-GB"))
    assert not get_corpus_error(tokenize_lines(en), tokenize_lines(es))
    assert not get_corpus_error(lowercase_lines(map(escape, tokenize_lines(en))), tokenize_lines(es), tokenized=True)
    assert not get_corpus_error([], [])


def test_parallel_text_rejects_only_clearly_wrong_language(en, es):
    assert re.match(r"a.src should be in English .* Spanish .* line \d+: .* swap", get_corpus_error(es, en))
    assert "swap" in get_corpus_error(es[:20], en[:20])
    assert "a.tgt should be in French (fr), but is in Spanish" in get_corpus_error(en, es, ("en", "fr"))
    assert not get_corpus_error(en, es, ("en", "ast"))  # the classifier does not know Asturian
    assert not get_corpus_error(es[:3], en[:3])
    assert not get_corpus_error(en, es[:400] + en[400:])


def test_parallel_text_rejects_identical_sides(en):
    assert "are the same text (600 of 600" in get_corpus_error(en, en)
    assert "are the same text" in get_corpus_error(en, en, ("en-US", "en-GB"))
    assert not get_corpus_error(en, [line.replace("favour", "favor") for line in en], ("en-GB", "en-US"))


@pytest.mark.parametrize(("index", "n_deleted"), [(0, 1), (300, 1), (150, 3), (450, 1)])
@pytest.mark.parametrize("side", list(Side))
def test_line_offset_is_rejected_with_line_number(en, es, index, n_deleted, side):
    sides = [en, es]
    sides[side] = sides[side][:index] + sides[side][index + n_deleted :] + sides[side][:n_deleted]
    match = re.search(r"misaligned by (\d+) lines? from about line (\d+)", get_corpus_error(*sides))
    assert int(match[1]) == n_deleted
    assert abs(int(match[2]) - index) <= 6


def test_find_line_offset_ignores_short_range_unless_at_corpus_end():
    rng = random.Random(0)
    first = ["x" * rng.randint(10, 300) for _ in range(50_000)]
    assert find_line_offset(first, [*first[:-100], "", *first[-100:-1]]).start == 49_900
    assert find_line_offset(first, ["", *first[:100], *first[101:]]) is None


def test_parallel_text_rejects_uncorrelated_lengths(en, es):
    assert "are not sentence-aligned" in get_corpus_error(en, sorted(es))
    assert not get_corpus_error([*en[:200], "word " * 101, "a"], [*es[:200], "a", "word " * 101])


def test_parallel_text_rejects_wrong_tokenized_flag(en, es):
    assert re.search("a.src is raw text .* omit `tokenized`=True", get_corpus_error(en, es, tokenized=True))
    assert re.search(
        "a.src is not raw text.*&apos;.*`tokenized`=True", get_corpus_error(list(map(escape, tokenize_lines(en))), es)
    )
    assert not get_corpus_error(list(map(escape, en)), es)  # as raw text from the web may be


@pytest.mark.parametrize("language", SEGMENTED_TEXT)
def test_parallel_text_rejects_unsegmented_script(language):
    english = ["We must support this report"] * 5
    segmented = [SEGMENTED_TEXT[language]] * 5
    assert not get_corpus_error(english, segmented, ("en", language))
    unsegmented = [line.replace(" ", "") for line in segmented]
    assert "a.tgt has no spaces between its words" in get_corpus_error(english, unsegmented, ("en", language))


def test_held_out_sets_reject_overlap(en, es):
    training, dev, test = (
        make_parallel_text(en[span], es[span]) for span in (slice(500), slice(490, 550), slice(550, 600))
    )
    training_subset = make_parallel_text(en[:50], es[:50], "subset")
    assert not get_error_message(commands.validate_held_out_sets, training, dev, [test])
    assert re.search(
        "dev set .* test set", get_error_message(commands.validate_held_out_sets, training, dev, [test, dev])
    )
    assert re.match(
        r"50 of the 50 .* dev set \(subset.src",
        get_error_message(commands.validate_held_out_sets, training, training_subset, []),
    )
    assert re.search(
        "test set .* training data",
        get_error_message(commands.validate_held_out_sets, training, None, [training_subset]),
    )


def test_dropping_majority_of_pairs_is_rejected():
    assert not get_error_message(commands.validate_dropped_pairs, "a", 1000, {"markup": 600, "empty": 100})
    message = get_error_message(commands.validate_dropped_pairs, "a", 100, {"markup": 0, "empty": 1, "too_long": 60})
    assert message.startswith("61 of the 100 pairs of a would be dropped: 1 have an empty side, 60 have more tokens")


@pytest.fixture
def unigram_model(write):
    """A function that writes the maximum-likelihood unigram model of some lines, and returns its path."""

    def write_model(lines):
        counts = to_corpus(lines).count_words()
        total = sum(counts.values())
        unigrams = [f"{math.log10(count / total)}\t{word}" for word, count in counts.items()]
        return write("lm.arpa", ["\\data\\", f"ngram 1={len(unigrams)}", "", "\\1-grams:", *unigrams, "", "\\end\\"])

    return write_model


def test_language_model_must_match_language_and_case(unigram_model, en, es):
    def get_lm_error(model_text, text):
        return get_error_message(
            commands.validate_language_model,
            unigram_model(tokenize_lines(model_text)),
            to_corpus(tokenize_lines(text)),
            "a.es",
        )

    assert not get_lm_error(es[:300], es[300:])
    assert not get_lm_error(lowercase_lines(es[:300]), lowercase_lines(es[300:]))
    assert re.search(
        r"not a model of the language of a.es.*\b(de|la)\b", get_lm_error(lowercase_lines(en), lowercase_lines(es))
    )
    assert re.search("is cased, but a.es is lower-cased.*Comisión", get_lm_error(es, lowercase_lines(es)))
    assert "is lower-cased, but a.es is not" in get_lm_error(lowercase_lines(es), es)


def test_lm_text_rejects_wrong_language_and_tokenization(sample):
    assert not get_error_message(commands.validate_lm_text, sample[1], "es", tokenized=False)
    assert "is in English" in get_error_message(commands.validate_lm_text, sample[0], "es", tokenized=False)
    assert "is raw text" in get_error_message(commands.validate_lm_text, sample[1], "es", tokenized=True)


def test_model_input_must_match_training_preprocessing(write, en, es):
    def get_input_error(model_text, lines):
        table = write("table", [f"{word} ||| x ||| 1 1 1 1" for word in to_corpus(model_text).words])
        return get_error_message(
            commands.validate_model_input, build_default_config([table], 4, None, None), to_corpus(lines), "in"
        )

    preprocessed = lowercase_lines(tokenize_lines(en))
    assert not get_input_error(preprocessed, preprocessed)
    assert not get_input_error(preprocessed, ["see URL for more ."])
    assert not get_input_error(tokenize_lines(en), tokenize_lines(en))
    assert not get_input_error(en, en)
    assert "in is raw text (punctuation is attached to a word in line 1: 'thank you, sir')" in get_input_error(
        preprocessed, ["thank you, sir"]
    )
    assert "is lower-cased" in get_input_error(preprocessed, ["Thank you ."])
    assert "is cased" in get_input_error(tokenize_lines(en), preprocessed)


def test_raw_input_must_match_model_language_and_segmentation(write, en, es):
    table = write("table", [f"{word} ||| x ||| 1 1 1 1" for word in SEGMENTED_TEXT["zh"].split()])
    config = build_default_config([table], 4, None, None)
    config_with_languages = replace(config, metadata={"source-lang": "en", "target-lang": "es"})
    assert not get_error_message(commands.validate_raw_input, config_with_languages, es, "-", side=Side.TARGET)
    assert get_error_message(commands.validate_raw_input, config_with_languages, es, "-").startswith(
        "standard input should be in English"
    )
    assert "no spaces" in get_error_message(
        commands.validate_raw_input, config, [SEGMENTED_TEXT["zh"].replace(" ", "")] * 2, "in"
    )


def test_aligned_corpus_must_be_tokenized_and_match_filter_text(en, es):
    def get_table_error(source, target, text=None):
        filter_for = text and (to_corpus(text), "text")
        return get_error_message(
            commands.validate_aligned_corpus, to_corpus(source), to_corpus(target), ("f", "e"), filter_for
        )

    source = lowercase_lines(tokenize_lines(en))
    target = tokenize_lines(es)
    assert not get_table_error(source, target, source[:50])
    assert "e is raw text" in get_table_error(source, es)
    assert "same text" in get_table_error(source, source)
    assert "text is raw text" in get_table_error(source, target, lowercase_lines(en))
    assert "text has capitals" in get_table_error(source, target, tokenize_lines(en))


def test_scored_texts_must_have_same_preprocessing(es):
    def get_scoring_error(reference, output, language="es", raw=False, lowercase=False):
        texts = [ScoredText("ref", reference)], [ScoredText("out", output)]
        return get_error_message(validate_scored_text, *texts, language, raw, lowercase)

    assert not get_scoring_error(es, es)
    assert not get_scoring_error(es, lowercase_lines(es), lowercase=True)
    assert re.match("out is raw text .* but ref is tokenised", get_scoring_error(tokenize_lines(es), es))
    assert re.match("ref is raw text .* but out is tokenised", get_scoring_error(es, tokenize_lines(es), raw=True))
    assert re.search("out is lower-cased .* `lowercase`=True", get_scoring_error(es, lowercase_lines(es)))
    assert "is in Spanish" in get_scoring_error(es, es, "en")
    assert "misaligned by 1 line from about line 1 to" in get_scoring_error(es, es[1:] + es[:1])
    thai = [SEGMENTED_TEXT["th"].replace(" ", "")]
    assert "pass `raw`=True" in get_scoring_error(thai, thai, "th")
    assert not get_scoring_error(thai, thai, "th", raw=True)


def iter_public_corpora(data):
    """Yield (source file, target file, whether they are tokenised). A file's first suffix is its language."""
    for directory, languages in {"cs-en": ("cs", "en"), "de-en": ("de", "en")}.items():
        for split in ("train", "newstest2012", "newstest2013"):
            yield *(data / directory / f"{split}.{language}.xz" for language in languages), False
    for split in ("train", "dev", "test"):
        yield *(data / "europarl-en-es" / f"{split}.{language}.xz" for language in ("en", "es")), True
    yield data / "europarl-en-fr" / "europarl.en.xz", data / "europarl-en-fr" / "europarl.fr.xz", False
    yield data / "gold-word-links" / "europarl.en", data / "gold-word-links" / "europarl.es", True
    news = sorted((data / "ntrex").glob("news.*"))
    yield from ((source, target, False) for source, target in pairwise(news))


def test_public_corpora_and_their_slices_are_accepted(shared):
    rng = random.Random(0)
    corpora = []
    for *files, tokenized in iter_public_corpora(shared / "data"):
        sides = list(map(read_lines, files))
        languages = [file.suffixes[0][1:] for file in files]
        assert not get_corpus_error(*sides, languages, tokenized), files
        assert not get_corpus_error(*sides, languages, tokenized=False), files
        corpora += [(sides, languages, tokenized)] * (1 if "ntrex" in files[0].parts else 4)
    for sides, languages, tokenized in rng.choices(corpora, k=200):
        size = int(len(sides[0]) ** rng.uniform(0.2, 1))
        start = rng.randint(0, len(sides[0]) - size)
        assert not get_corpus_error(*(side[start : start + size] for side in sides), languages, tokenized), (
            start,
            size,
        )
    for file in (shared / "data" / "europarl-monolingual").iterdir():
        assert not get_error_message(commands.validate_lm_text, file, file.stem, tokenized=True)


@pytest.mark.parametrize(
    ("directory", "splits"),
    [("europarl-en-es", "dev test"), ("de-en", "newstest2012 newstest2013"), ("cs-en", "newstest2012 newstest2013")],
)
def test_public_held_out_sets_are_accepted(shared, directory, splits):
    files = (sorted((shared / "data" / directory).glob(f"{split}.*")) for split in ("train", *splits.split()))
    training, dev, test = (make_parallel_text(*map(read_lines, sides)) for sides in files)
    assert not get_error_message(commands.validate_held_out_sets, training, dev, [test])


def test_swapped_sides_are_detected_for_all_europarl_languages(shared):
    news = {
        file.suffixes[0][1:]: list(islice(iter_lines(file), 60)) for file in (shared / "data" / "ntrex").glob("news.*")
    }
    assert len(news) == 21
    for first, second in combinations(news, 2):
        assert "swap" in get_corpus_error(news[first], news[second], (second, first)), (first, second)


def test_language_model_of_related_language_is_rejected(shared, unigram_model):
    def read_news(language):
        return lowercase_lines(tokenize_lines(read_lines(shared / "data" / "ntrex" / f"news.{language}.xz")[:1000]))

    for model_language, text_language in (("es", "pt"), ("sk", "cs"), ("da", "sv")):
        model = unigram_model(read_news(model_language))
        assert "not a model of the language" in get_error_message(
            commands.validate_language_model, model, to_corpus(read_news(text_language)), "a"
        )
