import inspect
import itertools
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch.nn.utils import parameters_to_vector

import treephrase
from moses_integration.runtime.io import read_lines
from parser.config import PRESET_FIELDS
from parser.modules.pretrained_embeddings import read_word_vectors
from parser.serialization import load_network, load_reranker
from parser.trees.bracket_reader import read_tree_batch
from tests.conftest import ROOT
from tests.helpers import DEVICES, FAST_TRAINING_OPTIONS, TOY_TREES
from treephrase.neural import trainer


@pytest.fixture
def train_toy_parser(write, tmp_path):
    treebank = write("toy.mrg", TOY_TREES * 8)

    def train_model(name="model", **options):
        treephrase.train_parser([treebank], tmp_path / name, dev=[treebank], **FAST_TRAINING_OPTIONS | options)
        return tmp_path / name

    return train_model


@pytest.fixture
def parse_toy_text(write, tmp_path):
    def parse_text(**parser_options):
        text = write("text", [" ".join(tree.words) for tree in read_tree_batch(TOY_TREES.encode())])
        treephrase.parse(text, tmp_path / "parsed", tokenized=True, **parser_options)
        return (tmp_path / "parsed").read_text()

    return parse_text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{"preset": "fast"}, {"preset": "paper"}, {"preset": "paper", "pos_task": False}], ids=str
)
def test_parser_learns_toy_grammar_and_tags(train_toy_parser, parse_toy_text, options, device):
    model = train_toy_parser(epochs=25, device=device, **options)
    for precision in ("float32", "bfloat16", "float16"):
        assert parse_toy_text(model=model, device=device, precision=precision) == TOY_TREES
    assert parse_toy_text(model=[model, model], device=device, beam=4, length_control=False) == TOY_TREES


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"preset": "paper", "optimizer": "sgd"}], ids=str)
def test_cuda_graph_updates_match_cpu(train_toy_parser, options):
    options = {"epochs": 1, "word_dropout": 0.0, "batch_sentences": 2, "learning_rate": 0.01, **options}
    initial_model = train_toy_parser("start", device="cpu", **options | {"learning_rate": 1e-9})
    files = [initial_model, *(train_toy_parser(device, device=device, **options) for device in ("cpu", "cuda"))]
    initial, expected, actual = (
        parameters_to_vector(load_network(file, "cpu", "float32").parameters()) for file in files
    )
    assert (actual - expected).norm() < 0.1 * (expected - initial).norm()


class InterruptingProgress(treephrase.Progress):
    def note(self, message):
        if message.startswith("epoch 2"):
            raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{}, {"preset": "paper", "optimizer": "sgd"}, {"reranker": True}], ids=str)
def test_resumed_training_matches_uninterrupted(train_toy_parser, tmp_path, options):
    options = {"epochs": 4, "dropout": 0.2, "device": "cpu", **options}
    with pytest.raises(KeyboardInterrupt):
        train_toy_parser(progress=InterruptingProgress(), **options)
    assert not (tmp_path / "model").exists()
    with pytest.raises(ValueError, match="other settings"):
        train_toy_parser(seed=2, **options)
    assert train_toy_parser(**options).read_bytes() == train_toy_parser("uninterrupted", **options).read_bytes()
    assert train_toy_parser("reseeded", seed=2, **options).read_bytes() != (tmp_path / "model").read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))


def test_train_parser_has_a_keyword_for_each_preset_field():
    assert inspect.signature(treephrase.train_parser).parameters.keys() >= PRESET_FIELDS


@pytest.mark.parametrize(
    ("name", "value"),
    [("optimizer", "sdg"), ("decoder", "slow"), ("dropout", 1.5), ("encoder_layers", 0), ("fine_tune", True)],
)
def test_invalid_preset_override_is_rejected_by_name(train_toy_parser, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        train_toy_parser(**{name: value})


def test_time_budget_stops_training(cli, write, tmp_path, monkeypatch):
    clock = itertools.count(step=5.0)
    monkeypatch.setattr(trainer, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    treebank = write("toy.mrg", TOY_TREES)
    stderr = cli(
        "train-parser", treebank, "--dev", treebank, "--epochs", 1000, "--minutes", 1, "-o", tmp_path / "model"
    ).stderr
    assert "epoch 2:" in stderr
    assert "epoch 9:" not in stderr


def test_train_parser_reads_directories_of_indented_trees(write, tmp_path):
    write("treebank/00/a.mrg", "\n( (S\n    (NP-SBJ (-NONE- *))\n    (VP (V see) (NP=1 (N New_York))) ))\n")
    write("treebank/01/b.MRG", TOY_TREES)
    write("treebank/README", "not a tree")
    treephrase.train_parser(
        [tmp_path / "treebank"],
        tmp_path / "model",
        dev=[tmp_path / "treebank" / "00"],
        epochs=1,
        **FAST_TRAINING_OPTIONS,
    )
    vocabulary = load_network(tmp_path / "model").vocabulary
    assert {"wnew", "wyork", "wvote"} <= set(vocabulary.features)
    assert {label for chain in vocabulary.node_labels for label in chain} == {"S", "NP", "VP", "PP"}


def test_silver_trees_supplement_gold_trees(write, parse_toy_text, tmp_path):
    gold = write("gold", TOY_TREES.splitlines()[:1] * 8)
    silver = write("silver", TOY_TREES * 8)
    treephrase.train_parser(
        [gold], tmp_path / "model", dev=[silver], silver=[silver], epochs=25, **FAST_TRAINING_OPTIONS
    )
    assert parse_toy_text(model=tmp_path / "model") == TOY_TREES


@pytest.mark.parametrize("device", DEVICES)
def test_reranker_prefers_grammatical_trees(train_toy_parser, parse_toy_text, device):
    reranker = train_toy_parser("reranker", reranker=True, epochs=12, learning_rate=0.005, device=device)
    grammatical, ungrammatical = read_tree_batch(
        b"(ROOT (S (NP (D the) (N vote)) (VP (V ends))))\n(ROOT (S (NP (D the)) (VP (N vote) (V ends))))"
    )
    scores = load_reranker(reranker, device).score_trees([grammatical, ungrammatical])
    assert scores[0] > scores[1] + 3
    parser_options = {"model": train_toy_parser(epochs=1, learning_rate=1e-6), "beam": 30, "device": device}
    outputs = [parse_toy_text(reranker=reranker, rerank_weight=weight, **parser_options) for weight in (0, 1)]
    assert outputs[0] == parse_toy_text(**parser_options)
    reranker_scores = [
        sum(load_reranker(reranker).score_trees(list(read_tree_batch(text.encode())))) for text in outputs
    ]
    assert reranker_scores[1] > reranker_scores[0]


@pytest.mark.parametrize("header", ["", "3 2\n"])
def test_word_vectors_initialize_embeddings(train_toy_parser, write, header):
    vectors = write("vectors", f"{header}vote 0.5 -2 \nother 1 1\n. . . 3 3\n")
    network = load_network(
        train_toy_parser(preset="paper", vectors=vectors, epochs=1, learning_rate=1e-6), precision="float32"
    )
    row = network.encoder.embedding.weight[network.vocabulary.feature_ids["wvote"]]
    np.testing.assert_allclose(row.cpu(), [0.5, -2], atol=1e-3)


@pytest.mark.parametrize("line", ["b 1", "a 1 x", "a 1 nan"])
def test_read_word_vectors_rejects_malformed_line(line):
    with pytest.raises(ValueError, match="line 2: expected a word and 2 numbers"):
        read_word_vectors(["c 1 2", line], {"a"})


@pytest.mark.parametrize("fine_tune", [False, True])
def test_pretrained_encoder_is_stored_in_parser_file(train_toy_parser, parse_toy_text, write, tmp_path, fine_tune):
    subwords = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "we", "see", "the", "vo", "##te"]
    directory = write("bert/vocab.txt", subwords).parent
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "max_position_embeddings": 12}
    original = transformers.BertModel(transformers.BertConfig(vocab_size=len(subwords), num_hidden_layers=3, **sizes))
    original.save_pretrained(directory)
    model = train_toy_parser(encoder=str(directory), fine_tune=fine_tune, encoder_learning_rate=0.01, epochs=25)
    directory.rename(tmp_path / "moved")
    assert parse_toy_text(model=model) == TOY_TREES
    stored = load_network(model, "cpu", "float32").encoder.pretrained.eval()
    is_unchanged = torch.allclose(
        *(encoder.embeddings.word_embeddings.weight for encoder in (stored.model, original)), atol=1e-3
    )
    assert (is_unchanged, len(stored.model.encoder.layer)) == ((False, 3) if fine_tune else (True, 2))
    short = ["we", "\u200b"]  # includes a word with no subwords
    long = ["the", "vote"] * 20  # exceeds one window
    assert stored([short, long]).shape == (42, 2, 8)
    torch.testing.assert_close(stored([short, long])[:3, 0], stored([short])[:3, 0])


def test_pretrained_subwords_become_ordinary_features(train_toy_parser, parse_toy_text, tmp_path):
    subwords = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁we", "▁the", "▁vo", "te", "▁unused", *"aendstu."]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(subword, -1.0) for subword in subwords], unk_id=3))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(
        tmp_path / "encoder"
    )
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(subwords), **sizes)).save_pretrained(
        tmp_path / "encoder"
    )
    model = train_toy_parser(pieces_from=str(tmp_path / "encoder"), max_features=0, word_dropout=0.0, epochs=25)
    (tmp_path / "encoder").rename(tmp_path / "moved")
    assert parse_toy_text(model=model) == TOY_TREES  # the subwords are the only features
    features = load_network(model).vocabulary.features
    assert {"b▁vo", "bte"} < set(features)
    assert "b▁unused" not in features


def test_ablation_script_prints_all_rows(write, tmp_path):
    treebank = write("toy.mrg", TOY_TREES * 2)
    vectors = write("vectors", ["vote 1 2 3"])
    options = (
        "--train",
        treebank,
        "--dev",
        treebank,
        "--test",
        treebank,
        "--work",
        tmp_path,
        "--vectors",
        vectors,
        "--max-words",
        "3",
    )
    script = ROOT / "scripts" / "experiments" / "parser_ablation.py"
    command = [sys.executable, script, *options, "--seeds", "2", "--epochs", "1"]
    rows = [line for line in subprocess.check_output(command, encoding="utf-8").splitlines() if line.startswith("| (")]
    assert "".join(row[3] for row in rows) == "abcdekllfghijmnn"
    assert rows[0].count("±") == 4
    f1 = [float(row.split("|")[3].split()[0]) for row in rows]
    gains = [float(row.split("|")[2].split()[0]) for row in rows[1:7]]
    assert gains == pytest.approx([later - earlier for earlier, later in itertools.pairwise(f1[:7])], abs=0.02)
    assert len(read_lines(tmp_path / "train.mrg")) == 2
