"""Pre-ordering with spaCy and with user-supplied trees, and the bundled Universal Dependencies parsers."""

import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import spacy
from spacy.tokens import Doc
from spacy.training import Example

import treephrase
from moses_integration.runtime.io import read_lines
from parser import bundled_models
from parser.common.safetensors_io import dump_arrays
from parser.trees.bracket_reader import build_tree_batch, read_tree_batch
from parser.trees.conll import format_conllu
from parser.trees.dependencies import DependencyTree, to_constituency_tree, to_dependency_tree
from tests.helpers import format_conllu_sentence, make_corpus
from treephrase.parsing import external
from treephrase.parsing.user_trees import UserTrees
from treephrase.preordering.local_trees import PreorderingInput
from treephrase.text.pipeline import TextPipeline

NOUNS = ("council", "house", "union", "member", "group", "report", "budget", "motion", "law", "state")
VERBS = ("sees", "likes", "wants", "needs", "backs", "blocks")
TAGS = "DET NOUN DET NOUN VERB"
HEADS = [1, 4, 3, 4, -1]
RELATIONS = "det nsubj det obj root"


def build_sov_tree(subject, object_noun, verb):
    return DependencyTree(["the", subject, "a", object_noun, verb], TAGS.split(), HEADS, RELATIONS.split())


@pytest.fixture
def toy_corpus(write):
    """The source, target, word alignment and source tree files of a synthetic SOV to SVO corpus."""
    triples = [
        (subject, object_noun, verb)
        for subject in NOUNS
        for object_noun in NOUNS
        for verb in VERBS
        if subject != object_noun
    ]
    random.Random(1).shuffle(triples)
    trees = [build_sov_tree(*words) for words in triples[:200]]
    source = write("toy.src", [" ".join(tree.words) for tree in trees])
    target = write("toy.tgt", [f"el {s}o {v}a un {t}o" for s, t, v in triples[:200]])
    alignment = write("links", ["0-0 1-1 4-2 2-3 3-4"] * 200)
    return source, target, alignment, write("toy.conllu", "".join(map(format_conllu, trees)))


@pytest.fixture(scope="module")
def spacy_parser(tmp_path_factory):
    """The parser name of a spaCy pipeline trained on the SOV language."""
    spacy.util.fix_random_seed(1)
    nlp = spacy.blank("xx")
    nlp.add_pipe("morphologizer")
    nlp.add_pipe("parser", config={"min_action_freq": 1})
    examples = []
    for k, noun in enumerate(NOUNS):
        words = build_sov_tree(noun, NOUNS[k - 1], VERBS[k % len(VERBS)]).words
        deps = RELATIONS.replace("root", "ROOT").split()
        gold = Doc(nlp.vocab, words=words, pos=TAGS.split(), heads=[1, 4, 3, 4, 4], deps=deps)
        examples.append(Example(Doc(nlp.vocab, words=words), gold))
    optimizer = nlp.initialize(lambda: examples)
    for _ in range(25):
        nlp.update(examples, sgd=optimizer)
    directory = tmp_path_factory.mktemp("pipeline")
    nlp.to_disk(directory)
    return f"spacy:{directory}"


def test_spacy_parser_keeps_input_tokens(spacy_parser, write, tmp_path):
    text = write("text", ["the law a state needs", "", "( ? )"])
    treephrase.parse(text, tmp_path / "trees", model=spacy_parser, tokenized=True)
    regular, empty, punctuation = read_tree_batch((tmp_path / "trees").read_bytes())
    assert to_dependency_tree(regular) == build_sov_tree("law", "state", "needs")
    assert (empty.words, punctuation.words) == ([], ["(", "?", ")"])
    with pytest.raises(ValueError, match="python -m spacy download no_such_pipeline"):
        treephrase.parse(text, tmp_path / "trees", model="spacy:no_such_pipeline")


@pytest.mark.parametrize("parser_type", ["spacy", "given"])
def test_preorderer_uses_external_parser_trees(cli, toy_corpus, spacy_parser, write, tmp_path, parser_type):
    *aligned_corpus, trees = toy_corpus
    parser = spacy_parser if parser_type == "spacy" else "given"
    treephrase.build_table(
        *aligned_corpus, tmp_path / "model", system="rewrite", source_trees=trees, source_parser=parser
    )
    unseen = build_sov_tree("court", "treaty", "signs")
    command = (
        "translate",
        "-f",
        tmp_path / "model" / "moses.ini",
        write("new", [" ".join(unseen.words)]),
        "--input-only",
    )
    tree_options = ("--input-trees", write("new.conllu", format_conllu(unseen))) if parser_type == "given" else ()
    assert cli(*command, *tree_options).stdout == "the court signs a treaty\n"
    if parser_type == "given":
        assert "--input-trees" in cli(*command, status=1).stderr
        assert "matches the line 'the court a treaty signs'" in cli(*command, "--input-trees", trees, status=1).stderr


def write_parser_file(path, pipeline):
    """Write an external parser file that is untrusted, because the cache has no record of it."""
    header = {"pipeline": pipeline, "release": "1"}
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(dump_arrays("external parser", header, {"nothing": np.zeros(1, np.uint8)}))
    return path


def write_package(directory, name, code, entry_point_group=None):
    """Install the module `name` in `directory`, with its metadata."""
    metadata = directory / f"{name}-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    if entry_point_group:
        (metadata / "entry_points.txt").write_text(f"[{entry_point_group}]\n{name} = {name}\n")
    (directory / f"{name}.py").write_text(code)


@pytest.mark.parametrize(("directory", "group"), [("model", "spacy_models"), (".", "spacy_models"), ("site", None)])
def test_parser_file_imports_no_other_package(tmp_path, monkeypatch, directory, group):
    write_package(tmp_path / directory, "marker", "", group)
    monkeypatch.syspath_prepend(tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="'marker' is neither an installed spaCy pipeline"):
        treephrase.Parser(write_parser_file(tmp_path / "model" / "parser", "marker"))
    assert "marker" not in sys.modules


def test_parser_file_loads_the_installed_pipeline(spacy_parser, tmp_path, monkeypatch):
    code = f"import spacy\ndef load(**options): return spacy.load({spacy_parser.removeprefix('spacy:')!r}, **options)"
    write_package(tmp_path / "site", "xx_toy", code, "spacy_models")
    write_package(tmp_path / "model", "xx_toy", "raise AssertionError('imported from the model')", "spacy_models")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "model")
    parser = treephrase.Parser(write_parser_file(tmp_path / "model" / "parser", "xx_toy"))
    assert parser.parse("the law a state needs")[0].label() == "root"


def test_parser_file_loads_only_a_trusted_directory(spacy_parser, tmp_path, monkeypatch):
    directory = shutil.copytree(spacy_parser.removeprefix("spacy:"), tmp_path / "model" / "pipeline")
    monkeypatch.chdir(tmp_path / "model")
    for name in ("pipeline", "./pipeline", str(directory)):
        file = write_parser_file(tmp_path / "model" / "parser", name)
        with pytest.raises(ValueError, match=r"neither an installed|can run code"):
            treephrase.Parser(file)
    with pytest.raises((ValueError, OSError), match="spacy:pipeline"):
        treephrase.Parser(Path("spacy:pipeline"))
    treephrase.Parser(f"spacy:{directory}")
    monkeypatch.setattr(external, "_TRUSTED_PARSERS", set())  # a later process has only the cache
    assert treephrase.Parser(file).parse("the law a state needs")[0].label() == "root"


def test_run_preorders_with_user_trees_and_no_parser(toy_corpus, write, tmp_path):
    source, target, alignment, trees = toy_corpus
    unseen = build_sov_tree("court", "law", "sees")
    test = write("test.src", [" ".join(unseen.words)]), write("test.tgt", ["el courto seesa un lawo"])
    options = {"tokenized": True, "links": alignment, "test": test, "runs": 1, "iterations": 0, "trust_input": True}
    experiment = treephrase.Experiment(source, target, "mt", "lb", source_trees=trees, **options)
    assert "`source_trees`" in experiment.chosen_systems.omitted["rewrite-context"]
    experiment = replace(experiment, input_trees=[write("test.conllu", format_conllu(unseen))])
    assert "rewrite-context" in experiment.recipes
    treephrase.run(replace(experiment, systems=["rewrite"]), tmp_path / "out")
    assert read_lines(tmp_path / "out" / "systems" / "rewrite" / "run-1" / "test.lb") == ["el court seesa un lawo"]


def test_user_trees_match_in_any_order_and_split_into_sentences(write):
    first = format_conllu_sentence("1 We PRON 2 nsubj", "2 agree VERB 0 root SpaceAfter=No", "3 . PUNCT 2 punct")
    second = format_conllu_sentence("1 Do AUX 3 aux", "2 n’t PART 3 advmod", "3 go VERB 0 root")
    files = write("a.conllu", second + first + second), write("b.mrg", "(S (X Yes) (X No))")
    source = TextPipeline(("en", "es"), "lower").preprocess(["Yes No", "We agree. Don't go", "?", "We agree."], "text")
    assert list(map(str, UserTrees(files).find_trees(source))) == [
        "(S (X Yes) (X No))",
        "(ROOT (root (nsubj (PRON We)) (VERB agree) (punct (PUNCT .))))",
        "(ROOT (root (parataxis (aux (AUX Don) (flat (AUX 't))) (VERB go))))",
        "(ROOT)",
        "(ROOT (root (nsubj (PRON We)) (VERB agree) (punct (PUNCT .))))",
    ]


def test_local_tree_head_is_dependency_head():
    sentence = DependencyTree(list("abcde"), ["X"] * 5, [1, 3, 1, -1, 3], ["det", "nsubj", "amod", "root", "obj"])
    source = PreorderingInput.from_corpus(
        make_corpus("a b c d e"), [build_tree_batch([to_constituency_tree(sentence)])]
    )
    assert replace(source, has_heads=True).build_local_trees().tree_heads.tolist() == [1, 3]
    assert source.build_local_trees().tree_heads.tolist() == [2, 2]


def test_experiment_omits_preordering_without_transformers(monkeypatch):
    assert "rewrite-context" in treephrase.Experiment("a", "b", "hu", "bg").recipes
    monkeypatch.setattr(bundled_models, "find_spec", lambda name: None)
    recipes, omitted = treephrase.Experiment("a", "b", "hu", "bg").chosen_systems
    assert list(recipes) == ["baseline", "context"]
    assert all("pip install '.[transformers]'" in reason for reason in omitted.values())


DOCUMENTED_LAS = {"cs": 83.2, "da": 74.8, "de": 80.0, "el": 88.3, "fi": 74.8, "it": 87.0, "lt": 69.3, "lv": 80.9}
DOCUMENTED_LAS |= {"nl": 75.3, "pl": 81.1, "pt": 86.7, "ro": 80.2, "sk": 88.9, "sl": 80.4, "sv": 84.3}


@pytest.mark.parametrize("language", bundled_models.MULTILINGUAL_LANGUAGES)
def test_multilingual_parser_matches_documented_las(shared, language):
    scores = treephrase.evalb(shared / "data" / "ud" / f"{language}.test.conllu.xz", model=language)
    assert scores.attachment.las >= DOCUMENTED_LAS[language] - 1


def test_parse_tokenizes_by_language_of_parser_name(cli):
    output = cli("parse", "-", "--model", "it", "--format", "conllu", text="L’Europa decide.\n").stdout
    rows = [line.split("\t") for line in output.splitlines()[1:-1]]
    assert [(row[1], row[7]) for row in rows] == [
        ("L'", "det"),
        ("Europa", "nsubj"),
        ("decide", "root"),
        (".", "punct"),
    ]


def test_universal_parser_parses_unseen_language(cli):
    try:
        huggingface_hub.hf_hub_download(bundled_models.UNIVERSAL_ENCODER, "config.json")
    except OSError:
        pytest.skip(f"needs {bundled_models.UNIVERSAL_ENCODER} from Hugging Face")
    result = cli("parse", "-", "--model", "hu", text="A Bizottság elfogadta a jelentést.\n")
    (tree,) = read_tree_batch(result.stdout.encode())
    assert to_dependency_tree(tree).relations == ["det", "nsubj", "root", "det", "obj", "punct"]
    assert "downloaded from Hugging Face" in result.stderr
