"""Distillation into a static model: phrase pairs and a language model from text that a stronger system translated.

This is self-training (Ueffing 2006) with a stronger teacher, as in sequence-level distillation (Kim and Rush 2016).
`treephrase.training.teacher_input` selects the source sentences and `treephrase.translation.teacher` translates them.
The result is the *synthetic text*, which this module aligns and adds to the training data of the *student*.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moses_integration.alignment.lexicon import Lexicon
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.phrase_table.counting import AlignedText
from moses_integration.phrase_table.settings import SourcePruning
from moses_integration.phrase_table.sources import ExtractedSource
from moses_integration.runtime.executor import Workers, Workspace
from moses_integration.text.corpus import Corpus
from treephrase.defaults import LM_ORDER
from treephrase.progress import Progress
from treephrase.systems import Recipe
from treephrase.training.language_model import write_lm
from treephrase.training.phrase_sources import AlignedCorpus
from treephrase.training.word_alignment import compute_word_alignment

LANGUAGE_MODEL_NAME = "lm.distilled.arpa"

_SENTENCES_PER_CPU_SECOND = 100  # parsing and decoding, on the hardware of docs/distillation.md


@dataclass(frozen=True)
class DistillationSettings:
    """The hyperparameters of distillation. Each stage's cache key has those that it reads.

    Attributes:
        min_tokens: Shorter source sentences are dropped.
        max_tokens: Longer source sentences are dropped.
        max_unknown_fraction: A sentence is dropped if the corpus lacks a larger fraction of its tokens.
        sentences_per_pair: The default number of source sentences per training pair.
        max_default_sentences: The upper bound of the default number of source sentences.
        substitution_rate: Subtree substitution replaces at most this fraction of a tree's nodes.
        max_substitute_tokens: The maximum length of a replaced or inserted constituent.
        pop_limit: The teacher's cube pruning pop limit.
        rescore: Whether the teacher rescores its n-best lists.
        min_count: A pair that only the synthetic text has is pruned if it has fewer instances there.
        keep_length: Pairs with at most this many words on each side are exempt from `min_count`.
        max_growth: Pruning is tightened until the table has at most this many entries per pair of the baseline.
        lm_order: The order of the second language model.
    """

    min_tokens: int = 5
    max_tokens: int = 30
    max_unknown_fraction: float = 0.5
    sentences_per_pair: float = 5.0
    max_default_sentences: int = 500_000
    substitution_rate: float = 0.25
    max_substitute_tokens: int = 6
    pop_limit: int = 120
    rescore: bool = False
    min_count: int = 2
    keep_length: int = 2
    max_growth: float = 1.5
    lm_order: int = LM_ORDER

    @property
    def pruning(self) -> SourcePruning:
        """The pruning of the synthetic phrase pairs."""
        return SourcePruning(self.min_count, self.keep_length, self.max_growth)

    @property
    def selection_key(self) -> list[float]:
        """The values that determine which sentences the teacher translates."""
        limits = self.min_tokens, self.max_tokens, self.max_unknown_fraction
        default_size = self.sentences_per_pair, self.max_default_sentences
        return [*limits, *default_size, self.substitution_rate, self.max_substitute_tokens]

    def resolve_limit(self, source_limit: int | None, pair_count: int) -> int:
        """Return `source_limit`, or if it is None the default number of sentences for `pair_count` training pairs."""
        return source_limit or min(math.ceil(self.sentences_per_pair * pair_count), self.max_default_sentences)


SETTINGS = DistillationSettings()
"""The settings in use. Callers read this attribute when they run, so that a study script can replace it."""


@dataclass(frozen=True)
class DistillationDirectory:
    """The intermediate files of one distilled system in an experiment.

    Attributes:
        system_directory: The system's directory.
    """

    system_directory: Path

    @property
    def source(self) -> Path:
        """The selected source sentences, in the model's case."""
        return self.system_directory / "synthetic" / "source"

    @property
    def cased_source(self) -> Path:
        """The same sentences in their original case."""
        return self.source.with_name("source.cased")

    @property
    def target(self) -> Path:
        """The teacher's translations."""
        return self.source.with_name("target")

    @property
    def alignment(self) -> Path:
        """The word alignment of `source` and `target`."""
        return self.source.with_name("links")

    @property
    def language_model(self) -> Path:
        """The second language model."""
        return self.system_directory / LANGUAGE_MODEL_NAME

    @property
    def teacher(self) -> Path:
        """The directory of the teacher's unfiltered tables."""
        return self.system_directory / "teacher"


def describe_expected_time(sentence_count: int, threads: int) -> str:
    """Return a message that estimates the wall time for translating `sentence_count` sentences with `threads`."""
    minutes = math.ceil(sentence_count / _SENTENCES_PER_CPU_SECOND / threads / 60)
    return (
        f"the teacher will translate {sentence_count:,} sentences, in about {minutes:,} min "
        f"on {threads} core{'s' * (threads > 1)}; `source_limit` changes the number"
    )


def align_synthetic_text(
    corpus: AlignedCorpus, source: Corpus, target: Corpus, heuristic: str, seed: int, threads: int, progress: Progress
) -> WordAlignment:
    """Word-align a synthetic text, with the aligner trained on the training corpus too.

    Args:
        corpus: The training corpus, which keeps its own word alignment.
        source: The synthetic source sentences.
        target: Their translations.
        heuristic: The symmetrisation heuristic.
        seed: The random seed.
        threads: The number of threads.
        progress: Receives progress updates.

    Returns:
        The word alignment of `source` and `target`.
    """
    sides = [side.map_words(str.lower) for side in (corpus.source + source, corpus.target + target)]
    return compute_word_alignment(sides, heuristic, seed, threads, progress)[len(corpus.source) :]


def add_synthetic_text(corpus: AlignedCorpus, synthetic: AlignedCorpus, recipe: Recipe) -> AlignedCorpus:
    """Add the phrase pairs of a synthetic text to a training corpus, as a pruned phrase source.

    Args:
        corpus: The training corpus.
        synthetic: The word-aligned synthetic text.
        recipe: The student's configuration. Its `weight` and `share` apply to the synthetic pairs.

    Returns:
        A copy of `corpus` with the added source. Both texts use one lexicon, which is estimated from both, so that
        their lexical weights are comparable. A user-supplied lexicon stays that of the training corpus.
    """
    alignments = corpus.alignment, synthetic.alignment
    joint_alignment = WordAlignment(
        points=np.concatenate([alignment.points for alignment in alignments]),
        offsets=np.concatenate(
            [corpus.alignment.offsets, synthetic.alignment.offsets[1:] + corpus.alignment.offsets[-1]]
        ),
    )
    weights = corpus.sentence_weights
    if weights is not None:
        weights = np.append(weights, np.ones(len(synthetic.source), np.float32))
    lexicon = Lexicon.estimate(
        corpus.source + synthetic.source, corpus.target + synthetic.target, joint_alignment, weights
    )
    text = AlignedText(synthetic.source, synthetic.target, synthetic.alignment, synthetic.alignment, lexicon)
    source = ExtractedSource(
        text, recipe.max_length, weight=recipe.weight, share=recipe.share, pruning=SETTINGS.pruning
    )
    return replace(corpus, lexicon=corpus.lexicon or lexicon, added_sources=(*corpus.added_sources, source))


def write_second_lm(
    target: Corpus, translations: Corpus, output: Path, order: int, workspace: Workspace, progress: Progress
) -> list[int]:
    """Train the student's second language model on the real and the synthetic target text.

    Args:
        target: The target side of the training corpus.
        translations: The teacher's translations.
        output: The ARPA file to write.
        order: The length of the longest n-gram.
        workspace: The temporary directory, the memory limit and the number of threads. A cluster is not used.
        progress: Receives progress updates.

    Returns:
        The number of n-grams of each order.
    """
    local_workspace = replace(workspace, workers=Workers(workspace.workers.threads))
    return write_lm(target + translations, output, order, local_workspace, progress)
