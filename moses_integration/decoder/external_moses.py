"""Decoding with an external Moses installation, which runs as a subprocess."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from moses_integration.config.paths import encode_path, is_moses_readable
from moses_integration.config.reader import TEXT_TABLE, MosesConfig, Weights
from moses_integration.decoder.nbest_lists import NBestLists, TracePhrase, parse_trace
from moses_integration.decoder.settings import DEFAULT_SEARCH, SearchSettings, with_standard_io
from moses_integration.decoder.source import SourceBatch
from moses_integration.decoder.xml_writer import MosesInput, add_markup
from moses_integration.phrase_table.format_detection import uses_escapes
from moses_integration.runtime.io import StrPath, iter_lines
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus
from moses_integration.text.escapes import split_tokens, unescape

_EXECUTABLE_PATHS = ("bin/moses", "bin/moses2", "moses", "moses2", "")
_LOG_TAIL_LINES = 8
_MBR_SECTIONS = ("minimum-bayes-risk", "consensus-decoding")  # these select the output from the n-best list
_DEFAULT_MBR_SIZE = 200


def find_moses(installation: StrPath) -> Path:
    """Locate the decoder executable, preferring ``moses`` to ``moses2``.

    Args:
        installation: The directory of a Moses installation, its ``bin`` directory, or the executable itself.

    Returns:
        The absolute path of the executable.

    Raises:
        ValidationError: If `installation` has no such executable.
    """
    for relative_path in _EXECUTABLE_PATHS:
        if (executable := Path(installation, relative_path)).is_file() and os.access(executable, os.X_OK):
            return executable.absolute()
    raise ValidationError(f"{installation} is not a Moses installation: it has no executable bin/moses or bin/moses2")


def is_model_escaped(config: MosesConfig) -> bool:
    """Return whether the first text phrase table of `config` uses Moses' escapes, or True if there is none."""
    return all(uses_escapes(config.get_file(table)) for table in config.get_features(TEXT_TABLE)[:1])


class _NBestEntry(NamedTuple):
    """A parsed line of an n-best list."""

    phrases: list[TracePhrase]
    features: dict[str, list[float]]
    total_score: float


class ExternalMosesDecoder:
    """A `Decoder` that runs moses or moses2 once for each text.

    It selects cube pruning unless the configuration has a ``[search-algorithm]``. moses2 reports the segmentation of
    only its best translation, so each of its other hypotheses is returned as a single phrase. Constraints are
    passed as XML input.

    Args:
        config: The model's configuration.
        executable: The result of `find_moses`.
        format_input: Serialises a text's tokens as Moses' input. By default, they are escaped if the model's are.
        is_escaped: Whether forced translations get Moses' escapes, if there is a `format_input`. The tables may then
            have a format in which that cannot be detected.

    Attributes:
        config: The configuration that Moses gets, without the sections that change its input or output format.

    Raises:
        ValidationError: If `config` enables lattice minimum Bayes risk decoding, or an input type other than text.
    """

    def __init__(
        self,
        config: MosesConfig,
        executable: Path,
        format_input: Callable[[Corpus], bytes] | None = None,
        is_escaped: bool = True,
    ) -> None:
        if config.is_enabled("lminimum-bayes-risk"):
            raise ValidationError(
                f"{config.name}: [lminimum-bayes-risk] is not supported, since Moses then reports no feature values; "
                "use [minimum-bayes-risk], or run Moses directly"
            )
        self.config = with_standard_io(config)
        self._executable = executable
        paths = [config.get_file(feature) for feature in config.features if "path" in feature.arguments]
        self._working_directory = paths[0].parent if paths else Path.cwd()
        self._is_escaped = is_escaped if format_input else is_model_escaped(config)
        self._format_input = format_input or partial(Corpus.to_bytes, escaped=self._is_escaped)

    def validate_features(self) -> None:
        """Check, without loading the tables, that this build of Moses has all features and arguments of the model.

        Raises:
            ChildProcessError: If Moses rejects the configuration.
        """
        if self._executable.name == "moses2":  # it cannot check a configuration without loading the model
            return
        with TemporaryDirectory() as directory:
            config_path = self._write_config(self.config, Path(directory))
            command = [str(self._executable), "-f", str(config_path), "-v", "0", "-show-weights"]
            self._run_moses(command, Path(os.devnull), Path(directory, "log"), None)

    def translate(
        self,
        text: Corpus,
        search: SearchSettings = DEFAULT_SEARCH,
        *,
        weights: Weights | None = None,
        threads: int = 1,
        advance: Callable[[int], object] | None = None,
    ) -> NBestLists:
        """Translate sentences in one run of Moses.

        Args:
            text: A `SourceBatch`, or a plain `Corpus` for unconstrained sentences.
            search: The search settings.
            weights: Weights that override those of `config`.
            threads: The number of threads of Moses.
            advance: A callback that receives 1 for each line that Moses prints.

        Returns:
            An n-best list for each sentence, without sparse features.

        Raises:
            ValidationError: If `text` has constraints that Moses cannot apply.
            ChildProcessError: If Moses fails, or omits a sentence.
        """
        nonempty = np.flatnonzero(text.lengths)  # moses2 writes no n-best entry for an empty line
        if not len(nonempty):
            return self._build_nbest_lists({}, len(text))
        config = self.config.with_weights(weights or {})
        if search.distortion_limit is not None:
            config = config.with_sections({"distortion-limit": [str(search.distortion_limit)]})
        constraints = text.constraints if isinstance(text, SourceBatch) else None
        moses_input = add_markup(
            MosesInput(self._format_input(text.select(nonempty)), config),
            [constraints[index] for index in nonempty.tolist()] if constraints else (),
            self._is_escaped,
            self._executable.name == "moses2",
        )
        with TemporaryDirectory() as directory:
            input_path, nbest_path, log_path = (Path(directory, name) for name in ("input", "n-best", "log"))
            config_path = self._write_config(moses_input.config, Path(directory))
            input_path.write_bytes(moses_input.content)
            command = self._build_command(config_path, nbest_path, search, threads)
            output_lines = self._run_moses(command, input_path, log_path, advance)
            entries = _read_nbest_file(nbest_path, output_lines, text.lengths[nonempty].tolist())
        if len(entries) != len(nonempty):
            raise ChildProcessError(f"{self._executable} translated {len(entries):,} of {len(nonempty):,} sentences")
        lists = self._build_nbest_lists(dict(zip(nonempty.tolist(), entries, strict=True)), len(text))
        return lists.truncate_lists(search.n_best)  # moses2 writes one more hypothesis than requested

    def _write_config(self, config: MosesConfig, directory: Path) -> Path:
        """Write `config` as a moses.ini to the temporary `directory`, and return its path."""
        config = _replace_unreadable_paths(config, directory)
        config_path = directory / "moses.ini"
        config_path.write_text("\n".join([*config.format_lines(self._working_directory), ""]), "utf-8")
        return config_path

    def _build_command(self, config_path: Path, nbest_path: Path, search: SearchSettings, threads: int) -> list[str]:
        nbest_size = search.n_best
        if any(map(self.config.is_enabled, _MBR_SECTIONS)):
            nbest_size = max(nbest_size, self.config.get_integer("mbr-size", _DEFAULT_MBR_SIZE))
        command = [self._executable, "-f", config_path, "-threads", max(threads, 1)]
        command += ["-n-best-list", nbest_path, nbest_size, "distinct"]
        if "search-algorithm" not in self.config.sections:
            command += ["-search-algorithm", 1, "-cube-pruning-pop-limit", search.pop_limit]
        return [*map(str, command), "-report-segmentation"]

    def _run_moses(
        self, command: list[str], input_path: Path, log_path: Path, advance: Callable[[int], object] | None
    ) -> list[str]:
        """Run `command` on `input_path`, with its standard error in `log_path`, and return its output lines."""
        output_lines = []
        with (
            input_path.open("rb") as stdin,
            log_path.open("wb") as stderr,
            subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, cwd=self._working_directory
            ) as process,
        ):
            try:
                for line in process.stdout or ():
                    output_lines.append(line.decode().rstrip("\n"))
                    if advance:
                        advance(1)
                process.wait()
            finally:
                process.kill()
        if process.returncode:
            log_tail = "\n".join(log_path.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINES:])
            raise ChildProcessError(f"{self._executable} exited with status {process.returncode}:\n{log_tail}")
        return output_lines

    def _build_nbest_lists(self, entries_by_sentence: dict[int, list[_NBestEntry]], sentence_count: int) -> NBestLists:
        """Convert entries to arrays, without sparse features. A sentence without entries gets the empty translation."""
        features = self.config.without_feature_types({"UnknownWordPenalty"}).features
        dense_features = {feature.name: [0.0] * self.config.get_score_count(feature) for feature in features}
        reported_features = next((entries[0].features for entries in entries_by_sentence.values()), dense_features)
        zero_features = {
            name: [0.0] * len(values) for name, values in reported_features.items() if name in dense_features and values
        }
        empty_entry = _NBestEntry([], zero_features, 0.0)
        lists = [entries_by_sentence.get(sentence, [empty_entry]) for sentence in range(sentence_count)]
        entries = [entry for nbest_list in lists for entry in nbest_list]
        spans = [(start, end, len(words)) for entry in entries for words, start, end in entry.phrases]
        return NBestLists(
            text=Corpus.from_sentences(_get_target_words(entry.phrases) for entry in entries),
            offsets=compute_offsets([len(nbest_list) for nbest_list in lists]),
            features={
                name: np.array([entry.features[name] for entry in entries]).reshape(len(entries), len(zeros))
                for name, zeros in zero_features.items()
            },
            total_scores=np.array([entry.total_score for entry in entries]),
            spans=np.array(spans, np.int32).reshape(-1, 3),
            span_offsets=compute_offsets([len(entry.phrases) for entry in entries]),
        )


def _replace_unreadable_paths(config: MosesConfig, directory: Path) -> MosesConfig:
    """Return `config` with a symbolic link in `directory` for each path that Moses cannot parse."""
    features = list(config.features)
    for index, feature in enumerate(features):
        path = Path(feature.arguments.get("path", "")).absolute()
        if "path" not in feature.arguments or is_moses_readable(path):
            continue
        symlink = directory / str(index)
        if is_moses_readable(path.name):  # a binarised model can be several files with this name as their prefix
            symlink.symlink_to(path.parent)
            symlink /= path.name
        else:
            target = config.get_file(feature)
            symlink = symlink.with_suffix(encode_path(target.suffix))
            symlink.symlink_to(target.absolute())
        features[index] = feature.with_arguments({"path": symlink})
    return replace(config, features=features)


def _read_nbest_file(path: Path, output_lines: list[str], source_lengths: list[int]) -> list[list[_NBestEntry]]:
    """Return the entries of each sentence that occurs in the n-best file at `path`.

    The translation in `output_lines` comes first. With minimum Bayes risk decoding, it need not have the best score.
    """
    lists: dict[int, list[_NBestEntry]] = defaultdict(list)
    output_traces = dict(enumerate(map(parse_trace, output_lines)))
    for line in iter_lines(path):
        sentence_id, text, features, total_score, *_ = line.split("|||")
        sentence = int(sentence_id)
        phrases = parse_trace(text) or [TracePhrase(split_tokens(unescape(text)), 0, source_lengths[sentence])]
        entry = _NBestEntry(phrases, _parse_feature_values(features), float(total_score))
        if output_traces.get(sentence) and _get_target_words(output_traces[sentence]) == _get_target_words(phrases):
            lists[sentence].insert(0, entry._replace(phrases=output_traces.pop(sentence)))
        else:
            lists[sentence].append(entry)
    return [lists[sentence] for sentence in sorted(lists)]


def _get_target_words(phrases: list[TracePhrase]) -> list[str]:
    return [word for phrase in phrases for word in phrase.words]


def _parse_feature_values(text: str) -> dict[str, list[float]]:
    """Parse the feature field of an n-best line, such as ``LM0= -4.2 TranslationModel0= -1 -2``."""
    features: dict[str, list[float]] = {}
    values: list[float] = []
    for token in text.split():
        if token.endswith("="):
            values = features.setdefault(token[:-1], [])
        else:
            values.append(float(token))
    return features
