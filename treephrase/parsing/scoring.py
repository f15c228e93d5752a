"""Scoring a file of trees, or a parser, against a gold treebank."""

from collections.abc import Sequence
from dataclasses import replace

from moses_integration.runtime.io import StrPath, read_lines, validate_parallel
from parser.config import Precision
from parser.metrics.attachment import DependencyAlignment, score_attachments
from parser.metrics.evalb import EvalbParameters, ParseEvaluation, read_evalb_parameters, score_trees
from parser.trees.dependencies import to_constituency_tree, to_dependency_tree
from parser.trees.tree import Tree
from treephrase.errors import ValidationError
from treephrase.parsing.options import ParserOptions
from treephrase.parsing.treebank_reader import TreebankReader
from treephrase.progress import resolve_thread_count


def evalb(
    gold: StrPath,
    test: StrPath | None = None,
    *,
    params: StrPath | None = None,
    model: StrPath | Sequence[StrPath] | None = None,
    beam: int | None = None,
    length_control: bool | None = None,
    reranker: StrPath | None = None,
    rerank_weight: float = 1.0,
    device: str = "auto",
    precision: Precision = "auto",
) -> ParseEvaluation:
    """Score the trees in `test`, or the output of `model` for the gold sentences.

    Args:
        gold: A file or directory of gold trees.
        test: A file or directory of trees to score. Against dependencies, they may split the text into other words
            and sentences.
        params: An EVALB parameter file; by default Collins' settings.
        model: The parser to score, as for `parse`. It parses bracketed sentences after retokenisation, and
            dependency trees over their own words.
        beam: The beam width; by default the model's.
        length_control: Whether the search masks actions that lead to no tree; by default the model's setting.
        reranker: A reranker file, which rescores the trees of the beam.
        rerank_weight: The weight of the reranker's score against the parser's.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        precision: The number format of the parser's computation.

    Returns:
        The bracket scores, and the attachment scores if `gold` has dependencies.

    Raises:
        ValidationError: Not exactly one of `test` and `model` is given.
        ValueError: A file is malformed, or `test` has other sentences than `gold`.
    """
    parameters = read_evalb_parameters(read_lines(params), str(params)) if params else None
    if test and not model:
        return _score_files(gold, test, parameters)
    if model and not test:
        options = ParserOptions(model, beam, length_control, reranker, rerank_weight, device, precision)
        return _score_parser(gold, options, parameters)
    raise ValidationError("give either `test`, a file of trees to score, or `model`, but not both")


def _score_files(gold: StrPath, test: StrPath, parameters: EvalbParameters | None) -> ParseEvaluation:
    """Score the trees in `test` against those in `gold`, with EVALB's `parameters`."""
    gold_treebank = TreebankReader([gold])
    test_treebank = TreebankReader([test])
    if not gold_treebank.has_dependencies:
        gold_trees = gold_treebank.read_trees()
        test_trees = test_treebank.read_trees()
        validate_parallel((gold, len(gold_trees)), (test, len(test_trees)), unit="trees")
        return score_trees(gold_trees, test_trees, parameters)

    gold_sentences = gold_treebank.read_sentences()
    test_sentences = test_treebank.read_sentences()
    alignment = DependencyAlignment(gold_sentences, test_sentences, str(gold), str(test))
    gold_trees = [to_constituency_tree(sentence.analysis) for sentence in gold_sentences]
    if test_treebank.has_dependencies:
        test_trees = [to_constituency_tree(sentence.analysis) for sentence in test_sentences]
    else:
        test_trees = test_treebank.read_trees()
    matched_trees = [Tree([], [], []) if index is None else test_trees[index] for index in alignment.match_sentences()]
    return replace(score_trees(gold_trees, matched_trees, parameters), attachment=alignment.compute_scores())


def _score_parser(gold: StrPath, options: ParserOptions, parameters: EvalbParameters | None) -> ParseEvaluation:
    """Score the parser of `options` on the sentences in `gold`, with EVALB's `parameters`."""
    treebank = TreebankReader([gold])
    if treebank.has_dependencies:
        options.validate_dependency_parser()
    gold_trees = treebank.read_examples(None if options.parser.is_dependency_parser else options.language)
    test_trees = options.parser.parse([tree.words for tree in gold_trees], resolve_thread_count(None))
    scores = score_trees(gold_trees, test_trees, parameters)
    if not treebank.has_dependencies:
        return scores
    return replace(
        scores, attachment=score_attachments(treebank.read_dependency_trees(), map(to_dependency_tree, test_trees))
    )
