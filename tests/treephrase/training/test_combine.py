"""`combine` against a brute-force implementation, a model of the concatenated corpora, and Moses' tools."""

import json
import random
import subprocess
from collections import Counter
from itertools import product

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.phrase_table import merge
from moses_integration.phrase_table.mixture_weights import DevPairs
from moses_integration.runtime import executor, io
from moses_integration.runtime.io import read_lines
from scripts.benchmarks.combine import write_lexical_counts
from tests.helpers import (
    PHRASE_TABLE,
    REORDERING_TABLE,
    RecordingProgress,
    assert_sums_to_one,
    parse_floats,
    parse_table,
    read_table,
)
from treephrase.errors import ValidationError
from treephrase.neural.registry import COMPONENTS, add_components, find_components

WORDS = ["a", "b", "é", "a!", "~", "&apos;", "&amp;"]  # they sort before and after the separator
WEIGHTS = [2.0, 1.0, 0.5]
LANGUAGE_MODEL = "\\data\\\nngram 1=4\nngram 2=1\n\n\\1-grams:\n-1\t<unk>\n-1\t<s>\t0\n-1\t</s>\n-{}\ta\t0\n\n"
LANGUAGE_MODEL += "\\2-grams:\n-1\t<s> a\n\n\\end\\\n"


def generate_corpus(seed, sentence_count=25):
    """Return the source lines, target lines and word alignment of a random corpus."""
    generator = random.Random(seed)
    rows = []
    for _ in range(sentence_count):
        source, target = (generator.choices(WORDS, k=generator.randint(1, 4)) for _ in range(2))
        points = {(index, generator.randrange(len(target))) for index in range(max(1, len(source) - 1))}
        rows.append((" ".join(source), " ".join(target), " ".join(f"{s}-{t}" for s, t in sorted(points))))
    return [list(lines) for lines in zip(*rows, strict=True)]


@pytest.fixture
def build_model(write, tmp_path):
    def build(name, corpus, lm=None, **recipe_options):
        files = [write(f"{name}.{index}", lines) for index, lines in enumerate(corpus)]
        system = treephrase.recipe("baseline", **recipe_options)
        treephrase.build_table(*files, tmp_path / name, system=system, lm=lm, trust_input=True)
        return tmp_path / name / "moses.ini"

    return build


@pytest.fixture
def models(build_model):
    return [build_model(f"model{seed}", generate_corpus(seed)) for seed in range(3)]


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small tables span many blocks, partitions and sorted runs."""
    monkeypatch.setattr(io, "_BLOCK_BYTES", 400)
    monkeypatch.setattr(executor, "_MAX_PARTITION_SIZE", 51)
    monkeypatch.setattr(merge, "_MAX_OPEN_RUNS", 3)


def combine_by_brute_force(tables, combination, weights):
    """Return the expected scores by phrase pair."""
    phrase_counts = Counter()
    for table, weight, side in ((*item, side) for item in zip(tables, weights, strict=True) for side in range(2)):
        counts = {pair[side]: parse_floats(entry[2])[1 - side] for pair, entry in table.items()}
        phrase_counts.update({(side, phrase): weight * count for phrase, count in counts.items()})
    expected = {}
    for pair in set().union(*tables):
        owners = [index for index, table in enumerate(tables) if pair in table]
        scores = np.array([tables[index][pair][0] for index in owners])
        owner_weights = np.array(weights)[owners]
        if combination == "fill-up":
            expected[pair] = [*scores[0], *(2.718 if index == owners[0] else 1 for index in range(1, len(tables)))]
        elif combination == "interpolate":
            expected[pair] = owner_weights @ scores / sum(weights)
        else:
            counts = owner_weights * [parse_floats(tables[index][pair][2])[2] for index in owners]
            expected[pair] = counts @ scores / counts.sum()
            expected[pair][[0, 2]] = counts.sum() / phrase_counts[1, pair[1]], counts.sum() / phrase_counts[0, pair[0]]
    return expected


def assert_scores_equal(path, expected):
    assert read_lines(path) == sorted(read_lines(path))
    actual = read_table(path)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[pair][0] for pair in expected], list(expected.values()), rtol=1e-5)


@pytest.mark.parametrize("combination", ["interpolate", "counts", "fill-up"])
def test_combine_matches_brute_force(models, small_blocks, tmp_path, combination):
    weights = None if combination == "fill-up" else WEIGHTS
    result = treephrase.combine(models, tmp_path / "out", combination=combination, weights=weights, threads=2)
    tables = [read_table(model.with_name(PHRASE_TABLE)) for model in models]
    assert_scores_equal(tmp_path / "out" / PHRASE_TABLE, combine_by_brute_force(tables, combination, WEIGHTS))
    owner_counts = Counter(pair for table in tables for pair in table)
    assert (result.rows, result.model_rows) == (len(owner_counts), list(map(len, tables)))
    assert result.shared_rows == sum(count > 1 for count in owner_counts.values()) > 0

    tables = [read_table(model.with_name(REORDERING_TABLE)) for model in models]
    expected = {}
    for pair in owner_counts:
        entries = [(table[pair][0], weight) for table, weight in zip(tables, WEIGHTS, strict=True) if pair in table]
        scores, owner_weights = zip(*entries, strict=True)
        expected[pair] = scores[0] if combination == "fill-up" else np.average(scores, axis=0, weights=owner_weights)
    assert_scores_equal(tmp_path / "out" / REORDERING_TABLE, expected)
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".treephrase-combine.json"]


def test_combine_counts_equals_model_of_concatenated_corpora(models, build_model, small_blocks, tmp_path):
    corpora = [generate_corpus(seed) for seed in range(2)]
    for corpus, model in zip(corpora, models, strict=False):
        write_lexical_counts(corpus, model.parent)
    treephrase.combine(models[:2], tmp_path / "out", combination="counts", weights=[1, 2])
    joint_model = build_model("joint", [first + 2 * second for first, second in zip(*corpora, strict=True)])
    actual = read_table(tmp_path / "out" / PHRASE_TABLE)
    expected = read_table(joint_model.with_name(PHRASE_TABLE))
    assert [(pair, entry[2]) for pair, entry in actual.items()] == [(pair, e[2]) for pair, e in expected.items()]
    assert_sums_to_one(actual)
    singletons = [pair for pair, entry in expected.items() if entry[2].endswith(" 1")]  # they have one alignment
    assert len(singletons) > 20
    np.testing.assert_allclose(*([table[pair][0] for pair in singletons] for table in (actual, expected)), rtol=2e-5)


def test_combine_counts_keeps_smoothing_on_request(build_model, tmp_path):
    model = build_model("smoothed", generate_corpus(0), smoothing="good-turing")
    progress = RecordingProgress()
    treephrase.combine([model, model], tmp_path / "out", combination="counts", progress=progress)
    assert_sums_to_one(read_table(tmp_path / "out" / PHRASE_TABLE))
    assert any("is smoothed" in message for message in progress.messages)
    treephrase.combine([model, model], tmp_path / "out", combination="counts", keep_smoothing=True)
    expected = {pair: entry[0] for pair, entry in read_table(model.with_name(PHRASE_TABLE)).items()}
    assert_scores_equal(tmp_path / "out" / PHRASE_TABLE, expected)


@pytest.mark.parametrize("combination", ["interpolate", "counts", "fill-up"])
@pytest.mark.parametrize("variant", ["shuffled", "unescaped", "duplicates", "windows"])
def test_combine_accepts_edited_table(models, write, small_blocks, tmp_path, combination, variant):
    first, second = (model.with_name(PHRASE_TABLE) for model in models[:2])
    lines = read_lines(second)
    edited = {
        "shuffled": random.Random(1).sample(lines, len(lines)),
        "unescaped": sorted(line.replace("&apos;", "'").replace("&amp;", "&") for line in lines),
        "duplicates": sorted(lines * 2),
        "windows": "\ufeff" + "\r\n\r\n".join(lines),
    }[variant]
    for name, table in (("expected", second), ("actual", write("edited", edited))):
        treephrase.combine([first, table], tmp_path / name, combination=combination)
    assert read_lines(tmp_path / "actual" / PHRASE_TABLE) == read_lines(tmp_path / "expected" / PHRASE_TABLE)


@pytest.mark.parametrize("reordering", ["wbe-msd-bidirectional-fe", "hier-mslr-backward-f"])
@pytest.mark.parametrize("combination", ["interpolate", "fill-up"])
def test_combine_gives_uniform_orientations_to_bare_table(build_model, write, tmp_path, reordering, combination):
    model = build_model("model", generate_corpus(0), reordering=reordering)
    table = write("table", ["new ||| neu ||| 1 1 1 1 2.718", "new ||| neue ||| 1 1 1 1 2.718"])
    treephrase.combine([model, table], tmp_path / "out", combination=combination)
    name = f"reordering-table.{reordering}.gz"
    lines = read_lines(tmp_path / "out" / name)
    new_scores = [parse_floats(line.split("|||")[-1]) for line in lines if line.startswith("new ")]
    np.testing.assert_allclose(new_scores, [[0.25] * 4] if "mslr" in reordering else [[1 / 3] * 6] * 2, rtol=1e-5)
    assert len(lines) == len(read_lines(model.with_name(name))) + len(new_scores)
    assert treephrase.Translator(tmp_path / "out" / "moses.ini", raw=False).translate("new") in ("neu", "neue")


def test_combine_interpolates_extra_scores_but_keeps_constants(write, tmp_path):
    first = write("first", ["a ||| x ||| 1 1 1 1 2.718 0.5", "b ||| y ||| 1 1 1 1 2.718 0.25"])
    second = write("second", ["a ||| x ||| 1 1 1 1 2.718 0.1", "c ||| z ||| 1 1 1 1 2.718 0.2"])
    treephrase.combine([first, second], tmp_path / "out", provenance=True)
    assert read_lines(tmp_path / "out" / PHRASE_TABLE) == [
        "a ||| x ||| 1 1 1 1 2.718 0.3 2.718 2.718",
        "b ||| y ||| 0.5 0.5 0.5 0.5 2.718 0.125 2.718 1",
        "c ||| z ||| 0.5 0.5 0.5 0.5 2.718 0.1 1 2.718",
    ]


@pytest.mark.parametrize("combination", ["interpolate", "counts"])
def test_combine_chooses_weights_that_reproduce_the_table(cli, models, write, tmp_path, combination):
    source, target, links = (write(f"dev.{index}", lines) for index, lines in enumerate(generate_corpus(1)))
    arguments = "combine", *models, "--combination", combination, "--json", "-o"
    result = json.loads(cli(*arguments, tmp_path / "dev", "--dev", source, target, "--dev-links", links).stdout)
    assert np.argmax(result["weights"]) == 1
    assert result["cross_entropy"] < result["uniform_cross_entropy"]
    cli(*arguments, tmp_path / "given", "--weights", ",".join(map(str, result["weights"])))
    expected = {pair: entry[0] for pair, entry in read_table(tmp_path / "dev" / PHRASE_TABLE).items()}
    assert_scores_equal(tmp_path / "given" / PHRASE_TABLE, expected)


def test_combine_tokenizes_and_aligns_raw_dev_set(sample, write, tmp_path):
    treephrase.prepare(*sample, tmp_path / "corpus", source_lang="en", target_lang="es")
    corpus = [tmp_path / "corpus" / name for name in ("train.en", "train.es", "links")]
    treephrase.align_words(*corpus)
    treephrase.build_table(*corpus, tmp_path / "model")
    models = [tmp_path / "model" / "moses.ini", write("unrelated", ["a ||| x ||| 1 1 1 1"])]
    result = treephrase.combine(models, tmp_path / "out", dev=sample, raw=True)
    assert result.weights[0] > 0.99
    assert result.uniform_cross_entropy - result.cross_entropy == pytest.approx(1, abs=0.01)
    assert (tmp_path / "out" / "text-pipeline.json").is_file()
    with pytest.raises(ValidationError, match="check its languages, order"):
        treephrase.combine(models, tmp_path / "out", dev=sample[::-1], raw=True)


@pytest.mark.parametrize("create_pairs", [DevPairs.from_counts, DevPairs.from_probabilities])
def test_optimize_weights_beats_grid_search(create_pairs):
    generator = np.random.default_rng(1)
    counts = generator.integers(0, 3, (50, 3, 1)) + generator.integers(1, 9, (50, 3, 3)) * [1, 1, 0]
    values = counts if create_pairs == DevPairs.from_counts else counts[:, :, 2:] / counts[:, :, :2]
    pairs = create_pairs(values, generator.integers(1, 5, 50))
    grid = product([1.0], *[np.geomspace(0.05, 20, 25)] * 2)
    expected = min(pairs.compute_cross_entropy(np.array(weights)) for weights in grid)
    assert pairs.compute_cross_entropy(pairs.optimize_weights()) <= expected + 1e-6


def test_combine_keeps_features_and_adds_distinct_language_models(build_model, write, tmp_path):
    language_models = [write(f"lm{index}", LANGUAGE_MODEL.format(cost)) for index, cost in enumerate([1, 2, 1])]
    models = [build_model(f"m{seed}", generate_corpus(seed), lm) for seed, lm in enumerate(language_models)]
    original = add_components(read_config(models[0]), {COMPONENTS[0]: write("context", "")})
    rescoring_weights = list(range(1, 1 + len(original.weights["Rescoring0"])))
    original = original.with_weights({"Rescoring0": rescoring_weights})
    first = write("m0/context.ini", original.format_lines(tmp_path / "m0"))
    treephrase.combine([first, *models[1:]], tmp_path / "out", combination="fill-up")
    config = read_config(tmp_path / "out" / "moses.ini")
    assert [config.get_file(feature) for feature in config.get_features("KENLM")] == language_models[:2]
    assert (config.weights["LM1"], config.weights["TranslationModel0"]) == ([0], [0.2] * 4 + [0, 0])
    assert list(find_components(config)) == COMPONENTS[:1]
    assert list(filter(None, config.weights["Rescoring0"])) == rescoring_weights


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good", "at least two models"),
        ("good good --weights 1", "--weights must have one number for each of 2 models"),
        ("good good --weights 1,0", "--weights must be positive"),
        ("good good --weights 1,nan", "--weights must be positive"),
        ("good good --weights 1,1 --dev text text", "--weights cannot be combined with --dev"),
        ("good good --weights 1,1 --combination fill-up", "the order of the models decides"),
        ("good good --keep-smoothing", "requires --combination counts"),
        ("good good --dev-links links", "--dev-links requires --dev"),
        ("good good --dev text text --raw", "does not record its text preprocessing"),
        ("good good --dev text text --dev-links links", "no table has any phrase pair of --dev"),
        ("good good --combination counts", "good stores no counts"),
        ("good malformed", "malformed, line 3: expected 4 scores"),
        ("good missing", "missing: No such file"),
        ("en.ini de.ini", "en.ini has source-lang=en but de.ini has source-lang=de"),
        ("good two.ini", "two.ini has 2 phrase tables"),
    ],
)
def test_combine_rejects_invalid_input(cli, write, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write("good", ["a ||| x ||| 1 1 1 1"])
    write("malformed", ["b ||| x ||| 1 1 1 1", "a ||| x ||| 1 1 1 1", "c ||| x ||| 1 1"])
    write("text", ["unknown"])
    write("links", ["0-0"])
    table = "[feature]\nPhraseDictionaryMemory name={0} path=good\n[weight]\n{0}= 1 1 1 1\n"
    write("two.ini", table.format("T0") + table.format("T1"))
    for language in ("en", "de"):
        write(f"{language}.ini", f"# treephrase: source-lang={language}\n{table.format('T0')}")
    assert message in cli("combine", *arguments.split(), "-o", "out", status=1).stderr
    assert not (tmp_path / "out" / "moses.ini").exists()


def test_combine_rejects_tables_with_swapped_sides(write, tmp_path):
    forward = write("forward", [f"source{index} ||| target{index} ||| 1 1 1 1" for index in range(10_000)])
    backward = write("backward", [f"target{index} ||| source{index} ||| 1 1 1 1" for index in range(10_000)])
    with pytest.raises(ValidationError, match="backward: the sides are swapped"):
        treephrase.combine([forward, backward], tmp_path / "out")
    assert treephrase.combine([forward, backward], tmp_path / "out", trust_input=True).rows == 20_000


def test_combine_rejects_input_as_output(models):
    with pytest.raises(ValidationError, match="is also an input"):
        treephrase.combine(models, models[1].parent)


def test_combine_fill_up_equals_combine_ptables(moses, models, tmp_path):
    script = moses / "contrib" / "combine-ptables" / "combine-ptables.pl"
    if not script.is_file():
        pytest.skip("needs the source tree of Moses")
    tables = [tmp_path / f"table{index}" for index in range(len(models))]
    for model, table in zip(models, tables, strict=True):
        table.write_bytes(io.read_bytes(model.with_name(PHRASE_TABLE)))
    expected = subprocess.run(["perl", script, "--mode=fillup", *tables], capture_output=True, check=True).stdout
    treephrase.combine(models, tmp_path / "out", combination="fill-up")
    assert read_table(tmp_path / "out" / PHRASE_TABLE) == parse_table(expected.decode().splitlines())


@pytest.mark.parametrize(("combination", "name"), [("interpolate", "test2"), ("counts", "test3")])
def test_combine_equals_regression_output_of_tmcombine(moses, tmp_path, combination, name):
    directory = moses / "contrib" / "tmcombine" / "test"
    if not directory.is_dir():
        pytest.skip("needs the source tree of Moses")
    tables = [directory / f"model{index}" / "model" / "phrase-table" for index in (1, 2)]
    expected = read_table(directory / f"phrase-table_{name}")
    for column, weights in enumerate([(0.1, 0.9), (0.1, 1), (0.2, 0.8), (0.5, 0.5)]):  # each score has its own
        treephrase.combine(tables, tmp_path / "out", combination=combination, weights=weights)
        actual = read_table(tmp_path / "out" / PHRASE_TABLE)
        assert {pair: entry[0][column] for pair, entry in actual.items()} == pytest.approx(
            {pair: entry[0][column] for pair, entry in expected.items()}, rel=1e-5
        )
