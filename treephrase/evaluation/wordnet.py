"""English synonyms from WordNet (Miller 1995), as Princeton, nltk and Debian's wordnet-base distribute it."""

import io
import warnings
from pathlib import Path
from typing import IO

lazy import nltk  # type: ignore[import-untyped]
lazy from nltk.corpus.reader.wordnet import WordNetCorpusReader, WordNetError  # type: ignore[import-untyped]

from moses_integration.runtime.io import StrPath, read_bytes
from treephrase.errors import ValidationError

_PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
_LEXICOGRAPHER_FILE_COUNT = 45


def list_wordnet_files(directory: StrPath | None) -> list[Path]:
    """Return the files that are read. The last one has WordNet's version.

    Args:
        directory: The WordNet directory, or None for no files.
    """
    names = [name for pos in _PARTS_OF_SPEECH for name in (f"index.{pos}", f"{pos}.exc")]
    return [Path(directory, name) for name in (*names, "data.adj")] if directory else []


def validate_wordnet_language(language: str) -> None:
    """Reject a language other than English.

    Args:
        language: The language of the translations.

    Raises:
        ValidationError: If it is not ``en``.
    """
    if language != "en":
        raise ValidationError(f"`wordnet` has English synonyms only, but the translations are in {language!r}")


def _open_reader(root: str) -> WordNetCorpusReader:
    """Return a reader that needs only `wordnet_files`. The subclass is local, since defining it imports nltk."""

    class EnglishReader(WordNetCorpusReader):
        def open(self, file: str) -> IO[str]:
            if file == "lexnames":  # Debian omits these topic names, on which no synonym depends
                return io.StringIO("".join(f"{index} topic 0\n" for index in range(_LEXICOGRAPHER_FILE_COUNT)))
            return io.StringIO(read_bytes(Path(self.root.path, file)).decode())  # much faster than nltk's own stream

        def synset_from_pos_and_offset(self, pos: str, offset: int) -> str:
            """Return the synset's id, which suffices for comparison, without reading its entry."""
            return f"{pos}{offset}"

        def map_wn(self, version: str = "wordnet") -> None:
            """Skip the mapping to nltk's copy, which only other languages' wordnets need."""

    if root not in nltk.data.path:
        nltk.data.path.append(root)  # nltk reads only from the directories listed there
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # nltk warns that `omw_reader` is None
        return EnglishReader(root, omw_reader=None)


class WordNetSynonyms:
    """WordNet's synsets, through nltk's reader.

    Args:
        directory: The WordNet directory.

    Raises:
        ValidationError: If a file is corrupt.
    """

    def __init__(self, directory: StrPath) -> None:
        for file in list_wordnet_files(directory):
            file.stat()  # raises an error that names a missing file
        try:
            self._reader = _open_reader(str(Path(directory).resolve()))
        except (WordNetError, StopIteration, ValueError, IndexError) as error:
            raise ValidationError(
                f"{directory} contains a corrupt WordNet file: {str(error) or 'a line is truncated'}"
            ) from None
        self.version = self._reader.get_version() or "unknown"

    def get_synsets(self, word: str) -> frozenset[str]:
        """Return the synset ids of a word and of its possible lemmas.

        Args:
            word: A lower-case word.
        """
        return frozenset(self._reader.synsets(word))
