"""The context model, tested against reference implementations and on a toy language that needs context."""

from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from moses_integration.decoder.source import SourceBatch, SourceSentence
from moses_integration.text.corpus import Corpus
from parser.serialization import dump_tensors, open_tensors
from tests.helpers import make_alignment
from treephrase.neural.context.examples import TrainingExamples, build_batch, compute_affiliations
from treephrase.neural.context.model import MIN_LOG_PROBABILITY, ContextModel, EncodedSource, inference_context
from treephrase.neural.context.scorer import ContextScorer, score_nbest_list, score_phrase_pairs
from treephrase.neural.context.settings import ContextArchitecture, ContextTrainingSettings
from treephrase.neural.context.training import train_context_model
from treephrase.progress import Progress

SMALL_ARCHITECTURE = ContextArchitecture(
    embedding_size=64, encoder_size=48, state_size=96, decoder_size=32, pointer_size=8
)
SETTINGS = ContextTrainingSettings(SMALL_ARCHITECTURE, epochs=3, learning_rate=0.008)
SENSES = {"river": "orilla", "money": "banco"}
FILLERS = ["red", "old", "big", "new", "far"]


@pytest.fixture(scope="module")
def corpus():
    """The sense of `bank` depends on the previous word, `the` is deleted, and the last two words are swapped."""
    rng = np.random.default_rng(0)
    sources = []
    targets = []
    points = []
    for _ in range(300):
        cue = rng.choice(list(SENSES))
        fillers = rng.choice(FILLERS, rng.integers(1, 4)).tolist()
        count = len(fillers)
        sources.append([*fillers, "the", cue, "bank"])
        targets.append([*map(str.upper, fillers), SENSES[cue], cue.upper()])
        points.append([*((index, index) for index in range(count)), (count + 2, count), (count + 1, count + 1)])
    return Corpus.from_sentences(sources), Corpus.from_sentences(targets), make_alignment(points)


@pytest.fixture(scope="module")
def model_file(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("context") / "context.safetensors"
    path.write_bytes(train_context_model(*corpus, SETTINGS, device="cpu"))
    return path


@pytest.fixture
def model(model_file):
    with inference_context():
        yield ContextModel.read(model_file)


def compute_phrase_features(model, sentence, pairs):
    """Each of `pairs` is (source start, source end, target words)."""
    targets = Corpus.from_sentences(phrase for _, _, phrase in pairs)
    spans = np.array([(start, end) for start, end, _ in pairs])
    return score_phrase_pairs(EncodedSource(model, sentence), spans, targets, model.embed_target_words(targets.words))


def compute_rescoring_features(model, sentence, hypotheses):
    """Each of `hypotheses` is a list of (source start, source end, target words)."""
    text = Corpus.from_sentences([word for _, _, phrase in pairs for word in phrase] for pairs in hypotheses)
    phrases = np.array([(start, end, len(phrase)) for pairs in hypotheses for start, end, phrase in pairs])
    return score_nbest_list(EncodedSource(model, sentence), text, phrases.reshape(-1, 3))


def sample_phrase_pair(rng, sentence_length):
    start = rng.integers(sentence_length)
    words = ["orilla", "banco", "RED", "OLD", "RIVER", "unseen"]
    return start, rng.integers(start, sentence_length) + 1, rng.choice(words, rng.integers(1, 6)).tolist()


def test_phrase_features_select_sense_by_context(model):
    for cue, expected_sense in SENSES.items():
        pairs = [(4, 5, [sense]) for sense in SENSES.values()]
        features = compute_phrase_features(model, ["old", "red", "the", cue, "bank"], pairs)
        assert dict(zip(SENSES.values(), np.exp(features[:, 0]), strict=True))[expected_sense] > 0.9


def test_rescoring_prefers_target_word_order(model):
    red = (0, 2, ["RED"])
    river = (2, 3, ["RIVER"])
    bank = (3, 4, ["orilla"])
    swapped, monotone = compute_rescoring_features(
        model, ["red", "the", "river", "bank"], [[red, bank, river], [red, river, bank]]
    )
    assert (swapped[:2] > monotone[:2] + 1).all()


def test_phrase_features_match_definition(model):
    rng = np.random.default_rng(1)
    sentence = ["money", "the", "unheard", "old", "bank"]
    pairs = [sample_phrase_pair(rng, len(sentence)) for _ in range(50)]
    encoded = EncodedSource(model, sentence)
    for (start, end, phrase), features in zip(pairs, compute_phrase_features(model, sentence, pairs), strict=True):
        span = range(start + 1, end + 1)
        lexical_scores = np.hstack([encoded.score_words(model.embed_target_words([word])) for word in phrase])
        affiliations = [
            max(span, key=lambda position, index=index: lexical_scores[position, index]) for index in range(len(phrase))
        ]
        expected = [
            sum(lexical_scores[position, index] for index, position in enumerate(affiliations)),
            sum(max(encoded.get_deletion_scores()[position], *lexical_scores[position]) for position in span),
            sum(encoded.score_fertilities()[position, min(affiliations.count(position), 3)] for position in span),
            encoded.score_jumps()[affiliations[:-1], affiliations[1:]].sum(),
        ]
        np.testing.assert_allclose(features, expected, atol=1e-3)


def test_prefix_tree_scores_match_sequential_scores(model):
    rng = np.random.default_rng(2)
    sentence = ["river", "the", "big", "bank"]
    pairs = [sample_phrase_pair(rng, len(sentence)) for _ in range(4)]
    hypotheses = [[pairs[index] for index in rng.integers(4, size=rng.integers(4))] for _ in range(30)]
    encoded = EncodedSource(model, sentence)
    head = model.network.joint
    for hypothesis, scores in zip(hypotheses, compute_rescoring_features(model, sentence, hypotheses), strict=True):
        words = [""]
        affiliations = [0]
        for start, end, phrase in hypothesis:
            for word in phrase:
                words.append(word)
                lexical_scores = encoded.score_words(model.embed_target_words([word]))
                affiliations.append(start + 1 + int(lexical_scores[start + 1 : end + 1].argmax()))
        start_positions = torch.tensor([affiliations])
        end_positions = [*affiliations[1:], len(sentence) + 1]
        history = head.encode_history(encoded.states, model.embed_target_words(words).embeddings[None], start_positions)
        is_covered = torch.tensor(
            [
                [
                    [position in affiliations[: step + 1] for position in range(len(sentence) + 2)]
                    for step in range(len(affiliations))
                ]
            ]
        )
        jump_scores = head.pointer(history, encoded.states, start_positions, is_covered)[0].clamp(
            min=MIN_LOG_PROBABILITY
        )
        word_score = 0.0
        for step, word in enumerate(words[1:]):
            positions = start_positions[:, step + 1 : step + 2]
            states = head.compute_word_states(history[:, step : step + 1], encoded.states, positions)
            word_score += encoded.predict_words(head.words, states, positions, model.embed_target_words([word])).item()
        expected = (
            encoded.score_jumps()[affiliations, end_positions].sum(),
            jump_scores[range(len(affiliations)), end_positions].sum(),
            word_score,
        )
        np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_preordered_sentence_is_scored_in_input_order(model):
    sentence = ["old", "the", "river", "bank"]
    original = EncodedSource(model, sentence)
    preordered = EncodedSource(model, sentence, permutation=[3, 2, 0, 1])
    assert preordered.input_positions.tolist() == [0, 4, 3, 1, 2, 5]
    targets = Corpus.from_sentences([["OLD"], ["orilla", "RIVER"]])
    vocabulary = model.embed_target_words(targets.words)
    spans = {original: np.array([(0, 2), (2, 4)]), preordered: np.array([(2, 4), (0, 2)])}
    features = [score_phrase_pairs(encoded, spans[encoded], targets, vocabulary) for encoded in spans]
    np.testing.assert_allclose(*features, atol=1e-5)
    hypotheses = Corpus.from_sentences([["OLD", "orilla", "RIVER"]])
    scores = [score_nbest_list(encoded, hypotheses, np.column_stack([spans[encoded], [1, 2]])) for encoded in spans]
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_swapped_equal_tokens_keep_their_context(model):
    original = ["river", "bank", "money", "bank"]
    swapped = SourceSentence(["money", "bank", "river", "bank"], original, permutation=[2, 3, 0, 1])
    targets = Corpus.from_sentences([["orilla"]])

    def score_bank_options(sentence):
        starts = np.array([1, 3])
        options = Mock(
            sentences=np.zeros(2, int), starts=starts, ends=starts + 1, pair_indices=np.zeros(2, int), targets=targets
        )
        options.__len__ = lambda _: len(starts)
        return ContextScorer(model, SourceBatch.from_source_sentences([sentence])).score_options(options)

    expected = score_bank_options(SourceSentence.from_tokens(original))
    assert expected[0, 0] != pytest.approx(expected[1, 0], abs=0.1)
    np.testing.assert_allclose(score_bank_options(swapped), expected[::-1], atol=1e-5)


def test_lexical_probabilities_sum_to_one(model):
    lexical_scores = EncodedSource(model, ["river", "unheard", "bank"]).score_words(model.target_vocabulary)
    np.testing.assert_allclose(np.exp(lexical_scores).sum(axis=1), 1, atol=1e-3)


def test_affiliation_is_most_probable_aligned_token():
    source = Corpus.from_sentences([["a", "b"], ["b"], ["a"], ["a", "b"]])
    target = Corpus.from_sentences([["y"], ["y", "z"], ["x"], ["z", "x", "z", "y"]])
    alignment = make_alignment([[(0, 0), (1, 0)], [(0, 0)], [(0, 0)], [(0, 1), (1, 3)]])
    assert compute_affiliations(source, target, alignment).tolist() == [1, 0, 0, 0, 0, 0, 1, 1]


def test_batch_counts_are_leave_one_out(corpus, model):
    examples = TrainingExamples.from_corpus(*corpus)
    batch = build_batch(examples, np.array([0]), model, torch.device("cpu"))
    other_counts = Counter()
    for index in range(1, len(examples.source)):
        source = examples.source.get_sentence(index)
        affiliations = examples.affiliations[slice(*examples.target.offsets[index : index + 2])]
        other_counts.update(
            zip((source[position] for position in affiliations), examples.target.get_sentence(index), strict=True)
        )
        other_counts.update((word, "") for position, word in enumerate(source) if position not in affiliations)
    candidates = [examples.target.words[word_id] for word_id in batch.vocabulary[batch.candidates[0]]]
    expected = [[other_counts[source, target] for target in candidates] for source in examples.source.get_sentence(0)]
    assert batch.pair_counts[0, 1:-1].tolist() == expected


def test_resumed_training_equals_uninterrupted_training(corpus, model_file, tmp_path):
    class InterruptingProgress(Progress):
        def note(self, message):
            if "epoch 2" in message and "resuming" not in message:
                raise KeyboardInterrupt
            messages.append(message)

    messages = []
    with pytest.raises(KeyboardInterrupt):
        train_context_model(
            *corpus, SETTINGS, checkpoint_directory=tmp_path, device="cpu", progress=InterruptingProgress()
        )
    resumed = train_context_model(
        *corpus, SETTINGS, checkpoint_directory=tmp_path, device="cpu", progress=InterruptingProgress()
    )
    assert messages[1] == "resuming the context model after epoch 2"
    assert resumed == model_file.read_bytes()
    assert not list(tmp_path.iterdir())


def test_training_is_independent_of_thread_count(corpus, model_file):
    assert train_context_model(*corpus, SETTINGS, device="cpu", threads=2) == model_file.read_bytes()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_training_learns_senses(corpus, tmp_path):
    (tmp_path / "model").write_bytes(train_context_model(*corpus, SETTINGS, device="cuda"))
    with inference_context():
        test_phrase_features_select_sense_by_context(ContextModel.read(tmp_path / "model"))


def test_examples_exclude_unaligned_and_long_pairs():
    text = Corpus.from_sentences([["a"], [], ["b"], ["c"] * 201])
    alignment = make_alignment([[(0, 0)], [], [], [(0, 0)]])
    assert list(TrainingExamples.from_corpus(text, text, alignment).source) == [["a"]]
    with pytest.raises(ValueError, match="none of the 3 sentence pairs has an alignment point and at most 200 tokens"):
        TrainingExamples.from_corpus(text[1:], text[1:], alignment[1:])


def test_read_rejects_corrupt_or_newer_file(model_file, tmp_path):
    path = tmp_path / "model"
    with open_tensors(model_file, "context model") as (header, tensors):
        header = {key: header[key] for key in ("architecture", "words", "features")}
    contents_by_message = {
        "is corrupt": model_file.read_bytes()[:-9],
        "upgrade treephrase": dump_tensors("context model", header, tensors, version=2),
        "does not match its vocabularies": dump_tensors(
            "context model", header, {**tensors, "targets": tensors["targets"] + 99}
        ),
    }
    for message, content in contents_by_message.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            ContextModel.read(path)
