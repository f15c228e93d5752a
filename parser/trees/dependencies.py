"""Dependency trees, and their encoding as constituency trees.

Each word heads one constituent, which is labelled with the word's relation and spans its subtree. The head is that
constituent's only bare child, that is, the only one without a bracket above its tag:

>>> sentence = DependencyTree(["the", "vote", "ends"], ["DET", "NOUN", "VERB"], [1, 2, -1], ["det", "nsubj", "root"])
>>> print(to_constituency_tree(sentence))
(ROOT (root (nsubj (det (DET the)) (NOUN vote)) (VERB ends)))
>>> to_dependency_tree(to_constituency_tree(sentence)) == sentence
True
"""

from collections.abc import Sequence
from dataclasses import dataclass

from parser.trees.tree import ROOT, Tree

NO_HEAD = -1
ROOT_RELATION = "root"
UNSPECIFIED_RELATION = "dep"


@dataclass(frozen=True, slots=True)
class DependencyTree:
    """The dependency analysis of one sentence. It has exactly one root and no cycle.

    Attributes:
        words: The words.
        tags: The POS tag of each word.
        heads: The position of each word's head, from 0, or `NO_HEAD` for the root.
        relations: The relation of each word to its head.
    """

    words: Sequence[str]
    tags: Sequence[str]
    heads: Sequence[int]
    relations: Sequence[str]


def get_ancestors(heads: Sequence[int], word: int) -> list[int]:
    """Return the positions on the path from the head of the position `word` to the root, following `heads`."""
    ancestors = []
    while (word := heads[word]) != NO_HEAD:
        ancestors.append(word)
    return ancestors


def lift_crossing_arcs(heads: Sequence[int]) -> list[int]:
    """Make a tree projective by lifting (Nivre and Nilsson 2005).

    The shortest non-projective arc is reattached to its head's head, until none is left.

    Args:
        heads: The head of each word.

    Returns:
        The heads of the projective tree.
    """
    lifted = list(heads)
    while crossing := _find_crossing_arcs(lifted):
        word = min(crossing, key=lambda word: abs(lifted[word] - word))
        lifted[word] = lifted[lifted[word]]
    return lifted


def _find_crossing_arcs(heads: Sequence[int]) -> list[int]:
    """Return the dependents whose arc spans a word that their head does not dominate."""
    subtree_masks = [1 << word for word in range(len(heads))]  # one bit for each word of the subtree
    for word in range(len(heads)):
        for ancestor in get_ancestors(heads, word):
            subtree_masks[ancestor] |= 1 << word
    crossing = []
    for word, head in enumerate(heads):
        if head != NO_HEAD:
            arc_mask = (1 << max(word, head)) - (1 << min(word, head))
            if arc_mask & ~subtree_masks[head]:
                crossing.append(word)
    return crossing


def to_constituency_tree(sentence: DependencyTree) -> Tree:
    """Return the constituency tree that encodes `sentence`, after lifting its crossing arcs."""
    length = len(sentence.words)
    if not length:
        return Tree([], [], [])
    heads = lift_crossing_arcs(sentence.heads)
    starts = list(range(length))
    ends = list(range(1, length + 1))
    for word in range(length):
        for ancestor in get_ancestors(heads, word):
            starts[ancestor] = min(starts[ancestor], word)
            ends[ancestor] = max(ends[ancestor], word + 1)
    spans = sorted(zip(sentence.relations, starts, ends, strict=True), key=lambda span: (span[1], -span[2]))
    return Tree(sentence.words, sentence.tags, [(ROOT, 0, length), *spans])


def to_dependency_tree(tree: Tree) -> DependencyTree:
    """Invert `to_constituency_tree`.

    Args:
        tree: A cleaned tree. A constituency parser may give a constituent several bare words or none. Its head is then
            the first bare word, or else the head of its first child.

    Returns:
        The dependency tree, which is projective.
    """
    length = len(tree.words)
    heads = [NO_HEAD] * length
    relations = [UNSPECIFIED_RELATION] * length
    # By start position: the head and the end of the largest constituent seen so far, or of the bare word.
    subtree_heads = list(range(length))
    subtree_ends = list(range(1, length + 1))
    is_bare = [True] * length
    for label, start, end in reversed(tree.spans):
        children = [start]
        while subtree_ends[children[-1]] < end:
            children.append(subtree_ends[children[-1]])
        head = subtree_heads[next((child for child in children if is_bare[child]), start)]
        for child in children:
            if subtree_heads[child] != head:
                heads[subtree_heads[child]] = head
        relations[head] = ROOT_RELATION if label == ROOT else label
        subtree_heads[start] = head
        subtree_ends[start] = end
        is_bare[start] = False
    return DependencyTree(tree.words, tree.tags, heads, relations)


def project_dependencies(
    sentence: DependencyTree, tokens: Sequence[str], word_to_token: Sequence[int]
) -> DependencyTree:
    """Project a dependency tree onto another tokenisation of its text.

    A token that contains several words inherits the arc of the one nearest the root. A token in which no word starts
    depends on the last token in which one does.

    Args:
        sentence: The dependency tree.
        tokens: The other tokenisation.
        word_to_token: For each word of `sentence`, the position of the token in which it starts.

    Returns:
        The dependency tree over `tokens`.
    """
    depths = [len(get_ancestors(sentence.heads, word)) for word in range(len(sentence.words))]
    highest_words: dict[int, int] = {}  # by token
    for word in sorted(range(len(word_to_token)), key=depths.__getitem__):
        highest_words.setdefault(word_to_token[word], word)

    tags: list[str] = []
    heads: list[int] = []
    relations: list[str] = []
    word_start = word_to_token[0]  # the last token in which a word starts
    for position, token in enumerate(tokens):
        if position in highest_words:
            word_start = position
            word = highest_words[position]
            head = sentence.heads[word]
            tags.append(sentence.tags[word])
            heads.append(NO_HEAD if head == NO_HEAD else word_to_token[head])
            relations.append(sentence.relations[word])
        else:
            is_word = any(map(str.isalnum, token))
            tags.append(sentence.tags[highest_words[word_start]] if is_word else "PUNCT")
            heads.append(word_start)
            relations.append("flat" if is_word else "punct")
    return DependencyTree(tokens, tags, heads, relations)
