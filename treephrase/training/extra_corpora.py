"""Preparing extra parallel corpora, whose pairs are appended to the training set of the main corpus."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from moses_integration.runtime.io import StrPath
from moses_integration.text.corpus import Corpus, find_near_duplicates
from treephrase.corpus.reader import ParallelText, read_parallel_text
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.training.prepare import CorpusCounts, PreparedCorpus, filter_pairs
from treephrase.validation.commands import validate_dropped_pairs, validate_parallel_text


def add_extra_corpora(
    main: PreparedCorpus,
    extra_corpora: Sequence[Sequence[StrPath]],
    other_tests: Sequence[Sequence[StrPath]],
    languages: tuple[str, str],
    max_tokens: int,
    trust_input: bool,
) -> tuple[PreparedCorpus, list[CorpusCounts]]:
    """Tokenise and clean extra corpora like the main one, and append them to its training set.

    A pair is dropped if either of its sides is a near duplicate of that side of a dev or test pair: the target side
    alone would leak a reference into a language model.

    Args:
        main: The prepared main corpus.
        extra_corpora: The source and target file of each extra corpus, or one file with both sides, once or twice.
        other_tests: The source and reference file of each test set that `main` lacks.
        languages: The source and target language codes, with their regions.
        max_tokens: The maximum length of a training sentence.
        trust_input: Whether to skip the statistical checks, such as that for swapped sides.

    Returns:
        The joint corpus, whose input line numbers run through all corpora in order, and the counts of each extra
        corpus. The joint corpus keeps the `counts` and the raw text sample of `main`.

    Raises:
        ValidationError: A file is invalid, or an extra corpus has no pair left for training.
    """
    tests = [read_parallel_text(source, reference, languages) for source, reference in other_tests]
    held_out_hashes = [
        np.concatenate(
            [main.splits[name].tokens[side].hash_normalized() for name in ("dev", "test")]
            + [test.normalized_hashes[side] for test in tests]
        )
        for side in Side
    ]
    tokens = [main.splits["train"].tokens]
    train_indexes = [main.train_indexes]
    all_counts: list[CorpusCounts] = []
    for files in extra_corpora:
        source = files[Side.SOURCE]
        text = read_parallel_text(source, None if Path(files[-1]) == Path(source) else files[-1], languages)
        if not trust_input:
            validate_parallel_text(text, languages, not main.is_raw)
        text = replace(
            text,
            tokens=[main.pipeline.tokenize(text.sides[side], text.names[side], side, main.is_raw) for side in Side],
        )
        indexes, counts = _select_training_pairs(text, held_out_hashes, max_tokens, trust_input)
        tokens.append([side.select(indexes) for side in text.tokens])
        train_indexes.append(indexes + sum(previous.pairs for previous in (main.counts, *all_counts)))
        all_counts.append(counts)
    train = replace(main.splits["train"], tokens=[Corpus.concatenate(sides) for sides in zip(*tokens, strict=True)])
    return replace(main, splits=main.splits | {"train": train}, train_indexes=np.concatenate(train_indexes)), all_counts


def _select_training_pairs(
    text: ParallelText, held_out_hashes: Sequence[np.ndarray], max_tokens: int, trust_input: bool
) -> tuple[np.ndarray, CorpusCounts]:
    """Return the indexes of the usable pairs of `text` that have no side in `held_out_hashes`, and its counts."""
    name = text.names[Side.SOURCE]
    usable_indexes, dropped_counts = filter_pairs(text, text.tokens, max_tokens)
    if not trust_input:
        validate_dropped_pairs(name, len(text), dropped_counts)
    is_held_out = np.logical_or(*map(find_near_duplicates, text.normalized_hashes, held_out_hashes, strict=True))
    indexes = usable_indexes[~is_held_out[usable_indexes]]
    if not len(indexes):
        raise ValidationError(
            f"the `extra_corpus` {name} leaves no pair for training: it has {len(text):,}, of which "
            f"{len(usable_indexes):,} are copies of dev or test sentences and the others are unusable"
        )
    return indexes, CorpusCounts(
        pairs=len(text),
        **dropped_counts,
        held_out_copies=len(usable_indexes) - len(indexes),
        unused=0,
        train=len(indexes),
        dev=0,
        test=0,
        test_in_training=0,
    )
