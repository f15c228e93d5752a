"""The registry of phrase sources, and the word-aligned training corpus from which they are created.

`AlignedCorpus.prepare_source_inputs` selects the data that a recipe uses, and `create_sources` passes it to the
factory of each of the recipe's sources. To add a type of source, add its factory to `PHRASE_SOURCES`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.lexicon import Lexicon
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.phrase_table.counting import AlignedText
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.sources import ExtractedSource, PhraseSource, SpanSource, SpillCache, TableSource
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import TreeBatch
from treephrase.defaults import Side
from treephrase.neural.component import ModelComponent, TokenSubstitution, add_substitutes
from treephrase.neural.registry import get_components
from treephrase.preordering.preorderer import Preorderer, train_preorderer
from treephrase.progress import Progress
from treephrase.systems import EXTRACTED_SOURCE, TREEBANK_SOURCE, Recipe


class SourceInputs(NamedTuple):
    """The data from which a phrase source is created.

    Attributes:
        recipe: The system configuration.
        text: The training text, pre-ordered if the recipe says so, with the recipe's word alignments and lexicon.
        subtree_alignment: The aligned nodes of the parallel treebank, as spans of `text`.
        extraction_cache: The pairs that earlier tables extracted from the same word alignment.
        added_sources: Sources with their own text, which follow those of the recipe.
    """

    recipe: Recipe
    text: AlignedText
    subtree_alignment: PhraseInstances
    extraction_cache: SpillCache
    added_sources: tuple[PhraseSource, ...] = ()


@dataclass(frozen=True)
class AlignedCorpus:
    """A training corpus with its word alignment and subtree alignment.

    It caches pre-ordering and phrase extraction, which recipes with the same settings share within one workspace.

    Attributes:
        source: The source sentences.
        target: The target sentences.
        alignment: Their word alignment.
        node_pairs: The subtree alignment of the parallel treebank, as spans.
        lexicon: A user-supplied lexicon, which replaces the one estimated from `alignment`.
        read_source_trees: Streams the source trees.
        parser: The parser that produced those trees, for parsing new input.
        added_sources: Sources with their own text, such as synthetic translations, which follow those of any recipe.
            Their text is not pre-ordered.
        sentence_weights: The factor of each sentence pair's counts in the phrase and lexical probabilities, float32,
            or None for 1.
    """

    source: Corpus
    target: Corpus
    alignment: WordAlignment
    node_pairs: PhraseInstances = field(default_factory=PhraseInstances.empty)
    lexicon: Lexicon | None = None
    read_source_trees: Callable[[], Iterable[TreeBatch]] = tuple
    parser: Path | None = None
    added_sources: tuple[PhraseSource, ...] = ()
    sentence_weights: np.ndarray | None = None
    _preordered: dict[str, tuple[AlignedCorpus, Preorderer]] = field(default_factory=dict)
    _extraction_caches: dict[str, SpillCache] = field(default_factory=dict)
    _substitutions: dict[ModelComponent, TokenSubstitution | None] = field(default_factory=dict)

    @classmethod
    def empty(cls) -> AlignedCorpus:
        """Create a corpus without sentences."""
        empty_corpus = Corpus.from_sentences([])
        return cls(empty_corpus, empty_corpus, WordAlignment.create_empty())

    def attach_trees(
        self, node_pairs: PhraseInstances, read_source_trees: Callable[[], Iterable[TreeBatch]], parser: Path | None
    ) -> AlignedCorpus:
        """Return a copy with other tree data. The two share their cache of extracted phrases.

        Args:
            node_pairs: The subtree alignment.
            read_source_trees: Streams the source trees.
            parser: The parser that produced those trees.

        Returns:
            A corpus with the same text and word alignment.
        """
        return replace(self, node_pairs=node_pairs, read_source_trees=read_source_trees, parser=parser, _preordered={})

    def preorder(self, recipe: Recipe, progress: Progress) -> tuple[AlignedCorpus, Preorderer | None]:
        """Train a recipe's preorderer, and apply it to the source side and to both alignments.

        Args:
            recipe: The system configuration.
            progress: Receives progress updates.

        Returns:
            The pre-ordered corpus, without `lexicon` since that no longer matches, and the preorderer for other text.
            If the recipe does not pre-order, this corpus and None.
        """
        if recipe.rewrite == "none":
            return self, None
        if recipe.rewrite not in self._preordered:
            parser = self.parser if recipe.needs_source_trees else None
            with progress.task("train preorderer"):
                preorderer, source, permutation = train_preorderer(
                    self.source, self.target, self.alignment, self.read_source_trees, parser
                )
            alignments = permutation.permute_alignment(self.alignment), permutation.permute_node_pairs(self.node_pairs)
            self._preordered[recipe.rewrite] = AlignedCorpus(source, self.target, *alignments), preorderer
        preordered, preorderer = self._preordered[recipe.rewrite]
        return replace(preordered, added_sources=self.added_sources, sentence_weights=self.sentence_weights), preorderer

    def add_oov_substitutes(self, filter_text: Corpus | None, recipe: Recipe) -> Corpus | None:
        """Extend a filter text so that the filtered tables also cover the substitutes of its unknown words.

        Args:
            filter_text: The text for which tables are filtered, or None if they are not.
            recipe: The system configuration, whose model components substitute unknown words.

        Returns:
            All text that the model may decode when it translates `filter_text`, or None if that is None.
        """
        if filter_text is None:
            return None
        for component in get_components(recipe):
            if component not in self._substitutions:
                self._substitutions[component] = component.learn_substitution(self.source)
            filter_text = add_substitutes(filter_text, self._substitutions[component])
        return filter_text

    def prepare_source_inputs(self, recipe: Recipe) -> SourceInputs:
        """Select a recipe's word alignments, and estimate the lexicon unless the user's applies.

        Args:
            recipe: The system configuration.

        Returns:
            The inputs of the recipe's phrase sources.
        """
        alignment = self._select_alignment(recipe.extract_from)
        lexical_alignment = (
            alignment if recipe.lexical_links == "same" else self._select_alignment(recipe.lexical_links)
        )
        user_lexicon = self.lexicon if lexical_alignment is self.alignment else None
        lexicon = user_lexicon or Lexicon.estimate(self.source, self.target, lexical_alignment, self.sentence_weights)
        text = AlignedText(self.source, self.target, alignment, lexical_alignment, lexicon, self.sentence_weights)
        extraction_cache = self._extraction_caches.setdefault(recipe.extract_from, {})
        return SourceInputs(recipe, text, self.node_pairs, extraction_cache, self.added_sources)

    def _select_alignment(self, name: str) -> WordAlignment:
        """Return the word aligner's alignment, the treebank's or their union, by its `name` in a recipe."""
        if name in ("links", "none"):
            return self.alignment
        treebank_alignment = self.node_pairs.to_word_alignment(len(self.source))
        return treebank_alignment if name == "treebank" else self.alignment.union(treebank_alignment)


def create_extracted_source(inputs: SourceInputs) -> PhraseSource:
    """Create the source of the pairs that Moses' heuristic extracts.

    Args:
        inputs: The training data and the recipe.

    Returns:
        The source, which is empty if the recipe's `extract_from` is ``none``.
    """
    if inputs.recipe.extract_from == "none":
        return SpanSource(inputs.text, PhraseInstances.empty())
    return ExtractedSource(inputs.text, inputs.recipe.max_length, inputs.extraction_cache)


def create_treebank_source(inputs: SourceInputs) -> PhraseSource:
    """Create the source of the pairs under aligned tree nodes.

    Args:
        inputs: The training data and the recipe.

    Returns:
        The node pairs that the recipe's `treebank_pairs` and `treebank_max_length` select.
    """
    recipe = inputs.recipe
    instances = inputs.subtree_alignment
    if recipe.treebank_pairs == "strict":
        instances = instances[(instances.get_lengths(Side.SOURCE) > 1) & (instances.get_lengths(Side.TARGET) > 1)]
    if recipe.treebank_max_length:
        instances = instances[instances.get_max_lengths() <= recipe.treebank_max_length]
    return SpanSource(inputs.text, instances)


PHRASE_SOURCES: dict[str, Callable[[SourceInputs], PhraseSource]] = {
    EXTRACTED_SOURCE: create_extracted_source,
    TREEBANK_SOURCE: create_treebank_source,
}
"""The factory of each phrase source by name. `Recipe.extra_sources` selects any but the first two."""


def validate_source_names(recipe: Recipe) -> None:
    """Validate that all phrase sources of a recipe are registered.

    Args:
        recipe: The system configuration.

    Raises:
        ValidationError: A name is not in `PHRASE_SOURCES`.
    """
    for name in recipe.source_weights:
        validate_choice("extra_sources", name, PHRASE_SOURCES)


def create_sources(inputs: SourceInputs, existing_table: TableSource | None = None) -> list[PhraseSource]:
    """Create the phrase sources of a recipe, with their weights and interpolation shares.

    Args:
        inputs: The training data and the recipe.
        existing_table: A table that replaces the extracted pairs as the base.

    Returns:
        The sources in order of precedence, ending with `inputs.added_sources`.
    """
    recipe = inputs.recipe
    (base_name, base_weight), *added_weights = recipe.source_weights.items()
    base = existing_table or PHRASE_SOURCES[base_name](inputs)
    added = [replace(PHRASE_SOURCES[name](inputs), weight=weight) for name, weight in added_weights]
    added += inputs.added_sources
    total_weight = sum(source.weight for source in added)
    return [
        replace(base, weight=base_weight, share=1 - recipe.share),
        *(replace(source, share=recipe.share * (source.weight / total_weight)) for source in added),
    ]
