"""Parsing a file shard by shard, and parsing strings into nltk trees."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
lazy import nltk  # type: ignore[import-untyped]
lazy import torch

from moses_integration.runtime.executor import Workers
from moses_integration.runtime.io import StrPath, iter_lines, validate_length, validate_line_length
from moses_integration.runtime.jit import map_in_threads
from moses_integration.runtime.string_array import StringArray
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import split_tokens, unescape
from moses_integration.text.tokenizer import Tokenizer, tokenize_corpus
from parser.config import MAX_PARSE_TOKENS, TREE_FORMATS, Precision, TreeFormat
from parser.trees.conll import format_conllu
from parser.trees.dependencies import to_dependency_tree
from parser.trees.tree import ROOT, Tree
from treephrase.io.atomic import open_output, validate_outputs_are_not_inputs
from treephrase.parsing.options import ParserOptions
from treephrase.progress import SILENT, Advance, Progress, resolve_thread_count

_STRING_INPUT_NAME = "the text"  # replaces the file name in error messages
_TOKENS_PER_SHARD = 400_000
_GPU_SHARD_FACTOR = 8  # a GPU's large batches have little padding only if many sentences are sorted together


class _RawShard(NamedTuple):
    """Consecutive lines of a file, before tokenisation."""

    first_line_number: int
    lines: list[str]


def parse(
    text: StrPath,
    output: StrPath,
    *,
    model: StrPath | Sequence[StrPath],
    tokenized: bool = False,
    format: TreeFormat = "brackets",
    beam: int | None = None,
    length_control: bool | None = None,
    reranker: StrPath | None = None,
    rerank_weight: float = 1.0,
    device: str = "auto",
    precision: Precision = "auto",
    threads: int | None = None,
    progress: Progress = SILENT,
) -> None:
    """Write one tree for each line of a text, in bounded memory.

    Args:
        text: The file to parse, with one sentence on each line.
        output: The file for the trees.
        tokenized: Whether `text` is tokenised already.
        format: ``brackets``, or ``conllu`` for a dependency parser.
        model: A bundled parser's language, ``universal``, a parser file or ``spacy:NAME``, or a list for an ensemble.
        beam: The beam width; by default the model's.
        length_control: Whether the search masks actions that lead to no tree; by default the model's setting.
        reranker: A reranker file, which rescores the trees of the beam.
        rerank_weight: The weight of the reranker's score against the parser's.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        precision: The number format of the parser's computation.
        threads: The number of threads; by default one for each core.
        progress: The receiver of progress reports.

    Raises:
        ValueError: A parameter is invalid, the parser cannot be loaded, or a line is too long.
    """
    validate_choice("format", format, TREE_FORMATS)
    n_threads = resolve_thread_count(threads)
    options = ParserOptions(model, beam, length_control, reranker, rerank_weight, device, precision)
    validate_outputs_are_not_inputs([text, *options.files, options.reranker], [output])
    options.report_downloads(progress)
    if format == "conllu":
        options.validate_dependency_parser()
    parser = options.parser
    tokenizer = None if tokenized else Tokenizer(options.language)

    def prepare_shard(raw_shard: _RawShard) -> tuple[Corpus, list[np.ndarray]]:
        shard = _tokenize_shard(text, tokenizer, raw_shard)
        return shard, [] if format == "conllu" else parser.encode_words(shard)  # `parser.parse` encodes the words

    with progress.task("parse") as advance, open_output(output) as stream:
        shards = _read_shards(text, _get_shard_size(options))
        for shard, features in map_in_threads(prepare_shard, shards, min(n_threads, 2)):  # prefetches
            if format == "conllu":
                trees = parser.parse(list(shard), n_threads)
                stream.write("".join(format_conllu(to_dependency_tree(tree)) for tree in trees).encode())
            else:
                stream.write(parser.parse_to_lines(shard, n_threads, features))
            advance(len(shard))


def parse_on_workers(workers: Workers, text: Path, output: Path, options: ParserOptions, advance: Advance) -> None:
    """Parse a tokenised file, with one job for each shard.

    Args:
        workers: The executor of the jobs.
        text: The file to parse, with one tokenised sentence on each line.
        output: The file for the bracketed trees.
        options: The parser and its search settings.
        advance: Is called with the number of sentences of each parsed shard.

    Raises:
        ValueError: The parser cannot be loaded, or a line is too long.
    """
    shards = map(partial(_tokenize_shard, text, None), _read_shards(text, _get_shard_size(options)))
    with open_output(output) as stream:
        parse_shard = partial(options.prepare_for_workers().parse_shard, workers.threads)
        for trees in workers.map(parse_shard, shards, multithreaded=True):
            stream.write(trees)
            advance(trees.count(b"\n"))


def iter_shards(text: Corpus) -> Iterator[Corpus]:
    """Yield consecutive slices of the in-memory `text` that are small enough to parse in one call."""
    boundaries = np.searchsorted(text.offsets, np.arange(_TOKENS_PER_SHARD, len(text.ids), _TOKENS_PER_SHARD))
    for start, end in pairwise([0, *boundaries.tolist(), len(text)]):
        yield text[start:end].prune_vocabulary()


def _get_shard_size(options: ParserOptions) -> int:
    """Return the number of tokens in a shard for the device of `options`."""
    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    return _TOKENS_PER_SHARD * (_GPU_SHARD_FACTOR if has_gpu else 1)


def _read_shards(path: StrPath, shard_size: int) -> Iterator[_RawShard]:
    """Yield the lines of the file `path` in shards of about `shard_size` tokens."""
    shard = _RawShard(1, [])
    token_count = 0
    for line_number, line in enumerate(iter_lines(path), 1):
        validate_line_length(line, path, line_number)
        shard.lines.append(line)
        token_count += line.count(" ") + 2  # an estimate, with one token for the line itself
        if token_count >= shard_size:
            yield shard
            shard = _RawShard(line_number + 1, [])
            token_count = 0
    if shard.lines:
        yield shard


def _tokenize_shard(path: StrPath, tokenizer: Tokenizer | None, shard: _RawShard) -> Corpus:
    """Tokenise a `shard` of the file `path`, at spaces if `tokenizer` is None, and validate its sentence lengths."""
    if tokenizer:
        text = tokenize_corpus(shard.lines, tokenizer)
    else:
        text = Corpus.from_columns([StringArray.from_strings(shard.lines)])
    index = int(text.lengths.argmax())
    validate_length(text.lengths[index], MAX_PARSE_TOKENS, path, shard.first_line_number + index)
    return text


class Parser:
    """A parser that is loaded once, and parses strings into nltk trees.

    Args:
        model: A bundled parser's language, ``universal``, a parser file or ``spacy:NAME``, or a list for an ensemble.
        beam: The beam width; by default the model's.
        length_control: Whether the search masks actions that lead to no tree; by default the model's setting.
        reranker: A reranker file, which rescores the trees of the beam.
        rerank_weight: The weight of the reranker's score against the parser's.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        precision: The number format of the parser's computation.
        threads: The number of threads; by default one for each core.

    Raises:
        ValueError: A parameter is invalid, or the parser cannot be loaded.

    >>> print(Parser("en").parse("We support the report."))
    (ROOT
      (S
        (NP (PRP We))
        (VP (VBP support) (NP (DT the) (NN report)))
        (. .)))
    """

    def __init__(
        self,
        model: StrPath | Sequence[StrPath],
        *,
        beam: int | None = None,
        length_control: bool | None = None,
        reranker: StrPath | None = None,
        rerank_weight: float = 1.0,
        device: str = "auto",
        precision: Precision = "auto",
        threads: int | None = None,
    ) -> None:
        options = ParserOptions(model, beam, length_control, reranker, rerank_weight, device, precision)
        self._parser = options.parser
        self._tokenizer = Tokenizer(options.language)
        self._threads = resolve_thread_count(threads)

    @overload
    def parse(self, text: str, *, tokenized: bool = False) -> nltk.Tree: ...

    @overload
    def parse(self, text: Iterable[str], *, tokenized: bool = False) -> list[nltk.Tree]: ...

    def parse(self, text: str | Iterable[str], *, tokenized: bool = False) -> nltk.Tree | list[nltk.Tree]:
        """Parse one sentence or several. A list is parsed much faster than its strings in separate calls.

        Args:
            text: A sentence, or an iterable of sentences.
            tokenized: Whether the sentences are tokenised already, with spaces between the tokens.

        Returns:
            A tree for a string, and otherwise a list with a tree for each string.

        Raises:
            TypeError: An element of `text` is not a string.
            ValueError: A sentence is too long.
        """
        lines = [text] if isinstance(text, str) else text
        sentences = [self._tokenize_line(line, line_number, tokenized) for line_number, line in enumerate(lines, 1)]
        trees = list(map(to_nltk, self._parser.parse(sentences, self._threads)))
        return trees[0] if isinstance(text, str) else trees

    def _tokenize_line(self, line: str, line_number: int, tokenized: bool) -> list[str]:
        """Validate `line`, and return its tokens."""
        if not isinstance(line, str):
            raise TypeError(
                f"each sentence of `text` must be a string, got {type(line).__name__}; "
                "join tokens by spaces, and pass tokenized=True"
            )
        validate_line_length(line, _STRING_INPUT_NAME, line_number)
        line = line.replace("\r", " ").replace("\n", " ")
        tokens = list(map(unescape, split_tokens(line))) if tokenized else self._tokenizer.tokenize(line)
        validate_length(len(tokens), MAX_PARSE_TOKENS, _STRING_INPUT_NAME, line_number)
        return tokens


def to_nltk(tree: Tree) -> nltk.Tree:
    """Convert `tree` to an nltk tree. Its leaves are unescaped, so a bracket is ``(``."""
    return build_nltk_nodes(tree)[0, len(tree.words)][0]


def build_nltk_nodes(tree: Tree) -> dict[tuple[int, int], list[nltk.Tree]]:
    """Convert `tree` to one nltk tree, and return its subtrees over each (start, end), the highest first."""
    nodes = {
        (k, k + 1): [nltk.Tree(tag, [word])] for k, (tag, word) in enumerate(zip(tree.tags, tree.words, strict=True))
    }
    ends = list(range(1, len(tree.words) + 1))  # by start position: the end of the largest node built so far
    sentence_span = (0, len(tree.words))
    has_root = len(tree.words) == 1 or (tree.spans and tree.spans[0][1:] == sentence_span)
    for label, start, end in reversed(tree.spans if has_root else [(ROOT, *sentence_span), *tree.spans]):
        children = []
        position = start
        while position < end:
            children.append(nodes[position, ends[position]][0])
            position = ends[position]
        nodes.setdefault((start, end), []).insert(0, nltk.Tree(label, children))
        if children:
            ends[start] = end
    return nodes
