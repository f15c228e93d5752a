"""Tokenising, cleaning and splitting a corpus with `prepare`."""

import json

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from moses_integration.text.tokenizer import TokenRules
from treephrase.text.pipeline import PIPELINE_CONFIG_FILE, TextPipeline

PREPARE_OPTIONS = {"source_lang": "en", "target_lang": "es", "trust_input": True}


def read_pairs(directory, split):
    return list(zip(read_lines(directory / f"{split}.en"), read_lines(directory / f"{split}.es"), strict=True))


def test_prepare_drops_and_counts_unusable_pairs(cli, write, tmp_path):
    source = write("f", ["<CHAPTER ID=1>", "It's <s> & [x].", " ", "w " * 101, "Yes", "A &amp; B"])
    target = write("e", ["<CHAPTER ID=1>", "¿Sí?", "Nada", "w " * 90, "w " * 10, "A|B"])
    result = cli("prepare", source, target, "--source-lang", "EN", "--target-lang", "es-ES", "-o", tmp_path, "--json")
    counts = json.loads(result.stdout)
    expected = {"pairs": 6, "markup": 1, "empty": 1, "too_long": 1, "ill_matched": 1, "train": 2}
    assert {key: counts[key] for key in expected} == expected
    assert read_pairs(tmp_path, "train") == [
        ("it &apos;s &lt;s&gt; &amp; &#91; x &#93; .", "¿ sí ?"),
        ("a &amp; amp ; b", "a &#124; b"),
    ]
    assert read_lines(tmp_path / "train.cased.es")[0] == "¿ Sí ?"
    assert read_lines(tmp_path / "train.lines") == ["2", "6"]


def test_sampled_pairs_and_duplicates_are_removed_from_training_set(write, tmp_path):
    lines = [" ".join([f"w{k}"] * (1 + k % 40)) for k in range(300)]
    path = write("text", [*lines, *map(str.upper, lines)])
    counts = treephrase.prepare(path, path, tmp_path / "a", tokenized=True, case="keep", **PREPARE_OPTIONS)
    train, dev, test = (
        {source.lower() for source, _ in read_pairs(tmp_path / "a", split)} for split in ("train", "dev", "test")
    )
    assert (len(train), len(dev), len(test), len(train | dev | test)) == (180, 60, 60, 300)
    assert (counts.train, counts.held_out_copies, counts.test_in_training) == (360, 120, 0)
    assert all(5 <= len(line.split()) <= 30 for line in test)
    for seed in (1, 2):
        treephrase.prepare(path, path, tmp_path / "b", tokenized=True, case="keep", seed=seed, **PREPARE_OPTIONS)
        assert (read_pairs(tmp_path / "b", "test") == read_pairs(tmp_path / "a", "test")) == (seed == 1)


def test_default_split_sizes_match_paper(write, tmp_path):
    path = write("text", [f"this is sentence number {k}." for k in range(20_000)])
    counts = treephrase.prepare(path, path, tmp_path, **PREPARE_OPTIONS)
    assert (counts.train, counts.dev, counts.test) == (17_000, 1_000, 2_000)
    line_numbers = read_lines(tmp_path / "train.lines")
    assert read_lines(tmp_path / "train.es") == [f"this is sentence number {int(k) - 1} ." for k in line_numbers]


def test_user_supplied_sets_keep_every_line(write, tmp_path):
    test = write("test.f", ["The vote", "", "w " * 200]), write("test.e", ["x", "y", ""])
    counts = treephrase.prepare(
        write("f", ["the vote"]), write("e", ["x"]), tmp_path / "out", test=test, **PREPARE_OPTIONS
    )
    assert (counts.test, counts.test_in_training) == (3, 1)


TMX = """<?xml version="1.0" encoding="UTF-16"?><tmx version="1.4"><header/><body>
<tu><tuv xml:lang="ES-es"><seg>Dijo "sí"</seg></tuv>
<tuv xml:lang="en"><seg>He <bpt i="1">&lt;b&gt;</bpt>said<ept i="1">&lt;/b&gt;</ept>
<hi>"yes"</hi></seg></tuv></tu>
<tu><tuv xml:lang="en"><seg>Alone</seg></tuv></tu></body></tmx>"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.tsv", 'He said "yes"\tDijo "sí"\nAlone\t\n'),
        ("sheet.tsv", '\ufeffEN\tES\t\r\n"He said ""yes"""\t"Dijo ""sí"""\t\r\n\t\t\r\n'),
        ("quoted.tsv", '"en"\t"es"\n"He said ""yes"""\t"Dijo ""sí"""\n"Alone"\t""\n'),
        ("memory.TMX", TMX.encode("utf-16")),
    ],
)
def test_prepare_reads_both_sides_from_one_file(write, tmp_path, name, content):
    counts = treephrase.prepare(write(name, content), None, tmp_path, **PREPARE_OPTIONS)
    assert read_pairs(tmp_path, "train") == [("he said &quot; yes &quot;", "dijo &quot; sí &quot;")]
    assert (counts.pairs, counts.empty) == (2, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tb\rc\td\r", "bare CR"),
        ("a.tsv", "a\t\n", "no pair for training.*1 empty"),
        ("a.tsv", "a" * 100_001 + "\tb", "line 1: 100,001 characters"),
        ("a.tmx", TMX[:-9].encode("utf-16"), "not a well-formed TMX file: .*line 5"),
        ("a.tmx", TMX.replace("ES-es", "fr").encode("utf-16"), "no text in es; it has en, fr"),
    ],
    ids=range(5),
)
def test_prepare_rejects_malformed_corpus(write, tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        treephrase.prepare(write(name, content), None, tmp_path, **PREPARE_OPTIONS)


def test_prepare_replaces_only_files_in_manifest(write, tmp_path):
    corpus = write("f", ["The vote"]), write("e", ["El voto"])
    directory = tmp_path / "data"
    user_file = write("data/test.en", ["mine"])
    with pytest.raises(ValueError, match=r"test\.en already exists"):
        treephrase.prepare(*corpus, directory, **PREPARE_OPTIONS)
    assert [read_lines(path) for path in directory.iterdir()] == [["mine"]]

    user_file.unlink()
    treephrase.prepare(*corpus, directory, case="true", **PREPARE_OPTIONS)
    treephrase.prepare(*corpus, directory, **PREPARE_OPTIONS)
    assert not (directory / "truecase-model.en").exists()
    write("data/train.en", ["edited"])
    with pytest.raises(ValueError, match=r"train\.en has been changed"):
        treephrase.prepare(*corpus, directory, **PREPARE_OPTIONS)


def test_lowercasing_is_language_specific(write, tmp_path):
    treephrase.prepare(write("f", ["IŞIK İzmir"]), write("e", ["IT"]), tmp_path, source_lang="tr", target_lang="en")
    assert read_lines(tmp_path / "train.tr") + read_lines(tmp_path / "train.en") == ["ışık izmir", "it"]


def test_near_duplicates_of_sampled_pairs_are_removed(write, tmp_path):
    templates = ["It isn't café number {} yet.", "- It isn’t café number {} yet.", "IT ISNT CAFE\u0301 NUMBER {} YET "]
    path = write("text", [template.format(number) for number in range(100) for template in templates])
    counts = treephrase.prepare(path, path, tmp_path, **PREPARE_OPTIONS)
    numbers = [
        {token for line in read_lines(tmp_path / f"{split}.en") for token in line.split() if token.isdigit()}
        for split in ("train", "dev", "test")
    ]
    assert [len(split_numbers) for split_numbers in numbers] == [40, 30, 30]
    assert len(set.union(*numbers)) == 100
    assert (counts.train, counts.held_out_copies, counts.test_in_training) == (120, 120, 0)


@pytest.mark.parametrize("split", ["dev", "test"])
def test_near_duplicates_in_user_supplied_set_are_detected(write, tmp_path, sample, split):
    files = [write(path.name, [f"- {line} " for line in read_lines(path)[:20]]) for path in sample]
    with pytest.raises(ValueError, match=f"20 of the 20 distinct pairs of the {split} set"):
        treephrase.prepare(*sample, tmp_path / "out", source_lang="en", target_lang="es", **{split: files})
    counts = treephrase.prepare(*sample, tmp_path / "out", test=files, dev_size=0, **PREPARE_OPTIONS)
    assert counts.test_in_training == 20


@pytest.mark.parametrize(("source_lang", "target_lang"), [("eng", "fra"), ("eng_Latn", "fra_Latn")])
def test_three_letter_codes_select_token_rules(write, tmp_path, source_lang, target_lang):
    source = write("f", ["Europe doesn't."])
    target = write("e", ["L'Europe, M. Roy."])
    treephrase.prepare(source, target, tmp_path, source_lang=source_lang, target_lang=target_lang)
    assert read_lines(tmp_path / "train.eng") == ["europe doesn &apos;t ."]
    assert read_lines(tmp_path / "train.fra") == ["l&apos; europe , m. roy ."]
    assert treephrase.tokenize("L'Europe", target_lang) == ["L'", "Europe"]


@pytest.mark.parametrize(("version", "expected"), [(2, ["L'Europe"]), (3, ["L'", "Europe"])])
def test_stored_pipeline_keeps_its_tokens(tmp_path, version, expected):
    (tmp_path / PIPELINE_CONFIG_FILE).write_bytes(TextPipeline(("fra", "eng"), "keep", TokenRules(version)).to_bytes())
    assert TextPipeline.read(tmp_path, ()).create_tokenizer(0).tokenize("L'Europe") == expected
