"""Stages that align the words of the training corpus, parse it, and align its trees into a parallel treebank.

A user-supplied word alignment or tree file replaces the aligner or the parser. It covers the whole input corpus and
then each extra corpus, so the stage selects the pairs that remain for training.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.io import StrPath, iter_lines, read_bytes, read_lines, validate_parallel
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import read_tree_batch
from parser.trees.conll import is_conll, read_conll
from treephrase.defaults import SIDES, Side
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.stage import DeferredStage, PipelineStage, Stage, StageResources, StageResults
from treephrase.experiment.stages import corpus
from treephrase.experiment.stages.tables import TrainingFiles, get_training_files, needs_training_corpus
from treephrase.io.atomic import write_blocks, write_lines
from treephrase.parsing.options import ParserOptions
from treephrase.parsing.parse import parse_on_workers
from treephrase.parsing.user_trees import iter_projected_trees
from treephrase.training.word_alignment import compute_word_alignment
from treephrase.treebank.align import TreebankCounts, write_treebank
from treephrase.treebank.compatibility import extract_leaves, validate_leaves

_WORD_ALIGNMENT_STAGE = "align-words"


class WordAlignmentSettings(NamedTuple):
    """The settings of the word aligner.

    Attributes:
        heuristic: The symmetrisation heuristic.
        seed: The random seed.
    """

    heuristic: str
    seed: int


class UserAlignmentInputs(NamedTuple):
    """The inputs for importing a user-supplied word alignment.

    Attributes:
        training: The source and target sides of the training corpus.
        alignment: The word alignment, with one line per pair of the input corpus.
        line_numbers: The 1-based input line number of each training pair.
    """

    training: Sequence[Path]
    alignment: StrPath
    line_numbers: Path


class UserTreesInputs(NamedTuple):
    """The inputs for importing the user-supplied trees of one side.

    Attributes:
        trees: One tree per pair of the input corpus.
        text: That side of the training corpus, in its original case.
        line_numbers: The 1-based input line number of each training pair.
    """

    trees: StrPath
    text: Path
    line_numbers: Path


class ParseInputs(NamedTuple):
    """The inputs for parsing one side of the training corpus.

    Attributes:
        text: The tokenised text, in its original case.
        parser: The parser file.
    """

    text: Path
    parser: Path


class TreebankInputs(NamedTuple):
    """The inputs of the subtree aligner.

    Attributes:
        trees: The trees of each side, or None for a side onto which nodes are projected.
        tokens: The tokens of each side, in their original case.
        training: The training corpus, with its word alignment and lexicons.
    """

    trees: Sequence[Path | None]
    tokens: Sequence[Path]
    training: TrainingFiles


def build_word_alignment_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Yield the stage that computes or imports the word alignment of `resolved`, if a system needs one."""
    experiment = resolved.experiment
    layout = resolved.layout
    if resolved.existing_model and not any(map(needs_training_corpus, experiment.recipes.values())):
        return
    if experiment.training.links:
        inputs = UserAlignmentInputs(
            layout.corpus.get_text_paths("train"), experiment.training.links, layout.corpus.line_numbers_path
        )
        yield DeferredStage(
            _WORD_ALIGNMENT_STAGE, partial(_build_user_alignment_stage, inputs, layout.alignment), preflight=True
        )
    else:
        settings = WordAlignmentSettings(experiment.training.heuristic, experiment.seed)
        yield Stage(
            _WORD_ALIGNMENT_STAGE, 1, settings, layout.corpus.get_text_paths("train"), layout.alignment, _align_words
        )


def _read_training_indices(line_numbers: Path) -> np.ndarray:
    """Return the 0-based index in the input corpus of each training pair."""
    return np.array(read_lines(line_numbers), np.int64) - 1


def _align_words(
    settings: WordAlignmentSettings, training: Sequence[Path], output: Path, resources: StageResources
) -> None:
    sides = [Corpus.read(side) for side in training]
    alignment = compute_word_alignment(sides, settings.heuristic, settings.seed, resources.threads, resources.progress)
    write_blocks(output, [alignment.to_bytes()])


def _build_user_alignment_stage(inputs: UserAlignmentInputs, output: Path, results: StageResults) -> Stage:
    return Stage(_WORD_ALIGNMENT_STAGE, 1, corpus.get_input_pair_count(results), inputs, output, _import_user_alignment)


def _import_user_alignment(n_input_pairs: int, inputs: UserAlignmentInputs, output: Path, _: StageResources) -> None:
    """Validate the user's word alignment, and write that of the training pairs."""
    indices = _read_training_indices(inputs.line_numbers)
    lengths = np.full((2, n_input_pairs), -1)  # the alignment of a dropped pair is not validated
    lengths[:, indices] = [Corpus.read(side).lengths for side in inputs.training]
    write_blocks(output, [WordAlignment.read(inputs.alignment, *lengths).select(indices).to_bytes()])


def build_treebank_stages(resolved: ResolvedExperiment) -> Iterator[PipelineStage]:
    """Yield the stages that parse or import the trees that the systems of `resolved` need, and align them."""
    experiment = resolved.experiment
    layout = resolved.layout
    for side in experiment.sides_with_trees:
        text = layout.corpus.get_text_path("train.cased", side)
        output = layout.get_trees_path(side)
        if trees := experiment.parsing.trees[side]:
            name = f"trees {SIDES[side]}"
            inputs = UserTreesInputs(trees, text, layout.corpus.line_numbers_path)
            yield DeferredStage(name, partial(_build_user_trees_stage, name, inputs, output), preflight=True)
        elif parser := experiment.find_parser(side):
            yield Stage(f"parse {SIDES[side]}", 1, resolved.precision, ParseInputs(text, parser), output, _parse_corpus)

    if experiment.needs_treebank:
        tree_files = [layout.get_trees_path(side) if side in experiment.sides_with_trees else None for side in Side]
        treebank_inputs = TreebankInputs(
            tree_files, layout.corpus.get_text_paths("train.cased"), get_training_files(resolved)
        )
        yield Stage("align-trees", 1, None, treebank_inputs, layout.treebank, _align_trees)


def get_treebank_counts(results: StageResults) -> TreebankCounts:
    """Return the counts of the parallel treebank from the stage `results`."""
    return results.get_result("align-trees", TreebankCounts)


def _build_user_trees_stage(name: str, inputs: UserTreesInputs, output: Path, results: StageResults) -> Stage:
    return Stage(name, 1, corpus.get_input_pair_count(results), inputs, output, _import_user_trees)


def _import_user_trees(n_input_pairs: int, inputs: UserTreesInputs, output: Path, _: StageResources) -> None:
    """Validate the user's trees, and write those of the training pairs, one per line."""
    name = str(inputs.trees)
    content = read_bytes(inputs.trees)
    indices = _read_training_indices(inputs.line_numbers)
    text = Corpus.read(inputs.text)
    if is_conll(content):
        lines = zip((indices + 1).tolist(), text, strict=True)
        write_lines(output, map(str, iter_projected_trees(list(read_conll(content, name)), lines, name)))
        return
    tree_batch = read_tree_batch(content, name)
    validate_parallel(("the corpus", n_input_pairs), (name, len(tree_batch)), unit="sentences")
    validate_leaves(extract_leaves(tree_batch).select(indices), text, name, tree_batch.line_numbers[indices])
    write_lines(output, (tree_batch.texts[index] for index in indices.tolist()))


def _parse_corpus(precision: str | None, inputs: ParseInputs, output: Path, resources: StageResources) -> None:
    parser = ParserOptions(inputs.parser, device=resources.device, precision=precision or "auto")
    parser.report_downloads(resources.progress)
    n_sentences = sum(1 for _ in iter_lines(inputs.text))
    with resources.progress.task("parse", n_sentences) as advance:
        parse_on_workers(resources.resuming_workers, inputs.text, output, parser, advance)


def _align_trees(settings: None, inputs: TreebankInputs, output: Path, resources: StageResources) -> TreebankCounts:
    training = inputs.training.read_corpus(resources)
    trees = [iter_lines(path) if path else None for path in inputs.trees]
    tokens = [Corpus.read(path) for path in inputs.tokens]
    lexicon_or_alignment = training.lexicon if training.lexicon and all(inputs.trees) else training.alignment
    sides = training.source, training.target
    return write_treebank(
        output, tokens, sides, trees, lexicon_or_alignment, resources.resuming_workers, resources.progress
    )
