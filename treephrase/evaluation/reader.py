"""Reading references and output for scoring."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moses_integration.runtime.io import StrPath, read_lines, validate_length, validate_line_length
from moses_integration.text.escapes import split_tokens, unescape
from treephrase.corpus.reader import read_segments
from treephrase.corpus.wmt import TextVariant, parse_text_variant, parse_text_variants, read_segment_pairs
from treephrase.errors import ValidationError
from treephrase.validation import text_statistics
from treephrase.validation.commands import ScoredText
from treephrase.validation.language_id import validate_text_language
from treephrase.validation.text_statistics import LineSample

MAX_SCORED_TOKENS = 5_000


@dataclass(frozen=True)
class ScoredTexts:
    """The texts of one evaluation, all with the same sentences in the same order.

    Attributes:
        references: The reference texts.
        runs: The output of each tuning run, by system name.
    """

    references: list[ScoredText]
    runs: dict[str, list[ScoredText]]

    @property
    def outputs(self) -> list[ScoredText]:
        """The output of all runs of all systems."""
        return [output for runs in self.runs.values() for output in runs]


def read_scored_texts(
    references: Sequence[StrPath], runs: Mapping[str, Sequence[StrPath]], raw: bool, test_files: Sequence[StrPath] = ()
) -> ScoredTexts:
    """Read references and output, and align them with the segments of the first reference.

    Args:
        references: The reference files. One in WMT's formats gives all its complete references.
        runs: The output files of each system, one for each tuning run.
        raw: Whether the text is detokenised.
        test_files: The source and reference files from which the first of `references` was extracted as plain text,
            if any. They supply its segment IDs.

    Returns:
        The normalised texts.

    Raises:
        ValidationError: There is no reference or output, or a file has other segments than the first reference.
    """
    if not references or not runs or not all(runs.values()):
        raise ValidationError(
            "`reference` and `systems` each need at least one file, and every system needs an output file"
        )
    files = dict.fromkeys([*references, *(path for paths in runs.values() for path in paths)])
    lines = {path: read_lines(path) for path in files}  # each is read only once, since it may be a pipe
    variants = [variant for path in references for variant in parse_text_variants(lines[path], path, "reference")]
    first_reference = variants[0]
    if test_files and (original := read_segment_pairs(*test_files)[1]).ids:
        first_reference = original

    def align_variant(variant: TextVariant) -> ScoredText:
        return _normalize_lines(variant.align_to(first_reference), variant.path, raw)

    texts = ScoredTexts(
        references=list(map(align_variant, variants)),
        runs={
            name: [align_variant(parse_text_variant(lines[path], path, "output")) for path in paths]
            for name, paths in runs.items()
        },
    )
    if not first_reference.lines:
        raise ValidationError(f"{references[0]} is empty, but a reference needs at least one line")
    return texts


def read_reference(path: StrPath, raw: bool) -> list[str]:
    """Read one reference, and normalise it as for scoring.

    Args:
        path: The reference file, in plain text or one of WMT's formats.
        raw: Whether the text is detokenised.

    Returns:
        One line per sentence.

    Raises:
        ValidationError: The file is malformed, or a line is too long.
    """
    return _normalize_lines(read_segments(path, "reference"), path, raw).lines


def read_training_text(path: StrPath, raw: bool) -> ScoredText:
    """Read the target side of the training data, for the word frequencies of the error analysis.

    Args:
        path: The text file.
        raw: Whether the text is detokenised. If not, Moses escapes are decoded.

    Returns:
        The text.

    Raises:
        ValidationError: The file has only blank lines, or a line is too long.
    """
    lines = read_lines(path)
    if not any(map(str.strip, lines)):
        raise ValidationError(f"{path} contains no text")
    for line_number, line in enumerate(lines, 1):
        validate_line_length(line, path, line_number)
    return ScoredText(path, lines if raw else list(map(unescape, lines)))


def validate_training_text(training: ScoredText, reference: ScoredText, language: str, lowercase: bool) -> None:
    """Check that the words of a training text are comparable with those of a reference.

    Args:
        training: The target side of the training data.
        reference: A reference text.
        language: The expected language.
        lowercase: Whether letter case is ignored.

    Raises:
        ValidationError: `training` is in another language, or differs from `reference` in tokenisation or case.
    """
    statistics = [
        text_statistics.TextStatistics(LineSample.from_lines(text.lines, text.name)) for text in (training, reference)
    ]
    validate_text_language(statistics[0].sample, language)
    text_statistics.validate_same_tokenization(statistics)
    if not lowercase:
        text_statistics.validate_same_case(statistics, "use the same letter case in both, or pass `lowercase`=True")


def _normalize_lines(lines: list[str], path: StrPath, raw: bool) -> ScoredText:
    """Collapse whitespace, and apply Unicode NFC if `raw` or else decode Moses escapes."""
    sentences = []
    for line_number, line in enumerate(lines, 1):
        validate_line_length(line, path, line_number)
        tokens = split_tokens(unicodedata.normalize("NFC", line) if raw else unescape(line))
        validate_length(len(tokens), MAX_SCORED_TOKENS, path, line_number)
        sentences.append(" ".join(tokens))
    return ScoredText(path, sentences)
