"""The `train_lm` and `score_lm` commands: training an n-gram language model, and computing perplexity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moses_integration.lm.arpa import format_arpa, is_kenlm_binary
from moses_integration.lm.automaton import load_language_model
from moses_integration.lm.kenlm_binary import score_with_kenlm
from moses_integration.lm.kneser_ney import FALLBACK_DISCOUNTS, UNK_ID, estimate_kneser_ney
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import validate_range
from moses_integration.text.corpus import Corpus
from treephrase.defaults import LM_ORDER
from treephrase.errors import ValidationError
from treephrase.io.atomic import to_path_list, validate_outputs_are_not_inputs, write_blocks
from treephrase.io.temp_directory import get_default_temp_directory, open_workspace
from treephrase.progress import SILENT, Progress

_MAX_LOG10_PERPLEXITY = 300  # avoids overflowing a float


@dataclass(frozen=True)
class TextScore:
    """The score of a text under a language model.

    Attributes:
        sentences: The number of sentences.
        tokens: The number of tokens, including one end-of-sentence token for each sentence.
        unknown_words: The number of out-of-vocabulary tokens.
        log10_probability: The log probability of the whole text.
        perplexity: The perplexity over all tokens.
        perplexity_without_unknown: The perplexity over the in-vocabulary tokens.
    """

    sentences: int
    tokens: int
    unknown_words: int
    log10_probability: float
    perplexity: float
    perplexity_without_unknown: float


def train_lm(
    text: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    order: int = LM_ORDER,
    memory: str | None = None,
    temp_dir: StrPath | None = None,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> list[int]:
    """Estimate a modified Kneser-Ney language model and write it in ARPA format.

    Args:
        text: One or more files of tokenised text.
        output: The ARPA file to write.
        order: The length of the longest n-gram, from 2 to 6.
        memory: A memory limit for counting, such as ``4G``.
        temp_dir: The directory to which counts spill. The default is the directory of `output`.
        threads: The number of threads. The default is all cores.
        progress: Receives progress updates.

    Returns:
        The number of n-grams of each order.

    Raises:
        ValueError: A parameter is invalid, or `text` is empty.
    """
    validate_range("order", order, 2, 6)
    files = to_path_list(text)
    validate_outputs_are_not_inputs(files, [output])
    corpus = Corpus.read(*files)
    if not len(corpus.ids):
        raise ValidationError(f"there is no text in {', '.join(map(str, files))}")
    with open_workspace(temp_dir or get_default_temp_directory(output), threads, memory) as workspace:
        return write_lm(corpus, output, order, workspace, progress)


def write_lm(corpus: Corpus, output: StrPath, order: int, workspace: Workspace, progress: Progress) -> list[int]:
    """Estimate a modified Kneser-Ney language model from a corpus in memory, and write it.

    Args:
        corpus: The training text.
        output: The ARPA file to write.
        order: The length of the longest n-gram.
        workspace: The workers, the temporary directory and the memory limit.
        progress: Receives progress updates, and a message if default discounts are used.

    Returns:
        The number of n-grams of each order.
    """
    with progress.task("train language model"):
        model = estimate_kneser_ney(corpus, order, workspace)
        write_blocks(output, format_arpa(corpus.words, model, workspace.workers))
        model.delete_files()
    if fallback_orders := ", ".join(map(str, model.fallback_orders)):
        progress.note(
            f"too little text to estimate the discounts of order {fallback_orders}; used {FALLBACK_DISCOUNTS}"
        )
    return model.ngram_counts


def score_lm(model: StrPath, text: StrPath) -> TextScore:
    """Compute the perplexity of a text under a language model.

    Args:
        model: An ARPA file, or a KenLM binary model.
        text: A file of tokenised text.

    Returns:
        The token counts, the log probability and the perplexities.

    Raises:
        ValueError: `text` is empty, or `model` is corrupt or in another format, such as IRSTLM's iARPA.
    """
    corpus = Corpus.read(text)
    if not len(corpus):
        raise ValidationError(f"{text} holds no text")
    if is_kenlm_binary(model):
        total_log10, unknown_log10, n_unknown = score_with_kenlm(model, corpus)
    else:
        language_model = load_language_model(Path(model))
        ids = language_model.encode_corpus(corpus)
        total_log10, unknown_log10 = (
            float(score(ids, corpus.offsets).sum()) / math.log(10)
            for score in (language_model.score_sentences, language_model.score_unknown_words)
        )
        n_unknown = int((ids == UNK_ID).sum())
    n_tokens = len(corpus.ids) + len(corpus)
    return TextScore(
        sentences=len(corpus),
        tokens=n_tokens,
        unknown_words=n_unknown,
        log10_probability=total_log10,
        perplexity=10 ** min(-total_log10 / n_tokens, _MAX_LOG10_PERPLEXITY),
        perplexity_without_unknown=10
        ** min((unknown_log10 - total_log10) / (n_tokens - n_unknown), _MAX_LOG10_PERPLEXITY),
    )
