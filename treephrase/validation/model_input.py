"""Validation of text against the model that will process it.

The input of a translation model must be tokenised, cased and segmented as its training corpus was. A language model
must have the language and the letter case of the text that it scores.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import dropwhile, islice, takewhile
from pathlib import Path

from moses_integration.config.reader import TEXT_TABLE, MosesConfig
from moses_integration.lm.arpa import detect_irstlm_format, is_kenlm_binary
from moses_integration.lm.kenlm_binary import load_kenlm
from moses_integration.runtime.io import StrPath, iter_lines, read_blocks
from treephrase.validation.language_id import are_distinguishable, identify_language
from treephrase.validation.text_statistics import (
    LineSample,
    TextStatistics,
    create_input_error,
    is_capitalized,
    sample_indices,
    validate_segmented,
)

# Thresholds for translation models.
_MAX_SAMPLED_ENTRIES = 2_000
_MIN_VOCABULARY_SIZE = 100  # for a phrase table to show how its corpus was preprocessed
_MAX_OUTLIER_FRACTION = 0.01  # of the words may be capitalised if it is lower-cased, or end in a comma if tokenised
_MIN_CAPITALIZED_FRACTION = 0.05  # of the words of a cased table
_MIN_LOWERCASED_LINES = 50  # a few truecased lines may have no capital

# Thresholds for language models.
_MIN_TOKENS = 300
_N_FREQUENT_WORDS = 20
_MAX_FREQUENCY_RATIO = 50  # of a word's relative frequency to its probability under a model of the right language
_CONCLUSIVE_UNLIKELY_FRACTION = 0.5  # of the frequent words
_SUSPICIOUS_UNLIKELY_FRACTION = 0.2  # which a text of another domain may also reach
_N_LANGUAGE_ID_WORDS = 300
_MIN_CASE_MISMATCHES = 10
_MIN_CASE_MISMATCH_FRACTION = 0.005  # of the distinct words
_MAX_SHOWN_WORDS = 5

type _Unigrams = Mapping[str, float]
"""The log10 probabilities of some of a language model's words."""


@dataclass(frozen=True)
class ModelSide:
    """The preprocessing of one side of a translation model.

    The phrase table is sampled only for properties that the metadata of the moses.ini does not determine.

    Attributes:
        config: The model's moses.ini.
        side: `Side.SOURCE` or `Side.TARGET`.
    """

    config: MosesConfig
    side: int

    @cached_property
    def phrases(self) -> list[str]:
        """A sample of phrases from the first block of the first text table. Empty if there is no such file."""
        tables = self.config.get_features(TEXT_TABLE)
        if not tables or not (path := self.config.get_file(tables[0])).is_file():
            return []
        return [fields[self.side] for fields in _sample_entries(path, path.stat().st_mtime_ns)]

    @cached_property
    def words(self) -> set[str]:
        """The vocabulary of `phrases`. Empty if it is too small to be evidence."""
        words = {word for phrase in self.phrases for word in phrase.split()}
        return words if len(words) >= _MIN_VOCABULARY_SIZE else set()

    @property
    def is_lowercased(self) -> bool:
        """Whether the side is clearly lower-cased."""
        if "case" in self.config.metadata:
            return self.config.metadata["case"] == "lower"
        return any(map(str.islower, self.words)) and sum(map(is_capitalized, self.words)) <= self._max_outliers

    @property
    def is_cased(self) -> bool:
        """Whether the side is clearly cased."""
        if self.config.metadata.get("case") == "lower":
            return False
        return sum(map(is_capitalized, self.words)) > _MIN_CAPITALIZED_FRACTION * len(self.words)

    @property
    def is_tokenized(self) -> bool:
        """Whether the side is clearly tokenised."""
        words_with_comma = [word for word in self.words if word.endswith(",") and word[:-1].isalpha()]
        return bool(self.words) and len(words_with_comma) <= self._max_outliers

    @property
    def is_segmented(self) -> bool:
        """Whether the side has spaces between its words."""
        return not TextStatistics(LineSample.from_lines(self.phrases, self.config.name)).unsegmented_lines

    @property
    def _max_outliers(self) -> float:
        return _MAX_OUTLIER_FRACTION * len(self.words)


@lru_cache(maxsize=4)
def _sample_entries(table: Path, mtime_ns: int) -> list[list[str]]:
    """Return the fields of some entries in the first block of `table`.

    The result is cached, because a `Translator` validates its input in each call. `mtime_ns` is only a cache key.
    """
    _, block = next(read_blocks(table), (0, b""))
    lines = block.split(b"\n")
    indices = sample_indices(len(lines), _MAX_SAMPLED_ENTRIES).tolist()
    entries = (lines[index].decode().split("|||") for index in indices)
    return [fields for fields in entries if len(fields) > 2]


def validate_preprocessing_matches(model: ModelSide, text: TextStatistics, suggestion: str) -> None:
    """Reject text that is tokenised, cased or segmented differently from a model's training corpus.

    One line can be enough evidence, because the phrase table shows that the model cannot contain such words.

    Args:
        model: The side of the model that the text is for.
        text: The statistics of the text.
        suggestion: The suggested fix for raw or cased text, for the error message.

    Raises:
        ValidationError: The preprocessing differs.
    """
    name = model.config.name
    if text.is_raw and model.is_tokenized:
        raise create_input_error(f"{text.describe_raw()}, but the model {name} is tokenised; {suggestion}")
    if text.is_cased and model.is_lowercased:
        raise create_input_error(f"{text.describe_cased()}, but the model {name} is lower-cased; {suggestion}")
    if len(text.sample) >= _MIN_LOWERCASED_LINES and text.is_lowercased and model.is_cased:
        raise create_input_error(
            f"{text.describe_lowercased()}, but the model {name} is cased; give the text in its original case"
        )
    validate_segmentation_matches(model, text)


def validate_segmentation_matches(model: ModelSide, text: TextStatistics) -> None:
    """Reject unsegmented text for a model whose training corpus was segmented into words.

    Args:
        model: The side of the model that the text is for.
        text: The statistics of the text.

    Raises:
        ValidationError: The segmentation differs.
    """
    if text.unsegmented_lines and model.is_segmented:
        validate_segmented(text, "apply the word segmenter that was used for the model's corpus")


def validate_lm_matches_text(path: StrPath, text: LineSample) -> None:
    """Reject a language model whose language or letter case differs from that of a text.

    Args:
        path: An ARPA or KenLM binary model. IRSTLM's own formats are not checked.
        text: Target text that is tokenised, and cased as the translations will be.

    Raises:
        ValidationError: The language or the letter case differs.
    """
    counts = Counter(filter(str.isalpha, text.get_words()))
    if counts.total() < _MIN_TOKENS or detect_irstlm_format(path):  # IRSTLM does not store log probabilities
        return
    unigrams = _read_unigrams(path, {form for word in counts for form in (word, word.lower(), word.capitalize())})
    _validate_lm_language(path, unigrams, counts, text.name)
    _validate_lm_case(path, unigrams, [word for word, _ in counts.most_common()], text.name)


def _read_unigrams(path: StrPath, words: Set[str]) -> _Unigrams:
    """Return the scores of those `words` that the model has. Only the first section of an ARPA file is read."""
    if is_kenlm_binary(path):
        model = load_kenlm(path)
        return {word: model.score(word, bos=False, eos=False) for word in words if word in model}
    return {word: log_probability for log_probability, word in _iter_arpa_unigrams(path) if word in words}


def _iter_arpa_unigrams(path: StrPath) -> Iterator[tuple[float, str]]:
    """Yield the log10 probability and the word of each unigram."""
    lines = dropwhile(lambda line: line.strip() != "\\1-grams:", iter_lines(path))
    for line in takewhile(lambda line: not line.startswith("\\"), islice(lines, 1, None)):
        with suppress(ValueError):  # `read_ngrams` reports a malformed line when the model is loaded
            log_probability, word, *_ = line.split()
            yield float(log_probability), word


def _is_identified_as_other_language(path: StrPath, counts: Counter[str]) -> bool:
    """Return whether language identification distinguishes the model's most frequent words from those in `counts`.

    This separates related languages, which share many frequent words. A binary model cannot list its vocabulary.
    """
    if is_kenlm_binary(path):
        return False
    model_words = (word for _, word in nlargest(_N_LANGUAGE_ID_WORDS, _iter_arpa_unigrams(path)))
    model_language = identify_language(" ".join(model_words))
    text_language = identify_language(" ".join(word for word, _ in counts.most_common(_N_LANGUAGE_ID_WORDS)))
    return bool(model_language and text_language and are_distinguishable(model_language, text_language))


def _validate_lm_language(path: StrPath, unigrams: _Unigrams, counts: Counter[str], text_name: StrPath) -> None:
    """Reject a model under which the most frequent words in `counts` are unlikely.

    An OOV rate would not suffice, because a large model contains the frequent words of many languages.
    """
    frequent_words = counts.most_common(_N_FREQUENT_WORDS)
    unlikely_words = []
    for word, count in frequent_words:
        log_probability = max(unigrams.get(form, -math.inf) for form in (word, word.lower(), word.capitalize()))
        if log_probability < math.log10(count / counts.total() / _MAX_FREQUENCY_RATIO):
            unlikely_words.append(word)
    unlikely_fraction = len(unlikely_words) / len(frequent_words)
    if unlikely_fraction > _CONCLUSIVE_UNLIKELY_FRACTION or (
        unlikely_fraction >= _SUSPICIOUS_UNLIKELY_FRACTION and _is_identified_as_other_language(path, counts)
    ):
        raise create_input_error(
            f"{path} is not a model of the language of {text_name}: it gives a very low probability to "
            f"{len(unlikely_words)} of that text's {len(frequent_words)} most frequent words "
            f"({_format_words(unlikely_words)}); give a model of the target language"
        )


def _validate_lm_case(path: StrPath, unigrams: _Unigrams, words: list[str], text_name: StrPath) -> None:
    """Reject a lower-cased model for cased `words`, and a cased model for lower-cased `words`."""
    min_mismatches = max(_MIN_CASE_MISMATCHES, _MIN_CASE_MISMATCH_FRACTION * len(words))
    capitalized = list(filter(is_capitalized, words))
    if capitalized:
        lowercased_in_model = [word for word in capitalized if word.lower() in unigrams]
        if len(lowercased_in_model) >= min_mismatches and not any(word in unigrams for word in capitalized):
            raise create_input_error(
                f"{path} is lower-cased, but {text_name} is not: the model has none of its {len(capitalized):,} "
                f"capitalised words ({_format_words(lowercased_in_model)}); use the same casing for both"
            )
        return
    forms = {word: word.capitalize() for word in words}
    capitalized_in_model = [
        form for word, form in forms.items() if unigrams.get(form, -math.inf) > unigrams.get(word, -math.inf)
    ]
    if len(capitalized_in_model) >= min_mismatches:
        raise create_input_error(
            f"{path} is cased, but {text_name} is lower-cased: {len(capitalized_in_model):,} of its words are more "
            f"probable when capitalised ({_format_words(capitalized_in_model)}); use the same casing for both"
        )


def _format_words(words: list[str]) -> str:
    return ", ".join(words[:_MAX_SHOWN_WORDS])
