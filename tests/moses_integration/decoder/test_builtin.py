"""`BuiltinDecoder` with several language models, the array cache, threads, scorers and interrupts."""

import os
import random
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from unittest import mock

import numpy as np
import pytest

from moses_integration.config.reader import read_config
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.decoder.external_moses import ExternalMosesDecoder, find_moses
from moses_integration.decoder.model import validate_supported
from moses_integration.decoder.settings import SearchSettings
from moses_integration.runtime import array_cache
from moses_integration.text.corpus import Corpus
from moses_integration.tuning.loop import tune_weights
from tests.helpers import make_corpus

MODEL_FILES = {
    "table": """\
green ||| verde ||| 0.8 0.7
house ||| casa ||| 0.7 0.6
house ||| hogar ||| 0.3 0.5
the ||| el ||| 0.5 0.4
the ||| la ||| 0.4 0.5
the house ||| la casa ||| 0.6 0.3
""",
    "reordering": """\
green ||| verde ||| 0.2 0.7 0.1 0.3 0.1 0.6
house ||| casa ||| 0.3 0.1 0.6 0.2 0.7 0.1
the ||| la ||| 0.8 0.1 0.1 0.5 0.1 0.4
zed ||| zed ||| 0.6 0.3 0.1 0.4 0.4 0.2
""",
    "big.arpa": """\
\\data\\
ngram 1=7
ngram 2=4
ngram 3=2

\\1-grams:
-2.5\t<unk>
-99\t<s>\t-0.4
-1\t</s>
-0.8\tla\t-0.3
-0.7\tel\t-0.2
-1.1\tcasa\t-0.25
-1.3\tverde\t-0.1

\\2-grams:
-0.4\t<s> la\t-0.15
-0.3\tla casa\t-0.35
-0.6\tcasa verde
-0.2\tverde </s>

\\3-grams:
-0.1\t<s> la casa
-0.25\tla casa verde

\\end\\
""",
    "small.arpa": """\
\\data\\
ngram 1=6
ngram 2=2

\\1-grams:
-1.5\t<unk>
-99\t<s>\t-0.2
-0.9\t</s>
-1.2\thogar\t-0.5
-1\tverde\t-0.3
-0.6\tel\t-0.45

\\2-grams:
-0.2\tel hogar
-0.35\thogar verde

\\end\\
""",
    "moses.ini": """\
[input-factors]
0
[mapping]
0 T 0
[distortion-limit]
6
[feature]
UnknownWordPenalty
WordPenalty
PhrasePenalty
PhraseDictionaryMemory name=Table num-features=2 path=table input-factor=0 output-factor=0
LexicalReordering name=Order num-features=6 type=msd-bidirectional-fe input-factor=0 output-factor=0 path=reordering
Distortion
KENLM name=Big factor=0 path=big.arpa order=3
KENLM name=Small factor=0 path=small.arpa order=2
[weight]
UnknownWordPenalty0= 1
WordPenalty0= -0.5
PhrasePenalty0= 0.2
Table= 0.3 0.2
Order= 0.1 0.2 0.15 0.05 0.12 0.08
Distortion0= 0.1
Big= 0.5
Small= 0.35
""",
}
TEXT = make_corpus("the green house", "the house zed")
MOSES_N_BEST = """\
0 ||| la casa verde  ||| -0.2231 -0.3567 -0.5108 0 -0.3567 -0.9163 -3 -2.1875 -12.4340 -3 3 -1.4961 -1.5607 ||| -4.6929
0 ||| el casa verde  ||| 0 -0.3567 -0.5108 0 -0.3567 0 -3 -7.3683 -11.3978 -3 3 -1.2730 -1.7838 ||| -6.8028
0 ||| el hogar verde  ||| 0 -0.3567 0 0 0 0 -3 -12.2037 -5.8716 -3 3 -2.1203 -1.9661 ||| -7.4575
1 ||| la casa zed  ||| -0.5108 0 0 0 0 0 0 -10.5919 -12.8945 -3 2 -0.5108 -1.2040 ||| -108.3540
1 ||| el casa zed  ||| -1.7148 0 0 -1.6094 0 0 0 -14.1609 -11.8583 -3 3 -1.0498 -1.4271 ||| -109.9830
1 ||| el hogar zed  ||| -0.5108 0 0 0 0 0 0 -16.8089 -8.9801 -3 3 -1.8971 -1.6094 ||| -110.3900
"""
"""Moses' n-best list for `TEXT`, rounded, and without the feature names."""


@pytest.fixture
def config_path(write):
    return [write(f"my model/{name}", content) for name, content in MODEL_FILES.items()][-1]


def decode_nbest_lines(decoder, text=TEXT, **options):
    return list(decoder.translate(text, SearchSettings(n_best=3), **options).format_lines())


def assert_same_lists(lines, expected):
    assert len(lines) == len(expected)
    for pair in zip(lines, expected, strict=True):
        actual_fields, expected_fields = (re.sub(r" \S+=", "", line).split("|||") for line in pair)
        assert actual_fields[:2] == expected_fields[:2]
        values = [np.array("".join(fields[2:]).split(), float) for fields in (actual_fields, expected_fields)]
        np.testing.assert_allclose(*values, atol=1e-3)


@pytest.mark.parametrize("feature_type", ["KENLM", "SRILM", "IRSTLM"])
def test_two_language_models_match_moses_nbest_list(config_path, feature_type):
    config_path.write_text(config_path.read_text().replace("KENLM name=Small", f"{feature_type} name=Small"))
    assert_same_lists(decode_nbest_lines(BuiltinDecoder(read_config(config_path))), MOSES_N_BEST.splitlines())


def test_external_moses_matches_builtin_with_special_characters_in_paths(original_moses, config_path):
    (config_path.parent / "small.arpa").rename(config_path.parent / "small #2.arpa")
    config_path.write_text(
        config_path.read_text().replace("small.arpa", "small%20%232.arpa") + "[search-algorithm]\n0\n"
    )
    builtin = BuiltinDecoder(read_config(config_path))
    external = ExternalMosesDecoder(read_config(config_path), find_moses(original_moses))
    assert_same_lists(decode_nbest_lines(external), decode_nbest_lines(builtin))
    assert external.translate(TEXT).get_best_traces() == builtin.translate(TEXT).get_best_traces()


def test_external_moses_mbr_returns_printed_translation(original_moses, config_path):
    config_path.write_text(
        config_path.read_text() + "[search-algorithm]\n0\n[minimum-bayes-risk]\n1\n[mbr-scale]\n0.01\n"
    )
    command = find_moses(original_moses), "-f", config_path.name
    moses_output = subprocess.run(
        command, input=TEXT.to_bytes(), cwd=config_path.parent, capture_output=True, check=True
    ).stdout
    lists = ExternalMosesDecoder(read_config(config_path), find_moses(original_moses)).translate(TEXT)
    assert list(lists.text) == [line.split() for line in moses_output.decode().splitlines()]


@pytest.fixture
def list_cache_entries(tmp_path, monkeypatch):
    """Cache even the smallest files. Returns a function that lists the cache's entries."""
    monkeypatch.setenv("TREEPHRASE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(array_cache, "_MIN_SOURCE_BYTES", 0)
    return lambda: sorted(array_cache.get_cache_directory().glob("*-*"))


def test_cache_is_reused_and_keyed_by_content(config_path, list_cache_entries, tmp_path, monkeypatch):
    monkeypatch.setattr(array_cache, "_TIMESTAMP_RESOLUTION_SECONDS", 0)
    expected = decode_nbest_lines(BuiltinDecoder(read_config(config_path), filter_text=TEXT))
    assert {entry.name.partition("-")[0] for entry in list_cache_entries()} == {"LanguageModel"}
    assert decode_nbest_lines(BuiltinDecoder(read_config(config_path))) == expected

    copy = read_config(shutil.copytree(config_path.parent, tmp_path / "copy") / "moses.ini")
    with mock.patch.object(array_cache, "_store_entry", side_effect=AssertionError):
        assert decode_nbest_lines(BuiltinDecoder(copy)) == expected
        with mock.patch("hashlib.file_digest", side_effect=AssertionError):
            assert decode_nbest_lines(BuiltinDecoder(copy)) == expected

    for file in copy.list_files():  # change the content, but keep the size and the modification time
        stat = file.stat()
        file.write_text(file.read_text().replace("0.2", "0.9").replace("0.7", "0.1"))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        changed = decode_nbest_lines(BuiltinDecoder(copy))
        assert expected != changed == decode_nbest_lines(BuiltinDecoder(copy, filter_text=TEXT))
        expected = changed


def test_corrupt_or_unwritable_cache_does_not_change_output(config_path, list_cache_entries, monkeypatch):
    expected = decode_nbest_lines(BuiltinDecoder(read_config(config_path)))
    for entry in list_cache_entries():
        file = max(entry.iterdir())
        file.write_bytes(file.read_bytes()[:-3])
    assert decode_nbest_lines(BuiltinDecoder(read_config(config_path))) == expected
    monkeypatch.setenv("TREEPHRASE_CACHE", str(config_path))
    assert decode_nbest_lines(BuiltinDecoder(read_config(config_path))) == expected


def test_cache_evicts_least_recently_used_entries(config_path, list_cache_entries, monkeypatch):
    monkeypatch.setattr(array_cache, "_MAX_CACHE_BYTES", 0)
    BuiltinDecoder(read_config(config_path))
    old_entries = list_cache_entries()
    assert len(old_entries) == 6  # the tables, the reordering scores, and each language model with its estimates
    for entry in old_entries:
        os.utime(entry, (0, 0))
    (config_path.parent / "small.arpa").write_text(MODEL_FILES["small.arpa"].replace("-0.9", "-0.8"))
    BuiltinDecoder(read_config(config_path))
    assert (len(list_cache_entries()), len(set(list_cache_entries()) - set(old_entries))) == (6, 2)


def make_random_text(sentence_count):
    rng = random.Random(1)
    words = ["the", "green", "house", "zed", "casa", "&"]
    return Corpus.from_sentences(rng.choices(words, k=rng.randint(0, 9)) for _ in range(sentence_count))


def test_translate_is_independent_of_batching_and_threads(config_path):
    decoder = BuiltinDecoder(read_config(config_path))
    text = make_random_text(150)

    def translate_sentence(k):
        decoder.translate(text[k : k + 1], weights={"Big": [-1]})  # other weights must not affect later calls
        return list(decoder.translate(text[k : k + 1], SearchSettings(n_best=3)).format_lines(first_sentence=k))

    with ThreadPoolExecutor(4) as pool:
        lines = [line for lines in pool.map(translate_sentence, range(len(text))) for line in lines]
    assert lines == decode_nbest_lines(decoder, text) == decode_nbest_lines(decoder, text, threads=3)
    assert decode_nbest_lines(decoder, text[:0]) == []


def test_translate_raises_keyboard_interrupt_with_one_thread(config_path):
    decoder = BuiltinDecoder(read_config(config_path))
    text = Corpus.from_sentences([["the", "house"] * 200] * 5_000)
    decoder.translate(text[:1])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        for delay in (0.03, 0.05, 0.08):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                decoder.translate(text, threads=1)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_tuning_includes_scorer_and_rescoring_weights(config_path):
    class ParityScorer:
        """Rewards "hogar" in sentences with an odd index, and penalises it in the others."""

        name = "Parity"
        candidate_count = 30
        shortlist_weights = MappingProxyType({})

        def score_options(self, options):
            is_hogar = np.array([words == ["hogar"] for words in options.targets])[options.pair_indices]
            return (is_hogar * np.where(options.sentences % 2, 9, -9))[:, None]

    config = read_config(config_path).with_weights({"Parity": [0.0], "Article": [0.0]})
    decoder = BuiltinDecoder(read_config(config_path))
    text = make_corpus(*["the house green zed"] * 80)
    references = make_corpus(
        *["la casa verde zed", "el hogar verde zed", "el casa verde zed", "la hogar verde zed"] * 20
    )

    def decode_text(weights, _):
        lists = decoder.translate(text, SearchSettings(n_best=50), weights=weights, scorers=[ParityScorer()])
        sentences = np.repeat(range(len(text)), np.diff(lists.offsets)).tolist()
        is_correct = [
            [words[0] == references.get_sentence(k)[0]] for k, words in zip(sentences, lists.text, strict=True)
        ]
        return lists.rescore_lists("Article", np.array(is_correct, float), weights["Article"])

    tuned = tune_weights(decode_text, config, references, SearchSettings(), "mira", iterations=8, seed=1)
    assert tuned.history[0] < 70
    assert tuned.bleu == pytest.approx(100)
    best = decode_text({**config.weights, **tuned.weights}, None).truncate_lists(1)
    assert list(best.text) == list(references)
    assert [phrase.start for phrase in best.get_trace(1)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "section",
    [
        "[drop-unknown]\n0",
        "[mark-unknown]\nFalse",
        "[inputtype]\n0",
        "[stack]\n9",
        "[drop-unknown]",
        "[non-terminals]",
        "[print-id]\n1",
        "[threads]\nall",
    ],
)
def test_ignorable_sections_are_accepted(config_path, section):
    config_path.write_text(f"{section}\n{config_path.read_text()}")
    assert_same_lists(decode_nbest_lines(BuiltinDecoder(read_config(config_path))), MOSES_N_BEST.splitlines())


def test_validate_supported_lists_all_unsupported_settings(config_path):
    sections = [
        "[mark-unknown]\n1",
        "[inputtype]\n2",
        "[consensus-decoding]\n1",
        "[placeholder-factor]\n1",
        "[novelty]\n1",
    ]
    config_path.write_text(
        "\n".join(
            [
                config_path.read_text(),
                *sections,
                "[feature-add]\nOpSequenceModel\nDistortion\n[weight-add]\nDistortion1= 1",
            ]
        )
    )
    with pytest.raises(ValueError, match="`moses`") as error:
        validate_supported(read_config(config_path))
    for name in [*(section.split()[0] for section in sections), "OpSequenceModel", "Distortion"]:
        assert name in str(error.value)


@pytest.mark.parametrize("name", ["WordPenalty0", "Table", "Order", "Distortion0", "Small"])
def test_missing_weight_line_is_rejected(config_path, name):
    config_path.write_text(re.sub(rf"(?m)^{name}= .*\n", "", config_path.read_text()))
    with pytest.raises(ValueError, match=rf"moses.ini, line \d+: {name} has no line in \[weight\]"):
        read_config(config_path)


def test_unknown_word_penalty_has_weight_one_by_default(config_path):
    config_path.write_text(config_path.read_text().replace("UnknownWordPenalty0= 1\n", ""))
    assert_same_lists(decode_nbest_lines(BuiltinDecoder(read_config(config_path))), MOSES_N_BEST.splitlines())
