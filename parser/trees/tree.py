"""Constituency trees as labelled spans over words, and the transforms that normalise a treebank's trees.

`clean_tree` removes traces and function tags. `retokenize_tree` then replaces the treebank's words with the tokens that
the parser receives at translation time. A *cleaned* tree is a result of `clean_tree`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter

ROOT = "ROOT"
ROOT_LABELS = frozenset({"", ROOT, "TOP", "S1", "VROOT"})
"""The root labels of the Penn Treebank, Stanford, Collins, BLLIP and TIGER."""
PUNCTUATION_TAGS = frozenset({",", ":", "``", "''", "."})
"""The Penn Treebank tags that Collins' EVALB parameters exclude from scoring."""
PENN_ESCAPES = {"``": '"', "''": '"', "`": "'", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
"""The surface form of each of the Penn Treebank's quotation marks and escaped brackets, except the round ones."""

_NON_WORD_TAGS = frozenset({"-NONE-", "CODE"})  # traces, and transcription markup
_CLITIC = re.compile(r"n['’]t|['’](s|m|d|re|ve|ll)", re.IGNORECASE)
_MULTIWORD_SEPARATOR = re.compile(r"(?<=[^_])_(?=[^_])")

Span = tuple[str, int, int]
"""A constituent as (label, start, end). Word positions count from 0, and `end` is exclusive."""

UnaryChain = tuple[str, ...]
"""The labels of all constituents over one span, outermost first."""

TokenizeFunction = Callable[[str], list[str]]


@dataclass(frozen=True, slots=True)
class Tree:
    """A constituency tree. `str` formats it in bracketed notation. The empty sentence has no words and no spans.

    Attributes:
        words: The unescaped words: a bracket is ``(``, which only `str` writes as ``-LRB-``.
        tags: The POS tag of each word.
        spans: The constituents above the tags, parents before children and left before right.
    """

    words: Sequence[str]
    tags: Sequence[str]
    spans: Sequence[Span]

    def __str__(self) -> str:
        if not self.words:
            return f"({ROOT})"
        leaves = [f"({tag} {escape_brackets(word)})" for tag, word in zip(self.tags, self.words, strict=True)]
        for label, start, end in reversed(self.spans):
            leaves[start] = f"({label} {leaves[start]}"
            leaves[end - 1] += ")"
        return " ".join(leaves)


def escape_brackets(text: str) -> str:
    """Return `text` with its round brackets replaced by ``-LRB-`` and ``-RRB-``."""
    return text.replace("(", "-LRB-").replace(")", "-RRB-")


def unescape_brackets(text: str) -> str:
    """Return `text` with ``-LRB-`` and ``-RRB-`` replaced by round brackets."""
    return text.replace("-LRB-", "(").replace("-RRB-", ")")


def strip_function_tags(label: str) -> str:
    """Return `label` without function tags and indices: ``NP-SBJ=2`` becomes ``NP``, and ``-NONE-`` is unchanged."""
    return label if label.startswith("-") else label.partition("-")[0].partition("=")[0]


def replace_leaves(tree: Tree, leaves: Sequence[Sequence[str]]) -> Tree:
    """Replace each word of a tree with zero or more words.

    Args:
        tree: The tree.
        leaves: The replacement of each word. The new words inherit its tag.

    Returns:
        The new tree, without the constituents that became empty.
    """
    words: list[str] = []
    tags: list[str] = []
    offsets = [0]
    for tag, new_words in zip(tree.tags, leaves, strict=True):
        words += new_words
        tags += [tag] * len(new_words)
        offsets.append(len(words))
    spans = [(label, offsets[i], offsets[j]) for label, i, j in tree.spans if offsets[i] < offsets[j]]
    return Tree(words, tags, spans)


def slice_tree(tree: Tree, start: int, end: int) -> Tree:
    """Return `tree` restricted to the words from `start` to the exclusive `end`. Longer constituents are clipped."""
    return replace_leaves(tree, [[word] if start <= k < end else [] for k, word in enumerate(tree.words)])


def get_unary_chains(tree: Tree) -> dict[tuple[int, int], UnaryChain]:
    """Return the unary chain of each (start, end) of a cleaned `tree`, parents first, without the label ``ROOT``."""
    chains: dict[tuple[int, int], UnaryChain] = {(0, len(tree.words)): ()}
    for label, start, end in tree.spans[1:]:
        chains[start, end] = (*chains.get((start, end), ()), label)
    return chains


def sort_spans_top_down(postorder_spans: Sequence[Span], word_count: int) -> list[Span]:
    """Convert spans to the order of `Tree.spans`, and add the root.

    Args:
        postorder_spans: The spans in the order of their closing brackets, without ``ROOT``.
        word_count: The length of the sentence.

    Returns:
        ``ROOT`` and the spans, parents before children and left before right.
    """
    spans = [(ROOT, 0, word_count), *reversed(postorder_spans)]
    spans.sort(key=itemgetter(1))  # the sort is stable, so a parent stays before a child with the same start
    return spans


def clean_tree(tree: Tree) -> Tree:
    """Return `tree` without traces, markup and function tags, under exactly one ``ROOT``."""
    leaves = [[] if tag in _NON_WORD_TAGS else [word] for word, tag in zip(tree.words, tree.tags, strict=True)]
    tree = replace_leaves(tree, leaves)
    spans = [(strip_function_tags(label), i, j) for label, i, j in tree.spans if label not in ROOT_LABELS]
    root = [(ROOT, 0, len(tree.words))] if tree.words else []
    return Tree(tree.words, [strip_function_tags(tag) for tag in tree.tags], root + spans)


def retokenize_tree(tree: Tree, tokenize: TokenizeFunction) -> Tree:
    """Detokenise a tree's words, tokenise the text again, and attach each token to the leaf in which it starts.

    ``do n't`` becomes ``don 't``, ``Gobierno_Vasco`` two words, and ``long - term`` one.

    Args:
        tree: A tree over a treebank's words.
        tokenize: The tokeniser.

    Returns:
        The tree over the new tokens.
    """
    leaves = _join_hyphenated_words(tree, [_to_surface_form(word) for word in tree.words])
    text = previous = ""
    for leaf in filter(None, leaves):
        is_elided = len(previous) > 1 and previous.endswith("'") and tokenize(previous + leaf)[0] == previous
        text += leaf if is_elided or _CLITIC.fullmatch(leaf) else f" {leaf}"
        previous = leaf
    character_to_leaf = [k for k, leaf in enumerate(leaves) for char in leaf if not char.isspace()]
    tokens = tokenize(text)
    if sum(map(len, tokens)) != len(character_to_leaf):  # the tokeniser dropped or composed characters
        return replace_leaves(tree, [tokenize(leaf) for leaf in leaves])
    new_leaves: list[list[str]] = [[] for _ in leaves]
    offset = 0
    for token in tokens:
        new_leaves[character_to_leaf[offset]].append(token)
        offset += len(token)
    return replace_leaves(tree, new_leaves)


def _to_surface_form(word: str) -> str:
    """Return a treebank's `word` without Penn escapes, and with spaces for the underscores of a multiword unit."""
    return _MULTIWORD_SEPARATOR.sub(" ", PENN_ESCAPES.get(word, word))


def _join_hyphenated_words(tree: Tree, leaves: list[str]) -> list[str]:
    """Move each hyphenated word of `tree` into the last of its `leaves`, which is usually its head."""
    for k in range(1, len(leaves) - 1):
        if tree.tags[k] == "HYPH" and leaves[k] == "-":
            leaves[k - 1 : k + 2] = ["", "", "".join(leaves[k - 1 : k + 2])]
    return leaves
