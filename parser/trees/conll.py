"""Reading CoNLL-U and CoNLL-X, and writing CoNLL-U."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, groupby
from typing import Any

from conllu import TokenList, parse_token_and_metadata
from conllu.exceptions import ParseException

from parser.trees.dependencies import NO_HEAD, ROOT_RELATION, UNSPECIFIED_RELATION, DependencyTree, project_dependencies

MAX_CONLL_WORDS = 1_000

_FILE_PREFIX = re.compile(rb"\s*(#|[0-9][0-9.-]*\t)")
_COLUMN_COUNT = 10
_TEXT_COMMENT = "# text ="
_RAW_FIELD_PARSERS = dict.fromkeys(("feats", "deps", "misc"), lambda columns, k: columns[k])  # these stay strings
_WHITESPACE = re.compile(r"\s")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


@dataclass(frozen=True)
class ConllSentence:
    """A sentence of a dependency treebank, with its surface text.

    Attributes:
        analysis: The dependency tree over the treebank's words.
        text: The surface text.
        starts: The character offset of each word in `text` without its whitespace. The words of a multiword token, such
            as *zu* and *dem* of *zum*, all have the token's offset.
        line_number: The sentence's first line in its file, from 1.
    """

    analysis: DependencyTree
    text: str
    starts: Sequence[int]
    line_number: int

    @classmethod
    def from_analysis(cls, analysis: DependencyTree) -> ConllSentence:
        """Return the sentence in which each word of `analysis` is a token."""
        starts = [0, *accumulate(map(_count_non_whitespace, analysis.words))][:-1]
        return cls(analysis, " ".join(analysis.words), starts, 1)

    def project_onto(self, tokens: Sequence[str]) -> DependencyTree:
        """Return the analysis over `tokens`, another tokenisation of the text. A few characters may differ."""
        aligned_offsets = _align_characters("".join(self.text.split()), "".join("".join(tokens).split()))
        ends = list(accumulate(map(_count_non_whitespace, tokens)))
        word_to_token = [min(bisect_right(ends, aligned_offsets[start]), len(tokens) - 1) for start in self.starts]
        return project_dependencies(self.analysis, tokens, word_to_token)

    def __add__(self, other: ConllSentence) -> ConllSentence:
        """Concatenate two sentences. The root of `other` is attached to this sentence's root as ``parataxis``."""
        first = self.analysis
        second = other.analysis
        root = first.heads.index(NO_HEAD)
        analysis = DependencyTree(
            words=[*first.words, *second.words],
            tags=[*first.tags, *second.tags],
            heads=[*first.heads, *(root if head == NO_HEAD else head + len(first.words) for head in second.heads)],
            relations=[
                *first.relations,
                *("parataxis" if relation == ROOT_RELATION else relation for relation in second.relations),
            ],
        )
        offset = _count_non_whitespace(self.text)
        starts = [*self.starts, *(start + offset for start in other.starts)]
        return ConllSentence(analysis, f"{self.text} {other.text}", starts, self.line_number)


def is_conll(content: bytes) -> bool:
    """Return whether `content` starts like a CoNLL file, with a comment or a word ID."""
    return bool(_FILE_PREFIX.match(content))


def read_conll(content: bytes, file_name: str = "trees") -> Iterator[ConllSentence]:
    """Read CoNLL-U or CoNLL-X.

    Args:
        content: The UTF-8 content of the file.
        file_name: The file's name, for error messages.

    Yields:
        Each sentence, without empty nodes and relation subtypes. Additional roots are attached to the first.

    Raises:
        ValueError: A sentence is malformed, or has more than `MAX_CONLL_WORDS` words.
    """
    numbered_lines = enumerate(content.decode().split("\n"), 1)
    for is_nonblank, block in groupby(numbered_lines, key=lambda entry: bool(entry[1].strip())):
        lines = list(block) if is_nonblank else []
        if rows := [(line_number, line) for line_number, line in lines if not line.startswith("#")]:
            yield _parse_sentence(rows, file_name)
        elif lines and lines[-1][1].rstrip() == _TEXT_COMMENT:  # the empty sentence of `format_conllu`
            yield ConllSentence(DependencyTree([], [], [], []), "", [], lines[0][0])


def format_conllu(sentence: DependencyTree) -> str:
    """Return `sentence` in CoNLL-U, with its final blank line. The empty sentence has only the text comment."""
    rows = zip(sentence.words, sentence.tags, sentence.heads, sentence.relations, strict=True)
    lines = [
        f"{word_id}\t{word}\t_\t{tag}\t_\t_\t{head + 1}\t{relation}\t_\t_\n"
        for word_id, (word, tag, head, relation) in enumerate(rows, 1)
    ]
    return f"{_TEXT_COMMENT} {' '.join(sentence.words)}\n{''.join(lines)}\n"


def sanitize_label(label: str) -> str:
    """Return `label` without the characters that bracketed notation reserves: the German ``$(`` becomes ``$[``."""
    return label.replace("(", "[").replace(")", "]").replace(" ", "_")


def _count_non_whitespace(text: str) -> int:
    return sum(map(len, text.split()))


def _align_characters(text: str, other: str) -> Sequence[int]:
    """Return, for each character of `text`, the offset in `other` of the same character or of its replacement."""
    if text == other:
        return range(len(text))
    return [
        min(other_start + k, max(other_start, other_end - 1))
        for _, start, end, other_start, other_end in SequenceMatcher(None, text, other, autojunk=False).get_opcodes()
        for k in range(end - start)
    ]


def _parse_sentence(rows: Sequence[tuple[int, str]], file_name: str) -> ConllSentence:
    """Parse the (line number, line) `rows` of one sentence, which include no comments."""
    first_line_number = rows[0][0]
    words: list[Any] = []
    starts: list[int] = []
    text = ""
    start = end = 0  # the character offsets of the current token
    token_last_word_id = 0
    for (line_number, _), token in zip(rows, _parse_tokens(rows, file_name), strict=True):
        is_word = isinstance(token["id"], int)
        if not is_word and token["id"][1] == ".":  # an empty node
            continue
        if not is_word or token["id"] > token_last_word_id:
            token_last_word_id = token["id"] if is_word else token["id"][2]
            start = end
            end = end + _count_non_whitespace(token["form"])
            text += token["form"] if "SpaceAfter=No" in token["misc"].strip().split("|") else f"{token['form']} "
        if is_word:
            if token["id"] != len(words) + 1:
                raise ValueError(
                    f"{file_name}, line {line_number}: expected word ID {len(words) + 1} or a blank line, "
                    f"got ID {token['id']}"
                )
            words.append(token)
            starts.append(start)

    heads = _convert_head_ids([word["head"] for word in words], f"{file_name}, line {first_line_number}")
    relations = [
        ROOT_RELATION if head == NO_HEAD else word["deprel"].partition(":")[0] if word["head"] else UNSPECIFIED_RELATION
        for word, head in zip(words, heads, strict=True)
    ]
    forms = [_WHITESPACE.sub(_NO_BREAK_SPACE, word["form"]) for word in words]
    tags = [word["xpos"] or "_" if word["upos"] == "_" else word["upos"] for word in words]
    analysis = DependencyTree(forms, list(map(sanitize_label, tags)), heads, list(map(sanitize_label, relations)))
    return ConllSentence(analysis, text.rstrip(" "), starts, first_line_number)


def _parse_tokens(rows: Sequence[tuple[int, str]], file_name: str) -> TokenList:
    """Validate the columns of one sentence's `rows`, and parse them with the conllu library."""
    if len(rows) > MAX_CONLL_WORDS:
        raise ValueError(f"{file_name}, line {rows[0][0]}: this sentence has more than {MAX_CONLL_WORDS:,} words")
    for line_number, line in rows:
        columns = line.strip().split("\t")
        if len(columns) != _COLUMN_COUNT or not all(map(str.strip, columns)) or columns[0] == "_":
            raise ValueError(
                f"{file_name}, line {line_number}: expected {_COLUMN_COUNT} non-empty, tab-separated CoNLL columns"
            )
    try:
        return parse_token_and_metadata("\n".join(line for _, line in rows), field_parsers=_RAW_FIELD_PARSERS)
    except ParseException as error:
        raise ValueError(f"{file_name}, line {rows[0][0]}: in this sentence, {error}") from None


def _convert_head_ids(head_ids: Sequence[int | None], location: str) -> list[int]:
    """Validate CoNLL's HEAD column, in which 0 marks a root, and return 0-based heads with a single root."""
    heads = [head_id - 1 for head_id in head_ids if head_id is not None and 0 <= head_id <= len(head_ids)]
    if not heads or len(heads) < len(head_ids):
        raise ValueError(f"{location}: each HEAD of this sentence must be between 0 and {len(head_ids)}")
    connected = {NO_HEAD}  # the words whose path is known to end in a root
    for word in range(len(heads)):
        path = []
        while word not in connected:
            path.append(word)
            word = heads[word]
            if len(path) > len(heads):
                raise ValueError(f"{location}: the heads of this sentence form a cycle")
        connected.update(path)
    root = heads.index(NO_HEAD)
    return [root if head == NO_HEAD and word != root else head for word, head in enumerate(heads)]
