"""Augmenting an existing model gives the tables that `build_table` builds, in the existing table's format."""

import json
import re

import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.io import read_lines
from tests.helpers import PHRASE_TABLE, REORDERING_TABLE, assert_same_entries, assert_sums_to_one, read_table


def assert_same_tables(actual_directory, expected_directory):
    names = sorted(path.name for path in expected_directory.glob("*.gz"))
    assert sorted(path.name for path in actual_directory.glob("*.gz")) == names
    for name in names:
        assert_same_entries(read_lines(actual_directory / name), read_lines(expected_directory / name))


def test_augment_moses_model_equals_build_table(moses_1k, treebank_1k, tmp_path):
    alignment = moses_1k / "links.grow-diag-final"
    expected = treephrase.build_table(
        moses_1k / "corpus.en", moses_1k / "corpus.es", alignment, tmp_path / "built", treebank=treebank_1k
    )
    actual = treephrase.augment(
        moses_1k / "moses.ini", tmp_path / "new", treebank=treebank_1k, links=alignment, lex=moses_1k / "lex"
    )
    assert_same_tables(tmp_path / "new", tmp_path / "built")
    assert actual == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"treebank_pairs": "strict", "weight": 2.5},
        {"combination": "two-tables"},
        {"combination": "fill-up", "provenance": True},
        {"combination": "interpolate", "share": 0.3},
        {"extract_from": "none"},
        {"treebank_pairs": "none"},
        {"treebank_pairs": "none", "smoothing": "good-turing"},
        {"weight": 2, "smoothing": "good-turing"},
        {"combination": "interpolate", "smoothing": "good-turing"},
    ],
    ids=str,
)
@pytest.mark.parametrize("filtered", [False, True])
def test_augment_equals_build_table_for_recipes_without_extraction(
    demo, demo_corpus, plain_model, tmp_path, monkeypatch, overrides, filtered
):
    monkeypatch.setattr("moses_integration.runtime.io._BLOCK_BYTES", 200_000)
    source, target, alignment = demo_corpus
    options = {"treebank": demo / "treebank" / "train.jsonl", "system": treephrase.Recipe(**overrides)}
    options["filter_for"] = demo / "corpus" / "dev.en" if filtered else None
    expected = treephrase.build_table(source, target, alignment, tmp_path / "built", **options)
    assert treephrase.augment(plain_model, tmp_path / "new", links=alignment, **options) == expected
    assert_same_tables(tmp_path / "new", tmp_path / "built")
    treephrase.translate(tmp_path / "new" / "moses.ini", demo / "corpus" / "dev.en", tmp_path / "output")
    assert all(read_lines(tmp_path / "output"))


def test_augment_pruning_equals_build_table(demo, demo_corpus, plain_model, tmp_path):
    options = {"treebank": demo / "treebank" / "train.jsonl", "system": treephrase.Recipe(min_count=2, keep_length=2)}
    expected = treephrase.build_table(*demo_corpus, tmp_path / "built", **options)
    assert treephrase.augment(plain_model, tmp_path, links=demo_corpus[2], **options) == expected
    assert_same_entries(read_lines(tmp_path / PHRASE_TABLE), read_lines(tmp_path / "built" / PHRASE_TABLE))


def test_augment_without_alignment_and_lexicon_keeps_probabilities_and_counts(demo, plain_model, tmp_path):
    smoothed = treephrase.Recipe(smoothing="good-turing")
    treephrase.augment(plain_model, tmp_path, treebank=demo / "treebank/train.jsonl", system=smoothed)
    actual = read_table(tmp_path / PHRASE_TABLE)
    for pair, (scores, _, counts, *_) in read_table(demo / "systems/tree/filtered" / PHRASE_TABLE).items():
        assert (actual[pair][0][::2], actual[pair][2]) == (scores[::2], counts)
    assert actual.keys() == read_table(tmp_path / REORDERING_TABLE).keys()


@pytest.mark.parametrize(
    ("name", "pair", "has_counts"),
    [
        ("five-scores-only.gz", ("% aller", "% of all"), False),
        ("five-scores-two-counts.gz", ('" Krieg', '" war'), True),
        ("four-scores-three-counts.gz", (", wo", "hanging out"), True),
        ("sparse-features.gz", ("b", "you"), False),
    ],
)
def test_augment_preserves_table_format(cli, shared, write_treebank, tmp_path, name, pair, has_counts):
    path = shared / "data" / "users-moses-models" / name
    source_length, target_length = (len(phrase.split()) for phrase in pair)
    treebank = write_treebank(
        [
            (
                pair[0],
                f"{pair[1]} novelty",
                [[0, source_length, 0, target_length], [0, source_length, 0, target_length + 1]],
            )
        ]
    )
    command = "augment", path, "--treebank", treebank, "-o", tmp_path / "new"
    assert bool(re.search("fill-up.*stores no counts", cli(*command).stderr)) != has_counts
    original = read_table(path)
    augmented = read_table(tmp_path / "new" / PHRASE_TABLE)
    added = augmented.pop((pair[0], f"{pair[1]} novelty"))
    assert (len(added), added[0][4:]) == (len(original[pair]), original[pair][0][4:])
    assert list(augmented) == list(original)
    for key, entry in original.items():
        if has_counts and (key[0] == pair[0] or key[1] == pair[1]):
            assert augmented[key][0][::2] != entry[0][::2]
        else:
            assert augmented[key] == [pytest.approx(entry[0], rel=1e-5), *entry[1:]]


def test_augment_preserves_other_features_and_weights(shared, write, write_treebank, tmp_path):
    ini = (shared / "data" / "users-moses-models" / "unnamed-features.ini").read_text()
    write("phrase-table.0-0", ["a ||| x ||| 1 1 1 1 2.718 ||| 0-0 ||| 2 2"])
    write(
        "reordering-table.msd-bidirectional-fe.0.5.0-0",
        ["a ||| x ||| 0.714286 0.142857 0.142857 0.142857 0.142857 0.714286"],
    )
    original = write(
        "moses.ini", ini.replace(".gz", "").replace("Distortion\n", "Distortion\nOpSequenceModel path=osm\n")
    )
    treephrase.augment(
        original, tmp_path / "new", treebank=write_treebank([("a", "x", [[0, 1, 0, 1]])]), system="two-tables"
    )
    before = read_config(original)
    after = read_config(tmp_path / "new" / "moses.ini")
    assert after.weights == {**before.weights, "TreebankModel0": [0.2] * 5}
    assert [feature.name for feature in after.features] == [
        *(feature.name for feature in before.features),
        "TreebankModel0",
    ]
    assert after.sections == {**before.sections, "mapping": ["0 T 0", "1 T 1"]}
    assert after.tables[0].arguments["table-limit"] == "20"
    assert read_table(tmp_path / "new" / REORDERING_TABLE)["a", "x"][0] == pytest.approx(
        [n / 9 for n in (7, 1, 1, 3, 1, 5)], rel=1e-5
    )


def test_augment_recovers_joint_counts_and_preserves_properties(write, write_treebank, tmp_path):
    table = write(
        "table",
        [
            "a ||| x ||| 1 1 0.666667 1 ||| 0-0 ||| 2 3 ||| s 1 ||| {{Key v}}",
            "a ||| y ||| 1 1 0.333333 1 ||| 0-0 ||| 1 3 ||| |||",
        ],
    )
    treephrase.augment(table, tmp_path / "new", treebank=write_treebank([("a", "x", [[0, 1, 0, 1]])]))
    assert read_lines(tmp_path / "new" / PHRASE_TABLE) == [
        "a ||| x ||| 1 1 0.75 1 ||| 0-0 ||| 3 4 ||| s 1 ||| {{Key v}}",
        "a ||| y ||| 1 1 0.25 1 ||| 0-0 ||| 1 4 ||| |||",
    ]


def test_fill_up_preserves_smoothed_entries(demo, demo_corpus, tmp_path):
    treephrase.build_table(*demo_corpus, tmp_path, system=treephrase.recipe("baseline", smoothing="good-turing"))
    arguments = {
        "model": tmp_path / "moses.ini",
        "output": tmp_path / "new",
        "treebank": demo / "treebank" / "train.jsonl",
    }
    treephrase.augment(**arguments, system=treephrase.Recipe(combination="fill-up"))
    assert set(read_lines(tmp_path / PHRASE_TABLE)) < set(read_lines(tmp_path / "new" / PHRASE_TABLE))


@pytest.mark.parametrize("case", ["lower", "true", "keep"])
def test_new_entries_match_table_case(demo, tmp_path, case):
    cased = demo / "corpus" / "train.cased.en", demo / "corpus" / "train.cased.es"
    treephrase.prepare(
        *cased, tmp_path, source_lang="en", target_lang="es", tokenized=True, case=case, dev_size=0, test_size=0
    )
    corpus = tmp_path / "train.en", tmp_path / "train.es", demo / "corpus" / "train.links"
    treebank = demo / "treebank" / "train.jsonl"
    treephrase.build_table(*corpus, tmp_path / "old")
    treephrase.build_table(*corpus, tmp_path / "built", treebank=treebank)
    treephrase.augment(tmp_path / "old" / "moses.ini", tmp_path / "new", treebank=treebank, links=corpus[2])
    assert_same_tables(tmp_path / "new", tmp_path / "built")
    assert_sums_to_one(read_table(tmp_path / "new" / PHRASE_TABLE))


def test_treebank_leaves_are_normalized_to_table_vocabulary(write, write_treebank, tmp_path):
    table = write("table", ["&#91; été &quot; ||| a/b ||| 1 1 1 1 ||| 0-0 ||| 1 1 1"])
    treebank = write_treebank([("-LSB- E\u0301te\u0301 ''", "a\\/b", [[0, 3, 0, 1]])])
    treephrase.augment(table, tmp_path / "new", treebank=treebank)
    assert read_lines(tmp_path / "new" / PHRASE_TABLE) == ["&#91; été &quot; ||| a/b ||| 1 1 1 1 ||| 0-0 ||| 2 2 2"]


@pytest.mark.parametrize("quote", ["'", "&apos;"])
def test_new_entries_match_table_escaping(write, write_treebank, tmp_path, quote):
    table = write("table", [f"it {quote}s ||| c{quote} est ||| 1 1 1 1 ||| 0-0 ||| 1 1 1"])
    treephrase.augment(
        table, tmp_path / "new", treebank=write_treebank([("It 's", "C' est", [[0, 2, 0, 2], [1, 2, 0, 2]])])
    )
    actual = read_table(tmp_path / "new" / PHRASE_TABLE)
    assert {pair: entry[2] for pair, entry in actual.items()} == {
        (f"{quote}s", f"c{quote} est"): "3 1 1",
        (f"it {quote}s", f"c{quote} est"): "3 2 2",
    }


@pytest.mark.parametrize(
    ("corrupt_pair", "message"),
    [
        (lambda source, target: (target, source), r"sides are swapped.*\d+% and \d+%"),
        (
            lambda source, target: (source, "der Rat hat den Bericht nicht gelesen"),
            "target side seems to be in another language.*'der'",
        ),
        (
            lambda source, target: (source.replace(" ,", ","), target),
            "source side is tokenised differently.*punctuation attached",
        ),
    ],
)
def test_augment_rejects_mismatched_treebank(demo, plain_model, write_treebank, tmp_path, corrupt_pair, message):
    sides = (read_lines(demo / "corpus" / f"train.{language}") for language in ("en", "es"))
    treebank = write_treebank([(*corrupt_pair(*pair), []) for pair in zip(*sides, strict=True)])
    with pytest.raises(ValueError, match=message):
        treephrase.augment(plain_model, tmp_path / "new", treebank=treebank)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rules", "a [X][X] [X] ||| x [X][X] [X] ||| 1 1 1 1", "hierarchical"),
        ("factors", "a ||| x|NN ||| 1 1 1 1", "factored"),
        ("table.minphr", b"\x80\x00", "binarised"),
        ("moses.ini", "[feature]\nPhraseDictionaryCompact path=table", "PhraseDictionaryCompact is a binarised"),
    ],
)
def test_augment_rejects_unsupported_model_types(write, write_treebank, tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        treephrase.augment(write(name, content), tmp_path / "new", treebank=write_treebank([("a", "x", [])]))


@pytest.mark.parametrize("system", ["tbx", "tbx-tree", "unionx", "unionx-tree", "tb-words", "union-words", "rewrite"])
def test_augment_suggests_build_table_for_recipes_with_extraction(system):
    with pytest.raises(ValueError, match="use build-table"):
        treephrase.augment("moses.ini", "new", treebank="treebank.jsonl", system=system)


def test_augment_rejects_output_that_overwrites_input(cli, demo, plain_model):
    treebank = demo / "treebank" / "train.jsonl"
    result = cli("augment", plain_model, "--treebank", treebank, "-o", plain_model.parent, status=1)
    assert "is also an input" in result.stderr


def test_augment_with_baseline_system_only_filters(cli, plain_model, write, tmp_path):
    options = "--system", "baseline", "--filter", write("text", ["the vote"]), "--json"
    statistics = json.loads(cli("augment", plain_model, "-o", tmp_path, *options).stdout)
    for name in (PHRASE_TABLE, REORDERING_TABLE):
        all_lines = read_lines(plain_model.with_name(name))
        assert read_lines(tmp_path / name) == [
            entry for entry in all_lines if entry.split(" |||")[0] in ("the", "vote", "the vote")
        ]
        assert statistics["rows"] == len(all_lines)
