"""Selecting the parser for a language, and loading it with its search settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from moses_integration.runtime.io import StrPath
from moses_integration.text.languages import resolve_language
from parser.bundled_models import UNIVERSAL_PARSER_PATH, get_default_parser, get_download_notice
from treephrase.errors import ValidationError
from treephrase.io.atomic import to_path_list
from treephrase.parsing.external import (
    SPACY_PREFIX,
    USER_TREES,
    ExternalParser,
    SpacyParser,
    find_bundled_name,
    find_parser,
    validate_pipeline,
)
from treephrase.progress import Progress
lazy from moses_integration.text.corpus import Corpus
lazy from parser.inference import NeuralParser
lazy from parser.serialization import load_network, load_reranker

NO_PARSER = "none"
"""The parser name that disables a language's bundled parser."""


@dataclass(frozen=True)
class ParserOptions:
    """The selection of a parser and its search settings. The parser is loaded on first use.

    Attributes:
        model: A bundled parser's language, ``universal``, a parser file or ``spacy:NAME``, or a list for an ensemble.
        beam: The beam width, or None for the model's.
        length_control: Whether the search masks actions that lead to no tree, or None for the model's setting.
        reranker: A reranker file, which rescores the trees of the beam.
        rerank_weight: The interpolation weight of the reranker's score against the parser's.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        precision: The number format of the parser's computation.
    """

    model: StrPath | Sequence[StrPath]
    beam: int | None = None
    length_control: bool | None = None
    reranker: StrPath | None = None
    rerank_weight: float = 1.0
    device: str = "auto"
    precision: str = "auto"

    @property
    def files(self) -> list[Path]:
        """The parser file of each entry of `model`."""
        return [find_parser(name) for name in to_path_list(self.model)]

    @cached_property
    def parser(self) -> NeuralParser | SpacyParser:
        """The loaded parser. Invalid options or files raise ValueError."""
        if not (files := self.files):
            raise ValidationError("`model` must name at least one parser")
        if pipeline := self._find_spacy_pipeline():
            return SpacyParser(pipeline, files[0].absolute().parent)

        networks = [load_network(file, self.device, self.precision) for file in files]
        reranker = load_reranker(Path(self.reranker), self.device) if self.reranker else None
        return NeuralParser(networks, self.beam, self.length_control, reranker, self.rerank_weight)

    def _find_spacy_pipeline(self) -> str | None:
        """Return the validated spaCy pipeline that `model` names, or None for a treephrase parser."""
        files = self.files
        if not (external := ExternalParser.read(files[0])):
            return None
        if not external.pipeline:
            raise ValidationError(f"the parser {USER_TREES!r} cannot parse; supply the trees with `source_trees`")
        if len(files) > 1 or self.beam or self.reranker:
            raise ValidationError("a spaCy pipeline takes no `beam` or `reranker`, and cannot be in an ensemble")
        validate_pipeline(external.pipeline, files[0])
        return external.pipeline

    def prepare_for_workers(self) -> ParserOptions:
        """Return equivalent options for a cluster's workers, whose caches do not record the trusted directories."""
        pipeline = self._find_spacy_pipeline()
        return replace(self, model=SPACY_PREFIX + pipeline) if pipeline and Path(pipeline).is_absolute() else self

    def report_downloads(self, progress: Progress) -> None:
        """Report to `progress` what loading the parser may download."""
        for notice in filter(None, map(get_download_notice, self.files)):
            progress.note(notice)

    @property
    def language(self) -> str:
        """The language whose tokeniser prepares the parser's input. One bundled file may serve several languages."""
        name = find_bundled_name(to_path_list(self.model)[0])
        return name if name and len(name) == 2 else self.parser.language

    def validate_dependency_parser(self) -> None:
        """Check that the parser produces dependencies.

        Raises:
            ValidationError: It is a constituency parser.
        """
        if not self.parser.is_dependency_parser:
            raise ValidationError(
                f"the parser {to_path_list(self.model)[0]} was trained on bracketed trees, so it produces no "
                "dependencies; train one on CoNLL-U with train-parser"
            )

    def parse_shard(self, threads: int, shard: Corpus) -> bytes:
        """Return a line with a bracketed tree for each sentence of `shard`, using `threads` threads."""
        return self.parser.parse_to_lines(shard, threads)


def resolve_parser_file(name: StrPath | None, language: str) -> Path | None:
    """Select the parser for one language of a corpus.

    Args:
        name: The user's parser, as for `find_parser`; `NO_PARSER`; or None for the bundled parser of `language`.
        language: The language code.

    Returns:
        The absolute path of the parser file, or None if there is no parser.

    Raises:
        ValueError: The parser `name` does not exist.
    """
    if name == NO_PARSER:
        return None
    return find_parser(name).absolute() if name else get_default_parser(resolve_language(language))


def resolve_analysis_parser(name: StrPath | None, language: str) -> Path | None:
    """Select the parser for an error analysis. The universal parser is no default: it is slow and needs a download.

    Args:
        name: The user's parser, as for `resolve_parser_file`.
        language: The language code.

    Returns:
        The absolute path of the parser file, or None if there is no parser or `name` is `USER_TREES`.

    Raises:
        ValueError: The parser `name` does not exist.
    """
    file = resolve_parser_file(name, language)
    return None if name == USER_TREES or (file == UNIVERSAL_PARSER_PATH and not name) else file
