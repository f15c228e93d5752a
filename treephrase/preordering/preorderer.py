"""The preorderer, which permutes source sentences into target word order and annotates their ambiguous words.

It is trained on a word-aligned corpus, stored beside the phrase table, and applied to all input of that table. The
command line and the file names call it a *rewriter*.

>>> text = Corpus.from_sentences([["the", "new", "laws"]] * 20)
>>> alignment = WordAlignment.from_points(np.arange(20).repeat(3), np.array([(0, 0), (1, 2), (2, 1)] * 20), 20)
>>> source = PreorderingInput.from_corpus(text, None)
>>> permutation = SourcePermutation(source, train_reordering_weights(source, alignment))
>>> permutation.permute_text(text).get_sentence(0)
['the', 'laws', 'new']
>>> permutation.permute_alignment(alignment).format_lines().to_strings()[0]
'0-0 1-1 2-2'
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.decoder.source import SourceBatch
from moses_integration.phrase_table.extraction import SOURCE_END, SOURCE_START, PhraseInstances
from moses_integration.runtime.jit import kernel
from moses_integration.runtime.log_linear import NO, NO_LABEL, YES, ExampleBatch, LogLinearTrainer, score_candidates
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus
from parser.common.safetensors_io import dump_arrays, open_arrays
from parser.trees.bracket_reader import TreeBatch, read_tree_batch
from parser.trees.dependencies import ROOT_RELATION
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.parsing.external import requires_user_trees
from treephrase.parsing.options import ParserOptions
from treephrase.parsing.parse import iter_shards
from treephrase.preordering.annotations import SourceAnnotator, train_annotator
from treephrase.preordering.block_reordering import BlockSwaps
from treephrase.preordering.local_trees import PreorderingInput
from treephrase.preordering.tree_reordering import SiblingSwaps

FORMAT_VERSION = 2
"""Version 1 lacks the header fields ``heads`` and ``tags``, and is read without migration."""

_FILE_TYPE = "rewriter"
_FEATURES_PER_TOKEN = 4  # an estimate of the number of distinct features, which sizes the hash table
_MIN_TAG_COVERAGE = 0.8  # the fraction of tokens whose tag must be in the expected tag set
_MIN_TOKENS_FOR_TAG_CHECK = 200  # a smaller sample is not conclusive
_MIN_TOKENS_FOR_GPU = 5_000  # the CPU parses fewer tokens in a fraction of the time that CUDA takes to start


class SourcePermutation:
    """The pre-ordering of a text, which can be applied to its tokens and to its alignments.

    Args:
        source: The text, with its trees if `weights` were trained with trees.
        weights: The result of `train_reordering_weights`.

    Attributes:
        positions: int64 [tokens], the new position of each token, as an offset into the whole text.
    """

    def __init__(self, source: PreorderingInput, weights: np.ndarray) -> None:
        displacements = [np.empty(0, np.int16)]
        for shard in source.shards:
            swaps = _build_swaps(source[shard])
            displacements.append(swaps.compute_displacements(score_candidates(weights, swaps.extract_features())))
        self.positions = np.arange(source.token_count) + np.concatenate(displacements)
        self._sentence_offsets = source.text.offsets

    def compute_input_indices(self) -> np.ndarray:
        """Return the inverse of `positions`: for each reordered token, its index in the input."""
        indices = np.empty_like(self.positions)
        indices[self.positions] = np.arange(len(indices))
        return indices

    def permute_text(self, text: Corpus) -> Corpus:
        """Return `text`, which must have the sentence lengths of the source, with its tokens in the new order."""
        ids = np.empty_like(text.ids)
        ids[self.positions] = text.ids
        return Corpus(text.words, ids, text.offsets)

    def permute_alignment(self, alignment: WordAlignment) -> WordAlignment:
        """Return the word `alignment` with its source positions in the new order."""
        sentence_indices = compute_row_indexes(alignment.offsets)
        sentence_starts = self._sentence_offsets[sentence_indices]
        points = alignment.points.copy()
        points[:, Side.SOURCE] = self.positions[sentence_starts + points[:, Side.SOURCE]] - sentence_starts
        return WordAlignment.from_points(sentence_indices, points, len(alignment))

    def permute_node_pairs(self, node_pairs: PhraseInstances) -> PhraseInstances:
        """Return those `node_pairs` whose source span stays contiguous, with that span in the new order."""
        spans = node_pairs.spans.copy()
        is_contiguous = _permute_spans(spans, self._sentence_offsets[node_pairs.sentences], self.positions)
        return PhraseInstances(node_pairs.sentences, spans)[is_contiguous]


def train_reordering_weights(source: PreorderingInput, alignment: WordAlignment) -> np.ndarray:
    """Train the classifier that decides which siblings, or without trees which blocks, are swapped.

    Args:
        source: The source side of the training corpus.
        alignment: Its word alignment.

    Returns:
        The weights for `SourcePermutation`, indexed by feature hash.
    """

    def build_labeled_examples(shard: slice) -> tuple[ExampleBatch, np.ndarray]:
        swaps = _build_swaps(source[shard])
        labels = swaps.compute_labels(alignment[shard])
        return swaps.extract_features(), np.where(labels == 0, NO_LABEL, np.where(labels > 0, YES, NO))

    return LogLinearTrainer(build_labeled_examples, source.shards, _FEATURES_PER_TOKEN * source.token_count).weights


def _build_swaps(source: PreorderingInput) -> SiblingSwaps | BlockSwaps:
    return SiblingSwaps(source) if source.has_trees else BlockSwaps(source)


@kernel
def _permute_spans(spans: np.ndarray, sentence_starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Map the source columns of `spans` to their new `positions` in place, and return which are still contiguous."""
    is_contiguous = np.empty(len(spans), np.bool_)
    for row in range(len(spans)):
        new_positions = positions[
            sentence_starts[row] + spans[row, SOURCE_START] : sentence_starts[row] + spans[row, SOURCE_END]
        ]
        spans[row, SOURCE_START] = new_positions.min() - sentence_starts[row]
        spans[row, SOURCE_END] = new_positions.max() + 1 - sentence_starts[row]
        is_contiguous[row] = spans[row, SOURCE_END] - spans[row, SOURCE_START] == len(new_positions)
    return is_contiguous


@dataclass(frozen=True)
class Preorderer:
    """A trained model for pre-ordering and source annotation.

    Attributes:
        reordering_weights: The weights for `SourcePermutation`.
        annotator: Annotates ambiguous words with their predicted translation.
        parser: The file of the source parser, or None if the preorderer was trained without trees.
        tags: The part-of-speech tags of its training trees.
        has_heads: Whether those were converted dependency trees.
    """

    reordering_weights: np.ndarray
    annotator: SourceAnnotator
    parser: Path | None
    tags: Sequence[str] = ()
    has_heads: bool = False

    def __call__(
        self,
        text: Corpus,
        threads: int,
        cased: Corpus | None = None,
        trees: TreeBatch | None = None,
        device: str = "cpu",
    ) -> SourceBatch:
        """Reorder and annotate some sentences.

        Args:
            text: The tokens, in the model's case.
            threads: The number of threads for the parser.
            cased: The same tokens in their original case, which the parser reads as it did in training.
            trees: Parse trees that replace the parser's.
            device: The parser's device.

        Returns:
            The annotated tokens in target order, with their permutation of `text`.

        Raises:
            ValidationError: `trees` are required but missing, or are incompatible with this preorderer.
        """
        if trees is None:
            tree_batches = self._parse_text(text if cased is None else cased, threads, device)
        else:
            self._validate_user_trees(trees)
            tree_batches = [trees]
        source = replace(PreorderingInput.from_corpus(text, tree_batches), has_heads=self.has_heads)
        permutation = SourcePermutation(source, self.reordering_weights)
        tokens = permutation.permute_text(self.annotator.annotate(source, permutation.positions))
        return SourceBatch.from_input_indices(tokens, text, permutation.compute_input_indices())

    def _parse_text(self, text: Corpus, threads: int, device: str) -> Iterable[TreeBatch] | None:
        """Parse `text` lazily, one shard at a time, or return None if this preorderer uses no trees."""
        if not self.parser:
            return None
        if len(text.ids) < _MIN_TOKENS_FOR_GPU:
            device = "cpu"
        if device not in self._parsers_by_device:
            if requires_user_trees(self.parser):
                raise ValidationError(
                    "this model pre-orders its input by user-supplied trees; give them with `input_trees`"
                )
            self._parsers_by_device[device] = _build_parser_options(self.parser, device)
        return (
            read_tree_batch(self._parsers_by_device[device].parse_shard(threads, sentences))
            for sentences in iter_shards(text)
        )

    def _validate_user_trees(self, trees: TreeBatch) -> None:
        """Raise ValidationError if this preorderer uses no trees, or was trained with another tag set."""
        if not self.parser:
            raise ValidationError("this model does not pre-order its input by trees; omit `input_trees`")
        tag_set = self.tags or _build_parser_options(self.parser).parser.tags
        if (
            len(trees.tag_text.split()) >= _MIN_TOKENS_FOR_TAG_CHECK
            and (coverage := _compute_tag_coverage(trees, tag_set)) < _MIN_TAG_COVERAGE
        ):
            raise ValidationError(
                f"`input_trees` do not match the model's training trees, whose tag set covers {coverage:.0%} of "
                "their tokens; produce both with the same parser"
            )

    @cached_property
    def _parsers_by_device(self) -> dict[str, ParserOptions]:
        """A cache of the parsers that have been loaded."""
        return {}

    def to_bytes(self) -> bytes:
        """Return the content of the preorderer's file, which does not include the parser."""
        header = {
            "options": self.annotator.translations,
            "endings": self.annotator.default_suffixes,
            "avoided": self.annotator.blocked_tokens,
        }
        weights = {
            "order": self.reordering_weights.astype(np.float16),
            "hints": self.annotator.weights.astype(np.float16),
        }
        return dump_arrays(_FILE_TYPE, {**header, "tags": self.tags, "heads": self.has_heads}, weights, FORMAT_VERSION)

    @classmethod
    def read(cls, path: Path, parser: Path | None = None) -> Preorderer:
        """Load a preorderer.

        Args:
            path: A file with the content of `to_bytes`.
            parser: The file of the source parser, if the preorderer was trained with trees.

        Returns:
            The preorderer. Its parser is loaded on first use.

        Raises:
            ValueError: The file is corrupt, is not a preorderer, or has a newer format version.
        """
        with open_arrays(path, _FILE_TYPE, FORMAT_VERSION) as (header, arrays):
            reordering_weights, annotation_weights = (
                arrays[name].astype(np.float32).ravel() for name in ("order", "hints")
            )
            if not len(reordering_weights) or not len(annotation_weights):
                raise ValidationError(f"{path} is corrupt: it has no weights")
            annotator = SourceAnnotator(header["options"], header["endings"], header["avoided"], annotation_weights)
            return cls(reordering_weights, annotator, parser, header.get("tags", ()), header.get("heads", False))


def train_preorderer(
    text: Corpus,
    target: Corpus,
    alignment: WordAlignment,
    read_trees: Callable[[], Iterable[TreeBatch]],
    parser: Path | None,
) -> tuple[Preorderer, Corpus, SourcePermutation]:
    """Train a preorderer on a word-aligned corpus.

    Args:
        text: The source side of the corpus.
        target: The target side.
        alignment: Their word alignment.
        read_trees: Returns the parse trees of `text`. It is called only if `parser` is given.
        parser: The file of the parser that will parse the model's input, or None to train without trees.

    Returns:
        The preorderer, the pre-ordered and annotated `text`, and the permutation of `text`.

    Raises:
        ValidationError: The trees do not have the tag set of `parser`.
    """
    tags: list[str] = []
    if parser:
        tree_batches = iter(read_trees())
        first_batch = next(tree_batches)
        _validate_training_trees(parser, first_batch)
        tags = sorted(set(first_batch.tag_text.decode().split()))
        source = replace(
            PreorderingInput.from_corpus(text, chain([first_batch], tree_batches)), has_heads=_has_heads(first_batch)
        )
    else:
        source = PreorderingInput.from_corpus(text, None)
    weights = train_reordering_weights(source, alignment)
    permutation = SourcePermutation(source, weights)
    annotator, annotated = train_annotator(source, permutation.positions, target, alignment)
    return (
        Preorderer(weights, annotator, parser, tags, source.has_heads),
        permutation.permute_text(annotated),
        permutation,
    )


def _build_parser_options(parser: Path, device: str = "cpu") -> ParserOptions:
    """Select single precision, in which a sentence's tree does not depend on the other sentences of its batch."""
    return ParserOptions(parser, device=device, precision="float32")


def _has_heads(trees: TreeBatch) -> bool:
    """Return whether `trees` are converted dependency trees, which each have exactly one root relation."""
    root_count = trees.label_text.decode().split().count(ROOT_RELATION)
    return root_count > 0 and root_count == int(np.count_nonzero(trees.lengths))


def _compute_tag_coverage(trees: TreeBatch, tag_set: Iterable[str]) -> float:
    """Return the fraction of the tokens of `trees` whose tag is in `tag_set`."""
    tag_counts = Counter(trees.tag_text.decode().split())
    return sum(tag_counts[tag] for tag in set(tag_set)) / max(tag_counts.total(), 1)


def _validate_training_trees(parser: Path, trees: TreeBatch) -> None:
    """Raise ValidationError if a preorderer trained on `trees` would not apply to the output of `parser`."""
    if requires_user_trees(parser):
        return
    if (coverage := _compute_tag_coverage(trees, _build_parser_options(parser).parser.tags)) < _MIN_TAG_COVERAGE:
        raise ValidationError(
            f"the source trees do not match the parser {parser}, whose tag set covers {coverage:.0%} of their tokens; "
            "to pre-order by trees, parse the corpus with the parser that will parse the input"
        )
