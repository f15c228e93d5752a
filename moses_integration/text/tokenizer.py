"""Tokenisation of raw text.

`Tokenizer` implements the rules of Moses' tokenizer.perl as one regular expression, which also gives each token's
offsets. It departs from that script in two ways: typographic variants are normalised, and placeholders, times,
document references and words with an internal apostrophe or underscore remain single tokens.

`TokenizerV1` gives the tokens of version 0.1.0, on which that version's models and parsers were trained.

`tokenize_corpus` tokenises each distinct *chunk*, a string between spaces, only once. Whether a full stop is split off
depends on the next character, so the class of that character is part of the chunk's key. The few lines whose chunks
depend on each other in any other way are tokenised as a whole.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import regex
lazy from sacremoses import MosesTokenizer, NonbreakingPrefixes

from moses_integration.runtime.hashing import factorize_keys
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus
from moses_integration.text.languages import parse_language_code, resolve_language
from moses_integration.text.normalizer import (
    INVISIBLE_CHARACTERS,
    NORMALIZED_FORMS,
    PLACEHOLDER_PATTERN,
    PLACEHOLDER_PREFILTER,
    PLACEHOLDER_SPACE,
    SPACED_PLACEHOLDER_PREFILTER,
    Normalizer,
)

TOKEN_RULES_V1, TOKEN_RULES_V2, CURRENT_TOKEN_RULES_VERSION = range(1, 4)
"""Versions of the token rules. Version 2 differs from 3 only in that it does not resolve a code such as ``fra``."""

_LETTER = r"[\p{Alphabetic}\p{M}]"
_WORD_CHARACTERS = r"[\p{Alphabetic}\p{Nd}\p{M}\u200c\u200d`-]++"
_SYMBOL = r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}])\X|[^\s\x1c-\x1f]\p{M}*"
_SINGLE_DOT = r"\.(?!\.)"
_DECIMAL_COMMA = r"(?<=\p{N}),(?=\p{N})"
_WORD_INTERNAL_PATTERNS = {
    ":": r"(?<=\d):(?=\d)",
    "/": r"(?<=\d)/(?=[\d\p{Lu}])|(?<=\p{Lu})/(?=\d)|(?<=\d/\d{1,9})/(?=\p{L})",
    "–": r"(?<=\d)[–\u2012](?=\d)",
    "_": r"(?<=[\p{L}\d])_++(?=[\p{L}\d])",
    "'": rf"(?<={_LETTER}|\d)'(?={_LETTER})",
    "·": r"(?<=\p{L})·(?=\p{Ll})|(?<=L)·(?=L)",
}
"""The contexts in which each punctuation mark is part of a word."""
_COLON_BEFORE_SUFFIX = r"(?<=[\p{L}\d]):(?=\p{Ll})"
_COLON_SUFFIX_LANGUAGES = ("fi", "sv")
_ELISION_LANGUAGES = ("fr", "it", "ga", "ca")
_GLOTTAL_STOP_LANGUAGES = ("so", "tdt")
_VARIANT_CHARACTERS = (*NORMALIZED_FORMS, *INVISIBLE_CHARACTERS, "´")
_MIN_VARIANT_RATIO = 0.2  # a variant's frequency relative to its normalised form, from which it is preserved
_NO_BREAK_SPACES = ("\u00a0", "\u202f")
_NUMERIC_ONLY = "#NUMERIC_ONLY#"
_CHUNKS_PER_CALL = 20_000
_LINES_PER_BLOCK = 20_000


class Token(NamedTuple):
    """A token of a raw line.

    Attributes:
        text: The normalised form, which a model reads.
        surface: The form in the raw line.
        space_before: The space or no-break space that precedes the token, or the empty string.
    """

    text: str
    surface: str
    space_before: str


class NextCharacter(IntEnum):
    """The class of the first character after a full stop and its spaces, which helps to detect an abbreviation."""

    OTHER = 0
    LOWER = 1
    DIGIT = 2
    NONE = 3


# `TokenizerV1` tokenises many chunks in one call. Each is followed by a sentinel word of the next character's class.
_SENTINEL_SUFFIX = "QzChunkEnd"
_SENTINELS = {
    NextCharacter.OTHER: f"A{_SENTINEL_SUFFIX}",
    NextCharacter.LOWER: f"a{_SENTINEL_SUFFIX}",
    NextCharacter.DIGIT: f"0{_SENTINEL_SUFFIX}",
    NextCharacter.NONE: f"A{_SENTINEL_SUFFIX}",
}
_CONTEXT_DEPENDENT_V1_PATTERN = re.compile(rf"[\s\x00-\x1f]|{_SENTINEL_SUFFIX}|^[',]")


@dataclass(frozen=True)
class TokenRules:
    """The tokenisation that a model was trained on. The field names are stored with the model.

    Attributes:
        version: The version of the rules.
        apart: The characters that are separate tokens in the corpus of an external model, because Moses' tokeniser
            split them off. They are not normalised, and are never part of a word.
    """

    version: int = CURRENT_TOKEN_RULES_VERSION
    apart: str = ""

    def get_rule_language(self, code: str) -> str:
        """Return the code under which these rules tokenise, case and detokenise a language.

        Args:
            code: A language code as the user wrote it.

        Returns:
            The canonical code, or `code` itself for a model that was trained before codes were resolved.
        """
        return resolve_language(code) if self.version > TOKEN_RULES_V2 else code

    def with_equivalent_version(self, version: int, languages: Sequence[str]) -> TokenRules:
        """Convert between versions 2 and 3 if both give the same tokens.

        Args:
            version: `TOKEN_RULES_V2`, to keep a stored file unchanged, or `CURRENT_TOKEN_RULES_VERSION`, after
                reading one.
            languages: The model's language codes.

        Returns:
            The rules with `version` if all `languages` are canonical, or else the rules unchanged.
        """
        is_equivalent = self.version != TOKEN_RULES_V1 and all(resolve_language(code) == code for code in languages)
        return replace(self, version=version) if is_equivalent else self

    @classmethod
    def from_vocabulary(cls, counts: Mapping[str, int]) -> TokenRules:
        """Infer the rules that reproduce the tokens of a model or a corpus, from its word `counts`.

        A variant that is rare compared with its normalised form is normalised, since the model has little data for it.

        >>> TokenRules.from_vocabulary({"’": 90, "l'": 10, "“": 1, '"': 50}).apart
        '’'
        """
        single_characters = {word for word in counts if len(word) == 1}
        longer_words = "\n".join(word for word in counts if len(word) > 1).upper()
        form_counts = {form: counts.get(form, 0) for form in NORMALIZED_FORMS.values()}
        form_counts["'"] = sum(count for word, count in counts.items() if "'" in word)
        split_characters = {
            character
            for character in _VARIANT_CHARACTERS
            if character in single_characters
            and counts[character] >= _MIN_VARIANT_RATIO * form_counts.get(NORMALIZED_FORMS.get(character, ""), 0)
        }
        for character, pattern in _WORD_INTERNAL_PATTERNS.items():
            if character in single_characters and not regex.search(pattern, longer_words):
                split_characters.add(character)
        return cls(CURRENT_TOKEN_RULES_VERSION, "".join(sorted(split_characters)))


MOSES_TOKEN_RULES = TokenRules(
    CURRENT_TOKEN_RULES_VERSION, "".join(sorted({*_VARIANT_CHARACTERS, *_WORD_INTERNAL_PATTERNS} - {"·"}))
)
"""The rules of Moses' tokenizer.perl, for an external model whose vocabulary cannot be read."""


@dataclass(frozen=True)
class Abbreviations:
    """Moses' nonbreaking prefixes: words from which a full stop is not split. The fields are stored with a model.

    Attributes:
        always: The prefixes that apply before any word.
        before_numbers: The prefixes that apply only before a digit.
    """

    always: frozenset[str]
    before_numbers: frozenset[str]

    @classmethod
    def from_language(cls, language: str) -> Abbreviations:
        """Load Moses' list for `language`, or the English list if it has none."""
        entries = list(NonbreakingPrefixes().words(language))
        before_numbers = frozenset(entry.split()[0] for entry in entries if _NUMERIC_ONLY in entry)
        return cls(frozenset(entry for entry in entries if _NUMERIC_ONLY not in entry) - before_numbers, before_numbers)


class Tokenizer:
    """The tokeniser for one language. Neither its input nor its tokens are escaped.

    >>> Tokenizer("en").tokenize("Mr. O’Neill didn’t read 95/46/EC—see www.example.org/a.")
    ['Mr.', 'O', "'Neill", 'didn', "'t", 'read', '95/46/EC', '-', 'see', 'www.example.org/a', '.']

    Attributes:
        language: The language subtag.
        line_end_sensitive: A chunk that ends in one of these characters has other tokens at the end of a line.
    """

    line_end_sensitive = ""

    def __init__(self, language: str, split_characters: str = "", abbreviations: Abbreviations | None = None) -> None:
        """Compile the rules.

        Args:
            language: A language code.
            split_characters: The characters that are always separate tokens, as in `TokenRules.apart`.
            abbreviations: The nonbreaking prefixes, or None for Moses' list.

        Raises:
            ValidationError: `language` does not have the form of a language code.
        """
        self.language = parse_language_code(language)
        self._abbreviations = abbreviations or Abbreviations.from_language(self.language)
        self._normalizer = Normalizer(split_characters)
        self._pattern_text = rf"(?P<word>{_build_word_pattern(self.language, split_characters)})|\.{{2,}}|{_SYMBOL}"
        self._pattern = regex.compile(self._pattern_text)

    @cached_property
    def _pattern_with_placeholders(self) -> regex.Pattern[str]:
        return regex.compile(f"(?P<placeholder>{PLACEHOLDER_PATTERN})|{self._pattern_text}")

    def tokenize(self, line: str) -> list[str]:
        """Return the normalised tokens of `line`."""
        return [token.text for token in self.tokenize_with_spacing(line)]

    def tokenize_with_spacing(self, line: str) -> list[Token]:
        """Return the tokens of `line` with their surface forms and their spacing."""
        surface_line = self._normalizer.remove_invisible(line)
        text = self._normalizer.normalize_for_splitting(surface_line)
        pattern = self._pattern_with_placeholders if PLACEHOLDER_PREFILTER.search(text) else self._pattern
        matches = list(pattern.finditer(text))
        tokens = []
        previous_end = -1
        for next_index, match in enumerate(matches, 1):
            start, end = match.span()
            word = match[0]
            surface = surface_line[start:end]
            spacing = "" if start == previous_end else _normalize_spacing(surface_line[max(previous_end, 0) : start])
            previous_end = end
            if match.lastgroup == "placeholder":
                tokens.append(Token(PLACEHOLDER_SPACE.join(word.split()), " ".join(surface.split()), spacing))
                continue
            word = self._normalizer.normalize_token(word)
            if word[-1] == "." and match.lastgroup == "word" and len(word) > 1:
                next_character = (
                    _classify_character(matches[next_index][0][0]) if next_index < len(matches) else NextCharacter.NONE
                )
                if not self._is_abbreviation(word[:-1], next_character):
                    tokens += [Token(word[:-1], surface[:-1], spacing), Token(".", ".", "")]
                    continue
            tokens.append(Token(word, surface, spacing))
        return tokens

    def _is_abbreviation(self, word: str, next_character: NextCharacter) -> bool:
        """Test whether `word` keeps the full stop that follows it."""
        if next_character is NextCharacter.NONE:
            return False
        if next_character is NextCharacter.LOWER or word in self._abbreviations.always:
            return True
        if next_character is NextCharacter.DIGIT and word in self._abbreviations.before_numbers:
            return True
        return "." in word and any(map(str.isalpha, word))

    # The remaining methods are the interface of `tokenize_corpus`.

    def classify_first_character(self, chunk: str) -> NextCharacter:
        """Return the class of the first character of `chunk`, which the preceding chunk may depend on."""
        return _classify_character(chunk[0])

    def is_context_dependent(self, chunk: str) -> bool:
        """Test whether `chunk` and its neighbours affect each other's tokens by more than `NextCharacter`."""
        return not chunk.isalnum() and (not chunk[0].isprintable() or bool(SPACED_PLACEHOLDER_PREFILTER.search(chunk)))

    def tokenize_chunks(self, chunks: Sequence[tuple[str, NextCharacter]]) -> Iterator[list[str]]:
        """Yield the tokens of each of `chunks`, which is given with the class of the character that follows it."""
        representatives = {NextCharacter.OTHER: "A", NextCharacter.LOWER: "a", NextCharacter.DIGIT: "0"}
        for chunk, next_character in chunks:
            if chunk.isascii() and chunk.isalnum():
                yield [chunk]
            elif next_character is NextCharacter.NONE or "." not in chunk:
                yield self.tokenize(chunk)
            else:
                yield self.tokenize(f"{chunk} {representatives[next_character]}")[:-1]


def _build_word_pattern(language: str, split_characters: str) -> str:
    """Return the regular expression of a word in `language`, which never contains `split_characters`."""
    internal = {
        character: pattern
        for character, pattern in _WORD_INTERNAL_PATTERNS.items()
        if character not in split_characters
    }
    if language in _GLOTTAL_STOP_LANGUAGES:
        internal["'"] = _WORD_INTERNAL_PATTERNS["'"]
    if language == "en" or language in _ELISION_LANGUAGES:
        internal.pop("'", None)
    if language in _COLON_SUFFIX_LANGUAGES:
        internal["colon before suffix"] = _COLON_BEFORE_SUFFIX
    if language != "ca":
        internal.pop("·", None)
    if language == "en":
        internal["apostrophe after digit"] = rf"(?<=\d)'(?!s)(?={_LETTER})"
    word = f"(?:{'|'.join([_WORD_CHARACTERS, _SINGLE_DOT, _DECIMAL_COMMA, *internal.values()])})++"
    if language == "en":
        return rf"(?:(?<={_LETTER})'(?={_LETTER})|(?<=\d)'(?=s))?{word}"
    if language in _ELISION_LANGUAGES:
        return rf"{word}(?:(?<={_LETTER})'(?={_LETTER}))?"
    return word


def _classify_character(character: str) -> NextCharacter:
    if character.islower():
        return NextCharacter.LOWER
    return NextCharacter.DIGIT if "0" <= character <= "9" else NextCharacter.OTHER


def _normalize_spacing(whitespace: str) -> str:
    """Keep a single no-break space, and replace any other `whitespace` with one space."""
    return whitespace if whitespace in _NO_BREAK_SPACES else " "


class TokenizerV1:
    """The tokeniser of version 0.1.0: that of sacremoses, with the methods and attributes of `Tokenizer`."""

    line_end_sensitive = "',"

    def __init__(self, language: str) -> None:
        """Create the tokeniser for the code `language`."""
        self.language = parse_language_code(language)
        self._tokenizer = MosesTokenizer(self.language)
        self._lowercase_letters = frozenset(self._tokenizer.IsLower)
        self._tokenizer.islower = self._lowercase_letters.issuperset  # sacremoses rebuilds this set in each call
        # sacremoses treats a combining mark as punctuation, and would split its word.
        symbol_pattern, replacement = self._tokenizer.PAD_NOT_ISALNUM
        is_combining_mark = regex.compile(r"\p{M}").match

        def pad_symbol(match: re.Match[str]) -> str:
            return match[0] if is_combining_mark(match[0]) else match.expand(replacement)

        self._tokenizer.PAD_NOT_ISALNUM = symbol_pattern, pad_symbol

    def tokenize(self, line: str) -> list[str]:
        """Return the tokens of `line`."""
        # sacremoses encodes a run of dots as DOTMULTI, and would decode a literal DOTMULTI in the text too.
        tokens = self._tokenizer.tokenize(unicodedata.normalize("NFC", line).replace("MULTI", "QMULTI"), escape=False)
        return [token.replace("QMULTI", "MULTI") for token in tokens] if "MULTI" in line else tokens

    def tokenize_with_spacing(self, line: str) -> list[Token]:
        """Return the tokens of `line` with their spacing."""
        chunks = re.sub(r"[\x00-\x08\x0e-\x1b]", "", unicodedata.normalize("NFC", line)).split()
        chunk_starts = {0}
        offset = 0
        for chunk in chunks:
            offset += len(chunk)
            chunk_starts.add(offset)
        tokens = []
        offset = 0
        for text in self.tokenize(line):
            tokens.append(Token(text, text, " " if offset in chunk_starts else ""))
            offset += len(text)
        return tokens

    def classify_first_character(self, chunk: str) -> NextCharacter:
        """Return the class of the first character of `chunk`, by the character sets of sacremoses."""
        character = unicodedata.normalize("NFC", chunk)[0]
        if character in self._lowercase_letters:
            return NextCharacter.LOWER
        return NextCharacter.DIGIT if "0" <= character <= "9" else NextCharacter.OTHER

    def is_context_dependent(self, chunk: str) -> bool:
        """Test whether `chunk` needs its whole line. The rules for commas and apostrophes match across spaces."""
        return bool(_CONTEXT_DEPENDENT_V1_PATTERN.search(chunk))

    def tokenize_chunks(self, chunks: Sequence[tuple[str, NextCharacter]]) -> Iterator[list[str]]:
        """Yield the tokens of each of `chunks`. They are batched, because a call costs more than a word does."""
        sentinels = set(_SENTINELS.values())
        for rows in make_slices(len(chunks), _CHUNKS_PER_CALL):
            terminated_chunks = (
                f"{'' if _SENTINEL_SUFFIX in chunk else chunk} {_SENTINELS[next_character]}"
                for chunk, next_character in chunks[rows]
            )
            tokens: list[str] = []
            for token in self.tokenize(" ".join(terminated_chunks)):
                if token in sentinels:
                    yield tokens
                    tokens = []
                else:
                    tokens.append(token)


def tokenize_corpus(lines: Sequence[str], tokenizer: Tokenizer | TokenizerV1) -> Corpus:
    """Tokenise many lines, with one call for each distinct chunk.

    Args:
        lines: The raw lines.
        tokenizer: The tokeniser for their language.

    Returns:
        The same tokens as `tokenizer.tokenize` gives for each line.
    """
    chunks = Corpus.from_columns(
        (StringArray.from_strings(lines[rows]) for rows in make_slices(len(lines), _LINES_PER_BLOCK)), str
    )
    last_chunks = chunks.offsets[1:][chunks.lengths > 0] - 1

    def expand_to_positions(values: list[bool] | list[NextCharacter]) -> np.ndarray:
        """Convert one value for each distinct chunk to one for each position in `chunks`."""
        return np.array(values, np.uint8)[chunks.ids]

    next_characters = np.roll(
        expand_to_positions([tokenizer.classify_first_character(chunk) for chunk in chunks.words]), -1
    )
    next_characters[last_chunks] = NextCharacter.NONE
    next_characters *= expand_to_positions(["." in chunk for chunk in chunks.words])

    needs_context = expand_to_positions([tokenizer.is_context_dependent(chunk) for chunk in chunks.words])
    needs_context[last_chunks] |= expand_to_positions(
        [chunk[-1] in tokenizer.line_end_sensitive for chunk in chunks.words]
    )[last_chunks]
    is_whole_line = np.zeros(len(chunks), bool)
    is_whole_line[np.searchsorted(chunks.offsets, np.flatnonzero(needs_context), "right") - 1] = True
    whole_line_rows = np.flatnonzero(is_whole_line)

    keys = chunks.ids.astype(np.uint64) * len(NextCharacter) + next_characters
    segment_ids, first_positions = factorize_keys(keys)
    classes = list(NextCharacter)
    distinct_chunks = [
        (chunks.words[key // len(classes)], classes[key % len(classes)]) for key in keys[first_positions].tolist()
    ]
    whole_lines = (tokenizer.tokenize(lines[row]) for row in whole_line_rows.tolist())
    # The tokens of each distinct chunk, then those of each whole line, and last an empty segment.
    segments = Corpus.from_sentences(chain(tokenizer.tokenize_chunks(distinct_chunks), whole_lines, [[]]))

    # A line that was tokenised as a whole has all its tokens in its first chunk.
    segment_ids[np.repeat(is_whole_line, chunks.lengths)] = len(segments) - 1
    segment_ids[chunks.offsets[whole_line_rows]] = len(distinct_chunks) + np.arange(len(whole_line_rows))
    tokens = segments.select(segment_ids)
    return Corpus(tokens.words, tokens.ids, tokens.offsets[chunks.offsets])
