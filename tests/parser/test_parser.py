"""The decoders, beam search, precisions and files of the neural parser."""

import json
import pickle
from functools import cache, partial

import nltk
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parser import inference, serialization
from parser.beam_search import BeamSearch, is_valid_hypothesis, run_beam_search
from parser.bundled_models import BUNDLED_PARSERS
from parser.common.devices import (
    disable_tf32,
    enable_autocast,
    enable_tf32,
    has_fast_bfloat16,
    has_int8,
    resolve_device,
    resolve_precision,
)
from parser.config import PRESETS
from parser.decoders.attention import END, BracketVocabulary
from parser.decoders.in_order import REDUCE, to_actions, to_constituents
from parser.inference import NeuralParser
from parser.metrics.evalb import score_trees
from parser.modules.batching import SimpleIndexedText
from parser.modules.quantization import Int8Lstm
from parser.modules.vocabulary import ParserVocabulary
from parser.network import EncodedText, ParserNetwork
from parser.reranker import Reranker
from parser.serialization import dump_network, load_network
from parser.trees.bracket_reader import read_tree_batch
from parser.trees.dependencies import to_constituency_tree, to_dependency_tree
from parser.trees.tree import get_unary_chains, sort_spans_top_down
from tests.helpers import DEVICES, TINY_ARCHITECTURE, TOY_TREES, trees
from treephrase.parsing.training_tasks import ParsingTask

PRESET_BY_DECODER = {**PRESETS, "arc_hybrid": PRESETS["fast"].with_overrides(dependencies=True)}
TOY_TREEBANK = list(read_tree_batch(TOY_TREES.encode()))
sentence_lists = st.lists(st.lists(st.sampled_from(["we", "see", "(", "a)b", "😀"]), max_size=12), max_size=5)


@cache
def build_toy_vocabulary(preset):
    return ParserVocabulary.from_trees(TOY_TREEBANK * 5, PRESET_BY_DECODER[preset].architecture)


def build_random_network(preset, seed, scale=1.0):
    torch.manual_seed(seed)
    network = ParserNetwork(
        PRESET_BY_DECODER[preset].with_overrides(**TINY_ARCHITECTURE), build_toy_vocabulary(preset), "en"
    )
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=scale)
    return network.eval()


def build_batch(network, text):
    indexed_text = SimpleIndexedText.from_sentences(text)
    return EncodedText(network, indexed_text, network.encode_words(indexed_text.words)).build_batch(
        np.arange(len(text))
    )


def decode_spans(symbols, sequence, length):
    return sort_spans_top_down(
        [(symbols.labels[k], start, end) for k, start, end in symbols.to_nodes(sequence, length)], length
    )


def assert_well_formed(parsed, sentences):
    assert list(read_tree_batch("".join(f"{tree}\n" for tree in parsed).encode())) == parsed
    assert [tree.words for tree in parsed] == sentences
    assert all(tree.spans[0] == ("ROOT", 0, len(tree.words)) for tree in parsed if tree.words)
    assert [len(nltk.Tree.fromstring(str(tree)).pos()) for tree in parsed] == list(map(len, sentences))


@given(trees(max_words=12))
def test_in_order_actions_round_trip(tree):
    chains = [(), *dict.fromkeys(get_unary_chains(tree).values())]
    chain_ids = {chain: k for k, chain in enumerate(chains)}
    actions = to_actions(tree, chain_ids)
    word_chains = []
    position = 0
    for action in actions:
        word_chains.append(chain_ids[get_unary_chains(tree).get((position, position + 1), ())])
        position += action != REDUCE
    constituents = to_constituents(np.array([actions]), np.array([word_chains]), np.array([len(tree.words)]))
    assert constituents.get_spans(0, len(tree.words), chains) == tree.spans
    assert len(actions) < 2 * len(tree.words)


@given(trees(max_words=12))
def test_bracket_linearization_round_trip(tree):
    symbols = BracketVocabulary("SNV", 1)
    assert decode_spans(symbols, symbols.linearize(tree, [0] * len(tree.words)), len(tree.words)) == tree.spans


@pytest.mark.parametrize(
    ("linearized", "expected_spans"),
    [
        ("(S XX (N XX", [("S", 0, 3), ("N", 1, 3)]),
        ("XX N) (S XX XX XX XX S)", [("N", 0, 1), ("S", 1, 3)]),
        ("(S (N N) XX N) END (N XX", [("S", 0, 1)]),
    ],
)
def test_to_nodes_repairs_malformed_brackets(linearized, expected_spans):
    symbol_ids = {"END": END, "XX": 1, "(N": 2, "(S": 4, "N)": 5, "S)": 7}
    assert decode_spans(BracketVocabulary("NS", 1), map(symbol_ids.get, linearized.split()), 3) == [
        ("ROOT", 0, 3),
        *expected_spans,
    ]


@pytest.mark.parametrize("preset", PRESET_BY_DECODER)
@given(st.integers(0, 1000), sentence_lists, st.sampled_from([1, 4]), st.integers(1, 2), st.booleans(), st.booleans())
def test_parse_with_random_weights_returns_well_formed_trees(
    preset, seed, text, beam, ensemble_size, length_control, rerank
):
    networks = [build_random_network(preset, seed + k) for k in range(ensemble_size)]
    reranker = Reranker.from_trees(TOY_TREEBANK, 0.0) if rerank and beam > 1 else None
    parser = NeuralParser(networks, beam, length_control, reranker)
    parsed = parser.parse(text, threads=2)
    assert_well_formed(parsed, text)
    assert parser.parse_to_lines(SimpleIndexedText.from_sentences(text)).decode() == "".join(
        f"{tree}\n" for tree in parsed
    )


@given(st.integers(0, 1000), sentence_lists.filter(lambda text: text and all(text)))
def test_length_control_balances_brackets_and_words(seed, text):
    network = build_random_network("paper", seed)
    symbols = network.decoder.symbols
    result = run_beam_search([network], [build_batch(network, text)], 3, True)
    for words, beam in zip(text, result.actions, strict=True):
        is_close = beam >= symbols.first_close
        depths = (((beam >= symbols.first_open) & ~is_close).long() - is_close.long()).cumsum(dim=1)
        assert (depths >= 0).all() and (depths[:, -1] == 0).all()
        assert (((beam > END) & (beam < symbols.first_open)).sum(dim=1) == len(words)).all()


@pytest.mark.parametrize("ensemble_size", [1, 2])
def test_exhaustive_beam_has_each_tree_once_and_total_probability_one(ensemble_size):
    networks = [build_random_network("fast", seed, scale=0.2) for seed in range(ensemble_size)]
    result = run_beam_search(networks, [build_batch(network, [["we", "see", "it"]]) for network in networks], 200, True)
    scores = list(filter(is_valid_hypothesis, result.scores[0].tolist()))
    decoder = networks[0].decoder
    actions = result.actions[0].numpy()
    constituents = decoder.build_constituents(actions, np.zeros_like(actions), np.full(200, 3))
    distinct_trees = {tuple(constituents.get_spans(k, 3, decoder.chains)) for k in range(200)}
    label_count = len(build_toy_vocabulary("fast").node_labels)
    assert len(scores) == len(distinct_trees) == label_count + 2 * label_count**2  # flat, or branching left or right
    assert scores == sorted(scores, reverse=True)
    assert result.scores.exp().sum().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("preset", PRESET_BY_DECODER)
@pytest.mark.parametrize("beam", [1, 3])
def test_parse_is_independent_of_batch(sample, preset, beam):
    network = (
        load_network(BUNDLED_PARSERS["en"], "cpu", "float32")
        if preset == "fast"
        else build_random_network(preset, 1, 0.3)
    )
    text = [line.split() for line in sample[0].read_text("utf-8").splitlines()[:15]]
    parser = NeuralParser([network], beam)
    assert parser.parse(text) == [parser.parse([sentence])[0] for sentence in text]


requires_int8 = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs an x86 CPU with AVX2")


@requires_int8
@given(st.integers(0, 1000), st.integers(1, 70), st.integers(1, 5), st.sampled_from([0.0, 1.0, 3.0]))
def test_int8_lstm_approximates_float32(seed, input_size, n_sentences, input_scale):
    torch.manual_seed(seed)
    lstm = torch.nn.LSTM(input_size, 33).requires_grad_(False)
    inputs = input_scale * torch.randn(6, n_sentences, input_size)
    actual = Int8Lstm(lstm)(inputs)[0]
    expected = lstm(inputs)[0]
    assert (actual - expected).norm() < 0.05 * expected.norm()


@requires_int8
@pytest.mark.parametrize("language", ["en", "de"])
def test_int8_parser_approximates_float32_and_is_independent_of_batch(sample, language):
    text = [line.split() for line in sample[0].read_text("utf-8").splitlines()[:100]]
    float32_parser, int8_parser = (
        NeuralParser([load_network(BUNDLED_PARSERS[language], "cpu", precision)]) for precision in ("float32", "int8")
    )
    parsed = int8_parser.parse(text, threads=2)
    assert score_trees(float32_parser.parse(text), parsed).all.f1 > 97
    assert parsed[:10] == [int8_parser.parse([sentence])[0] for sentence in text[:10]]


@pytest.mark.parametrize("preset", PRESETS)
def test_parse_handles_500_tokens(preset):
    network = load_network(BUNDLED_PARSERS["en"]) if preset == "fast" else build_random_network(preset, 1)
    (tree,) = NeuralParser([network]).parse([["we", "see", "it", "and"] * 125])
    assert list(read_tree_batch(str(tree).encode())) == [tree]
    assert len(tree.words) == 500


@pytest.mark.parametrize("preset", PRESET_BY_DECODER)
@pytest.mark.parametrize("beam", [1, 3])
def test_beam_step_does_not_synchronize_with_host(preset, beam):
    network = build_random_network(preset, 0).to("meta")  # reading a value of a meta tensor raises an error
    search = BeamSearch([network] * 2, [build_batch(network, [["we", "see"], ["it"]])] * 2, beam, True)
    search.step()
    search.step()
    assert {tensor.device.type for tensor in search.backtrack()} == {"meta"}


@pytest.mark.parametrize("device", DEVICES)
def test_attention_decoder_matches_reference_with_lstm_cells(device):
    network = build_random_network("paper", 0, scale=0.3).to(device).train()
    decoder = network.decoder
    indices = np.arange(len(TOY_TREEBANK))
    inputs = build_batch(network, [tree.words for tree in TOY_TREEBANK])
    symbols, tagged = (targets.pad_batch(indices) for targets in decoder.build_targets(TOY_TREEBANK, network.device))
    encoder_states = network.encoder(inputs)

    torch.manual_seed(0)
    masks = decoder.dropout(encoder_states.new_ones(len(symbols), 2, len(TOY_TREEBANK), decoder.upper.hidden_size))
    assert (masks == 0).any()

    *lstm_state, attentional = decoder.initialize_state(encoder_states, inputs.lengths, 1)[1]
    lower = lstm_state[:2]
    upper = lstm_state[2:]
    previous = torch.full_like(symbols[0], END)
    expected = 0
    is_padding = torch.arange(len(encoder_states), device=device)[:, None] > inputs.lengths + 1
    for symbol, tagged_symbol, (lower_mask, attentional_mask) in zip(symbols, tagged, masks, strict=True):
        lower = decoder.lower(torch.cat([decoder.embedding(previous), attentional], dim=1), lower)
        upper = decoder.upper(lower[0] * lower_mask, upper)
        attention = (
            (decoder.keys(encoder_states) * upper[0]).sum(dim=2).masked_fill(is_padding, -torch.inf).softmax(dim=0)
        )
        attentional = decoder.combine(
            torch.cat([(attention[..., None] * encoder_states).sum(dim=0), upper[0]], dim=1)
        ).tanh()
        attentional = attentional * attentional_mask
        for layer, target in ((decoder.output, symbol), (decoder.tagged_output, tagged_symbol)):
            expected += torch.nn.functional.cross_entropy(layer(attentional), target, reduction="sum")
        previous = symbol.clamp(min=END)

    torch.manual_seed(0)
    actual = decoder.compute_loss(encoder_states, inputs.lengths, [symbols, tagged], 0.0)
    torch.testing.assert_close(actual, expected)
    weights = [encoder_states, *decoder.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weights) for loss in (actual, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_attention_decoder_backward_under_autocast_and_on_meta_device(device):
    network = build_random_network("paper", 0, scale=0.3).train()
    inputs = build_batch(network, [tree.words for tree in TOY_TREEBANK])
    targets = [
        sequences.pad_batch(np.arange(len(TOY_TREEBANK))).to(device)
        for sequences in network.decoder.build_targets(TOY_TREEBANK, network.device)
    ]
    with enable_autocast(network.device):  # oneDNN has a bfloat16 LSTM only on some CPUs
        states = network.encoder(inputs).detach().float().to(device)
    with torch.autocast("cpu", torch.bfloat16, enabled=device == "cpu"):
        loss = network.decoder.to(device).compute_loss(states, inputs.lengths.to(device), targets, 0.0)
    loss.backward()
    assert all(weight.grad.shape == weight.shape for weight in network.decoder.parameters())
    assert device == "meta" or all(weight.grad.norm() > 0 for weight in network.decoder.parameters())


@pytest.mark.parametrize("preset", PRESET_BY_DECODER)
def test_length_rounding_preserves_loss(preset):
    settings = PRESET_BY_DECODER[preset].with_overrides(
        **TINY_ARCHITECTURE, word_dropout=0.0, lowercase_rate=0.0, min_count=1
    )
    treebank = (
        [to_constituency_tree(to_dependency_tree(tree)) for tree in TOY_TREEBANK]
        if preset == "arc_hybrid"
        else TOY_TREEBANK
    )
    task = ParsingTask(treebank, [], treebank, "en", settings, {}, torch.device("cpu"))
    task.model.eval()
    tensors = task.build_tensors([0, 1, 2], np.random.default_rng(0))
    assert len(tensors[0]) == 8 + 2
    torch.testing.assert_close(
        task.compute_loss_from_tensors(tensors), task.compute_loss([0, 1, 2], np.random.default_rng(0))
    )


@pytest.mark.parametrize("is_enabled_in_onednn", [True, False])
def test_bfloat16_requires_onednn_support(monkeypatch, is_enabled_in_onednn):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_enabled_in_onednn, raising=False)
    assert has_fast_bfloat16(torch.device("cpu")) == is_enabled_in_onednn


@pytest.mark.parametrize("caller_precision", ["ieee", "tf32"])
@pytest.mark.parametrize(("context_manager", "expected"), [(disable_tf32, "ieee"), (enable_tf32, "tf32")])
def test_cuda_precision_restores_callers_fp32_precision(request, caller_precision, context_manager, expected):
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.rnn
    for backend in backends:
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = caller_precision
    with context_manager(torch.device("cuda")):
        assert [backend.fp32_precision for backend in backends] == [expected] * 2
    assert [backend.fp32_precision for backend in backends] == [caller_precision] * 2


def test_resolve_device_assigns_gpus_round_robin_by_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    gpu_indices = []
    for rank in "012":
        monkeypatch.setenv("LOCAL_RANK", rank)
        gpu_indices.append(resolve_device("auto").index)
    assert gpu_indices == [0, 1, 0]
    assert resolve_device("cuda:1").index == 1


def test_parse_halves_batch_when_out_of_memory(monkeypatch):
    parser = NeuralParser([build_random_network("fast", 0)])
    text = [["we"] * k for k in range(1, 12)]
    expected = parser.parse(text)
    batch_sizes = []

    def search_with_limited_memory(networks, inputs, *settings):
        batch_sizes.append(len(inputs[0].lengths))
        if batch_sizes[-1] > 3:
            raise torch.OutOfMemoryError
        return run_beam_search(networks, inputs, *settings)

    monkeypatch.setattr(inference, "run_beam_search", search_with_limited_memory)
    assert parser.parse(text) == expected
    assert batch_sizes == [11, 6, 3, 3, 3, 2]


def test_unknown_bias_is_added_for_each_feature():
    vocabulary = build_toy_vocabulary("paper")
    table = vocabulary.encode_words(["vote", "votethe"], PRESETS["paper"].architecture)
    in_vocabulary_features, oov_features = ([vocabulary.features[k] for k in row if k] for row in table[1:])
    assert in_vocabulary_features == ["wvote", "bvote▁", "<unknown>", "<unknown>"]
    assert oov_features[0] == "<unknown>"
    assert oov_features.count("<unknown>") == 2 + sum(feature.startswith("b") for feature in oov_features) > 2


def test_ensemble_rejects_incompatible_networks():
    with pytest.raises(ValueError, match="one preset"):
        NeuralParser([build_random_network(preset, 0) for preset in PRESETS])


def test_load_network_rejects_corrupt_and_newer_files(write):
    with pytest.raises(ValueError, match="corrupt"):
        load_network(write("truncated", dump_network(build_random_network("fast", 0))[:-9]))
    with pytest.raises(ValueError, match="do not match their checksum"):
        load_network(write("modified", dump_network(build_random_network("fast", 0))[:-2] + b"\x12\x34"))
    with pytest.raises(ValueError, match="not a treephrase parser"):
        load_network(write("pickled", pickle.dumps(print)))
    newer = serialization.dump_tensors("parser", {}, {}, version=99)
    with pytest.raises(ValueError, match="upgrade"):
        load_network(write("newer", newer))


@pytest.mark.parametrize(
    ("language", "treebank", "min_f1"),
    [("en", "en-masc", 86), ("en", "en-mctb", 80.5), ("es", "es-ancora", 90.5), ("fr", "fr-sequoia", 88)],
)
def test_bundled_parser_meets_size_and_f1_bounds(cli, shared, language, treebank, min_f1):
    command = "evalb", shared / "data" / "treebanks" / f"{treebank}.test.mrg.xz", "--model", language, "--json"
    float32_scores, auto_scores = (
        json.loads(cli(*command, "--precision", precision).stdout) for precision in ("float32", "auto")
    )
    assert float32_scores["f1"] >= min_f1
    is_int8 = resolve_precision("auto", resolve_device("auto")) == torch.int8
    assert auto_scores["f1"] >= float32_scores["f1"] - (0.25 if is_int8 else 0.1)  # int8 changes F1 by up to 0.25
    assert (
        float32_scores["valid"]
        == float32_scores["sentences"]
        == sum(bucket["valid"] for bucket in float32_scores["by_length"].values())
    )
    assert BUNDLED_PARSERS[language].stat().st_size < 10_000_000


@pytest.mark.parametrize("technique", ["subwords", "unknown_bias"])
def test_initial_word_embeddings_are_uncorrelated(technique):
    """Training takes tens of epochs to recover from nearly identical embeddings."""
    preset = PRESETS["paper"].with_overrides(**{"subwords": False, "unknown_bias": False, technique: True})
    vocabulary = ParserVocabulary.from_trees(TOY_TREEBANK * 5, preset.architecture)
    features = vocabulary.encode_words(["we", "see", "the", "vote", "ends"], preset.architecture)[1:]
    torch.manual_seed(0)
    vectors = ParserNetwork(preset, vocabulary, "en").encoder.embedding(torch.from_numpy(features))
    assert (torch.corrcoef(vectors) - torch.eye(5)).abs().max() < 0.3
