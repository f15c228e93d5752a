"""Language identification with py3langid, to reject text that is not in its declared language."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
lazy from py3langid import langid  # type: ignore[import-untyped]

from moses_integration.runtime.array_cache import load_or_build, pack_words, unpack_words
from moses_integration.text.languages import get_language_name, resolve_language
from treephrase.validation.text_statistics import MIN_LINE_COUNT, LineSample, create_input_error, sample_indices

_MAX_SAMPLED_LINES = 200
_MIN_CONFIDENCE = 0.5
_MIN_IDENTIFIED_FRACTION = 0.5  # of the sampled lines
_MIN_MAJORITY_FRACTION = 0.8  # of the identified lines
_MAX_EXPECTED_FRACTION = 0.05  # of the identified lines may be in the declared language
_NO_LINGUISTIC_CONTENT = "zxx"
_CONFUSABLE_LANGUAGES = (
    {"ar", "ary", "arz"},
    {"bo", "dz"},
    {"bs", "hr", "sr"},
    {"da", "nn", "no"},
    {"el", "grc"},
    {"en", "pcm"},
    {"es", "an", "ext"},
    {"gcf", "gcr", "ht"},
    {"gl", "pt"},
    {"hbo", "he"},
    {"id", "ms"},
    {"ku", "sdh"},
    {"ltg", "lv"},
    {"nso", "st"},
    {"uz", "uzs"},
    {"wuu", "yue", "zh"},
    {"xh", "zu"},
)


class _LanguageIdModel(NamedTuple):
    """The arrays of py3langid's model: a naive Bayes classifier, and the automaton that finds its features."""

    feature_weights: np.ndarray
    priors: np.ndarray
    labels: np.ndarray
    transitions: np.ndarray
    transition_rows: np.ndarray
    state_features: np.ndarray


def _decompress_model() -> _LanguageIdModel:
    """Read the model that is bundled with py3langid, and make its labels canonical language codes."""
    model = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
    labels = pack_words([resolve_language(label) for label in model.nb_classes])
    automaton = np.asarray(model.tk_nextmove), np.asarray(model.tk_row), np.array(model.tk_output, np.int32)
    return _LanguageIdModel(model.nb_ptc, model.nb_pc, labels, *automaton)


@cache
def _load_identifier() -> langid.LanguageIdentifier:
    """Map the model from the array cache, since decompressing its 65 MB takes longer than most commands."""
    model = load_or_build(_LanguageIdModel, _decompress_model, [langid.MODEL_DIR / langid.MODEL_FILE])
    return langid.LanguageIdentifier(
        model.feature_weights,
        model.priors,
        unpack_words(model.labels),
        model.transitions.data,
        model.state_features.data,
        norm_probs=True,
        tk_row=model.transition_rows.data,
    )


def identify_language(text: str) -> str | None:
    """Identify the language of a text.

    Args:
        text: A sentence or a list of words.

    Returns:
        The canonical language code, or None if the classifier is not confident or the text has no words.
    """
    code, confidence = _load_identifier().classify(text)
    return code if confidence >= _MIN_CONFIDENCE and code != _NO_LINGUISTIC_CONTENT else None


def are_distinguishable(first: str, second: str) -> bool:
    """Test whether the classifier reliably distinguishes two languages.

    Args:
        first: A canonical language code.
        second: Another canonical language code.

    Returns:
        False for equal or closely related languages.
    """
    return first != second and not any({first, second} <= group for group in _CONFUSABLE_LANGUAGES)


def validate_text_language(sample: LineSample, language: str, other_language: str | None = None) -> None:
    """Reject text that is clearly in another language. A language that the classifier lacks is not checked.

    Args:
        sample: Lines of the text.
        language: The code of the declared language.
        other_language: The language code of the corpus' other side, to report swapped sides.

    Raises:
        ValidationError: Most lines are in one other language.
    """
    expected = resolve_language(language)
    if len(sample) < MIN_LINE_COUNT or expected not in _load_identifier().labels:
        return
    items = list(sample.lines.items())
    subsample = LineSample(sample.name, dict(items[index] for index in sample_indices(len(items), _MAX_SAMPLED_LINES)))
    predictions: dict[int, str] = {}
    counts: Counter[str] = Counter()
    for line_number, line in subsample.lines.items():
        if code := identify_language(line):
            predictions[line_number] = code
            counts[code] += 1
        if counts[expected] > _MAX_EXPECTED_FRACTION * len(subsample):
            return  # the remaining lines cannot change the result
    if len(predictions) < max(MIN_LINE_COUNT, _MIN_IDENTIFIED_FRACTION * len(subsample)):
        return
    actual, actual_count = counts.most_common(1)[0]
    if (
        actual_count < _MIN_MAJORITY_FRACTION * len(predictions)
        or counts[expected] > _MAX_EXPECTED_FRACTION * len(predictions)
        or not are_distinguishable(actual, expected)
    ):
        return
    is_swapped = other_language is not None and actual == resolve_language(other_language)
    evidence = subsample.format_evidence([line_number for line_number, code in predictions.items() if code == actual])
    suggestion = (
        "swap the source and the target, or their languages" if is_swapped else "check the file and its language"
    )
    raise create_input_error(
        f"{sample.name} should be in {get_language_name(expected)} ({language}), but is in "
        f"{get_language_name(actual)} ({evidence}); {suggestion}"
    )
