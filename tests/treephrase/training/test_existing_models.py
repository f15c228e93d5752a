"""Reading and augmenting models that Moses' training scripts and its experiment manager (EMS) wrote."""

import gzip
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.decoder.settings import SearchSettings
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from tests.helpers import PHRASE_TABLE, RecordingProgress, parse_table, read_table
from tests.moses_integration.decoder.test_decoder import iter_nbest_entries
from tests.moses_model import get_corpus_paths, unpack_moses_model
from treephrase.neural.registry import remove_rescoring
from treephrase.translation.decoder import open_decoder

HIER_FILE = "reordering-table.hier-mslr-bidirectional-fe"
EMS_INI = f"""[mapping]
0 T 0
1 T 1
[distortion-limit]
6
[weight-file]
/far/away/tuning/sparse-weights
[feature]
UnknownWordPenalty
WordPenalty
PhraseDictionaryMemory name=Main num-features=4 path=/far/away/model/phrase-table input-factor=0 output-factor=0
PhraseDictionaryMemory name=Terms tuneable=0 num-features=1 path=/far/away/model/terms input-factor=0 output-factor=0
LexicalReordering num-features=8 type=hier-mslr-bidirectional-fe-allff input-factor=0 output-factor=0 \
path=C:\\{HIER_FILE}
OpSequenceModel num-features=5 path=/far/away/model/OSM.1/osm.arpa
WordTranslationFeature name=WT input-factor=0 output-factor=0 simple=1 source-context=0 target-context=0
SourceWordDeletionFeature name=SWD factor=0 path=/far/away/model/words
Distortion
KENLM name=LM0 factor=0 path=/far/away/lm/lm.arpa order=3
[weight]
UnknownWordPenalty0= 1
WordPenalty0= -1
Main= 0.2 0.2 0.2 0.2
Terms= 0.3
LexicalReordering0= 0.3 0.3 0.3 0.3 0.3 0.3 0.3 0.3
OpSequenceModel0= 0.08 -0.02 0.02 -0.001 0.03
Distortion0= 0.3
LM0= 0.5
WT_the~la= 0.25
"""


@pytest.fixture
def model(tmp_path):
    """A model directory whose ems.ini was written on another machine."""
    directory = unpack_moses_model(tmp_path / "copy" / "model")
    for name, subdirectory in (("osm.arpa", directory / "OSM.1"), ("lm.arpa", directory.with_name("lm"))):
        subdirectory.mkdir()
        shutil.move(directory / name, subdirectory)
    lines = ["the commission ||| el colegio ||| 0.9 ||| 0-0 1-1 ||| ||| official 1", "zebra ||| cebra ||| 1 ||| 0-0"]
    files = {"terms": "\n".join(lines), "words": "the", "sparse-weights": "Terms_official 9", "ems.ini": EMS_INI[:-1]}
    for name, text in files.items():
        (directory / name).write_text(f"{text}\n")
    return directory


@pytest.fixture
def treebank(write_treebank):
    return write_treebank([("the commission", "la comisión", [[0, 2, 0, 2], [0, 2, 1, 2]])])


def write_edited_ini(model, *replacements):
    text = EMS_INI
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (model / "edited.ini").write_text(text)
    return model / "edited.ini"


def create_experiment(model, ini, **settings):
    held_out = dict.fromkeys(("dev", "test"), (model / "dev.en", model / "dev.es"))
    settings = {"runs": 1, "iterations": 1, "trust_input": True, **held_out, **settings}
    return treephrase.Experiment(
        *get_corpus_paths(model)[:2], "en", "es", True, links=model / "links", baseline=ini, **settings
    )


def test_legacy_config_features_and_scores_equal_moses(tmp_path):
    directory = unpack_moses_model(tmp_path)
    actual = open_decoder(read_config(directory / "old.ini")).translate(
        Corpus.read(directory / "dev.en"), SearchSettings(5_000)
    )
    expected = list(iter_nbest_entries(directory / "old.best.txt"))
    assert list(actual.features) == list(expected[0][2])
    np.testing.assert_allclose(actual.total_scores, [entry[3] for entry in expected], atol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("0.15\n[weight-w]", "[weight-w]", r"line 6: \[weight-t\] has too few"), ("8 0 3", "5 0 3", "line 8: .*expected")],
)
def test_malformed_legacy_config_error_has_line_number(tmp_path, write, old, new, message):
    text = (unpack_moses_model(tmp_path) / "old.ini").read_text()
    with pytest.raises(ValueError, match=message):
        read_config(write("faulty.ini", text.replace(old, new)))


def test_augment_preserves_other_tables_features_and_files(model, treebank, tmp_path):
    progress = RecordingProgress()
    treephrase.augment(model / "ems.ini", tmp_path / "new", treebank=treebank, system="two-tables", progress=progress)
    assert "added to the first of 2 phrase tables" in progress.messages[0]
    before = read_config(model / "ems.ini")
    after = read_config(tmp_path / "new" / "moses.ini")
    assert len(before.list_files()) == 7
    assert after.list_files()[4:] == before.list_files()[3:]
    assert after.features[6:] == before.features[5:]
    assert after.weights == {**before.weights, "TreebankModel0": [0.2] * 4}
    assert [table.name for table in after.tables] == ["Main", "Terms", "TreebankModel0"]
    assert after.sections["mapping"] == ["0 T 0", "1 T 1", "2 T 2"]
    assert read_lines(after.get_file(after.tables[1])) == read_lines(model / "terms")


def test_augment_preserves_reordering_entry_of_other_table(model, treebank, tmp_path):
    line = "the commission ||| comisión ||| 0.1 0.2 0.3 0.4 0.1 0.2 0.3 0.4"
    (model / HIER_FILE).write_text(f"{line}\n")
    treephrase.augment(model / "ems.ini", tmp_path / "new", treebank=treebank)
    assert read_lines(tmp_path / "new" / f"{HIER_FILE}.gz") == [line]


@pytest.mark.parametrize("smoothing", ["good-turing", "kneser-ney"])
def test_augment_preserves_discounts_of_smoothed_table(demo, demo_corpus, tmp_path, smoothing):
    treebank = demo / "treebank" / "train.jsonl"
    progress = RecordingProgress()
    for system in ("baseline", "tree"):
        recipe = treephrase.recipe(system, smoothing=smoothing)
        treephrase.build_table(*demo_corpus, tmp_path / system, treebank=treebank, system=recipe)
    treephrase.augment(tmp_path / "baseline" / "moses.ini", tmp_path / "new", treebank=treebank, progress=progress)
    assert "is smoothed, so the added counts are discounted by the same factors" in progress.messages[0]
    old, new, built = (read_table(tmp_path / name / PHRASE_TABLE) for name in ("baseline", "new", "tree"))
    assert {pair: entry[2] for pair, entry in new.items()} == {pair: entry[2] for pair, entry in built.items()}
    unchanged_pairs = [pair for pair in old if old[pair][2] == new[pair][2]]
    assert len(unchanged_pairs) > 1_000
    np.testing.assert_allclose(*([table[pair][0] for pair in unchanged_pairs] for table in (old, new)), rtol=1e-5)
    frequent_pairs = [pair for pair in new if float(new[pair][2].split()[2]) > 10]
    np.testing.assert_allclose(*([table[pair][0][::2] for pair in frequent_pairs] for table in (new, built)), rtol=0.2)


def test_added_counts_use_table_discount_factors(write, write_treebank, tmp_path):
    lines = ["a ||| x ||| 0.2 1 0.0666667 1 ||| 0-0 ||| 1 3 1", "a ||| y ||| 0.5 1 0.333333 1 ||| 0-0 ||| 2 3 2"]
    treebank = write_treebank([("a", "x", [[0, 1, 0, 1]]), ("a", "x y", [[0, 1, 0, 2]])])
    treephrase.augment(write("table", lines), tmp_path / "new", treebank=treebank)
    actual = [entry[0][::2] for entry in read_table(tmp_path / "new" / PHRASE_TABLE).values()]
    np.testing.assert_allclose(actual, [[0.2, 0.04], [0.5, 0.2], [0.5, 0.2]], rtol=1e-5)  # x y, x and y


@pytest.mark.parametrize(
    ("feature_type", "path", "binary"),
    [
        ("PhraseDictionaryCompact", "phrase-table", "phrase-table.minphr"),
        ("PhraseDictionaryCompact", "phrase-table.minphr", "phrase-table.minphr"),
        ("PhraseDictionaryOnDisk", "phrase-table.bin", "phrase-table.bin/Misc.dat"),
        ("ProbingPT", "phrase-table", "unused"),
    ],
)
def test_binarized_table_in_config_resolves_to_text_table(model, treebank, write, tmp_path, feature_type, path, binary):
    for name, file in (("phrase-table", binary), (HIER_FILE, f"{HIER_FILE}.minlexr")):
        write(model / f"{name}.gz", gzip.compress((model / name).read_bytes()))
        (model / name).unlink()
        write(model / file, b"\x80\x00")
    replacements = (
        ("PhraseDictionaryMemory name=Main", f"{feature_type} name=Main"),
        ("model/phrase-table", f"model/{path}"),
    )
    ini = write_edited_ini(model, *replacements, (HIER_FILE, f"{HIER_FILE}.minlexr"))
    progress = RecordingProgress()
    treephrase.augment(ini, tmp_path / "new", treebank=treebank, progress=progress)
    assert progress.messages[0] == f"Main is binarised, so its text table is used: {model}/phrase-table.gz"
    assert read_config(tmp_path / "new" / "moses.ini").tables[0].feature_type == "PhraseDictionaryMemory"
    assert read_table(tmp_path / "new" / PHRASE_TABLE).keys() == read_table(tmp_path / "new" / f"{HIER_FILE}.gz").keys()


def test_binarized_table_without_config_resolves_to_text_table(model, treebank, write, tmp_path):
    treephrase.augment(write(model / "compact.minphr", b"\x80\x00"), tmp_path / "new", treebank=treebank)
    assert read_table(tmp_path / "new" / PHRASE_TABLE).keys() > read_table(model / "phrase-table").keys()


def test_run_reports_all_incompatibilities_before_writing(model, write, tmp_path):
    write(model / "compact.minphr", b"\x80\x00")
    ini = write_edited_ini(
        model,
        ("PhraseDictionaryMemory name=Terms", "PhraseDictionaryCompact name=Terms"),
        ("model/terms", "model/compact"),
        ("lm/lm.arpa", "lm/gone"),
        (HIER_FILE, "reordering-table.hier-msd-bidirectional-fe"),
    )
    with pytest.raises(ValueError, match=r"has \d+ incompatibilities") as error_info:
        treephrase.run(create_experiment(model, ini, systems=["tbx", "context"]), tmp_path / "out")
    assert re.search(
        r"(?s)tbx needs phrases extracted.*treephrase build-table.*line 12: .*binarised.*put the text table"
        r".*line 13: .*6 scores, not 8.*line 18: the file of LM0 is missing"
        r".*line 14: the feature OpSequenceModel.*line 15.*line 16.*weight-file.*set `moses` to",
        str(error_info.value),
    )
    assert not (tmp_path / "out").exists()


def test_default_systems_adapt_to_missing_counts_and_parsers(tmp_path):
    model = unpack_moses_model(tmp_path / "model")
    lines = [" ||| ".join(line.split(" ||| ")[:3]) for line in read_lines(model / "phrase-table")]
    (model / "phrase-table").write_text("\n".join([*lines, ""]))
    experiment = create_experiment(model, model / "old.ini")
    progress = RecordingProgress()
    assert "tables tree" in treephrase.plan(experiment, tmp_path / "out")
    without_parsers = replace(experiment, source_parser="none", target_parser="none")
    assert list(without_parsers.recipes) == ["baseline", "context"]
    results = treephrase.run(replace(experiment, systems=["tree"], iterations=0), tmp_path / "out", progress=progress)
    assert results["systems"][1]["recipe"]["combination"] == "fill-up"
    assert "since it stores no counts" in progress.messages[0]


@pytest.fixture
def context_ini(model, tmp_path):
    progress = RecordingProgress()
    system = treephrase.recipe("context", context_epochs=1)
    *corpus, alignment = get_corpus_paths(model)
    options = {
        "corpus": corpus,
        "links": alignment,
        "system": system,
        "device": "cpu",
        "threads": 1,
        "progress": progress,
    }
    treephrase.augment(model / "ems.ini", tmp_path / "context", **options)
    assert "dev set, with --moses DIR" in progress.messages[-1]
    return tmp_path / "context" / "moses.ini"


def test_moses_export_preserves_fields_of_other_features(context_ini, model, write, tmp_path):
    text = write("text", ["zebra unheard", "", "the commission"])
    with pytest.raises(ValueError, match=r"(?s)OpSequenceModel.*`moses`"):
        treephrase.translate(context_ini, text, tmp_path / "output")
    treephrase.translate(context_ini, text, for_moses=tmp_path / "files")
    assert read_lines(tmp_path / "files" / "input") == ["zebra|0 unheard|1", "", "the|2 commission|3"]
    before = read_config(model / "ems.ini")
    after = read_config(tmp_path / "files" / "moses.ini")
    assert after.features[4:] == before.features[4:]
    for old, new in zip(before.tables, after.tables, strict=True):
        original = read_table(before.get_file(old))
        actual = parse_table(re.sub(r"\|\d+", "", line) for line in read_lines(after.get_file(new)))
        assert actual.keys() == {
            pair for pair in original if pair[0] in ("zebra", "the", "commission", "the commission")
        }
        for pair, (scores, *rest) in actual.items():
            assert [scores[:-4], *rest] == original[pair]


def test_context_model_with_external_moses_preserves_other_scores(original_moses, context_ini, model):
    text = Corpus.read(model / "dev.en") + Corpus.from_sentences([[], ["the", "commission", "&", "|", "zebra"]])
    config = read_config(context_ini)
    search = SearchSettings(5_000)
    copy_arguments = {"Context0": {"unknown-words": "copy"}}
    config = replace(
        config, features=[feature.with_arguments(copy_arguments.get(feature.name, {})) for feature in config.features]
    )
    zero_weights = {name: [0.0] * len(config.weights[name]) for name in ("Context0", "Rescoring0")}
    config = config.with_weights({**read_config(model / "ems.ini").weights, **zero_weights})
    plain, untuned = (
        open_decoder(variant, original_moses).translate(text, search)
        for variant in (read_config(model / "ems.ini"), config)
    )
    np.testing.assert_allclose(untuned.total_scores, plain.total_scores, atol=1e-3)
    assert untuned.text.get_sentence(len(text) - 1)[:2] == ["el", "colegio"]  # by the weight of its sparse feature
    for name, values in plain.features.items():
        np.testing.assert_allclose(untuned.features[name], values, atol=1e-3)
    weighted = open_decoder(remove_rescoring(config).with_weights({"Context0": [1e-4] * 4}), original_moses).translate(
        text, search
    )
    score_deltas = 1e-4 * untuned.features["Context0"].sum(axis=1)
    np.testing.assert_allclose(weighted.total_scores - untuned.total_scores, score_deltas, atol=1e-3)
    assert score_deltas.min() < -3e-3
    assert list(open_decoder(config, original_moses).translate(Corpus.from_sentences([[]])).text) == [[]]


def test_run_decodes_existing_model_with_external_moses(original_moses, model, tmp_path):
    results = treephrase.run(create_experiment(model, model / "ems.ini", moses=original_moses), tmp_path / "out")
    assert [system["name"] for system in results["systems"]] == ["baseline", "tree", "strict", "context"]
    assert all(system["bleu"] > 15 for system in results["systems"])
    with pytest.raises(ValueError, match="NoSuchFeature is not registered"):
        treephrase.plan(
            create_experiment(
                model, write_edited_ini(model, ("Distortion\n", "NoSuchFeature\n")), moses=original_moses
            ),
            tmp_path,
        )
