"""Reading, scoring and training on trees in the formats of other parsers."""

import json

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from parser.serialization import dump_network, load_network
from parser.trees.conll import read_conll
from tests.helpers import DEVICES, FAST_TRAINING_OPTIONS, format_conllu_sentence
from treephrase.parsing.treebank_reader import TreebankReader
from treephrase.parsing.user_trees import UserTrees, iter_projected_trees
from treephrase.treebank.formats import iter_trees

TREE = "(S (NP (PRP We)) (VP (VBP agree)) (. .))"
CONLLU_TREEBANK = format_conllu_sentence(
    "1 the DET 2 det", "2 vote NOUN 3 nsubj:pass", "3 ends VERB 0 root SpaceAfter=No", "4 . PUNCT 3 punct"
)
CONLLU_TREEBANK += format_conllu_sentence(
    "1 we PRON 2 nsubj", "2 vote VERB 0 root", "3-4 zum", "3 zu ADP 5 case", "4 dem DET 5 det", "5 end NOUN 2 obl"
)


@pytest.mark.parametrize("gold_root", ["TOP", "", "MINE"])
@pytest.mark.parametrize("test_root", ["S1", "VROOT", "SENTENCE"])
def test_evalb_ignores_any_root_label(write, gold_root, test_root):
    scores = treephrase.evalb(write("gold", f"({gold_root} {TREE})"), write("test", f"({test_root} {TREE})")).all
    assert (scores.precision, scores.recall) == (100, 100)


def test_evalb_scores_top_label_that_is_not_root(write):
    scores = treephrase.evalb(write("gold", TREE), write("test", TREE.replace("(S ", "(FRAG "))).all
    assert scores.precision == scores.recall == pytest.approx(200 / 3)


@pytest.mark.parametrize("leaves", ["(L () (N a) (R ))", "(L ()", "(R ))", "(LS (a))", "(( () (N a) () ))"])
def test_evalb_rejects_unescaped_bracket_as_word(write, leaves):
    trees = write("raw.mrg", [TREE, f"(S (N we) {leaves} (V agree))"])
    with pytest.raises(ValueError, match=r"raw.mrg, line 2: .* -LRB- or -RRB-"):
        treephrase.evalb(trees, trees)


@pytest.mark.parametrize("device", DEVICES)
def test_dependency_parser_trains_parses_and_scores(cli, write, tmp_path, device):
    treebank = write("treebank/toy.conllu", CONLLU_TREEBANK * 8)
    model = tmp_path / "model"
    assert (
        treephrase.train_parser(
            treebank.parent, model, dev=treebank, lang="de", epochs=25, device=device, **FAST_TRAINING_OPTIONS
        )
        == 100
    )
    quantized = write("quantized", dump_network(load_network(model, "cpu", "float32"), quantized=True))
    assert quantized.stat().st_size < 0.8 * model.stat().st_size

    text = write("text", ["the vote ends.", "", "we vote zum end"])
    cli("parse", text, "--model", quantized, "--format", "conllu", "--device", device, "-o", tmp_path / "parsed")
    rows = [line.split("\t") for line in read_lines(tmp_path / "parsed") if "\t" in line]
    assert [" ".join(row[k] for k in (1, 6, 7)) for row in rows] == [
        *("the 2 det", "vote 3 nsubj", "ends 0 root", ". 3 punct"),
        *("we 2 nsubj", "vote 0 root", "zum 4 case", "end 2 obl"),
    ]
    scores = json.loads(cli("evalb", treebank, "--model", quantized, "--json").stdout)
    assert scores["attachment"] == {"words": 72, "uas": 100, "las": 100}
    assert (
        "UAS 100.00 and LAS 88.89, on 72 words."
        in cli("evalb", treebank, write("x", CONLLU_TREEBANK.replace("obl", "obj") * 8)).stdout
    )


@pytest.mark.parametrize(
    ("format_name", "content"),
    [
        ("discbracket", "(S (VP (ADV 0=Heute) (V 2=getagt)) (AUX 1=wird))"),
        ("discbracket", "(S (VP (ADV 0) (V 2)) (AUX 1))\tHeute wird getagt"),
        ("NEGRA export", "%% word tag morph edge parent\n#BOS 1 0 0 1\nJa\tITJ\t--\t--\t0\n#EOS 1"),
        ("TIGER XML", '<?xml version="1.0"?>\n<corpus id="c"><body><s id="s1"><graph><terminals>\n<t word="Ja"/>'),
    ],
)
def test_discontinuous_formats_are_rejected_by_name(write, tmp_path, format_name, content):
    trees = write("treebank/trees", content)
    output = tmp_path / "output"
    for read_trees in (
        lambda: treephrase.evalb(trees, trees),
        lambda: treephrase.align_trees(trees, trees, output),
        lambda: treephrase.extract(trees, output),
        lambda: list(iter_trees(trees)),
        lambda: UserTrees([trees]),
    ):
        with pytest.raises(ValueError, match=f"trees is in {format_name} format"):
            read_trees()
    with pytest.raises(ValueError, match=f"(?i)no trees in .*{format_name}"):
        TreebankReader([trees.parent])


def test_equations_are_not_discbracket_leaves(write):
    trees = TreebankReader([write("trees", ["(S (CD 0=0) (NN holds))", "(NP (CD 1) (CD 2))"])]).read_trees()
    assert [tree.words for tree in trees] == [["0=0", "holds"], ["1", "2"]]


def test_mixed_constituency_and_dependency_input_is_rejected(write, tmp_path):
    treebank = write("toy.conllu", CONLLU_TREEBANK)
    with pytest.raises(ValueError, match="produces no dependencies"):
        treephrase.parse(treebank, tmp_path / "trees", model="en", format="conllu")
    with pytest.raises(ValueError, match="all files must have the same format"):
        treephrase.train_parser([treebank, write("toy.mrg", TREE)], tmp_path / "model", dev=treebank)


def test_iter_projected_trees_matches_lines_by_signature():
    dropped = format_conllu_sentence("1 Yes INTJ 0 root")
    text = (
        dropped
        + format_conllu_sentence("1 No INTJ 0 root", "2 … PUNCT 1 punct")
        + format_conllu_sentence("1 do AUX 3 aux", "2 n’t PART 3 neg", "3 go VERB 0 root")
    )
    sentences = list(read_conll((text + dropped).encode()))
    lines = [(2, ["No", "...", "don", "'t", "go"]), (3, ["?"]), (4, ["Yes"])]
    assert list(map(str, iter_projected_trees(sentences, lines, "treebank"))) == [
        "(ROOT (root (INTJ No) (punct (PUNCT ...)) (parataxis (aux (AUX don) (flat (AUX 't))) (VERB go))))",
        "(ROOT)",
        "(ROOT (root (INTJ Yes)))",
    ]
    with pytest.raises(
        ValueError, match="treebank, line 3: no remaining sentences match line 2 of the corpus, 'No do'"
    ):
        list(iter_projected_trees(sentences, [(1, ["Yes"]), (2, ["No", "do"])], "treebank"))


def test_run_projects_conllu_with_other_tokens_and_sentences(write, sample, tmp_path):
    def format_flat_sentence(words):
        return format_conllu_sentence(*(f"{k} {word} X {int(k > 1)} dep" for k, word in enumerate(words, 1)))

    corpus_files = [write(path.name, read_lines(path)[:60]) for path in sample]
    split_sentences = (
        words for line in read_lines(corpus_files[1]) for words in (line.split()[:2], line.split()[2:]) if words
    )
    settings = {"systems": ["tree"], "source_parser": "none", "runs": 1, "iterations": 0, "metrics": ["bleu"]}
    experiment = treephrase.Experiment(
        *corpus_files,
        "en",
        "es",
        target_trees=write("es.conllu", "".join(map(format_flat_sentence, split_sentences))),
        **settings,
    )
    assert treephrase.run(experiment, tmp_path / "out")["treebank"]["failed_parses"] == 0
    trees = TreebankReader([tmp_path / "out" / "treebank" / "target.mrg"]).read_trees()
    assert [" ".join(tree.words) for tree in trees] == read_lines(tmp_path / "out" / "corpus" / "train.cased.es")
    assert sum(label == "parataxis" for tree in trees for label, _, _ in tree.spans) == len(trees)
