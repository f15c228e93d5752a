"""`Translator`, which loads a model once and translates strings, and the preprocessing of a model's input."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Lock
from typing import overload

from moses_integration.config.reader import MosesConfig, read_config
from moses_integration.decoder.constrained_order import apply_input_constraints
from moses_integration.decoder.settings import DEFAULT_POP_LIMIT, SearchSettings, XmlInputMode
from moses_integration.decoder.source import SourceBatch
from moses_integration.decoder.xml_reader import XmlReader
from moses_integration.runtime.io import StrPath
from treephrase.defaults import Case, Side
from treephrase.errors import ValidationError
from treephrase.model_directory import ModelFiles, load_text_pipeline, restore_pipeline_metadata
from treephrase.progress import resolve_thread_count
from treephrase.text.markup import MarkupPreprocessor
from treephrase.text.pipeline import TextPipeline, parse_tokenized_lines, parse_tokenized_source
from treephrase.text.source_text import ModelInput, SourceText
from treephrase.translation.decoder import open_decoder
from treephrase.translation.nbest import ModelOutput, Translation
from treephrase.validation.commands import validate_model_input, validate_raw_input
lazy from treephrase.parsing.user_trees import UserTrees
lazy from treephrase.preordering.preorderer import Preorderer
lazy from treephrase.text.glossary import Glossary
lazy from treephrase.training.glossary import load_glossary

_INPUT_NAME = "the text"  # replaces the file name in error messages
_LINES_PER_BATCH = 1_000


class InputPreprocessor:
    """Validates, tokenises and pre-orders input lines as a model requires. It is thread-safe.

    Args:
        config: The model's configuration.
        pipeline: The pipeline for raw text, or None if the input is already tokenised and cased.
        threads: The number of CPU threads for pre-ordering.
        input_trees: Files with parse trees of the input, which replace the parser of a pre-ordering model.
        device: The device for that parser.
        glossary: The terms whose translations are forced.
        xml_input: A mode that overrides the ``[xml-input]`` of `config`.

    Attributes:
        pipeline: The pipeline for raw text, or None.
        markup: The preprocessor of XML input, or None if markup is ordinary text.

    Raises:
        ValidationError: If `input_trees` are given for a model without a preorderer, or the XML mode is unknown.
    """

    def __init__(
        self,
        config: MosesConfig,
        pipeline: TextPipeline | None,
        threads: int,
        input_trees: Sequence[StrPath] = (),
        device: str = "cpu",
        glossary: Glossary | None = None,
        xml_input: XmlInputMode | None = None,
    ) -> None:
        self.pipeline = pipeline
        xml_reader = XmlReader.from_config(config, xml_input)
        self.markup = MarkupPreprocessor(xml_reader, pipeline, config.max_phrase_length) if xml_reader else None
        self._config = replace(config, metadata=pipeline.metadata) if pipeline else restore_pipeline_metadata(config)
        self._threads = threads
        self._device = device
        self._glossary = glossary
        self._preorderer = None
        self._preorder_lock = Lock()  # the parser sets torch's threads for the whole process
        if files := ModelFiles(config).list_preorderer_files():
            self._preorderer = Preorderer.read(*files)
        self._user_trees = None
        if input_trees:
            if not self._preorderer:
                raise ValidationError(
                    f"`input_trees` requires a pre-ordering model, but {config.name} has no preorderer"
                )
            self._user_trees = UserTrees(input_trees)

    def validate_input(self, lines: list[str], name: StrPath, side: Side = Side.SOURCE) -> None:
        """Check heuristically that lines have the language, the tokenisation and the casing that the model expects.

        Args:
            lines: The lines.
            name: The name of their file.
            side: `Side.SOURCE` for input, or `Side.TARGET` for references.

        Raises:
            ValidationError: If `lines` clearly differ from the model's side of the training corpus.
        """
        if self.markup and side == Side.SOURCE:
            lines = list(map(self.markup.strip_markup, lines))
        if self.pipeline:
            validate_raw_input(self._config, lines, name, side)
        else:
            suggestion = "pass `raw`=True, or tokenise and case the text as the model's corpus was"
            validate_model_input(self._config, parse_tokenized_lines(lines), name, side, suggestion)

    def tokenize_lines(self, lines: Sequence[str], name: StrPath, first_line: int = 1) -> SourceText:
        """Split raw lines into sentences, tokenise and case them; or split tokenised lines at spaces.

        Args:
            lines: The lines.
            name: The name of their file.
            first_line: The line number of the first, counting from 1.

        Returns:
            The sentences of each line.

        Raises:
            ValueError: If a sentence is too long, or XML markup is invalid.
        """
        if self.markup:
            return self.markup.preprocess(lines, name, first_line)
        if self.pipeline:
            return self.pipeline.preprocess(lines, name, first_line=first_line)
        return parse_tokenized_source(lines, name, first_line)

    def preorder_source(self, source: SourceText) -> ModelInput:
        """Apply the glossary and the model's preorderer, if there are any.

        Args:
            source: The result of `tokenize_lines`.

        Returns:
            `source` with its sentences as the decoder reads them.

        Raises:
            ValueError: If the user-supplied trees have none for a sentence.
        """
        if self._glossary:
            source = self._glossary.constrain_source(source)
        sentences = self._apply_preorderer(source)
        return ModelInput(
            source, apply_input_constraints(sentences, source.constraints) if source.constraints else sentences
        )

    def _apply_preorderer(self, source: SourceText) -> SourceBatch:
        if not self._preorderer:
            return SourceBatch.from_corpus(source.tokens)
        trees = self._user_trees.find_trees(source) if self._user_trees else None
        with self._preorder_lock:
            return self._preorderer(source.tokens, self._threads, source.cased, trees, self._device)

    def validate_line(self, line: str, name: StrPath, line_number: int) -> None:
        """Check that a line can be translated.

        Args:
            line: The line.
            name: The name of its file.
            line_number: Its number in that file, from 1.

        Raises:
            ValueError: If the line is too long or has invalid markup, or the user-supplied trees have none for it.
        """
        source = self.tokenize_lines([line], name, line_number)
        if self._user_trees:
            self._user_trees.find_trees(source)


class Translator:
    """Translates with the model of a moses.ini. Several threads may share one.

    Args:
        config: The path of the moses.ini.
        raw: Whether input and output are ordinary text. If False, both are tokenised and have Moses' escapes.
        source_lang: The source language of raw text, for a model that does not record it.
        target_lang: The target language of raw text, for a model that does not record it.
        case: The casing of the model's corpus, for a model that does not record it.
        glossary: A TSV, CSV or TBX file of terms, whose translations the output must use.
        xml_input: How Moses' XML markup in the input is read: ``exclusive``, ``inclusive``, ``constraint``, ``ignore``
            or ``pass-through``. The default is the ``[xml-input]`` of `config`, or else ``pass-through``.
        pop_limit: The maximum number of hypotheses that are scored for each stack.
        distortion_limit: A limit that overrides the one in `config`, or -1 for no limit.
        moses: A Moses installation or program that decodes instead of the built-in decoder.
        threads: The number of threads, by default one for each CPU.
        trust_input: Whether to skip the checks of the input's language and tokenisation.

    Raises:
        ValueError: If a parameter is out of range, or the model or the glossary is invalid or unsupported.
        OSError: If a file cannot be read.
    """

    def __init__(
        self,
        config: StrPath,
        *,
        raw: bool = True,
        source_lang: str | None = None,
        target_lang: str | None = None,
        case: Case | None = None,
        glossary: StrPath | None = None,
        xml_input: XmlInputMode | None = None,
        pop_limit: int = DEFAULT_POP_LIMIT,
        distortion_limit: int | None = None,
        moses: StrPath | None = None,
        threads: int | None = None,
        trust_input: bool = False,
    ) -> None:
        model = read_config(config)
        self._search = SearchSettings(pop_limit, distortion_limit)
        self._threads = resolve_thread_count(threads)
        self._validates_input = not trust_input
        pipeline = load_text_pipeline(model, source_lang, target_lang, case) if raw else None
        terms = load_glossary(glossary, model, pipeline, source_lang, target_lang, case) if glossary else None
        self._preprocessor = InputPreprocessor(model, pipeline, self._threads, glossary=terms, xml_input=xml_input)
        self._decoder = open_decoder(model, moses)
        if not moses:
            self.translate("a")  # a warm-up call, so that lazy initialisation happens here and in one thread

    @overload
    def translate(self, text: str) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def translate(self, text: Sequence[str]) -> list[str]: ...
    @overload
    def translate(self, text: str, n_best: int) -> list[Translation]: ...  # type: ignore[overload-overlap]
    @overload
    def translate(self, text: Sequence[str], n_best: int) -> list[list[Translation]]: ...
    def translate(self, text: str | Sequence[str], n_best: int | None = None) -> object:
        """Translate a string, or each string of a sequence.

        Args:
            text: The source text. Its line breaks are preserved, but with `n_best` they are read as spaces.
            n_best: The maximum number of translations of each string, or None for only the text of the best.

        Returns:
            For a string, its translation; or with `n_best`, a list of `Translation` records, best first. For a
            sequence, a list with that result for each string.

        Raises:
            TypeError: If an item of `text` is not a string.
            ValueError: If `n_best` is out of range, a sentence is too long, XML markup is invalid, or `text` is in
                another language or tokenisation than the model's.
        """
        if isinstance(text, str):
            return self._translate_strings([text], n_best)[0]
        return self._translate_strings(list(text), n_best)

    def _translate_strings(self, texts: list[str], n_best: int | None) -> list[str] | list[list[Translation]]:
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(f"item {index} of `text` must be a str, got {type(text).__name__}")
        if n_best is not None:
            search = replace(self._search, n_best=n_best)
            lines = [text.replace("\r\n", " ").replace("\n", " ") for text in texts]
            return [
                translations
                for output in self._decode_lines(lines, search)
                for translations in output.build_translations(n_best)
            ]
        lines_by_text = [text.replace("\r\n", "\n").split("\n") for text in texts]
        outputs = self._decode_lines([line for lines in lines_by_text for line in lines], self._search)
        translated_lines = (line for output in outputs for line in output.format_best_lines())
        return ["\n".join([next(translated_lines) for _ in lines]) for lines in lines_by_text]

    def _decode_lines(self, lines: list[str], search: SearchSettings) -> list[ModelOutput]:
        """Decode `lines` in batches. All are tokenised and validated before the first batch is decoded."""
        starts = range(0, len(lines), _LINES_PER_BATCH)
        sources = [
            self._preprocessor.tokenize_lines(lines[start : start + _LINES_PER_BATCH], _INPUT_NAME, start + 1)
            for start in starts
        ]
        if self._validates_input:
            self._preprocessor.validate_input(lines, _INPUT_NAME)
        outputs = []
        for source in sources:
            model_input = self._preprocessor.preorder_source(source)
            lists = self._decoder.translate(
                model_input.sentences, search, threads=min(self._threads, len(model_input.sentences))
            )
            outputs.append(ModelOutput(model_input, lists, self._preprocessor.pipeline))
        return outputs
