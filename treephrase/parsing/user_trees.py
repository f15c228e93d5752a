"""Matching user-supplied trees, from any parser, with the lines of a text.

A tree is matched by its *signature*: the case-folded letters and digits of its text. The other parser may split a line
into other words and into several sentences, so its dependencies are joined and projected onto the line's tokens.

`iter_projected_trees` reads the trees of a training corpus in order. `UserTrees` finds those of a text to translate, in
any order.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add

from moses_integration.runtime.io import StrPath, read_bytes
from parser.trees.bracket_reader import TreeBatch, build_tree_batch, read_tree_batch
from parser.trees.conll import ConllSentence, is_conll, read_conll
from parser.trees.dependencies import to_constituency_tree
from parser.trees.tree import Tree, slice_tree
from treephrase.errors import ValidationError
from treephrase.text.source_text import SourceText

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_EXCERPT_LENGTH = 80


def iter_projected_trees(
    sentences: Sequence[ConllSentence], lines: Iterable[tuple[int, Sequence[str]]], file_name: str
) -> Iterator[Tree]:
    """Match each line of a corpus with the next consecutive sentences that have its signature.

    Args:
        sentences: The parsed sentences, in corpus order. Those that match no line are skipped, since corpus cleaning
            drops sentence pairs.
        lines: The line number and the tokens of each line of the corpus.
        file_name: The file of `sentences`, for error messages.

    Yields:
        One tree over the tokens of each line. A line without letters or digits gets the empty tree.

    Raises:
        ValidationError: No remaining sentences match a line.
    """
    signatures = [_compute_signature(sentence.text) for sentence in sentences]
    concatenated = "".join(signatures)
    boundaries = [0, *accumulate(map(len, signatures))]
    # Of several sentences with one offset the last is kept, which skips those with an empty signature.
    offset_to_sentence = {boundary: k for k, boundary in enumerate(boundaries)}
    offset = 0
    for line_number, tokens in lines:
        if not (signature := _compute_signature("".join(tokens))):
            yield Tree([], [], [])
            continue
        start = concatenated.find(signature, offset)
        while start >= 0 and not (start in offset_to_sentence and start + len(signature) in offset_to_sentence):
            start = concatenated.find(signature, start + 1)
        if start < 0:
            next_index = min(offset_to_sentence[offset], len(sentences) - 1)
            tree_line_number = sentences[next_index].line_number if sentences else 1
            raise ValidationError(
                f"{file_name}, line {tree_line_number}: no remaining sentences match line {line_number:,} of the "
                f"corpus, {' '.join(tokens)[:_EXCERPT_LENGTH]!r}; the parser must end a sentence at each line break"
            )
        offset = start + len(signature)
        matches = [k for k in range(offset_to_sentence[start], offset_to_sentence[offset]) if signatures[k]]
        yield to_constituency_tree(reduce(add, (sentences[k] for k in matches)).project_onto(tokens))


class UserTrees:
    """An index of user-supplied trees by signature.

    A bracketed tree must also have as many tokens as its line. In CoNLL, consecutive sentences may form one line.

    Args:
        paths: Files of bracketed trees, CoNLL-U or CoNLL-X.

    Raises:
        ValueError: A file is malformed.
    """

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._file_names = ", ".join(map(str, paths))
        self._bracketed_trees: dict[tuple[str, int], Tree] = {}
        self._sentences: list[ConllSentence] = []
        for path in paths:
            content = read_bytes(path)
            if is_conll(content):
                self._sentences += (
                    sentence for sentence in read_conll(content, str(path)) if _compute_signature(sentence.text)
                )
            else:
                self._bracketed_trees |= {
                    _compute_key(tree.words): tree for tree in read_tree_batch(content, str(path))
                }
        self._signatures = [_compute_signature(sentence.text) for sentence in self._sentences]
        self._indices_by_signature: dict[str, list[int]] = defaultdict(list)
        for index, signature in enumerate(self._signatures):
            self._indices_by_signature[signature].append(index)

    def find_trees(self, source: SourceText) -> TreeBatch:
        """Return a tree for each sentence of `source`, sliced from the tree of the sentence's line.

        Raises:
            ValidationError: No tree matches a line.
        """
        offsets = source.cased.offsets.tolist()
        trees = []
        for tokens, sentence_range in zip(source.merge_by_line(source.cased), source.sentence_ranges, strict=True):
            tree = self._find_line_tree(tokens)
            line_start = offsets[sentence_range.start]
            trees += [slice_tree(tree, offsets[k] - line_start, offsets[k + 1] - line_start) for k in sentence_range]
        return build_tree_batch(trees)

    def _find_line_tree(self, tokens: Sequence[str]) -> Tree:
        """Return the tree over the `tokens` of one line."""
        signature, _ = key = _compute_key(tokens)
        if key in self._bracketed_trees:
            return self._bracketed_trees[key]
        if not signature:
            return Tree([], [], [])
        for prefix_length in range(len(signature), 0, -1):
            for start in self._indices_by_signature.get(signature[:prefix_length], ()):
                if matches := self._match_sentences(signature, start):
                    return to_constituency_tree(reduce(add, matches).project_onto(tokens))
        suggestion = (
            "bracketed trees must have treephrase's tokenisation"
            if self._bracketed_trees
            else "the parser must end a sentence at each line break"
        )
        raise ValidationError(
            f"no tree in {self._file_names} matches the line {' '.join(tokens)[:_EXCERPT_LENGTH]!r}; {suggestion}"
        )

    def _match_sentences(self, signature: str, start: int) -> list[ConllSentence]:
        """Return the consecutive sentences from the index `start` that together have `signature`, or an empty list."""
        end = start
        offset = 0
        while end < len(self._signatures) and signature.startswith(self._signatures[end], offset):
            offset += len(self._signatures[end])
            end += 1
        return self._sentences[start:end] if offset == len(signature) else []


def _compute_signature(text: str) -> str:
    """Return the letters and digits of `text`, after NFKC normalisation and case folding."""
    return _NON_ALPHANUMERIC.sub("", unicodedata.normalize("NFKC", text).casefold())


def _compute_key(tokens: Sequence[str]) -> tuple[str, int]:
    """Return the key of a bracketed tree: the signature and the number of its `tokens`."""
    return _compute_signature("".join(tokens)), len(tokens)
