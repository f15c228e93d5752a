"""The `prepare` command: tokenising and cleaning a parallel corpus, and sampling its dev and test sets."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.runtime.hashing import hash_pairs
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import ValidationError, validate_choice, validate_range
from moses_integration.text.corpus import Corpus, find_near_duplicates
from moses_integration.text.languages import parse_language_code
from moses_integration.text.tokenizer import TokenRules
from moses_integration.text.truecaser import Truecaser
from treephrase.corpus.reader import ParallelText, read_parallel_text
from treephrase.defaults import CASES, DEV_SIZE, MAX_SEED, MAX_SENTENCE_TOKENS, TEST_SIZE, Case, Side
from treephrase.io.atomic import join_lines, validate_outputs_are_not_inputs, write_blocks
from treephrase.io.output_directory import OutputDirectory
from treephrase.progress import SILENT, Progress
from treephrase.text.pipeline import TRUECASE_MODEL_FILE, TextPipeline
from treephrase.text.prepared_corpus import CorpusDirectory
from treephrase.validation.commands import validate_dropped_pairs, validate_held_out_sets, validate_parallel_text

_MAX_LENGTH_RATIO = 9
_MIN_TEST_TOKENS = 5
_MAX_TEST_TOKENS = 30
_HELD_OUT_DIVISOR = 10  # by default, the dev and the test set each get at most a tenth of the pairs
_RAW_SAMPLE_LINES = 10_000
_MARKUP = re.compile(r"\s*<(CHAPTER|SPEAKER|P)(\s[^<>]*)?>\s*")


@dataclass(frozen=True)
class CorpusCounts:
    """The number of sentence pairs in each split, and the number dropped for each reason.

    Attributes:
        pairs: All pairs of the input corpus.
        markup: Dropped because a side is a line of Europarl markup.
        empty: Dropped because a side is empty.
        too_long: Dropped because a side exceeds the maximum number of tokens.
        ill_matched: Dropped because one side is more than 9 times as long as the other.
        held_out_copies: Dropped as near duplicates of sampled dev and test pairs.
        unused: Dropped because they exceed the requested training size.
        train: The training pairs.
        dev: The dev pairs.
        test: The test pairs.
        test_in_training: The test sentences whose source has a near duplicate in the training data.
    """

    pairs: int
    markup: int
    empty: int
    too_long: int
    ill_matched: int
    held_out_copies: int
    unused: int
    train: int
    dev: int
    test: int
    test_in_training: int


@dataclass(frozen=True)
class _Split:
    """The training, dev or test set: the cased tokens and the raw lines of each side."""

    tokens: Sequence[Corpus]
    lines: Sequence[Sequence[str]]

    def select_pairs(self, indexes: np.ndarray) -> _Split:
        """Return the sentence pairs at `indexes`."""
        lines = [[side[index] for index in indexes.tolist()] for side in self.lines]
        return _Split([side.select(indexes) for side in self.tokens], lines)


@dataclass(frozen=True)
class PreparedCorpus:
    """A tokenised, cleaned and split corpus in memory.

    Attributes:
        pipeline: The tokenisation and casing settings.
        splits: The sets ``train``, ``dev`` and ``test``.
        train_indexes: The index of each training pair in the input, from 0.
        is_raw: Whether the input was untokenised.
        counts: The number of pairs in each split, and of those dropped.
    """

    pipeline: TextPipeline
    splits: dict[str, _Split]
    train_indexes: np.ndarray
    is_raw: bool
    counts: CorpusCounts

    def write(self, path: Path) -> None:
        """Write the corpus' files. The caller stages or records them, so that old and new sides cannot mix.

        Args:
            path: The directory to write to.
        """
        for file, content in self._serialize_files(CorpusDirectory(path, self.pipeline.languages)):
            write_blocks(file, [content])

    def _serialize_files(self, corpus_directory: CorpusDirectory) -> Iterator[tuple[Path, bytes]]:
        """Yield the path in `corpus_directory` and the content of each file."""
        train, dev, test = (self.splits[name] for name in ("train", "dev", "test"))
        yield corpus_directory.pipeline_config_path, self.pipeline.to_bytes()
        yield corpus_directory.line_numbers_path, join_lines(map(str, (self.train_indexes + 1).tolist()))
        yield corpus_directory.reference_path, join_lines(test.lines[Side.TARGET])
        yield corpus_directory.get_text_path("test.raw", Side.SOURCE), join_lines(test.lines[Side.SOURCE])
        step = -(-self.counts.train // _RAW_SAMPLE_LINES)
        yield corpus_directory.raw_sample_path, join_lines(train.lines[Side.TARGET][::step] if self.is_raw else [])
        for side in Side:
            yield corpus_directory.get_text_path("dev.raw", side), join_lines(dev.lines[side])
            yield corpus_directory.get_text_path("train.cased", side), train.tokens[side].to_bytes()
            truecaser = Truecaser.train(train.tokens[side]) if self.pipeline.case == "true" else None
            if truecaser:
                yield corpus_directory.get_text_path(TRUECASE_MODEL_FILE, side), join_lines(truecaser.format_lines())
            for name, split in self.splits.items():
                yield (
                    corpus_directory.get_text_path(name, side),
                    self.pipeline.apply_model_case(split.tokens[side], side, truecaser).to_bytes(),
                )


def prepare(
    source: StrPath,
    target: StrPath | None,
    output: StrPath,
    *,
    source_lang: str,
    target_lang: str,
    columns: Sequence[str] = (),
    tokenized: bool = False,
    case: Case = "lower",
    max_tokens: int = MAX_SENTENCE_TOKENS,
    dev: Sequence[StrPath] | None = None,
    test: Sequence[StrPath] | None = None,
    dev_size: int | None = None,
    test_size: int | None = None,
    train_size: int | None = None,
    seed: int = 1,
    trust_input: bool = False,
    progress: Progress = SILENT,
) -> CorpusCounts:
    """Tokenise and clean a parallel corpus, and write its training, dev and test sets.

    Args:
        source: The source side, or one file with both sides.
        target: The target side, or None if `source` has both.
        output: The output directory. Only files that an earlier call wrote are replaced.
        source_lang: The source language code, such as ``en``, ``eng`` or ``en-US``.
        target_lang: The target language code.
        columns: Two columns of a table, by heading or by number from 1, or two fields of JSON records.
        tokenized: Whether the text is already tokenised.
        case: Whether to lower-case the text, keep its case, or truecase it.
        max_tokens: The maximum length of a training sentence.
        dev: The source and target file of a dev set, which is kept line for line. By default one is sampled.
        test: The source and target file of a test set, likewise.
        dev_size: The number of dev pairs to sample; by default 1,000, or a tenth of a small corpus.
        test_size: The number of test pairs to sample; by default 2,000, or a tenth of a small corpus.
        train_size: The maximum number of training pairs. A smaller sample is a subset of a larger one.
        seed: The random seed for all three samples.
        trust_input: Whether to skip the statistical checks, such as that for swapped sides.
        progress: Receives progress updates.

    Returns:
        How many pairs each set has, and how many were dropped for each reason.

    Raises:
        ValidationError: A parameter or a file is invalid, or no pair is left for training.
    """
    validate_choice("case", case, CASES)
    corpus_directory = CorpusDirectory(
        Path(output), (parse_language_code(source_lang), parse_language_code(target_lang))
    )
    validate_outputs_are_not_inputs([source, target, *(dev or ()), *(test or ())], corpus_directory.list_files(case))
    output_directory = OutputDirectory(corpus_directory.path, "prepare")
    output_directory.validate_writable(file.name for file in corpus_directory.list_files(case))
    prepared = prepare_corpus(
        source,
        target,
        source_lang=source_lang,
        target_lang=target_lang,
        columns=columns,
        tokenized=tokenized,
        case=case,
        max_tokens=max_tokens,
        dev=dev,
        test=test,
        dev_size=dev_size,
        test_size=test_size,
        train_size=train_size,
        seed=seed,
        trust_input=trust_input,
        progress=progress,
    )
    with output_directory.stage() as staging:
        prepared.write(staging.path)
        staging.commit(obsolete=[file.name for file in corpus_directory.get_text_paths(TRUECASE_MODEL_FILE)])
    return prepared.counts


def prepare_corpus(
    source: StrPath,
    target: StrPath | None,
    *,
    source_lang: str,
    target_lang: str,
    columns: Sequence[str] = (),
    tokenized: bool = False,
    rules: TokenRules | None = None,
    case: Case = "lower",
    max_tokens: int = MAX_SENTENCE_TOKENS,
    dev: Sequence[StrPath] | None = None,
    test: Sequence[StrPath] | None = None,
    dev_size: int | None = None,
    test_size: int | None = None,
    train_size: int | None = None,
    seed: int = 1,
    trust_input: bool = False,
    progress: Progress = SILENT,
) -> PreparedCorpus:
    """Read, tokenise, clean and split a parallel corpus in memory.

    Args:
        source: The source side, or one file with both sides.
        target: The target side, or None if `source` has both.
        source_lang: The source language code.
        target_lang: The target language code.
        columns: The two columns or JSON fields of `source` that hold the sides.
        tokenized: Whether the text is already tokenised.
        rules: The tokenisation rules of an existing model that the corpus must match.
        case: Whether to lower-case the text, keep its case, or truecase it.
        max_tokens: The maximum length of a training sentence.
        dev: The source and target file of a dev set, which is kept line for line. By default one is sampled.
        test: The source and target file of a test set, likewise.
        dev_size: The number of dev pairs to sample, or None for the default of `prepare`.
        test_size: The number of test pairs to sample, likewise.
        train_size: The maximum number of training pairs. A smaller sample is a subset of a larger one.
        seed: The random seed for all three samples.
        trust_input: Whether to skip the statistical checks, such as that for swapped sides.
        progress: Receives progress updates.

    Returns:
        The corpus, ready to be written.

    Raises:
        ValidationError: A parameter or a file is invalid, or no pair is left for training.
    """
    validate_range("max_tokens", max_tokens, 1, MAX_ALIGNED_TOKENS)
    if train_size is not None and train_size < 1:
        raise ValidationError(f"`train_size` must be at least 1, got {train_size}")
    validate_range("seed", seed, 0, MAX_SEED)
    languages = source_lang, target_lang
    pipeline = TextPipeline(
        (parse_language_code(source_lang), parse_language_code(target_lang)), case, rules or TokenRules()
    )

    def tokenize_text(text: ParallelText) -> ParallelText:
        tokens = [pipeline.tokenize(text.sides[side], text.names[side], side, not tokenized) for side in Side]
        return replace(text, tokens=tokens)

    with progress.task("prepare corpus"):
        user_sets = {
            name: read_parallel_text(files[Side.SOURCE], files[Side.TARGET], languages)
            for name, files in (("dev", dev), ("test", test))
            if files
        }
        text = read_parallel_text(source, target, languages, columns)
        if not trust_input:
            for parallel_text in (text, *user_sets.values()):
                validate_parallel_text(parallel_text, languages, tokenized)
        user_sets = {name: tokenize_text(held_out) for name, held_out in user_sets.items()}
        for held_out in user_sets.values():
            held_out.tokens[Side.SOURCE].validate_max_tokens(MAX_TRANSLATED_TOKENS, held_out.names[Side.SOURCE])
        text = tokenize_text(text)
        if not trust_input:
            validate_held_out_sets(text, user_sets.get("dev"), [user_sets["test"]] if test else [])
        splits = {name: _Split(held_out.tokens, held_out.sides) for name, held_out in user_sets.items()}
        full_corpus = _Split(text.tokens, text.sides)
        if tokenized and not rules:
            pipeline = replace(
                pipeline, rules=TokenRules.from_vocabulary(full_corpus.tokens[Side.SOURCE].count_words())
            )

        usable_indexes, dropped_counts = filter_pairs(text, full_corpus.tokens, max_tokens)
        if not trust_input:
            validate_dropped_pairs(source, len(text), dropped_counts)
        sizes = {name: size for name, size in (("test", test_size), ("dev", dev_size)) if name not in splits}
        indexes = _sample_splits(text, usable_indexes, sizes, seed)
        if not len(indexes["train"]):
            reasons = "".join(
                f", {count:,} {reason.replace('_', ' ')}" for reason, count in dropped_counts.items() if count
            )
            raise ValidationError(f"{source} leaves no pair for training: it has {len(text):,}{reasons}")
        n_near_duplicates = len(usable_indexes) - sum(map(len, indexes.values()))
        n_available = len(indexes["train"])
        indexes["train"] = np.sort(np.random.default_rng([seed, 1]).permutation(indexes["train"])[:train_size])
        splits |= {name: full_corpus.select_pairs(split_indexes) for name, split_indexes in indexes.items()}
        source_hashes = text.normalized_hashes[Side.SOURCE]
        test_hashes = user_sets["test"].normalized_hashes[Side.SOURCE] if test else source_hashes[indexes["test"]]
        counts = CorpusCounts(
            pairs=len(text),
            **dropped_counts,
            held_out_copies=n_near_duplicates,
            unused=n_available - len(indexes["train"]),
            **{name: len(split.tokens[Side.SOURCE]) for name, split in splits.items()},
            test_in_training=int(find_near_duplicates(test_hashes, source_hashes[indexes["train"]]).sum()),
        )
    return PreparedCorpus(pipeline, splits, indexes["train"], not tokenized, counts)


def filter_pairs(text: ParallelText, corpora: Sequence[Corpus], max_tokens: int) -> tuple[np.ndarray, dict[str, int]]:
    """Find the sentence pairs that are usable for training.

    Args:
        text: The corpus as it was read.
        corpora: The tokens of its two sides.
        max_tokens: The maximum length of a sentence.

    Returns:
        The indexes of the usable pairs, and the number of others by the first reason for dropping them.
    """
    shorter, longer = (
        extreme(corpora[Side.SOURCE].lengths, corpora[Side.TARGET].lengths) for extreme in (np.minimum, np.maximum)
    )
    is_markup = [
        bool(_MARKUP.fullmatch(source_line) or _MARKUP.fullmatch(target_line))
        for source_line, target_line in zip(*text.sides, strict=True)
    ]
    drop_masks = {
        "markup": np.array(is_markup, bool),
        "empty": shorter == 0,
        "too_long": longer > max_tokens,
        "ill_matched": longer > _MAX_LENGTH_RATIO * shorter,
    }
    is_usable = np.ones(len(text), bool)
    dropped_counts = {}
    for reason, mask in drop_masks.items():
        dropped_counts[reason] = int((is_usable & mask).sum())
        is_usable &= ~mask
    return np.flatnonzero(is_usable), dropped_counts


def _sample_splits(
    text: ParallelText, usable_indexes: np.ndarray, sizes: dict[str, int | None], seed: int
) -> dict[str, np.ndarray]:
    """Return the pair indexes of each split.

    Held-out sets of the given `sizes` are sampled from `usable_indexes`. The training set has all remaining pairs that
    are not near duplicates of a held-out pair.
    """
    generator = np.random.default_rng(seed)
    hashes = hash_pairs(*text.normalized_hashes)
    indexes = {"train": usable_indexes}
    for name, size in sizes.items():
        remaining = indexes["train"]
        candidates = remaining[np.sort(np.unique(hashes[remaining], return_index=True)[1])]
        for corpus in text.tokens if name == "test" else ():
            lengths = corpus.lengths[candidates]
            candidates = candidates[(lengths >= _MIN_TEST_TOKENS) & (lengths <= _MAX_TEST_TOKENS)]
        if size is None:
            size = min(
                TEST_SIZE if name == "test" else DEV_SIZE, len(usable_indexes) // _HELD_OUT_DIVISOR, len(candidates)
            )
        elif not 0 <= size <= len(candidates):
            limits = f" of {_MIN_TEST_TOKENS} to {_MAX_TEST_TOKENS} tokens" if name == "test" else ""
            raise ValidationError(
                f"`{name}_size`={size} must be between 0 and the {len(candidates):,} distinct sentence pairs{limits}"
            )
        indexes[name] = np.sort(generator.choice(candidates, size, replace=False))
        indexes["train"] = remaining[~np.isin(hashes[remaining], hashes[indexes[name]])]
    return indexes
