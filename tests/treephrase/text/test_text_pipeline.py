"""The text pipeline end to end: from raw input to recased and detokenized output."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

import treephrase
from moses_integration.config.reader import build_default_config
from moses_integration.decoder.source import SourceBatch
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from moses_integration.text.detokenizer import Typography
from moses_integration.text.recaser import Recaser
from moses_integration.text.tokenizer import Tokenizer, tokenize_corpus
from moses_integration.text.truecaser import to_lowercase
from tests.helpers import PROGRAM
from treephrase.model_directory import write_config
from treephrase.preordering.annotations import SourceAnnotator
from treephrase.preordering.preorderer import Preorderer
from treephrase.text.postprocessing import OutputSentence, OutputToken, Postprocessor
from treephrase.translation.nbest import find_best_combinations

PAIRS = [
    ('The Council said "yes" today.', "Le Conseil dit «\u00a0oui\u00a0» aujourd’hui."),
    ("Why does the Council wait?", "Pourquoi donc le Conseil attend\u00a0?"),
    ("The EU said no today.", "La UE dit non aujourd’hui."),
    ("Today the EU said yes.", "Aujourd’hui la UE dit oui."),
]
ALIGNMENT_LINES = [
    "0-0 1-1 2-2 3-3 4-4 5-5 6-6 6-7 7-8",
    "0-0 1-1 2-2 3-3 4-4 5-5",
    "0-0 1-1 2-2 3-3 4-4 4-5 5-6",
    "0-0 0-1 1-2 2-3 3-4 4-5 5-6",
]


@pytest.fixture(scope="module")
def french_config(tmp_path_factory):
    """The moses.ini of a model that was built step by step from raw text."""
    directory = tmp_path_factory.mktemp("french")
    for name, lines in zip(("en", "fr", "links"), (*zip(*PAIRS, strict=True), ALIGNMENT_LINES), strict=True):
        (directory / name).write_text("\n".join(lines * 6), "utf-8")
    prepare_options = {"dev_size": 0, "test_size": 0, "trust_input": True}
    treephrase.prepare(
        directory / "en", directory / "fr", directory / "data", source_lang="en", target_lang="fr", **prepare_options
    )
    treephrase.train_lm(directory / "data/train.fr", directory / "lm.arpa", order=3)
    corpus = directory / "data/train.en", directory / "data/train.fr", directory / "links"
    treephrase.build_table(*corpus, directory / "model", lm=directory / "lm.arpa")
    return directory / "model" / "moses.ini"


@pytest.fixture(scope="module")
def translator(french_config):
    return treephrase.Translator(french_config, distortion_limit=0)


@pytest.fixture
def write_external_model(write, tmp_path):
    """Return a function that writes the moses.ini of an external model whose table has the (source, target) pairs."""

    def write_model(*pairs):
        table = write("external/table", [f"{source} ||| {target} ||| 0.9 0.9 0.9 0.9" for source, target in pairs])
        write_config(tmp_path / "external/moses.ini", build_default_config([table], 4, None, None))
        return tmp_path / "external/moses.ini"

    return write_model


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The EU said “no” today.", "La UE dit «\u00a0non\u00a0» aujourd’hui."),
        ("the eu said no. Why does the Council wait?", "La UE dit non. Pourquoi donc le Conseil attend\u00a0?"),
        ("McDuff said yes, iPod said no.", "McDuff dit oui, iPod dit non."),
        ("The Council said <b>no</b> {Name}.", "Le Conseil dit <b>non</b> {Name}."),
        ("The Council said yes/no www.Example.org/A_b.", "Le Conseil dit oui/non www.Example.org/A_b."),
        ("The EU said: “Yes.”", "La UE dit : «\u00a0Oui.\u00a0»"),
        ("THE COUNCIL SAID NO", "LE CONSEIL DIT NON"),
        (" \t", ""),
    ],
)
def test_output_follows_corpus_case_spacing_and_quotes(translator, text, expected):
    assert translator.translate(text) == expected


def test_translator_matches_command_line_for_strings_lists_and_threads(translator, french_config, cli):
    lines = [*(source for source, _ in PAIRS), "", "Today the Council said no. The EU said yes."]
    stdout = cli("translate", "-f", french_config, "--raw", "--distortion-limit", 0, text="\n".join(lines)).stdout
    assert translator.translate(lines) == stdout.splitlines()
    assert translator.translate(lines)[: len(PAIRS)] == [target for _, target in PAIRS]
    assert translator.translate("\r\n".join(lines) + "\n") == stdout
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(translator.translate, lines * 5)) == stdout.splitlines() * 5
    assert translator.translate([]) == []
    with pytest.raises(TypeError, match="item 1 of `text` must be a str, got float"):
        translator.translate(["a", float("nan")])


def test_multi_sentence_line_has_one_nbest_list(translator, french_config, cli, tmp_path):
    sentences = ["The EU said no.", "The Council said yes."]
    first, second, combined = translator.translate([*sentences, " ".join(sentences)], n_best=3)
    sums = sorted((a.score + b.score for a, b in product(first, second)), reverse=True)
    assert [translation.score for translation in combined] == pytest.approx(sums[:3])
    assert combined[0].text == "La UE dit non. Le Conseil dit oui."
    assert [position for pair in combined[0].phrases for position in pair.positions] == list(range(10))
    assert (
        " ".join(word for pair in combined[0].phrases for word in pair.source)
        == "the eu said no . the council said yes ."
    )

    options = "--raw", "--distortion-limit", 0, "--n-best-list", tmp_path / "list", 3
    cli("translate", "-f", french_config, *options, text="\n" + " ".join(sentences))
    rows = [line.split("|||") for line in read_lines(tmp_path / "list")]
    assert [int(row[0]) for row in rows] == [0, 1, 1, 1]
    assert rows[1][1].strip() == "la ue dit non . le conseil dit oui ."
    assert [float(row[3]) for row in rows[1:]] == pytest.approx(sums[:3], abs=1e-3)


@given(st.lists(st.lists(st.integers(-9, 0), min_size=1, max_size=5), max_size=3), st.integers(1, 12))
def test_find_best_combinations_matches_exhaustive_search(score_lists, n_best):
    score_lists = [sorted(scores, reverse=True) for scores in score_lists]
    actual = [
        sum(map(list.__getitem__, score_lists, ranks, strict=True))
        for ranks in find_best_combinations(score_lists, n_best)
    ]
    assert actual == sorted(map(sum, product(*score_lists)), reverse=True)[:n_best]


def test_piped_lines_are_translated_without_buffering(french_config):
    command = [PROGRAM, "translate", "-f", french_config, "--raw", "-q"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        with ThreadPoolExecutor(1) as pool:
            try:
                for source, target in PAIRS[:2]:
                    print(source, file=process.stdin, flush=True)
                    assert pool.submit(process.stdout.readline).result(timeout=300) == f"{target}\n"
            finally:
                process.stdin.close()
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("language", "line"),
    [
        ("en", "“It’s 5' 9\" tall,” Dr. O’Hara said—twice… at 9:05 (20°C, AT&T, and/or 1990–95). ‘Is it?’"),
        ("fr", "L’État dit\u00a0: «\u202fc’est 5 % d'eau\u202f»\u00a0!"),
        ("de", '»Gibt’s das?«, fragt er. „Ja“, z. B. <a href="x y">hier</a>.'),
        ("tr", "IĞDIR'da İki ılık gün."),
        ("zh", "你好。再见！"),
    ],
)
@pytest.mark.parametrize("case", ["lower", "keep"])
def test_copy_only_model_preserves_input(write_external_model, language, line, case):
    copier = treephrase.Translator(
        write_external_model(("q", "q")), source_lang=language, target_lang=language, case=case
    )
    assert copier.translate(line) == line


@pytest.mark.parametrize("source", ["l ’ eau", "l&apos; eau"])
def test_external_model_receives_its_training_tokenization(write_external_model, source):
    config = write_external_model((source, "all of the pure water"), *((word, word) for word in source.split()))
    translator = treephrase.Translator(config, source_lang="fr", target_lang="en", case="lower")
    assert translator.translate("L’eau ?") == "All of the pure water?"


def test_placeholders_are_neither_dropped_nor_inserted(write_external_model):
    config = write_external_model(("see {x}", "voir"), ("%s", "euh"), ("here", "ici www.spam.org"))
    translator = treephrase.Translator(config, source_lang="en", target_lang="fr", case="lower", distortion_limit=0)
    assert translator.translate("See {X} here %s") == "Voir {X} ici %s"


def test_tags_keep_source_order(write_external_model):
    config = write_external_model(("<b> a </b>", "</b> x y z w <b>"))
    translator = treephrase.Translator(config, source_lang="en", target_lang="fr", case="lower")
    assert translator.translate("<b>A</b>") == "<b>X y z w</b>"


def test_annotation_of_copied_token_is_removed(write_external_model, cli, monkeypatch, tmp_path):
    config = write_external_model(("vote", "voto"))
    config.with_name("rewriter.safetensors").write_bytes(
        Preorderer(np.zeros(1), SourceAnnotator({}, {}), None).to_bytes()
    )

    def annotate(_, text, *rest):
        annotated = text.map_words(lambda word: word.replace("the", "the§§"))
        return SourceBatch.from_input_indices(annotated, text, np.arange(len(text.ids)))

    monkeypatch.setattr(Preorderer, "__call__", annotate)
    command = "translate", "-f", config, "--distortion-limit", 0
    assert cli(*command, "--input-only", text="the vote §").stdout == "the§§ vote §\n"
    assert cli(*command, "--n-best-list", tmp_path / "list", 1, text="the vote §").stdout == "the voto §\n"
    assert read_lines(tmp_path / "list")[0].startswith("0 ||| the voto §  |||")
    raw = "--raw", "--source-lang", "en", "--target-lang", "es", "--case", "lower"
    assert cli(*command, *raw, text="The vote §").stdout == "The voto §\n"


def test_preorderer_receives_original_case(write_external_model, monkeypatch):
    config = write_external_model(("vote", "voto"))
    config.with_name("rewriter.safetensors").write_bytes(
        Preorderer(np.zeros(1), SourceAnnotator({}, {}), None).to_bytes()
    )
    cased_inputs = []

    def record_cased(_, text, threads, cased, *rest):
        cased_inputs.append(list(cased))
        return SourceBatch.from_corpus(text)

    monkeypatch.setattr(Preorderer, "__call__", record_cased)
    treephrase.Translator(config, source_lang="en", target_lang="es", case="lower").translate("The Vote. Yes")
    assert cased_inputs[-1] == [["The", "Vote", "."], ["Yes"]]


def test_raw_input_is_rejected_without_raw_option(french_config, cli, write, tmp_path):
    source = write("source", [PAIRS[0][0]] * 5)
    reference = write("reference", [PAIRS[0][1]] * 5)
    for command in (["translate", source], ["tune", source, reference, "--iterations", 0, "-o", tmp_path / "tuned"]):
        rejected = cli(*command, "-f", french_config, status=1)
        assert "--raw" in rejected.stderr
        assert not rejected.stdout
        cli(*command, "-f", french_config, "--trust-input")
    result = treephrase.tune(french_config, source, reference, tmp_path / "tuned", raw=True, iterations=0)
    assert result.bleu == pytest.approx(100)
    assert treephrase.Translator(tmp_path / "tuned").translate(PAIRS[0][0]) == PAIRS[0][1]


def test_input_file_is_validated_before_model_is_loaded(write_external_model, write, tmp_path):
    config = write_external_model(("a", "b"))
    config.with_name("table").unlink()
    with pytest.raises(ValueError, match="line 3: 2,001 tokens"):
        treephrase.translate(config, write("text", ["a", "a", "a " * 2001]), tmp_path / "output")


def test_output_does_not_overwrite_redirected_input(french_config, write):
    text = write("text", ["the council"])
    with text.open() as stream:
        process = subprocess.run(
            [PROGRAM, "translate", "-f", french_config, "-o", text], stdin=stream, capture_output=True
        )
    assert (process.returncode, read_lines(text)) == (1, ["the council"])


def test_missing_corrupt_or_newer_pipeline_config_is_rejected(french_config, tmp_path):
    config = shutil.copytree(french_config.parent, tmp_path / "copy") / "moses.ini"
    pipeline_config = config.with_name("text-pipeline.json")
    newer = json.dumps(json.loads(pipeline_config.read_bytes()) | {"version": 99})
    for content, message in ((newer, "newer version"), ("{", "corrupt")):
        pipeline_config.write_text(content)
        with pytest.raises(ValueError, match=message):
            treephrase.Translator(config)
    pipeline_config.unlink()
    config.write_text(f"# treephrase: text-pipeline={pipeline_config.name}\n{config.read_text()}")
    with pytest.raises(ValueError, match=r"needs .*text-pipeline\.json"):
        treephrase.Translator(config)


def test_run_scores_output_of_translate(demo, cli):
    corpus = demo / "corpus"
    output = cli(
        "translate", "-f", demo / "systems/baseline/model/moses.ini", "--raw", corpus / "test.raw.en"
    ).stdout.splitlines()
    runs = [read_lines(path) for path in sorted(demo.glob("systems/baseline/run-*/test.es"))]
    assert output in runs
    scores = [sacrebleu.corpus_bleu(lines, [read_lines(corpus / "test.reference.es")]).score for lines in runs]
    assert json.loads((demo / "results.json").read_text())["systems"][0]["runs"]["bleu"] == pytest.approx(scores)


def test_copied_token_keeps_source_case_unless_recaser_overrides():
    source = Corpus.from_sentences([["Ein", "Problem", "für", "Rosa"]] * 3)
    target = Corpus.from_sentences([["A", "problem", "for", "Rosa"]] * 3)
    postprocessor = Postprocessor(Typography("en"), Recaser.train(target, source, "en"), "lower", restores_case=True)
    tokens = [OutputToken("the", None), OutputToken("problem", 1), OutputToken("rosa", 2)]
    assert postprocessor([OutputSentence(tokens, Tokenizer("de").tokenize_with_spacing("Das Problem ROSA"))]) == [
        "The problem ROSA"
    ]


def test_commas_and_possessives_follow_corpus_typography():
    typography = Typography.train("de", [Tokenizer("de").tokenize_with_spacing("„Ja“, sagte er.")] * 3)
    source = Tokenizer("en").tokenize_with_spacing('"Yes," the states\' man said')
    tokens = [('"', 0), ("Ja", None), (",", 2), ('"', 3), (",", None), ("Staaten", None), ('"', 6), ("Mann", None)]
    assert Postprocessor(typography)([OutputSentence([OutputToken(*token) for token in tokens], source)]) == [
        "„Ja“, Staaten Mann"
    ]


@pytest.mark.parametrize(
    ("language", "tokens", "text"),
    [
        ("en", "\" It 's the states ' ( 5 % ) , $ 3 and ' yes ' . \"", "\"It's the states' (5%), $3 and 'yes'.\""),
        ("en", "We don ’ t say “ no ” ...", "We don’t say “no”..."),
        ("fr", "L ’ eau qu' il dit « pure » ?", "L’eau qu'il dit « pure » ?"),
        ("es", "¿ Sí y / o no ?", "¿Sí y/o no?"),
    ],
)
def test_detokenize_uses_default_conventions(language, tokens, text):
    assert treephrase.detokenize(tokens, language) == treephrase.detokenize(tokens.split(), language) == text


def test_german_recasing_and_detokenization_round_trip(shared):
    lines = read_lines(shared / "data" / "de-en" / "train.de.xz")
    held_out = lines[::200]
    training = [line for index, line in enumerate(lines) if index % 4 == 1]
    tokenizer = Tokenizer("de")
    text = tokenize_corpus(training, tokenizer)
    typography = Typography.train("de", map(tokenizer.tokenize_with_spacing, training[::10]))
    postprocessor = Postprocessor(typography, Recaser.train(text, text, "de"), "lower", restores_case=True)
    restored = postprocessor(
        [
            OutputSentence([OutputToken(to_lowercase(word, "de"), None) for word in tokenizer.tokenize(line)])
            for line in held_out
        ]
    )
    assert sacrebleu.corpus_bleu(restored, [held_out]).score > 93
