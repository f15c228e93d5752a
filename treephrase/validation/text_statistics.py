"""Statistics that show how a text was preprocessed, and the validators that use them.

A `LineSample` holds evenly spaced lines of a file. Its `TextStatistics` tell whether the text is tokenised, escaped,
lower-cased and segmented into words. These checks are heuristic, so each of their errors comes from
`create_input_error` and names the parameter that disables them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moses_integration.runtime.io import StrPath
from moses_integration.text.escapes import ESCAPED_CHARACTERS
from treephrase.errors import ValidationError
lazy from moses_integration.text.corpus import Corpus

SAMPLE_LINE_COUNT = 1_000
"""The maximum number of lines in a `LineSample`."""

MIN_LINE_COUNT = 10
"""Fewer lines are too little evidence for most checks."""

_MAX_SAMPLED_CHARACTERS = 1_000  # of each line
_MAX_QUOTED_CHARACTERS = 70
# A full stop counts only at the end of a line, and after four letters, which most abbreviations lack.
_ATTACHED_PUNCTUATION_PATTERN = re.compile(r",(?<=[^\W\d_]{2},) |[.?!]$(?<=[^\W\d_]{4}.)")
_DETACHED_PUNCTUATION_PATTERN = re.compile(r" (?:, |\.$)")  # raw French has a space before other marks
_ESCAPE_PATTERN = re.compile("|".join(ESCAPED_CHARACTERS))
_MIN_TYPICAL_FRACTION = 0.5  # of the lines must have a property for it to be typical of the text
_MAX_COUNTEREXAMPLE_RATIO = 0.1  # of the lines with the opposite property to those with the property
_MIN_ESCAPED_LINES = 2
_MIN_UNSPACED_CHARACTERS = 20


def create_input_error(message: str) -> ValidationError:
    """Create the error of a statistical check on the input, which the user can disable.

    Args:
        message: The problem, its evidence and the suggested fix.

    Returns:
        An error whose message also names the parameter that disables the check.
    """
    return ValidationError(f"{message}. To skip this check, pass `trust_input`=True")


@dataclass(frozen=True)
class LineSample:
    """Evenly spaced lines of a file.

    Attributes:
        name: The file, for error messages.
        lines: The text of each sampled line that is not blank, by line number from 1. Long lines are truncated.
    """

    name: StrPath
    lines: dict[int, str]

    @classmethod
    def from_lines(cls, lines: Sequence[str], name: StrPath) -> LineSample:
        """Return a sample of the `lines` of the file `name`."""
        indices = sample_indices(len(lines)).tolist()
        return cls(
            _get_display_name(name),
            {index + 1: text for index in indices if (text := lines[index][:_MAX_SAMPLED_CHARACTERS].strip())},
        )

    @classmethod
    def from_corpus(cls, corpus: Corpus, name: StrPath) -> LineSample:
        """Return a sample of the sentences of `corpus`, which was read from the file `name`."""
        indices = sample_indices(len(corpus))
        sentences = zip(indices.tolist(), corpus.select(indices), strict=True)
        return cls(
            _get_display_name(name),
            {index + 1: " ".join(words)[:_MAX_SAMPLED_CHARACTERS] for index, words in sentences if words},
        )

    def __len__(self) -> int:
        """Return the number of sampled lines."""
        return len(self.lines)

    def get_words(self) -> list[str]:
        """Return the white-space-separated tokens of all sampled lines."""
        return " ".join(self.lines.values()).split()

    def format_evidence(self, line_numbers: Sequence[int]) -> str:
        """Format the count of the sampled `line_numbers`, and the shortest of those lines, for an error message."""
        example_line_number = min(line_numbers, key=lambda line_number: len(self.lines[line_number]))
        example = f"line {example_line_number}: {quote_line(self.lines[example_line_number])}"
        return f"{len(line_numbers):,} of {len(self):,} sampled lines, such as {example}" if len(self) > 1 else example


def sample_indices(length: int, size: int = SAMPLE_LINE_COUNT) -> np.ndarray:
    """Return at most `size` distinct, evenly spaced indices from 0 to `length` - 1 inclusive."""
    return np.linspace(0, length - 1, min(size, length)).round().astype(np.int64)


def _get_display_name(name: StrPath) -> StrPath:
    return "standard input" if name == "-" else name


def quote_line(line: str) -> str:
    """Quote `line` for an error message. A long line loses its middle, since the evidence is often at its ends."""
    half = _MAX_QUOTED_CHARACTERS // 2
    return repr(line if len(line) <= _MAX_QUOTED_CHARACTERS else f"{line[:half]}…{line[-half:]}")


@dataclass(frozen=True)
class _UnspacedScript:
    """A script that is written without spaces between words.

    Attributes:
        run_pattern: Matches a run of consecutive characters of the script.
        max_mean_word_length: Text whose runs are longer on average has not been segmented into words.
    """

    run_pattern: re.Pattern[str]
    max_mean_word_length: float

    def has_long_run(self, line: str) -> bool:
        """Return whether `line` has a run longer than `max_mean_word_length`."""
        return any(len(run) > self.max_mean_word_length for run in self.run_pattern.findall(line))


_UNSPACED_SCRIPTS = (
    _UnspacedScript(re.compile("[\u3040-\u30ff\u3400-\u9fff]+"), 4.5),  # kana and Han
    _UnspacedScript(re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]+"), 12),  # Thai, Lao, Tibetan, Burmese, Khmer
)


@dataclass(frozen=True)
class TextStatistics:
    """Evidence of how a text was preprocessed. Each ``*_lines`` property is a list of line numbers.

    Attributes:
        sample: The lines that are examined.
    """

    sample: LineSample

    @cached_property
    def attached_punctuation_lines(self) -> list[int]:
        """The lines in which punctuation is attached to a word."""
        return self._find_matching_lines(_ATTACHED_PUNCTUATION_PATTERN)

    @cached_property
    def detached_punctuation_lines(self) -> list[int]:
        """The lines in which a comma or a final full stop is a separate token."""
        return self._find_matching_lines(_DETACHED_PUNCTUATION_PATTERN)

    @cached_property
    def escaped_lines(self) -> list[int]:
        """The lines with one of Moses' escapes, such as ``&apos;``."""
        return self._find_matching_lines(_ESCAPE_PATTERN)

    @cached_property
    def capitalized_lines(self) -> list[int]:
        """The lines with a capitalised word. Placeholders such as ``URL`` do not count."""
        return [
            line_number
            for line_number, line in self.sample.lines.items()
            if not line.islower() and any(map(is_capitalized, line.split()))
        ]

    @cached_property
    def unsegmented_lines(self) -> list[int]:
        """The lines in which a clause of an unspaced script is one token. Empty unless that is typical of the text."""
        text = "\n".join(self.sample.lines.values())
        for script in _UNSPACED_SCRIPTS:
            runs = script.run_pattern.findall(text)
            n_characters = sum(map(len, runs))
            is_main_script = n_characters >= max(_MIN_UNSPACED_CHARACTERS, _MIN_TYPICAL_FRACTION * len(text))
            if is_main_script and n_characters > script.max_mean_word_length * len(runs):
                return [line_number for line_number, line in self.sample.lines.items() if script.has_long_run(line)]
        return []

    @property
    def is_raw(self) -> bool:
        """Whether the text is clearly not tokenised."""
        attached = self.attached_punctuation_lines
        return self._is_typical(attached) and len(self.detached_punctuation_lines) <= _MAX_COUNTEREXAMPLE_RATIO * len(
            attached
        )

    @property
    def is_tokenized(self) -> bool:
        """Whether the text is clearly tokenised."""
        detached = self.detached_punctuation_lines
        return self._is_typical(detached) and len(self.attached_punctuation_lines) <= _MAX_COUNTEREXAMPLE_RATIO * len(
            detached
        )

    @property
    def is_cased(self) -> bool:
        """Whether capitalised words are typical of the text."""
        return self._is_typical(self.capitalized_lines)

    @property
    def is_lowercased(self) -> bool:
        """Whether the text is clearly lower-cased. A script without letter case is neither cased nor lower-cased."""
        return not self.capitalized_lines and self._is_typical(
            [line_number for line_number, line in self.sample.lines.items() if line.islower()]
        )

    def _find_matching_lines(self, pattern: re.Pattern[str]) -> list[int]:
        return [line_number for line_number, line in self.sample.lines.items() if pattern.search(line)]

    def _is_typical(self, line_numbers: list[int]) -> bool:
        return bool(line_numbers) and len(line_numbers) >= _MIN_TYPICAL_FRACTION * len(self.sample)

    def describe_raw(self) -> str:
        """Return the evidence for `is_raw`, as a clause of an error message."""
        evidence = self.sample.format_evidence(self.attached_punctuation_lines)
        return f"{self.sample.name} is raw text (punctuation is attached to a word in {evidence})"

    def describe_tokenized(self) -> str:
        """Return the evidence for `is_tokenized`, as a clause of an error message."""
        evidence = self.sample.format_evidence(self.detached_punctuation_lines)
        return f"{self.sample.name} is tokenised (punctuation is a separate token in {evidence})"

    def describe_cased(self) -> str:
        """Return the evidence for `is_cased`, as a clause of an error message."""
        return f"{self.sample.name} has capitals (in {self.sample.format_evidence(self.capitalized_lines)})"

    def describe_lowercased(self) -> str:
        """Return the evidence for `is_lowercased`, as a clause of an error message."""
        return f"{self.sample.name} is lower-cased (no capitalised word in {len(self.sample):,} sampled lines)"


def is_capitalized(word: str) -> bool:
    """Return whether `word` starts with an upper-case letter followed by a lower-case letter."""
    return len(word) > 1 and word[0].isupper() and word[1].islower()


def validate_tokenized(text: TextStatistics, suggestion: str) -> None:
    """Reject raw text where tokenised text is expected.

    Args:
        text: The statistics of the text.
        suggestion: The suggested fix, for the error message.

    Raises:
        ValidationError: The text is not tokenised.
    """
    if len(text.sample) >= MIN_LINE_COUNT and text.is_raw:
        raise create_input_error(f"{text.describe_raw()}, where tokens are expected; {suggestion}")


def validate_unescaped(text: TextStatistics, suggestion: str) -> None:
    """Reject Moses-escaped tokens where raw text is expected. Raw web text may contain the same entities, and passes.

    Args:
        text: The statistics of the text.
        suggestion: The suggested fix, for the error message.

    Raises:
        ValidationError: The text is both tokenised and escaped.
    """
    if len(text.escaped_lines) >= _MIN_ESCAPED_LINES and text.is_tokenized:
        evidence = text.sample.format_evidence(text.escaped_lines)
        raise create_input_error(
            f"{text.sample.name} is not raw text, but tokens with Moses' escapes (in {evidence}); {suggestion}"
        )


def validate_segmented(text: TextStatistics, suggestion: str) -> None:
    """Reject text in a script without spaces, such as Chinese or Thai, unless it is segmented into words.

    Args:
        text: The statistics of the text.
        suggestion: The suggested fix, for the error message.

    Raises:
        ValidationError: The text is unsegmented.
    """
    if text.unsegmented_lines:
        evidence = text.sample.format_evidence(text.unsegmented_lines)
        raise create_input_error(
            f"{text.sample.name} has no spaces between its words ({evidence}), "
            f"so whole clauses would count as words; {suggestion}"
        )


def validate_same_tokenization(texts: list[TextStatistics]) -> None:
    """Reject a mixture of raw and tokenised texts.

    Args:
        texts: The statistics of each text.

    Raises:
        ValidationError: One text is raw and another is tokenised.
    """
    raw = [text for text in texts if len(text.sample) >= MIN_LINE_COUNT and text.is_raw]
    tokenized = [text for text in texts if len(text.sample) >= MIN_LINE_COUNT and text.is_tokenized]
    if raw and tokenized:
        raise create_input_error(
            f"{raw[0].describe_raw()}, but {tokenized[0].describe_tokenized()}; tokenise both or neither"
        )


def validate_same_case(texts: list[TextStatistics], suggestion: str) -> None:
    """Reject a mixture of cased and lower-cased texts.

    Args:
        texts: The statistics of each text.
        suggestion: The suggested fix, for the error message.

    Raises:
        ValidationError: One text is cased and another is lower-cased.
    """
    cased = [text for text in texts if len(text.sample) >= MIN_LINE_COUNT and text.is_cased]
    lowercased = [text for text in texts if len(text.sample) >= MIN_LINE_COUNT and text.is_lowercased]
    if cased and lowercased:
        raise create_input_error(
            f"{cased[0].describe_cased()}, but {lowercased[0].describe_lowercased()}; {suggestion}"
        )
