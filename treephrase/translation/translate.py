"""The `translate` command: incremental translation of a file or a stream.

Input is read in blocks as it becomes available. Each block is validated and split into batches, and each batch is
preprocessed, decoded and written before the next.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from moses_integration.config.reader import read_config
from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.decoder.settings import DEFAULT_POP_LIMIT, SearchSettings, XmlInputMode
from moses_integration.decoder.source import SourceBatch
from moses_integration.decoder.xml_writer import MosesInput, add_markup
from moses_integration.runtime.io import StrPath, read_blocks
from treephrase.defaults import Case
from treephrase.errors import ValidationError
from treephrase.io.atomic import (
    is_standard_output,
    is_stream,
    join_lines,
    open_output,
    to_path_list,
    validate_outputs_are_not_inputs,
)
from treephrase.model_directory import ModelFiles, load_text_pipeline
from treephrase.progress import SILENT, Progress, resolve_thread_count
from treephrase.text.source_text import ModelInput
from treephrase.translation.decoder import open_decoder, write_for_moses
from treephrase.translation.nbest import ModelOutput
from treephrase.translation.translator import InputPreprocessor
lazy from parser.common.devices import resolve_device
lazy from treephrase.corpus.wmt import is_test_set_start, parse_text_variants
lazy from treephrase.training.glossary import load_glossary

_MAX_LINES_PER_THREAD = 512
_VALIDATION_SAMPLE_LINES = 100  # the language and the tokenisation are validated until this many lines have been read


class _LineBlock(NamedTuple):
    """Consecutive input lines.

    Attributes:
        first_line_number: The line number of the first, counting from 1.
        lines: The lines, without line terminators.
    """

    first_line_number: int
    lines: list[str]


def translate(
    config: StrPath,
    text: StrPath = "-",
    output: StrPath = "-",
    *,
    raw: bool = False,
    source_lang: str | None = None,
    target_lang: str | None = None,
    case: Case | None = None,
    input_trees: StrPath | Sequence[StrPath] = (),
    glossary: StrPath | None = None,
    xml_input: XmlInputMode | None = None,
    input_only: bool = False,
    for_moses: StrPath | None = None,
    n_best_list: tuple[StrPath, int] | None = None,
    pop_limit: int = DEFAULT_POP_LIMIT,
    distortion_limit: int | None = None,
    moses: StrPath | None = None,
    device: str = "auto",
    threads: int | None = None,
    trust_input: bool = False,
    progress: Progress = SILENT,
) -> None:
    """Translate each line of a file or a stream, as it arrives.

    A file with an invalid line is rejected before any translation. On a stream, all lines before the first invalid one
    are translated.

    Args:
        config: The path of the moses.ini.
        text: The input file, or ``-`` for standard input.
        output: The output file, or ``-`` for standard output.
        raw: Whether input and output are ordinary text. If False, both are tokenised and have Moses' escapes.
        source_lang: The source language of raw text, for a model that does not record it.
        target_lang: The target language of raw text, for a model that does not record it.
        case: The casing of the model's corpus, for a model that does not record it.
        input_trees: Files with parse trees of the input, which replace the parser of a pre-ordering model.
        glossary: A TSV, CSV or TBX file of terms, whose translations the output must use.
        xml_input: How Moses' XML markup in the input is read: ``exclusive``, ``inclusive``, ``constraint``, ``ignore``
            or ``pass-through``. The default is the ``[xml-input]`` of `config`, or else ``pass-through``.
        input_only: Whether to write the preprocessed input to `output` instead of its translation.
        for_moses: A directory that receives the files with which a stock Moses translates the input. Nothing is
            translated then.
        n_best_list: A file for n-best lists in Moses' format, and their size.
        pop_limit: The maximum number of hypotheses that are scored for each stack.
        distortion_limit: A limit that overrides the one in `config`, or -1 for no limit.
        moses: A Moses installation or program that decodes instead of the built-in decoder.
        device: The device for the parser of a pre-ordering model.
        threads: The number of threads, by default one for each CPU.
        trust_input: Whether to skip the checks of the input's language and tokenisation.
        progress: The receiver of progress reports.

    Raises:
        ValueError: If the parameters conflict, the model is invalid or unsupported, or an input line is invalid.
        OSError: If a file cannot be read or written, or the external Moses fails.
    """
    model = read_config(config)
    n_best_file, n_best = n_best_list or (None, 1)
    search = SearchSettings(pop_limit, distortion_limit, n_best)
    threads = resolve_thread_count(threads)
    if device not in ("auto", "cpu"):  # these are always valid, and validation imports torch
        resolve_device(device)
    validate_outputs_are_not_inputs(
        [text, glossary, *to_path_list(input_trees), *ModelFiles(model).list_existing_files()], [output, n_best_file]
    )
    if (input_only or for_moses) and n_best_file:
        parameter = "`input_only`" if input_only else "`for_moses`"
        raise ValidationError(f"`n_best_list` cannot be combined with {parameter}, which skips translation")
    if for_moses and (input_only or output != "-"):
        raise ValidationError("`for_moses` cannot be combined with `output` or `input_only`")
    both_on_standard_output = bool(n_best_file and is_standard_output(n_best_file) and is_standard_output(output))
    if n_best_file and not is_stream(n_best_file) and Path(n_best_file).resolve() == Path(output).resolve():
        raise ValidationError(f"`output` and `n_best_list` must be different files, got {output} for both")

    pipeline = load_text_pipeline(model, source_lang, target_lang, case) if raw else None
    terms = load_glossary(glossary, model, pipeline, source_lang, target_lang, case) if glossary else None
    preprocessor = InputPreprocessor(
        model, pipeline, threads, to_path_list(input_trees), device, glossary=terms, xml_input=xml_input
    )
    line_count = None if is_stream(text) else _validate_file(text, preprocessor)
    # An external Moses is restarted for each batch, so it gets the entire input as one.
    is_single_block = bool(moses or for_moses) or both_on_standard_output
    blocks = _read_line_blocks(text, is_single_block)
    if not trust_input:
        blocks = _validate_blocks(blocks, text, preprocessor)
    max_batch_size = _MAX_LINES_PER_THREAD * threads // min(n_best, 16)
    batches = (
        blocks
        if is_single_block
        else _split_into_batches(blocks, 1 if is_stream(output) else max_batch_size, max_batch_size)
    )
    inputs = _preprocess_batches(batches, text, preprocessor)
    if for_moses:
        (all_lines,) = [batch.lines for _, batch in inputs] or [SourceBatch.from_source_sentences([])]
        validate_outputs_are_not_inputs([text, glossary], [Path(for_moses) / "input"])
        with progress.task("export for Moses"):
            write_for_moses(model, all_lines, for_moses)
        return
    if input_only:
        with open_output(output) as stream:
            for _, batch in inputs:
                lines = batch.lines
                stream.write(
                    add_markup(MosesInput(lines.to_bytes(), model), lines.constraints or (), escaped=True).content
                )
                stream.flush()
        return

    with progress.task("load model"):
        decoder = open_decoder(model, moses)
    with ExitStack() as stack:
        stream = stack.enter_context(open_output(output))
        n_best_stream = stack.enter_context(open_output(n_best_file)) if n_best_file else None
        advance = stack.enter_context((SILENT if stream.isatty() else progress).task("translate", line_count))
        for first_line_number, batch in inputs:
            model_output = ModelOutput(batch, decoder.translate(batch.sentences, search, threads=threads), pipeline)
            if n_best_stream:
                _write_and_flush(n_best_stream, list(model_output.format_nbest_lines(n_best, first_line_number - 1)))
            _write_and_flush(stream, model_output.format_best_lines())
            advance(len(batch.source.sentence_ranges))
            gc.collect(0)  # the command line makes automatic collection infrequent, to reduce its startup time


def _write_and_flush(stream: IO[bytes], lines: list[str]) -> None:
    stream.write(join_lines(lines))
    stream.flush()


def _read_line_blocks(path: StrPath, is_single_block: bool = False) -> Iterator[_LineBlock]:
    """Yield the lines of `path` as they become available. A WMT SGML or XML test set is always a single block."""
    blocks = (
        _LineBlock(first_line_number, block.decode().split("\n")[:-1])
        for first_line_number, block in read_blocks(path, eager=True)
    )
    for first_line_number, lines in blocks:
        if first_line_number == 1 and (is_single_block or (lines and "<" in lines[0] and is_test_set_start(lines[0]))):
            all_lines = lines + [line for block in blocks for line in block.lines]
            yield _LineBlock(1, parse_text_variants(all_lines, path, "source")[0].lines)
        elif lines:
            yield _LineBlock(first_line_number, lines)


def _validate_file(path: StrPath, preprocessor: InputPreprocessor) -> int:
    """Reject a file with an undecodable or over-long line or with invalid markup, and return its line count."""
    line_count = 0
    for first_line_number, lines in _read_line_blocks(path):
        line_count += len(lines)
        for line_number, line in enumerate(lines, first_line_number):
            is_long = len(line) > MAX_TRANSLATED_TOKENS  # a line with fewer characters cannot have too many tokens
            if is_long or (preprocessor.markup and preprocessor.markup.has_markup(line)):
                preprocessor.tokenize_lines([line], path, line_number)
    return line_count


def _preprocess_batches(
    batches: Iterator[_LineBlock], name: StrPath, preprocessor: InputPreprocessor
) -> Iterator[tuple[int, ModelInput]]:
    """Yield each batch with its first line number. A batch with an invalid line is yielded up to that line."""
    for first_line_number, lines in batches:
        try:
            model_input = preprocessor.preorder_source(preprocessor.tokenize_lines(lines, name, first_line_number))
        except ValueError:
            for index, line in enumerate(lines):
                try:
                    preprocessor.validate_line(line, name, first_line_number + index)
                except ValueError as line_error:
                    if index:
                        valid_prefix = preprocessor.tokenize_lines(lines[:index], name, first_line_number)
                        yield first_line_number, preprocessor.preorder_source(valid_prefix)
                    raise line_error from None
            raise
        yield first_line_number, model_input


def _validate_blocks(
    blocks: Iterator[_LineBlock], name: StrPath, preprocessor: InputPreprocessor
) -> Iterator[_LineBlock]:
    """Yield `blocks`, and validate the language and the tokenisation of the first ones before they are yielded."""
    sample: list[str] = []
    for block in blocks:
        if len(sample) < _VALIDATION_SAMPLE_LINES:
            sample += block.lines
            preprocessor.validate_input(sample, name)
        yield block


def _split_into_batches(blocks: Iterator[_LineBlock], batch_size: int, max_batch_size: int) -> Iterator[_LineBlock]:
    """Split `blocks` into batches that grow from `batch_size` to `max_batch_size` lines.

    A small first batch reduces latency, and large batches increase throughput.
    """
    for first_line_number, lines in blocks:
        start = 0
        while start < len(lines):
            yield _LineBlock(first_line_number + start, lines[start : start + batch_size])
            start += batch_size
            batch_size = min(4 * batch_size, max_batch_size)
