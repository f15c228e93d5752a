"""Preprocessing of input lines that have Moses' XML markup, whether they are tokenized or raw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.decoder.source import UNCONSTRAINED, Constraints
from moses_integration.decoder.xml_reader import MarkedLine, XmlReader
from moses_integration.runtime.io import StrPath, validate_length, validate_line_length
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import unescape
from moses_integration.text.tokenizer import Token, Tokenizer
from moses_integration.text.truecaser import to_lowercase
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.text.pipeline import TextPipeline
from treephrase.text.source_text import SourceText
from treephrase.text.terms import TargetTerm, TermMatch
lazy from moses_integration.text.tokenizer import TokenizerV1


class _RawLine(NamedTuple):
    """A raw line without its markup. `terms` has the spelling of the forced translations, for post-processing."""

    text: str
    constraints: Constraints
    terms: list[TermMatch]


class MarkupPreprocessor:
    """Converts lines with markup to tokens and constraints.

    Args:
        reader: The parser of the markup.
        pipeline: The pipeline for raw text, or None if the input is already tokenized and cased.
        max_phrase_length: The maximum number of source tokens of a forced translation.
    """

    def __init__(self, reader: XmlReader, pipeline: TextPipeline | None, max_phrase_length: int) -> None:
        self._reader = reader
        self._pipeline = pipeline
        self._max_phrase_length = max_phrase_length

    def has_markup(self, line: str) -> bool:
        """Return whether `line` contains the opening bracket of a tag."""
        return self._reader.brackets[0] in line

    def strip_markup(self, line: str) -> str:
        """Return the text of `line` for heuristic checks, or an empty string if its markup is malformed."""
        try:
            segments = self._reader.parse_line(line, "").segments
        except ValidationError:
            return ""
        return unescape("".join(segments)) if self._pipeline else " ".join(segments)

    def preprocess(self, lines: Sequence[str], file_name: StrPath, first_line: int = 1) -> SourceText:
        """Parse the markup of input lines, and preprocess their text.

        Args:
            lines: The lines to translate.
            file_name: The input's name in error messages.
            first_line: The line number of ``lines[0]`` in error messages.

        Returns:
            The text with its constraints. A raw line is not split into sentences inside a zone or a forced span.

        Raises:
            ValidationError: If markup is invalid, or a line, a sentence or a forced span is too long.
        """
        marked_lines = []
        for line_number, line in enumerate(lines, first_line):
            validate_line_length(line, file_name, line_number)
            marked_lines.append(self._reader.parse_line(line, f"{file_name}, line {line_number}"))
        if self._pipeline:
            raw_lines = list(map(self._parse_raw_line, marked_lines))
            source = self._pipeline.preprocess([line.text for line in raw_lines], file_name, first_line=first_line)
            source = _assign_to_sentences(source, raw_lines)
        else:
            sentences = [line.split_tokens() for line in marked_lines]
            text = Corpus.from_sentences(tokens for tokens, _ in sentences)
            constraints = [line_constraints for _, line_constraints in sentences]
            source = SourceText(text, text, np.arange(len(lines) + 1), None, constraints=constraints)
        lengths = source.tokens.lengths.tolist()
        for index, rows in enumerate(source.sentence_ranges):
            for row in rows:
                validate_length(lengths[row], MAX_TRANSLATED_TOKENS, file_name, first_line + index)
                source.constraints[row].validate_forced_lengths(self._max_phrase_length, marked_lines[index].location)
        return source

    @cached_property
    def _tokenizers(self) -> list[Tokenizer | TokenizerV1]:
        assert self._pipeline
        return [self._pipeline.create_tokenizer(side) for side in Side]

    def _parse_raw_line(self, line: MarkedLine) -> _RawLine:
        """Separate the text of a raw line from its constraints. A tag inside a token is replaced by a space."""
        segments = list(map(unescape, line.segments))
        if not line.elements:
            return _RawLine("".join(segments), UNCONSTRAINED, [])
        tokenize = self._tokenizers[Side.SOURCE].tokenize_with_spacing
        # The tokenizer reports no offsets, so tags and tokens are matched by counting the characters before them.
        segment_offsets = [0, *accumulate(sum(map(_count_characters, tokenize(segment))) for segment in segments)]
        text = "".join(segments)
        for _ in range(len(segments) + 1):  # a new space can change the tokens around another tag
            token_offsets = accumulate(map(_count_characters, tokenize(text)), initial=0)
            positions = {offset: position for position, offset in enumerate(token_offsets)}
            if all(offset in positions for offset in segment_offsets):
                return self._build_raw_line(line, text, [positions[offset] for offset in segment_offsets])
            segments = [
                segment if offset in positions else f" {segment}"
                for segment, offset in zip(segments, segment_offsets, strict=False)
            ]
            text = "".join(segments)
        raise ValidationError(f"{line.location}: a tag lies inside a placeholder, which must remain one token")

    def _build_raw_line(self, line: MarkedLine, text: str, boundaries: list[int]) -> _RawLine:
        """Interpret the markup of `line`, whose segments start at the token positions `boundaries` of `text`."""
        constraints = line.build_constraints(boundaries)
        translations = []
        targets_by_span = defaultdict(list)
        for forced in constraints.translations:
            target = self._build_target_term(" ".join(forced.target))
            translations.append(forced._replace(target=target.words))
            targets_by_span[forced.start, forced.end].append(target)
        terms = [TermMatch(start, end, targets) for (start, end), targets in targets_by_span.items()]
        return _RawLine(text, replace(constraints, translations=translations), terms)

    def _build_target_term(self, text: str) -> TargetTerm:
        """Tokenize a raw forced translation, which is assumed to have its mid-sentence case."""
        assert self._pipeline
        tokens = self._tokenizers[Side.TARGET].tokenize_with_spacing(text)
        words = [token.text for token in tokens]
        if self._pipeline.case == "lower":
            words = [to_lowercase(word, self._pipeline.rule_languages[Side.TARGET]) for word in words]
        return TargetTerm(text, tokens, words, is_verbatim=False)


def _count_characters(token: Token) -> int:
    """Return the number of characters other than white space in the surface form of `token`."""
    return sum(map(len, token.surface.split()))


def _assign_to_sentences(source: SourceText, lines: Sequence[_RawLine]) -> SourceText:
    """Distribute each line's constraints among its sentences, after merging the sentences that a span connects."""
    assert source.surface_tokens is not None
    sentence_offsets = source.tokens.offsets.tolist()
    first_rows = []  # of each merged sentence
    sentence_counts = []
    sentence_constraints = []
    sentence_terms = []
    for rows, (_, constraints, terms) in zip(source.sentence_ranges, lines, strict=True):
        line_start = sentence_offsets[rows.start]
        spans = [*constraints.zones, *(forced[:2] for forced in constraints.translations)]
        kept_rows = [
            row for row in rows if not any(start < sentence_offsets[row] - line_start < end for start, end in spans)
        ]
        first_rows += kept_rows
        sentence_counts.append(len(kept_rows))
        for start, end in pairwise(sentence_offsets[row] - line_start for row in (*kept_rows, rows.stop)):
            sentence_constraints.append(_slice_constraints(constraints, start, end))
            sentence_terms.append(
                [
                    TermMatch(term.start - start, term.end - start, term.targets)
                    for term in terms
                    if start <= term.start < end
                ]
            )
    row_bounds = [*first_rows, len(source.tokens)]
    offsets = source.tokens.offsets[row_bounds]
    return SourceText(
        replace(source.cased, offsets=offsets),
        replace(source.tokens, offsets=offsets),
        compute_offsets(sentence_counts),
        [list(chain.from_iterable(source.surface_tokens[start:end])) for start, end in pairwise(row_bounds)],
        terms=sentence_terms,
        constraints=sentence_constraints,
    )


def _slice_constraints(constraints: Constraints, start: int, end: int) -> Constraints:
    """Return the constraints within the tokens ``start:end``, with positions relative to `start`."""
    return Constraints(
        [forced for forced in constraints.translations if start <= forced.start < end],
        [zone for zone in constraints.zones if start <= zone[0] < end],
        [wall for wall in constraints.walls if start < wall < end],
    ).map_positions(range(-start, end - start + 1))
