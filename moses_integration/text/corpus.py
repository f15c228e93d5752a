"""One side of a tokenised corpus, as a vocabulary and a ragged array of word ids."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise

import numpy as np
lazy import regex

from moses_integration.runtime.hashing import index_spans
from moses_integration.runtime.io import StrPath, read_blocks, validate_length
from moses_integration.runtime.jit import kernel
from moses_integration.runtime.ragged import compute_offsets, slice_rows, take_rows
from moses_integration.runtime.string_array import StringArray, format_phrases, join_lines
from moses_integration.text.escapes import escape, escape_minimally, unescape

EMPTY_TEXT_HASH = np.uint64(0xCBF29CE484222325)
"""The result of `Corpus.hash_normalized` for an empty sentence: the offset basis of FNV-1a."""
_FNV_PRIME = np.uint64(0x100000001B3)
_IGNORED_CHARACTERS = r"[[^\p{L}\p{M}\p{N}\n]\p{Default_Ignorable_Code_Point}ʼ]+"


class WordIds(defaultdict[str, int]):
    """A growing vocabulary: looking up a new word assigns it the next id."""

    def __init__(self) -> None:
        """Create an empty vocabulary."""
        super().__init__(count().__next__)  # `self.__len__` would create a reference cycle, which is freed late

    def encode(self, words: Iterable[str]) -> np.ndarray:
        """Return the ids of `words`, as int32."""
        return np.fromiter(map(self.__getitem__, words), np.int32)

    def encode_tokens(self, tokens: StringArray, parse_token: Callable[[str], str] = unescape) -> np.ndarray:
        """Return the ids of a file's `tokens`, as int32. `parse_token` converts each distinct token to its word."""
        local_ids, distinct_tokens = tokens.factorize()
        return self.encode(map(parse_token, distinct_tokens))[local_ids]


@dataclass(frozen=True)
class Corpus:
    """Tokenised sentences, where sentence k is ``ids[offsets[k]:offsets[k + 1]]``.

    Attributes:
        words: The vocabulary: distinct, unescaped words. It may include words that do not occur.
        ids: int32 [tokens], indexes into `words`.
        offsets: int64 [sentences + 1].
    """

    words: Sequence[str]
    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_sentences(cls, sentences: Iterable[Sequence[str]]) -> Corpus:
        """Encode `sentences`, each a sequence of unescaped words."""
        lengths: list[int] = []

        def iter_and_record_lengths() -> Iterator[Sequence[str]]:
            for sentence in sentences:
                lengths.append(len(sentence))
                yield sentence

        vocabulary = WordIds()
        ids = vocabulary.encode(chain.from_iterable(iter_and_record_lengths()))
        return cls(list(vocabulary), ids, compute_offsets(lengths))

    @classmethod
    def from_columns(cls, blocks: Iterable[StringArray], parse_token: Callable[[str], str] = unescape) -> Corpus:
        """Encode `blocks` of tokenised lines. `parse_token` converts each distinct token to its word."""
        vocabulary = WordIds()
        ids = [np.empty(0, np.int32)]
        lengths = [np.empty(0, np.int64)]
        for lines in blocks:
            tokens, offsets = lines.split_tokens()
            ids.append(vocabulary.encode_tokens(tokens, parse_token))
            lengths.append(np.diff(offsets))
        return cls(list(vocabulary), np.concatenate(ids), compute_offsets(np.concatenate(lengths)))

    @classmethod
    def read(cls, *paths: StrPath) -> Corpus:
        """Read, unescape and concatenate the tokenised text files `paths`, which `read_blocks` validates."""
        return cls.from_columns(StringArray.from_lines(block) for path in paths for _, block in read_blocks(path))

    def __len__(self) -> int:
        """Return the number of sentences."""
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[list[str]]:
        """Yield the words of each sentence."""
        for start, end in pairwise(self.offsets.tolist()):
            yield [self.words[word_id] for word_id in self.ids[start:end].tolist()]

    def __getitem__(self, rows: slice) -> Corpus:
        """Return the consecutive sentences `rows`, with the same vocabulary."""
        return Corpus(self.words, *slice_rows(self.ids, self.offsets, rows))

    def get_sentence(self, index: int) -> list[str]:
        """Return the words of the sentence at `index`."""
        return [self.words[word_id] for word_id in self.ids[self.offsets[index] : self.offsets[index + 1]]]

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each sentence."""
        return np.diff(self.offsets)

    def select(self, rows: np.ndarray) -> Corpus:
        """Return the sentences with the indexes `rows`, in that order and with the same vocabulary."""
        return Corpus(self.words, *take_rows(self.ids, self.offsets, rows))

    def __add__(self, other: Corpus) -> Corpus:
        """Return these sentences followed by those of `other`."""
        return Corpus.concatenate([self, other])

    @classmethod
    def concatenate(cls, corpora: Sequence[Corpus]) -> Corpus:
        """Concatenate one or more `corpora`, and merge their vocabularies."""
        vocabulary = WordIds()
        ids = np.concatenate([vocabulary.encode(corpus.words)[corpus.ids] for corpus in corpora])
        return cls(list(vocabulary), ids, compute_offsets(np.concatenate([corpus.lengths for corpus in corpora])))

    def map_words(self, function: Callable[[str], str], positions: np.ndarray | None = None) -> Corpus:
        """Replace words.

        Args:
            function: Returns the replacement of a word. It is called once for each word of the vocabulary.
            positions: The indexes in `ids` of the tokens to replace, or None for all tokens.

        Returns:
            A new corpus with the same sentence lengths.
        """
        vocabulary = WordIds()
        ids = vocabulary.encode(map(function, self.words))[self.ids]
        if positions is not None:
            replacement_ids = ids[positions]
            ids = vocabulary.encode(self.words)[self.ids]
            ids[positions] = replacement_ids
        return Corpus(list(vocabulary), ids, self.offsets)

    def prune_vocabulary(self) -> Corpus:
        """Return the same sentences with a vocabulary of only the words that occur."""
        used_ids, ids = np.unique(self.ids, return_inverse=True)
        return Corpus([self.words[word_id] for word_id in used_ids.tolist()], ids.astype(np.int32), self.offsets)

    def map_vocabulary(self, vocabulary: Sequence[str], missing_id: int = -1) -> np.ndarray:
        """Return the index in `vocabulary` of each of this corpus' `words`, or `missing_id`, as int32."""
        ids_by_word = {word: word_id for word_id, word in enumerate(vocabulary)}
        return np.array([ids_by_word.get(word, missing_id) for word in self.words], np.int32)

    def format_vocabulary(self, escaped: bool = True) -> StringArray:
        """Return `words` as Moses reads them: fully escaped if `escaped`, and otherwise by `escape_minimally`."""
        if escaped:
            return StringArray.from_lines(escape("\n".join([*self.words, ""])).encode())
        return StringArray.from_strings(map(escape_minimally, self.words))

    def format_lines(self, escaped: bool = True) -> StringArray:
        """Return each sentence as space-separated tokens. See `format_vocabulary` for `escaped`."""
        return format_phrases(self.format_vocabulary(escaped), self.ids, self.offsets[:-1], self.offsets[1:])

    def hash_tokens(self) -> np.ndarray:
        """Return the word hash of each token, uint64 [tokens]."""
        return self.format_vocabulary().compute_hashes()[self.ids]

    def hash_normalized(self) -> np.ndarray:
        """Hash the normalised text of each sentence, to find near duplicates.

        The normalised text is the sentence's letters, combining marks and digits, case-folded and in NFKC. It does not
        depend on punctuation, spacing or tokenisation. A sentence without such characters is hashed by its
        concatenated, unnormalised words, so only an empty sentence has `EMPTY_TEXT_HASH`.

        >>> first, second = Corpus.from_sentences([["-", "Don", "'t", "go", "."], ["don’t", "go"]]).hash_normalized()
        >>> bool(first == second)
        True

        Returns:
            uint64 [sentences].
        """
        vocabulary = unicodedata.normalize("NFKC", "\n".join([*self.words, ""])).casefold()
        vocabulary = vocabulary.replace("i\u0307", "i").replace("ı", "i")  # Turkish has a dotted and a dotless i
        vocabulary = regex.sub(_IGNORED_CHARACTERS, "", unicodedata.normalize("NFC", vocabulary), flags=regex.V1)
        words = StringArray.from_lines(vocabulary.encode())
        hashes = _hash_concatenations(words.data, words.starts, words.ends, self.ids, self.offsets)
        symbol_only_rows = np.flatnonzero((hashes == EMPTY_TEXT_HASH) & (self.lengths > 0))
        if len(symbol_only_rows):
            words = StringArray.from_strings(self.words)
            ids, offsets = take_rows(self.ids, self.offsets, symbol_only_rows)
            hashes[symbol_only_rows] = _hash_concatenations(words.data, words.starts, words.ends, ids, offsets)
        return hashes

    def build_phrase_index(self, max_length: int) -> np.ndarray:
        """Return a hash index of the phrases of up to `max_length` tokens that occur here, for filtering a model."""
        return index_spans(self.hash_tokens(), self.offsets, max_length)

    def to_bytes(self, escaped: bool = True) -> bytes:
        """Return the content of a corpus file for Moses. See `format_vocabulary` for `escaped`."""
        return join_lines(self.format_lines(escaped))

    def count_words(self) -> dict[str, int]:
        """Return the frequency of each word that occurs."""
        counts = np.bincount(self.ids, minlength=len(self.words)).tolist()
        return {word: frequency for word, frequency in zip(self.words, counts, strict=True) if frequency}

    def validate_max_tokens(self, max_tokens: int, name: StrPath) -> None:
        """Check the length of every sentence.

        Args:
            max_tokens: The maximum sentence length.
            name: The file's name, for the error message.

        Raises:
            ValidationError: A sentence has more than `max_tokens` tokens.
        """
        for index in np.flatnonzero(self.lengths > max_tokens)[:1].tolist():
            validate_length(self.lengths[index], max_tokens, name, index + 1)


def find_near_duplicates(hashes: np.ndarray, other_hashes: np.ndarray) -> np.ndarray:
    """Find the sentences that have a near duplicate in another corpus.

    Args:
        hashes: `Corpus.hash_normalized` of the sentences to look up.
        other_hashes: `Corpus.hash_normalized` of the other corpus.

    Returns:
        bool [sentences], which is false for an empty sentence.
    """
    return np.isin(hashes, other_hashes) & (hashes != EMPTY_TEXT_HASH)


@kernel
def _hash_concatenations(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, ids: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Compute FNV-1a over the bytes of each sentence's words, without separators."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = EMPTY_TEXT_HASH
        for word_id in ids[offsets[row] : offsets[row + 1]]:
            for offset in range(starts[word_id], ends[word_id]):
                state = (state ^ np.uint64(data[offset])) * _FNV_PRIME
        hashes[row] = state
    return hashes
