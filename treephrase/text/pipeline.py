"""The text pipeline, which converts a user's text to a model's tokens, and translations back to text.

Preprocessing is tokenization, sentence splitting and casing. Post-processing is recasing and detokenization. The
pipeline's configuration is stored with a prepared corpus and with each model, so that translation preprocesses its
input exactly as training did. The functions `tokenize` and `detokenize` need no model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.decoder.nbest_lists import TracePhrase
from moses_integration.decoder.source import SourceBatch
from moses_integration.runtime.io import StrPath, validate_length, validate_line_length
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.runtime.string_array import StringArray
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from moses_integration.text.detokenizer import Typography
from moses_integration.text.escapes import escape, split_tokens, unescape
from moses_integration.text.languages import resolve_language
from moses_integration.text.recaser import Recaser
from moses_integration.text.sentence_splitter import split_sentences
from moses_integration.text.tokenizer import (
    CURRENT_TOKEN_RULES_VERSION,
    TOKEN_RULES_V1,
    TOKEN_RULES_V2,
    Abbreviations,
    Token,
    Tokenizer,
    TokenRules,
    tokenize_corpus,
)
from moses_integration.text.truecaser import Truecaser, to_lowercase
from parser.common.safetensors_io import dump_arrays, open_arrays
from treephrase.defaults import CASES, Side
from treephrase.errors import ValidationError
from treephrase.text.postprocessing import OutputSentence, OutputToken, Postprocessor, find_copied_tokens
from treephrase.text.source_text import SourceText
lazy from moses_integration.text.tokenizer import TokenizerV1

PIPELINE_CONFIG_FILE = "text-pipeline.json"
TRUECASE_MODEL_FILE = "truecase-model"
RECASER_FILE = "recaser.safetensors"
PIPELINE_FILES = (PIPELINE_CONFIG_FILE, TRUECASE_MODEL_FILE, RECASER_FILE)
"""The names of the pipeline's files in a model directory. A model need not have all of them."""
PIPELINE_METADATA_KEY = "text-pipeline"
"""The metadata key in the moses.ini of a model that has a `PIPELINE_CONFIG_FILE`."""

_CONFIG_VERSION = 1
_RECASER_ARRAY_NAMES = ("keys", "counts", "differs", "weights")
_LanguageCode = Annotated[str, msgspec.Meta(pattern=r"\A[\w-]+\Z")]  # restricted, since file names include it

_get_cached_tokenizer = cache(Tokenizer)


class _VersionHeader(msgspec.Struct):
    """The only field that all versions of `PipelineConfig` are sure to have."""

    version: int


class PipelineConfig(msgspec.Struct):
    """The settings that a corpus was prepared with. The field names are the JSON keys of `PIPELINE_CONFIG_FILE`.

    Attributes:
        languages: The source and the target language code.
        case: The casing mode, one of `CASES`.
        tokens: The tokenization rules.
        abbreviations: The tokenizer's non-breaking prefixes, by language code.
        version: The file's format version.
    """

    languages: tuple[_LanguageCode, _LanguageCode]
    case: str
    tokens: TokenRules
    abbreviations: dict[str, Abbreviations]
    version: int = _CONFIG_VERSION

    @classmethod
    def read(cls, path: Path) -> PipelineConfig:
        """Read a configuration.

        Args:
            path: The JSON file.

        Returns:
            The configuration.

        Raises:
            ValidationError: The file is corrupt, or its format or tokenization rules have a newer version.
        """
        try:
            content = path.read_text("utf-8-sig")
            if msgspec.json.decode(content, type=_VersionHeader).version <= _CONFIG_VERSION:
                config = msgspec.json.decode(content, type=cls)
                if config.tokens.version <= CURRENT_TOKEN_RULES_VERSION:
                    return config
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ValidationError(f"{path} is corrupt, or is not a text pipeline configuration: {error}") from None
        raise ValidationError(f"{path} is from a newer version; upgrade treephrase to read it")

    def to_bytes(self) -> bytes:
        """Return the configuration as JSON, with a deterministic key order."""
        return msgspec.json.encode(self, order="deterministic") + b"\n"


def dump_recaser(recaser: Recaser | None, typography: Typography) -> bytes:
    """Serialize the models for post-processing.

    Args:
        recaser: The target side's recaser, or None if there is no case to restore.
        typography: The target side's conventions for punctuation and spacing.

    Returns:
        The content of `RECASER_FILE`.
    """
    header = {"typography": asdict(typography), "special_forms": recaser.special_forms if recaser else {}}
    return dump_arrays("recaser", header, {name: getattr(recaser, name) for name in _RECASER_ARRAY_NAMES if recaser})


def read_recaser(path: Path) -> tuple[Recaser | None, Typography]:
    """Read the models for post-processing.

    Args:
        path: A file with the content of `dump_recaser`.

    Returns:
        The recaser, if the file has one, and the typography model.

    Raises:
        ValueError: The file is corrupt, is not a recaser, or has a newer format version.
    """
    with open_arrays(path, "recaser") as (header, arrays):
        typography = Typography(**header["typography"])
        if not arrays:
            return None, typography
        return Recaser(typography.language, special_forms=header["special_forms"], **arrays), typography


@dataclass(frozen=True)
class TextPipeline:
    """The preprocessing and post-processing of one model or corpus.

    Attributes:
        languages: The source and the target language code.
        case: The casing mode: ``lower``, ``keep`` or ``true`` (truecasing).
        rules: The tokenization rules.
        truecase_models: The truecaser file of each side. The mode ``true`` requires at least the source side's.
        recaser: The file with the target side's recaser and typography model, if there is one.
        abbreviations: The non-breaking prefixes that the corpus was tokenized with, by language code.
    """

    languages: tuple[str, str]
    case: str
    rules: TokenRules = field(default_factory=TokenRules)
    truecase_models: Sequence[Path] = ()
    recaser: Path | None = None
    abbreviations: Mapping[str, Abbreviations] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Raise ValidationError if `case` is not a casing mode."""
        validate_choice("case", self.case, CASES)

    @classmethod
    def read(cls, directory: Path, truecase_models: Sequence[Path]) -> TextPipeline:
        """Read a stored pipeline.

        Args:
            directory: A corpus or model directory that has a `PIPELINE_CONFIG_FILE`.
            truecase_models: The truecaser file of each side, which is read on first use.

        Returns:
            The pipeline.

        Raises:
            ValidationError: The configuration is corrupt or has a newer format version.
        """
        config = PipelineConfig.read(directory / PIPELINE_CONFIG_FILE)
        recaser_path = directory / RECASER_FILE if (directory / RECASER_FILE).is_file() else None
        rules = config.tokens.with_equivalent_version(CURRENT_TOKEN_RULES_VERSION, config.languages)
        return cls(config.languages, config.case, rules, truecase_models, recaser_path, config.abbreviations)

    def to_bytes(self) -> bytes:
        """Return the content of `PIPELINE_CONFIG_FILE`."""
        abbreviations = {
            language: self.abbreviations.get(language) or Abbreviations.from_language(rule_language)
            for language, rule_language in zip(self.languages, self.rule_languages, strict=True)
        }
        rules = self.rules.with_equivalent_version(TOKEN_RULES_V2, self.languages)
        return PipelineConfig(self.languages, self.case, rules, abbreviations).to_bytes()

    @cached_property
    def rule_languages(self) -> tuple[str, ...]:
        """The language code that selects each side's rules, such as ``fr`` for ``fra``."""
        return tuple(map(self.rules.get_rule_language, self.languages))

    @property
    def metadata(self) -> dict[str, str]:
        """The metadata that describes this pipeline in a model's moses.ini."""
        source_language, target_language = self.languages
        return {
            "source-lang": source_language,
            "target-lang": target_language,
            "case": self.case,
            PIPELINE_METADATA_KEY: PIPELINE_CONFIG_FILE,
        }

    def create_tokenizer(self, side: int) -> Tokenizer | TokenizerV1:
        """Return a new tokenizer for the language of `side`, a `Side`."""
        language = self.rule_languages[side]
        if self.rules.version == TOKEN_RULES_V1:
            return TokenizerV1(language)
        return Tokenizer(language, self.rules.apart, self.abbreviations.get(self.languages[side]))

    def tokenize(self, lines: Sequence[str], file_name: StrPath, side: int, raw: bool = True) -> Corpus:
        """Tokenize the lines of a file, without changing their case or splitting them into sentences.

        Args:
            lines: The lines.
            file_name: The file's name in error messages.
            side: The `Side` whose language the lines are in.
            raw: False if the lines are already tokenized, and are only to be split at spaces.

        Returns:
            The tokens of each line.

        Raises:
            ValidationError: A line is too long.
        """
        for line_number, line in enumerate(lines, 1):
            validate_line_length(line, file_name, line_number)
        if raw:
            return tokenize_corpus(lines, self.create_tokenizer(side))
        return Corpus.from_columns([StringArray.from_strings(lines)])

    def apply_model_case(self, text: Corpus, side: int, truecaser: Truecaser | None = None) -> Corpus:
        """Lower-case, truecase or keep a text, according to `case`.

        Args:
            text: Tokens in their original case.
            side: The `Side` whose language the text is in.
            truecaser: Replaces the truecaser of `truecase_models`, for example before that file is written.

        Returns:
            The tokens in the model's case.
        """
        is_version_1 = self.rules.version == TOKEN_RULES_V1
        if self.case == "lower":
            return text.map_words(
                str.lower if is_version_1 else partial(to_lowercase, language=self.rule_languages[side])
            )
        if self.case == "true":
            truecaser = truecaser or self._truecasers[side]
            return truecaser.truecase_sentence_starts(text) if is_version_1 else truecaser(text)
        return text

    def preprocess(self, lines: Sequence[str], file_name: StrPath, raw: bool = True, first_line: int = 1) -> SourceText:
        """Tokenize input lines, split them into sentences, and convert them to the model's case.

        Args:
            lines: The lines to translate.
            file_name: The input's name in error messages.
            raw: False if the lines are already tokenized. Their case is then converted, but they are not split.
            first_line: The line number of ``lines[0]`` in error messages.

        Returns:
            The preprocessed text.

        Raises:
            ValidationError: A line or a sentence is too long.
        """
        if not raw:
            cased = parse_tokenized_source(lines, file_name, first_line).cased
            return SourceText(cased, self.apply_model_case(cased, Side.SOURCE), np.arange(len(lines) + 1), None)
        surface_tokens: list[Sequence[Token]] = []
        sentence_counts = []
        for line_number, line in enumerate(lines, first_line):
            validate_line_length(line, file_name, line_number)
            tokens = self._source_tokenizer.tokenize_with_spacing(line)
            is_version_1 = self.rules.version == TOKEN_RULES_V1
            sentences = [tokens] if is_version_1 else split_sentences(tokens, self.rule_languages[Side.SOURCE])
            validate_length(max(map(len, sentences)), MAX_TRANSLATED_TOKENS, file_name, line_number)
            surface_tokens += sentences
            sentence_counts.append(len(sentences))
        cased = Corpus.from_sentences([token.text for token in sentence] for sentence in surface_tokens)
        line_offsets = compute_offsets(sentence_counts)
        # The case is converted on whole lines, as in training.
        line_tokens = self.apply_model_case(replace(cased, offsets=cased.offsets[line_offsets]), Side.SOURCE)
        return SourceText(cased, replace(line_tokens, offsets=cased.offsets), line_offsets, surface_tokens)

    def postprocess(
        self, source: SourceText, decoder_input: Corpus, traces: Sequence[Sequence[TracePhrase]]
    ) -> list[str]:
        """Convert one translation of each sentence to output lines.

        Args:
            source: The preprocessed input.
            decoder_input: The sentences that were decoded: ``source.tokens``, or their pre-ordered `SourceBatch`.
            traces: The phrases of each sentence's translation.

        Returns:
            The translation of each input line, in the format of `postprocess_sentences`.
        """
        sentences = self.postprocess_sentences(source, decoder_input, list(enumerate(traces)))
        return [self.join_sentences(sentences[indices.start : indices.stop]) for indices in source.sentence_ranges]

    def postprocess_sentences(
        self, source: SourceText, decoder_input: Corpus, traces: Sequence[tuple[int, Sequence[TracePhrase]]]
    ) -> list[str]:
        """Convert hypotheses to text.

        Args:
            source: The preprocessed input.
            decoder_input: The sentences that were decoded: ``source.tokens``, or their pre-ordered `SourceBatch`.
            traces: The sentence index and the phrases of each hypothesis.

        Returns:
            Each hypothesis as recased and detokenized text if the input was raw, and otherwise as escaped tokens.
        """
        keep_placeholders = source.surface_tokens is not None and self.rules.version != TOKEN_RULES_V1
        batch = SourceBatch.from_corpus(decoder_input)
        hypotheses = [
            find_copied_tokens(
                batch.get_source_sentence(index),
                phrases,
                keep_placeholders,
                source.terms[index] if source.terms else (),
            )
            for index, phrases in traces
        ]
        if surface_tokens := source.surface_tokens:
            return self.postprocessor(
                [
                    OutputSentence(tokens, surface_tokens[index])
                    for tokens, (index, _) in zip(hypotheses, traces, strict=True)
                ]
            )
        unaligned_hypotheses = ([OutputToken(token.text, None) for token in tokens] for tokens in hypotheses)
        cased_hypotheses = (
            self.postprocessor.restore_case(tokens) if self.case == "true" else [token.text for token in tokens]
            for tokens in unaligned_hypotheses
        )
        return [escape(" ".join(words)) for words in cased_hypotheses]

    def join_sentences(self, sentences: Sequence[str]) -> str:
        """Join post-processed `sentences` into one line, with a space except after full-width final punctuation."""
        line = ""
        for sentence in filter(None, sentences):
            line += sentence if not line or line[-1] in "。？！" else f" {sentence}"
        return line

    @cached_property
    def postprocessor(self) -> Postprocessor:
        """The recaser and detokenizer of the target side."""
        source_language, target_language = self.rule_languages
        recaser, typography = read_recaser(self.recaser) if self.recaser else (None, Typography(target_language))
        restores_case = self.rules.version != TOKEN_RULES_V1 or self.case == "true"
        return Postprocessor(typography, recaser, self.case, restores_case, source_language != target_language)

    @cached_property
    def _source_tokenizer(self) -> Tokenizer | TokenizerV1:
        return self.create_tokenizer(Side.SOURCE)

    @cached_property
    def _truecasers(self) -> list[Truecaser]:
        return [Truecaser.read(path) for path in self.truecase_models]


def parse_tokenized_lines(lines: Sequence[str]) -> Corpus:
    """Split tokenized `lines` at their spaces, and decode Moses' escapes."""
    return Corpus.from_sentences([unescape(token) for token in split_tokens(line)] for line in lines)


def parse_tokenized_source(lines: Sequence[str], file_name: StrPath, first_line: int = 1) -> SourceText:
    """Read input that needs no preprocessing.

    Args:
        lines: Lines that are tokenized and in the model's case.
        file_name: The input's name in error messages.
        first_line: The line number of ``lines[0]`` in error messages.

    Returns:
        The text, with one sentence per line.

    Raises:
        ValidationError: A line has more than `MAX_TRANSLATED_TOKENS` tokens.
    """
    text = parse_tokenized_lines(lines)
    for line_number, length in enumerate(text.lengths.tolist(), first_line):
        validate_length(length, MAX_TRANSLATED_TOKENS, file_name, line_number)
    return SourceText(text, text, np.arange(len(lines) + 1), None)


def tokenize(text: str, lang: str) -> list[str]:
    """Tokenize raw text as `prepare` and `parse` do.

    >>> tokenize("L’Europe dit « oui ».", "fr")
    ["L'", 'Europe', 'dit', '"', 'oui', '"', '.']

    Args:
        text: The raw text.
        lang: Its language code.

    Returns:
        The tokens, in their original case and not escaped.

    Raises:
        ValidationError: `lang` does not have the form of a language code.
    """
    return _get_cached_tokenizer(resolve_language(lang)).tokenize(text)


def detokenize(tokens: str | Sequence[str], lang: str) -> str:
    """Join tokens by the spacing conventions that most languages share.

    >>> print(detokenize(["L'", "Europe", "dit", '"', "oui", '"', "?"], "fr"))
    L'Europe dit "oui" ?

    Args:
        tokens: The tokens, or one string of space-separated tokens.
        lang: Their language code.

    Returns:
        The text, in the case of `tokens`.

    Raises:
        ValidationError: `lang` does not have the form of a language code.
    """
    output_tokens = [
        OutputToken(token, None) for token in (split_tokens(tokens) if isinstance(tokens, str) else tokens) if token
    ]
    return Postprocessor(Typography(resolve_language(lang)))([OutputSentence(output_tokens)])[0]
