"""Reading a whole file of bracketed trees into flat arrays."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numba.extending import register_jitable

from parser.common.jit import kernel
from parser.trees.conll import is_conll, read_conll
from parser.trees.dependencies import to_constituency_tree
from parser.trees.tree import Tree, unescape_brackets

MAX_DEPTH = 10_000

_OPEN, _CLOSE, _SPACE, _NEWLINE = b"() \n"
_SYMBOL, _BLANK, _DELIMITER = range(3)  # a symbol is a label, a tag or a word
_BYTE_CLASSES = np.array([_BLANK * (byte in b" \t") + _DELIMITER * (byte in b"()\n") for byte in range(256)], np.uint8)

_UNCLOSED, _UNOPENED, _BARE_WORD, _TOO_DEEP, _BRACKET_IN_WORD = range(1, 6)  # the error codes of `_scan_trees`
_ESCAPE_SUGGESTION = "write a bracket in a word as -LRB- or -RRB-"
_ERROR_MESSAGES = {
    _UNCLOSED: f"a bracket of this tree is never closed; {_ESCAPE_SUGGESTION}",
    _UNOPENED: f"this tree closes a bracket that it never opened; {_ESCAPE_SUGGESTION}",
    _BARE_WORD: "expected a bracketed tree with every word as (TAG word)",
    _TOO_DEEP: f"this tree is nested more than {MAX_DEPTH:,} deep",
    _BRACKET_IN_WORD: f"this tree has an unescaped bracket as a word; {_ESCAPE_SUGGESTION}",
}

_FORMAT_PREFIX_BYTES = 4096
_LEAF = re.compile(rb"\([^\s()]+[ \t]+([^\s()]+)[ \t]*\)")
_TEXT_AFTER_TREE = re.compile(rb"\)\t[^\s()].*")
_INDEXED_WORD = re.compile(rb"([0-9]+)=.+")
_INDEX = re.compile(rb"([0-9]+)(?:=.+)?")

_inline_kernel = register_jitable(_nrt=False, forceinline=True)


@dataclass(frozen=True)
class TreeBatch:
    """The trees of one file as flat arrays. Iteration yields each as a `Tree`.

    Attributes:
        word_text: The escaped words of all trees, each followed by a space. They are split on demand.
        tag_text: The POS tags, in the same form.
        label_text: The label of each row of `spans`, in the same form.
        word_offsets: [trees + 1]. Tree k has the words ``word_offsets[k]:word_offsets[k + 1]``.
        spans: int32 [constituents, 2], the start and the exclusive end of each constituent within its tree.
        span_offsets: [trees + 1]. Tree k has the rows ``span_offsets[k]:span_offsets[k + 1]`` of `spans`.
        line_numbers: [trees], each tree's first line in the file, from 1.
        texts: The original text of each tree, joined into one line.
    """

    word_text: bytes
    tag_text: bytes
    label_text: bytes
    word_offsets: np.ndarray
    spans: np.ndarray
    span_offsets: np.ndarray
    line_numbers: np.ndarray
    texts: Sequence[str]

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def lengths(self) -> np.ndarray:
        """The number of words of each tree."""
        return np.diff(self.word_offsets)

    def get_words(self) -> list[str]:
        """Return the unescaped words of all trees, concatenated."""
        return unescape_brackets(self.word_text.decode()).split(" ")[:-1]

    def __iter__(self) -> Iterator[Tree]:
        words = self.get_words()
        tags = self.tag_text.decode().split(" ")
        starts, ends = self.spans.T.tolist()
        spans = list(zip(self.label_text.decode().split(" ")[:-1], starts, ends, strict=True))
        word_offsets = self.word_offsets.tolist()
        span_offsets = self.span_offsets.tolist()
        for k in range(len(self)):
            word_slice = slice(word_offsets[k], word_offsets[k + 1])
            nonempty_spans = [span for span in spans[span_offsets[k] : span_offsets[k + 1]] if span[1] < span[2]]
            yield Tree(words[word_slice], tags[word_slice], nonempty_spans)


def build_tree_batch(trees: Iterable[Tree]) -> TreeBatch:
    """Return `trees` as a `TreeBatch`."""
    return read_tree_batch("".join(f"{tree}\n" for tree in trees).encode())


def read_tree_batch(
    content: bytes, file_name: str | None = None, line_numbers: Sequence[int] | None = None
) -> TreeBatch:
    """Read trees, each on one line or indented over several.

    With one tree per line, a blank line is an empty tree; between indented trees it is skipped. CoNLL-U and CoNLL-X are
    converted by `to_constituency_tree`.

    Args:
        content: The UTF-8 text.
        file_name: The file's name, for error messages. None marks a parser's output, in which any word may occur, so
            the check for discbracket format is skipped.
        line_numbers: The number of each line, for error messages, if the lines were selected from a longer file.

    Returns:
        The trees.

    Raises:
        ValueError: A tree is malformed or deeper than `MAX_DEPTH`, or the file is in discbracket format.
    """
    if file_name and _is_discbracket(content):
        raise ValueError(
            f"{file_name} is in discbracket format, whose leaves are word indices, which is not supported; "
            "convert it to continuous bracketed trees or to CoNLL-U"
        )
    file_name = file_name or "trees"
    if is_conll(content):
        sentences = list(read_conll(content, file_name))
        bracketed = "".join(f"{to_constituency_tree(sentence.analysis)}\n" for sentence in sentences)
        return replace(
            read_tree_batch(bracketed.encode()), line_numbers=np.array([sentence.line_number for sentence in sentences])
        )
    if content and not content.endswith(b"\n"):
        content += b"\n"
    data = np.frombuffer(content, np.uint8)
    n_brackets, n_lines = (np.count_nonzero(data == byte) for byte in (_OPEN, _NEWLINE))
    error_code, error_line, buffers, spans, trees, is_indented = _scan_trees(data, n_brackets, n_lines)
    if error_code:
        line_number = line_numbers[error_line - 1] if line_numbers else error_line
        raise ValueError(f"{file_name}, line {line_number}: {_ERROR_MESSAGES[error_code]}")
    lines = content.decode().split("\n")[:-1]
    if is_indented:
        trees = trees[np.append(True, np.diff(trees[:, :2], axis=0).any(axis=1))]  # drop the blank lines
        line_ranges = pairwise([*(trees[1:, 2] - 1).tolist(), len(lines)])
        lines = [" ".join(line.strip(" \t") for line in lines[start:end]).strip(" ") for start, end in line_ranges]
    words, tags, labels = (buffer.tobytes() for buffer in buffers)
    return TreeBatch(words, tags, labels, trees[:, 0].copy(), spans, trees[:, 1].copy(), trees[1:, 2].copy(), lines)


def _is_discbracket(content: bytes) -> bool:
    """Return whether the leaves at the start of `content` are ``INDEX=word``, or indices with the words after a tab."""
    prefix = content[:_FORMAT_PREFIX_BYTES]
    if not prefix.lstrip().startswith(b"("):
        return False
    trees = _TEXT_AFTER_TREE.sub(b")", prefix)
    pattern = _INDEXED_WORD if trees == prefix else _INDEX
    matches = [pattern.fullmatch(leaf) for leaf in _LEAF.findall(trees)]
    indices = {match[1] for match in matches if match}
    return all(matches) and (b"0" in indices or {b"1", b"2"} <= indices)


@_inline_kernel
def _get_byte(text: np.ndarray, i: int) -> int:
    return text[np.uint64(i)]  # an unsigned index avoids numba's check for negative indices


@_inline_kernel
def _skip_blanks(text: np.ndarray, i: int) -> int:
    while _BYTE_CLASSES[_get_byte(text, i)] == _BLANK:
        i += 1
    return i


@_inline_kernel
def _skip_symbol(text: np.ndarray, i: int) -> int:
    while _BYTE_CLASSES[_get_byte(text, i)] == _SYMBOL:
        i += 1
    return i


@_inline_kernel
def _append_symbol(buffer: np.ndarray, size: int, text: np.ndarray, start: int, end: int) -> int:
    """Copy ``text[start:end]`` and a space to ``buffer[size:]``, and return the new size."""
    for i in range(start, end):
        buffer[np.uint64(size + i - start)] = _get_byte(text, i)
    buffer[size + end - start] = _SPACE
    return size + end - start + 1


@kernel
def _scan_trees(text: np.ndarray, n_brackets: int, n_lines: int) -> tuple:
    """Scan bracketed trees in one pass.

    Args:
        text: The bytes, which end in a newline.
        n_brackets: The number of opening brackets in `text`.
        n_lines: The number of lines in `text`.

    Returns:
        The error code or 0; the error's line number; the buffers of words, tags and labels; the spans; an array whose
        row k + 1 has the word count and span count up to the end of tree k, and its first line number; and whether any
        tree has several lines.
    """
    words = np.empty_like(text)
    tags = np.empty_like(text)
    labels = np.empty_like(text)
    spans = np.empty((n_brackets, 2), np.int32)
    stack = np.empty(n_brackets, np.int64)
    trees = np.zeros((n_lines + 1, 3), np.int64)
    word_bytes = tag_bytes = label_bytes = n_words = n_spans = n_trees = depth = error_code = i = 0
    line_number = first_line_number = 1
    is_indented = False
    has_bare_brackets = False  # as in "(LS (a))" or "(-LRB- () (NN b) (-RRB- ))"; a failed parse has them too
    while i < len(text) and not error_code:
        i = _skip_blanks(text, i)
        if text[i] == _OPEN:
            label_start = _skip_blanks(text, i + 1)
            label_end = _skip_symbol(text, label_start)
            word_start = _skip_blanks(text, label_end)
            i = _skip_symbol(text, word_start)
            if i > word_start:
                word_bytes = _append_symbol(words, word_bytes, text, word_start, i)
                tag_bytes = _append_symbol(tags, tag_bytes, text, label_start, label_end)
                n_words += 1
                i = _skip_blanks(text, i)
                if text[i] != _CLOSE:
                    error_code = _UNCLOSED if text[i] == _NEWLINE else _BARE_WORD
                i += 1
            else:
                label_bytes = _append_symbol(labels, label_bytes, text, label_start, label_end)
                spans[n_spans, 0] = n_words - trees[n_trees, 0]
                stack[depth] = n_spans
                depth += 1
                n_spans += 1
                has_bare_brackets |= depth > 1 and text[label_end] == _CLOSE
                error_code = _TOO_DEEP if depth > MAX_DEPTH else 0
        elif text[i] == _CLOSE:
            if depth == 0:
                error_code = _UNOPENED
            else:
                depth -= 1
                spans[stack[depth], 1] = n_words - trees[n_trees, 0]
            i += 1
        elif text[i] == _NEWLINE:
            i += 1
            line_number += 1
            if depth == 0 and has_bare_brackets and n_words > trees[n_trees, 0]:
                error_code = _BRACKET_IN_WORD
            elif depth == 0:
                has_bare_brackets = False
                n_trees += 1
                trees[n_trees, 0] = n_words
                trees[n_trees, 1] = n_spans
                trees[n_trees, 2] = first_line_number
                first_line_number = line_number
            elif i == len(text) or text[i] == _OPEN:  # only a tree's first line is not indented
                error_code = _UNCLOSED
            else:
                is_indented = True
        else:
            error_code = _BARE_WORD
    buffers = words[:word_bytes], tags[:tag_bytes], labels[:label_bytes]
    line_number = first_line_number if error_code in (_UNCLOSED, _BRACKET_IN_WORD) else line_number
    return error_code, line_number, buffers, spans[:n_spans], trees[: n_trees + 1], is_indented
