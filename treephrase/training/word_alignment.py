"""The `align_words` command: word alignment of a parallel corpus, and saving and loading the trained aligner."""

from collections.abc import Sequence
from pathlib import Path

from moses_integration.alignment.eflomal import AlignerModel, AlignmentCounts
from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC, HEURISTICS
from moses_integration.alignment.symmetrize import symmetrize
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.runtime.io import StrPath, validate_parallel
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from parser.common.safetensors_io import create_corrupt_file_error, dump_arrays, open_arrays
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.io.atomic import validate_outputs_are_not_inputs, write_blocks
from treephrase.progress import SILENT, Progress
from treephrase.treebank.align import align_bidirectionally
from treephrase.treebank.compatibility import validate_vocabulary_match

_FILE_TYPE = "word aligner"
_DIRECTIONS = ("forward", "reverse")
_COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")
_MIN_TOKENS_TO_VALIDATE = 100  # a shorter text may consist of rare words only


def read_tokenized_corpus(source: StrPath, target: StrPath) -> tuple[Corpus, Corpus]:
    """Read a tokenised parallel corpus for word alignment or phrase extraction.

    Args:
        source: The source file.
        target: The target file.

    Returns:
        The source and the target sentences.

    Raises:
        ValueError: The files differ in their number of lines, one is empty, or a sentence is too long.
    """
    corpora = Corpus.read(source), Corpus.read(target)
    validate_parallel((source, len(corpora[Side.SOURCE])), (target, len(corpora[Side.TARGET])))
    for corpus, path in zip(corpora, (source, target), strict=True):
        corpus.validate_max_tokens(MAX_ALIGNED_TOKENS, path)
        if not len(corpus.ids):
            raise ValidationError(f"{path} holds no text")
    return corpora


def compute_word_alignment(
    corpora: Sequence[Corpus], heuristic: str, seed: int, threads: int | None, progress: Progress
) -> WordAlignment:
    """Align a corpus in both directions, and symmetrise the result.

    Args:
        corpora: The source and the target sentences.
        heuristic: The symmetrisation heuristic, such as ``grow-diag-final``.
        seed: The random seed.
        threads: The number of threads, or None for all cores.
        progress: Receives progress updates.

    Returns:
        The word alignment.

    Raises:
        ValidationError: `heuristic` is unknown.
    """
    validate_choice("heuristic", heuristic, HEURISTICS)
    return symmetrize(*align_bidirectionally(corpora, seed, threads, progress), heuristic)


def align_words(
    source: StrPath,
    target: StrPath,
    output: StrPath,
    *,
    heuristic: str = DEFAULT_HEURISTIC,
    save: StrPath | None = None,
    model: StrPath | None = None,
    seed: int = 1,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> None:
    """Compute the word alignment of a tokenised corpus, ignoring letter case.

    Args:
        source: The tokenised source text.
        target: The tokenised target text.
        output: The word alignment file to write, in Moses' ``0-0 1-2`` format.
        heuristic: The symmetrisation heuristic, such as ``grow-diag-final``.
        save: A file to which the trained aligner is saved.
        model: An aligner that was saved with `save`. It aligns new sentence pairs, however few.
        seed: The random seed.
        threads: The number of threads. The default is all cores.
        progress: Receives progress updates.

    Raises:
        ValueError: A parameter or an input file is invalid, or the corpus does not match the vocabulary of `model`.
    """
    validate_choice("heuristic", heuristic, HEURISTICS)
    if save and model:
        raise ValidationError("`save` cannot be combined with `model`: a saved aligner is not trained further")
    if save and Path(save).resolve() == Path(output).resolve():
        raise ValidationError(f"`save` and `output` must be different files, got {output} for both")
    if save and Path(save).suffix in _COMPRESSED_SUFFIXES:
        raise ValidationError(f"`save` cannot be a compressed file, got {save}; use {Path(save).with_suffix('')}")
    validate_outputs_are_not_inputs([source, target, model], [output, save])
    aligner = _read_aligner(Path(model)) if model else None
    corpora = [corpus.map_words(str.lower) for corpus in read_tokenized_corpus(source, target)]
    if aligner and min(len(corpus.ids) for corpus in corpora) >= _MIN_TOKENS_TO_VALIDATE:
        validate_vocabulary_match(
            [corpus.count_words() for corpus in corpora], aligner.get_word_counts(), f"the aligner {model}"
        )
    forward, reverse = align_bidirectionally(corpora, seed, threads, progress, aligner)
    write_blocks(output, [symmetrize(forward, reverse, heuristic).to_bytes()])
    if save:
        write_blocks(
            save,
            [
                _serialize_aligner(
                    AlignerModel.from_alignments(corpora[Side.SOURCE], corpora[Side.TARGET], forward, reverse)
                )
            ],
        )


def _serialize_aligner(aligner: AlignerModel) -> bytes:
    """Serialise `aligner` in safetensors format."""
    arrays = {
        f"{direction}/{name}": array
        for direction in _DIRECTIONS
        for name, array in getattr(aligner, direction)._asdict().items()
    }
    return dump_arrays(_FILE_TYPE, {"pairs": aligner.n_pairs, "words": aligner.vocabularies}, arrays)


def _read_aligner(path: Path) -> AlignerModel:
    """Read and validate the aligner that `_serialize_aligner` wrote to `path`."""
    path.open("rb").close()  # raise an OSError that names the file if it is unreadable
    with open_arrays(path, _FILE_TYPE) as (header, arrays):
        forward, reverse = (
            AlignmentCounts(*(arrays[f"{direction}/{name}"] for name in AlignmentCounts._fields))
            for direction in _DIRECTIONS
        )
        aligner = AlignerModel(int(header["pairs"]), header["words"], forward, reverse)
        if not aligner.is_valid:
            raise create_corrupt_file_error(path, _FILE_TYPE)
    return aligner
