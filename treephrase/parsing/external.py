"""External parsers: a spaCy pipeline, which needs the extra ``spacy``, or any parser whose trees the user supplies.

A small file represents each, so that stages and model directories treat it like any parser file. That file is
untrusted, and loading a spaCy pipeline runs code. It may therefore name only a package that is installed as a spaCy
pipeline, or a directory that the user has passed as a parser before.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any
lazy from importlib.metadata import entry_points

import numpy as np

from moses_integration.runtime.array_cache import get_cache_directory, write_cache_file
from moses_integration.runtime.io import StrPath
from moses_integration.text.languages import is_language_code, resolve_language
from parser.bundled_models import BUNDLED_PARSERS, find_parser_file
from parser.common.safetensors_io import create_corrupt_file_error, dump_arrays, has_model_type, open_arrays
from parser.trees.dependencies import NO_HEAD, ROOT_RELATION, UNSPECIFIED_RELATION, DependencyTree, to_constituency_tree
from parser.trees.tree import Tree
from treephrase.errors import ValidationError
lazy from moses_integration.text.corpus import Corpus
lazy from parser.trees.conll import sanitize_label

USER_TREES = "given"
"""The parser name which declares that the user supplies the trees of each input."""
SPACY_PREFIX = "spacy:"

_MODEL_TYPE = "external parser"
_UNUSED_COMPONENTS = ("ner", "lemmatizer", "trainable_lemmatizer", "senter", "sentencizer", "textcat")
_SENTENCES_PER_BATCH = 256
_CACHE_SUBDIRECTORY = "parsers"
_TRUSTED_PARSERS: set[ExternalParser] = set()  # the cache may be read-only
_SYS_PATH_LOCK = threading.Lock()


@dataclass(frozen=True)
class ExternalParser:
    """The content of an external parser file.

    Attributes:
        pipeline: The package name or absolute directory of a spaCy pipeline, or None if the user supplies trees.
        release: The pipeline's version. A new one invalidates cached trees.
    """

    pipeline: str | None = None
    release: str | None = None

    @classmethod
    def read(cls, path: Path) -> ExternalParser | None:
        """Return the content of the file `path`, or None if it is another type of file."""
        if not has_model_type(path, _MODEL_TYPE):
            return None
        with open_arrays(path, _MODEL_TYPE) as (header, _):
            if not isinstance(header["pipeline"], str | None):
                raise create_corrupt_file_error(path, _MODEL_TYPE)
            return cls(header["pipeline"], header["release"])

    def write_to_cache(self) -> Path:
        """Write the file to the cache, which also records that the user trusts its pipeline, and return its path."""
        content = dump_arrays(_MODEL_TYPE, asdict(self), {"nothing": np.zeros(1, np.uint8)})
        _TRUSTED_PARSERS.add(self)
        return write_cache_file(_CACHE_SUBDIRECTORY, ".safetensors", content)


def find_bundled_name(name: StrPath) -> str | None:
    """Return the key of the bundled parser that a name selects.

    Args:
        name: A language code in any spelling, such as ``fr``, ``fra`` or ``fr-CA``, ``universal``, or a path.

    Returns:
        The key in `BUNDLED_PARSERS`, or None if `name` selects no bundled parser.
    """
    key = str(name).lower()
    if key not in BUNDLED_PARSERS and is_language_code(key) and not Path(name).is_file():
        key = resolve_language(key)
    return key if key in BUNDLED_PARSERS else None


def is_named_parser(parser: object) -> bool:
    """Return whether `parser` is the name of a parser rather than a path."""
    return isinstance(parser, str) and (
        parser == USER_TREES or parser.startswith(SPACY_PREFIX) or bool(find_bundled_name(parser))
    )


def find_parser(name: StrPath) -> Path:
    """Return the file of a parser.

    Args:
        name: A bundled parser's name, a parser file, `USER_TREES`, or ``spacy:NAME``. Only a string names a spaCy
            pipeline, never a path object, which may come from a model's configuration.

    Raises:
        ValueError: There is no such parser.
    """
    if name == USER_TREES:
        return ExternalParser().write_to_cache()
    if isinstance(name, str) and name.startswith(SPACY_PREFIX):
        pipeline = name.removeprefix(SPACY_PREFIX)
        if Path(pipeline, "config.cfg").is_file():
            pipeline = str(Path(pipeline).absolute())
        with _restrict_imports():
            version = _load_pipeline(pipeline).meta["version"]
        return ExternalParser(pipeline, version).write_to_cache()
    return find_parser_file(find_bundled_name(name) or name)


def requires_user_trees(parser: Path) -> bool:
    """Return whether the file `parser` says that the user supplies the trees."""
    return ExternalParser.read(parser) == ExternalParser()


def validate_pipeline(pipeline: str, path: Path) -> None:
    """Reject a pipeline directory that the user has never named. A package name is validated when it is loaded.

    Args:
        pipeline: The pipeline that an external parser file names.
        path: That file, for the error message.

    Raises:
        ValidationError: `pipeline` is neither a package name nor the directory of an earlier ``spacy:`` argument.
    """
    if pipeline.isidentifier() or any(parser.pipeline == pipeline for parser in _iter_trusted_parsers()):
        return
    raise ValidationError(
        f"{path} names the spaCy pipeline directory {pipeline!r}, and loading a pipeline can run code; if you trust "
        f"it, parse any text with the parser {SPACY_PREFIX + pipeline!r} once"
    )


def _iter_trusted_parsers() -> Iterator[ExternalParser]:
    """Yield the external parsers that the user has named, in this process or as recorded in the cache."""
    yield from tuple(_TRUSTED_PARSERS)
    with suppress(OSError):
        for file in get_cache_directory().with_name(_CACHE_SUBDIRECTORY).glob("*.safetensors"):
            with suppress(ValueError):  # a corrupt record trusts nothing
                if parser := ExternalParser.read(file):
                    yield parser


@contextmanager
def _restrict_imports(*directories: Path) -> Iterator[None]:
    """Hide the modules and entry points in `directories` and in the working directory, which may hold a model.

    spaCy imports plug-ins from all of `sys.path`.
    """
    excluded = {directory.resolve() for directory in (*directories, Path.cwd())}
    with _SYS_PATH_LOCK:
        original_path = sys.path
        sys.path = [entry for entry in original_path if Path(entry).resolve() not in excluded]
        try:
            yield
        finally:
            sys.path = original_path


@cache
def _load_pipeline(pipeline: str) -> Any:
    """Load `pipeline`, which is an absolute directory or the name of a package that registers a spaCy pipeline."""
    try:
        import spacy
    except ImportError:
        raise ValidationError("a spaCy parser needs the extra 'spacy': pip install '.[spacy]'") from None
    packages = entry_points(group="spacy_models")
    if pipeline in packages.names:
        loaded = packages[pipeline].load().load(exclude=_UNUSED_COMPONENTS)
    elif Path(pipeline).is_absolute() and Path(pipeline, "config.cfg").is_file():
        loaded = spacy.load(Path(pipeline), exclude=_UNUSED_COMPONENTS)
    else:
        suggestion = f"; try: python -m spacy download {pipeline}" if pipeline.isidentifier() else ""
        raise ValidationError(f"{pipeline!r} is neither an installed spaCy pipeline nor a directory of one{suggestion}")
    if not loaded.has_pipe("parser"):
        raise ValidationError(f"the spaCy pipeline {pipeline!r} has no parser")
    return loaded


class SpacyParser:
    """A spaCy pipeline with the interface of `NeuralParser`. Each sentence gets one tree, over exactly its tokens.

    Args:
        pipeline: The name of an installed pipeline, or the absolute path of a trusted pipeline directory.
        model_directory: The directory of the file that names the pipeline. Nothing is imported from it.
    """

    is_dependency_parser = True

    def __init__(self, pipeline: str, model_directory: Path) -> None:
        with _restrict_imports(model_directory):
            self._pipeline = _load_pipeline(pipeline)
        self.language: str = self._pipeline.lang

    @property
    def tags(self) -> Sequence[str]:
        """The universal POS tags, and those of the pipeline's tagger."""
        from spacy.parts_of_speech import IDS

        return [*IDS, *map(sanitize_label, self._pipeline.pipe_labels.get("tagger", ()))]

    def parse(self, sentences: Sequence[Sequence[str]], threads: int = 1) -> list[Tree]:
        """Return a tree for each of the tokenised `sentences`. `threads` is ignored."""
        from spacy.tokens import Doc

        documents = (
            Doc(self._pipeline.vocab, words=list(words), sent_starts=[k == 0 for k in range(len(words))])
            for words in sentences
        )
        parsed = self._pipeline.pipe(documents, batch_size=_SENTENCES_PER_BATCH)
        return [to_constituency_tree(_extract_dependency_tree(document)) for document in parsed]

    def encode_words(self, text: Corpus) -> list[np.ndarray]:
        """Return no features: spaCy encodes the words of `text` while it parses."""
        return []

    def parse_to_lines(self, text: Corpus, threads: int = 1, features: Sequence[np.ndarray] = ()) -> bytes:
        """Return a line with a bracketed tree for each sentence of `text`. `threads` and `features` are ignored."""
        return "".join(f"{tree}\n" for tree in self.parse(list(text))).encode()


def _extract_dependency_tree(document: Any) -> DependencyTree:
    """Convert a spaCy `document`, in which a root is its own head. Additional roots are attached to the first."""
    roots = [token.i for token in document if token.head.i == token.i]
    heads = [token.head.i for token in document]
    relations = [sanitize_label(token.dep_.partition(":")[0] or UNSPECIFIED_RELATION) for token in document]
    for root in roots:
        heads[root] = NO_HEAD if root == roots[0] else roots[0]
        relations[root] = ROOT_RELATION if root == roots[0] else UNSPECIFIED_RELATION
    tags = [sanitize_label(token.pos_ or token.tag_ or "X") for token in document]
    return DependencyTree([token.text for token in document], tags, heads, relations)
