"""Reading monolingual treebanks as they are distributed: bracketed, or in CoNLL-U or CoNLL-X."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from moses_integration.runtime.io import StrPath, read_bytes
from parser.config import MAX_PARSE_TOKENS, MULTILINGUAL
from parser.trees.bracket_reader import read_tree_batch
from parser.trees.conll import ConllSentence, is_conll, read_conll
from parser.trees.dependencies import DependencyTree, to_constituency_tree, to_dependency_tree
from parser.trees.tree import TokenizeFunction, Tree, clean_tree, retokenize_tree
from treephrase.errors import ValidationError
lazy from moses_integration.text.tokenizer import Tokenizer

_TREEBANK_SUFFIXES = frozenset({".mrg", ".conllu", ".conll", ".conllx"})


class TreebankReader:
    """The content of treebank files, each of which is read once. The methods raise ValueError for a malformed tree.

    Args:
        paths: Files, or directories to search with `find_treebank_files`.

    Attributes:
        has_dependencies: Whether the files are in CoNLL-U or CoNLL-X.

    Raises:
        ValidationError: Bracketed and CoNLL files are mixed, or a directory has no treebank file.
    """

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._path_names = ", ".join(map(str, paths))
        self._files = [(str(file), read_bytes(file)) for file in find_treebank_files(paths)]
        names_by_format = {is_conll(content): file_name for file_name, content in self._files if content.strip()}
        if len(names_by_format) > 1:
            raise ValidationError(
                f"{names_by_format[True]} has dependency trees and {names_by_format[False]} has bracketed trees; "
                "all files must have the same format"
            )
        self.has_dependencies = True in names_by_format

    def read_trees(self) -> list[Tree]:
        """Return the trees without cleaning them. Dependency trees are encoded by `to_constituency_tree`.

        Raises:
            ValidationError: A tree has more than `MAX_PARSE_TOKENS` words.
        """
        if self.has_dependencies:
            return list(map(to_constituency_tree, self.read_dependency_trees()))
        trees: list[Tree] = []
        for file_name, content in self._files:
            batch = read_tree_batch(content, file_name)
            for line_number in batch.line_numbers[batch.lengths > MAX_PARSE_TOKENS][:1]:
                raise ValidationError(
                    f"{file_name}, line {line_number}: this tree has more than {MAX_PARSE_TOKENS:,} words"
                )
            trees += batch
        return trees

    def read_sentences(self) -> list[ConllSentence]:
        """Return the dependency trees with their text and crossing arcs. Bracketed trees are decoded as such trees."""
        if not self.has_dependencies:
            return [ConllSentence.from_analysis(to_dependency_tree(clean_tree(tree))) for tree in self.read_trees()]
        return [sentence for file_name, content in self._files for sentence in read_conll(content, file_name)]

    def read_dependency_trees(self) -> list[DependencyTree]:
        """Return the analysis of each result of `read_sentences`."""
        return [sentence.analysis for sentence in self.read_sentences()]

    def read_examples(self, language: str | None) -> list[Tree]:
        """Read the trees for training or scoring a parser.

        Args:
            language: The language whose tokeniser retokenises the trees. None and `MULTILINGUAL` keep their words.

        Returns:
            The cleaned, non-empty trees. A dependency tree that retokenisation changes is returned in both forms.

        Raises:
            ValidationError: There is no non-empty tree.
        """
        tokenize = _get_tokenize_function(language)
        if self.has_dependencies:
            analyses = self._iter_both_tokenizations(tokenize) if tokenize else self.read_dependency_trees()
            trees = list(map(to_constituency_tree, analyses))
        else:
            trees = [
                retokenize_tree(clean_tree(tree), tokenize) if tokenize else clean_tree(tree)
                for tree in self.read_trees()
            ]
        if not (examples := [tree for tree in trees if tree.words]):
            raise ValidationError(f"no trees in {self._path_names}")
        return examples

    def _iter_both_tokenizations(self, tokenize: TokenizeFunction) -> Iterator[DependencyTree]:
        """Yield each dependency tree, and its projection onto the tokens of `tokenize` if those differ."""
        for file_name, content in self._files:
            for sentence in read_conll(content, file_name):
                yield sentence.analysis
                tokens = tokenize(sentence.text)
                if tokens and tokens != sentence.analysis.words:
                    yield sentence.project_onto(tokens)


def find_treebank_files(paths: Sequence[StrPath]) -> list[StrPath]:
    """Return `paths` with each directory replaced by the files at any depth in it that have a treebank suffix.

    Raises:
        ValidationError: A directory has no such file.
    """
    files: list[StrPath] = []
    for path in paths:
        if not Path(path).is_dir():
            files.append(path)
            continue
        candidates = (
            file for file in sorted(Path(path).rglob("[!.]*")) if _TREEBANK_SUFFIXES & {*map(str.lower, file.suffixes)}
        )
        if not (matches := [file for file in candidates if file.is_file()]):
            suffixes = ", ".join(sorted(_TREEBANK_SUFFIXES))
            raise ValidationError(
                f"no trees in {path}: it has no file with one of the suffixes {suffixes}. "
                "Discbracket, NEGRA export and TIGER XML are not supported"
            )
        files += matches
    return files


def _get_tokenize_function(language: str | None) -> TokenizeFunction | None:
    if language in (None, MULTILINGUAL):
        return None
    return Tokenizer(str(language)).tokenize
