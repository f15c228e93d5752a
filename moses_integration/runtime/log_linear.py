"""Log-linear models over hashed features, trained by AdaGrad (Duchi, Hazan and Singer 2011).

A feature hashes to a row of a parameter matrix, whose last column is the row's sum of squared gradients. For
`train_classifier` the other columns are a fixed set of classes. For `LogLinearTrainer`, whose examples each have their
own candidates, they are cross-validation models.

An example has *variables*, such as the next word. A *template* names some variables, and their values hash to a
*context*. A *feature* is the conjunction of a context and an *attribute* of a candidate, and a candidate's score is the
sum of its features' weights. Stored weights depend on how features are hashed, so a change to the hashing, or to any
template, needs a new format version.

In this example, the label is `YES` (candidate 0) if and only if the next word is "b":

>>> batch = build_binary_examples(hash_contexts(["next"], {"next": hash_names(["a", "b"] * 50)}))
>>> labels = np.array([NO, YES] * 50)
>>> trainer = LogLinearTrainer(lambda shard: (batch, labels), shards=[slice(None)], feature_count=2)
>>> (score_candidates(trainer.weights, batch)[:2] > 0).tolist()
[False, True]
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.hashing import GOLDEN_RATIO
from moses_integration.runtime.jit import inline_kernel, kernel

YES, NO = range(2)
"""The labels of an example from `build_binary_examples`."""

NO_LABEL = -1
"""The label of an example that is skipped in training."""

_EPOCHS = 2
_LEARNING_RATE = np.float32(0.1)
_EPSILON = np.float32(1)
_CLASSIFIER_INITIAL_ACCUMULATOR = 0.1
_MIN_SQUARED_GRADIENT = 1e-6  # the classifier skips an example with a smaller squared gradient
_MIN_HASH_BITS = 12  # log2 of the number of weights
_MAX_HASH_BITS = 23
_FULL_MODEL = 0  # the column of the model that is trained on all folds; the cross-validation models follow
_CONTEXT_MULTIPLIER = np.uint32(0x9E3779B1)
_HALF_KEY_BITS = np.uint64(32)


class ExampleBatch(NamedTuple):
    """Examples that each have their own list of candidates.

    Attributes:
        contexts: uint32 [examples, templates], from `hash_contexts`.
        attribute_columns: int64 [templates], the column of `attributes` that each template is conjoined with.
        attributes: uint32 [candidates, attributes].
        offsets: int64 [examples + 1]. Example k has the candidates ``offsets[k]:offsets[k + 1]``. An example with
            one candidate has an implicit second one, whose score is always 0.
        sentence_indexes: int64 [examples], which determine the cross-validation folds.
    """

    contexts: np.ndarray
    attribute_columns: np.ndarray
    attributes: np.ndarray
    offsets: np.ndarray
    sentence_indexes: np.ndarray


def build_binary_examples(contexts: np.ndarray) -> ExampleBatch:
    """Build examples for binary classification.

    Args:
        contexts: uint32 [examples, templates], from `hash_contexts`.

    Returns:
        Examples whose only explicit candidate is `YES`. Its score is the log odds.
    """
    example_count, template_count = contexts.shape
    return ExampleBatch(
        contexts=contexts,
        attribute_columns=np.zeros(template_count, np.int64),
        attributes=np.zeros((example_count, 1), np.uint32),
        offsets=np.arange(example_count + 1),
        sentence_indexes=np.zeros(example_count, np.int64),
    )


def hash_names(names: Iterable[str]) -> np.ndarray:
    """Return the CRC-32 of each of `names`, as uint32. Unlike a word id, it does not depend on the corpus."""
    return np.fromiter((zlib.crc32(name.encode()) for name in names), np.uint32)


def hash_contexts(templates: Sequence[str], variables: Mapping[str, np.ndarray]) -> np.ndarray:
    """Hash each template string together with the values of the variables that it names.

    Args:
        templates: Each is a space-separated list of variable names.
        variables: The integer values of each variable, [examples].

    Returns:
        uint32 [examples, templates].
    """
    values = {name: variable.astype(np.uint32, copy=False) for name, variable in variables.items()}
    example_count = len(next(iter(values.values())))
    contexts = np.empty((len(templates), example_count), np.uint32)
    for hashes, template, template_hash in zip(contexts, templates, hash_names(templates), strict=True):
        hashes[:] = template_hash
        for name in template.split():
            hashes *= _CONTEXT_MULTIPLIER
            hashes += values[name]
    return contexts.T.copy()


class LogLinearTrainer:
    """Trains a model on all examples and, in the same pass, one cross-validation model for each fold."""

    def __init__(
        self,
        build_examples: Callable[[slice], tuple[ExampleBatch, np.ndarray]],
        shards: Sequence[slice],
        feature_count: int,
        fold_count: int = 0,
    ) -> None:
        """Train the models.

        Args:
            build_examples: Returns a shard's examples and their labels, and is called again in each epoch. A label is
                the index of the correct candidate within its example, or `NO_LABEL`.
            shards: The arguments for `build_examples`.
            feature_count: An estimate of the number of distinct features, which determines the number of weights.
            fold_count: The number of cross-validation models. Each is trained without one fold.
        """
        hash_bits = min(max(feature_count.bit_length(), _MIN_HASH_BITS), _MAX_HASH_BITS)
        model_count = 1 + fold_count
        self._fold_count = fold_count
        # A feature's row has its weight in each model, and then its sum of squared gradients: one memory access.
        self._parameters = np.zeros((1 << hash_bits, model_count + 1), np.float32)
        rng = np.random.default_rng(0)
        for _ in range(_EPOCHS):
            for shard_index in rng.permutation(len(shards)).tolist():
                batch, labels = build_examples(shards[shard_index])
                order = rng.permutation(np.flatnonzero(labels != NO_LABEL))
                _train_on_batch(self._parameters, batch, labels, self._get_held_out_models(batch), order)

    @property
    def weights(self) -> np.ndarray:
        """The weights of the model of all examples, as a float32 vector that is rounded to the stored float16."""
        return self._parameters[:, _FULL_MODEL].astype(np.float16).astype(np.float32)

    def score_held_out(self, batch: ExampleBatch) -> np.ndarray:
        """Score each candidate of `batch` with the model that was trained without its sentence."""
        return _compute_scores(self._parameters, batch, self._get_held_out_models(batch))

    def _get_held_out_models(self, batch: ExampleBatch) -> np.ndarray:
        """Return the column of the model that holds out each example. Without folds, it is not a model's column."""
        return 1 + batch.sentence_indexes % max(self._fold_count, 1)


def score_candidates(weights: np.ndarray, batch: ExampleBatch) -> np.ndarray:
    """Score the candidates of `batch` with the `weights` of a `LogLinearTrainer`, as float32 [candidates]."""
    return _compute_scores(weights.reshape(-1, 1), batch, np.zeros_like(batch.sentence_indexes))


@inline_kernel
def _hash_feature(
    parameters: np.ndarray, batch: ExampleBatch, example: int, candidate: int, template: int
) -> np.uint64:
    """Return a feature's row in `parameters`, whose length is a power of two."""
    context = np.uint64(batch.contexts[example, template])
    attribute = batch.attributes[candidate, batch.attribute_columns[template]]
    key = (context << _HALF_KEY_BITS | attribute) * GOLDEN_RATIO
    key = (key ^ key >> _HALF_KEY_BITS) * GOLDEN_RATIO
    return (key >> _HALF_KEY_BITS) & np.uint64(len(parameters) - 1)


@kernel
def _compute_scores(parameters: np.ndarray, batch: ExampleBatch, models: np.ndarray) -> np.ndarray:
    """Score each candidate with the column of `parameters` that `models` gives for its example."""
    scores = np.zeros(len(batch.attributes), np.float32)
    for example in range(len(models)):
        for candidate in range(batch.offsets[example], batch.offsets[example + 1]):
            score = np.float32(0)
            for template in range(len(batch.attribute_columns)):
                score += parameters[_hash_feature(parameters, batch, example, candidate, template), models[example]]
            scores[candidate] = score
    return scores


@kernel
def _train_on_batch(
    parameters: np.ndarray, batch: ExampleBatch, labels: np.ndarray, held_out_models: np.ndarray, order: np.ndarray
) -> None:
    """Take one AdaGrad step for each example index in `order`, in all models except its held-out one."""
    max_candidates = np.diff(batch.offsets).max() + 1 if len(order) else 0
    template_count = len(batch.attribute_columns)
    model_count = np.uint64(parameters.shape[1] - 1)  # unsigned indexes avoid numba's check for negative ones
    features = np.empty((max_candidates, template_count), np.uint64)  # the parameter rows of the current example
    gradients = np.empty((max_candidates, parameters.shape[1]), np.float32)  # [candidates, models]; first the scores
    for example in order:
        first_candidate = batch.offsets[example]
        candidate_count = batch.offsets[example + 1] - first_candidate
        for candidate in range(candidate_count):
            for template in range(template_count):
                features[candidate, template] = _hash_feature(
                    parameters, batch, example, first_candidate + candidate, template
                )
        gradients[candidate_count] = 0  # the score of a binary example's implicit second candidate
        for model in range(model_count):
            for candidate in range(candidate_count):
                gradients[candidate, model] = _sum_weights(parameters, features, candidate, model)
            _convert_to_gradient(gradients, max(candidate_count, 2), model, labels[example])
        for candidate in range(candidate_count):
            gradients[candidate, held_out_models[example]] = 0
            squared_gradient = gradients[candidate, _FULL_MODEL] ** 2  # all models share the full model's step size
            _apply_adagrad_step(
                parameters, features, candidate, gradients, candidate, squared_gradient, _LEARNING_RATE, _EPSILON
            )


def train_classifier(
    features: np.ndarray, labels: np.ndarray, shape: tuple[int, int], epochs: Iterable[np.ndarray], learning_rate: float
) -> np.ndarray:
    """Train a softmax classifier on the log loss.

    Args:
        features: int [examples, features], the weight rows that each example hashes to.
        labels: int [examples], the class of each example.
        shape: The number of weight rows, and the number of classes.
        epochs: For each epoch, the indexes of the examples in training order.
        learning_rate: AdaGrad's base step size.

    Returns:
        The weights, float32 `shape`. A class's score is the sum of its column over an example's rows.
    """
    row_count, class_count = shape
    parameters = np.zeros((row_count, class_count + 1), np.float32)
    parameters[:, class_count] = _CLASSIFIER_INITIAL_ACCUMULATOR
    for order in epochs:
        _run_classifier_epoch(parameters, features, labels, order, learning_rate)
    return parameters[:, :class_count]


@kernel
def _run_classifier_epoch(
    parameters: np.ndarray, features: np.ndarray, labels: np.ndarray, order: np.ndarray, learning_rate: float
) -> None:
    """Take one AdaGrad step for each example index in `order`."""
    class_count = parameters.shape[1] - 1
    row_vector = np.empty((1, class_count), np.float32)  # the scores, and then the gradient
    column_vector = row_vector.reshape(class_count, 1)
    for example in order:
        for label in range(class_count):
            column_vector[label, 0] = _sum_weights(parameters, features, example, label)
        _convert_to_gradient(column_vector, class_count, 0, labels[example])
        squared_gradient = column_vector[labels[example], 0] ** 2
        if squared_gradient >= _MIN_SQUARED_GRADIENT:
            _apply_adagrad_step(
                parameters, features, example, row_vector, 0, squared_gradient, learning_rate, np.float32(0)
            )


@inline_kernel
def _sum_weights(parameters: np.ndarray, features: np.ndarray, feature_row: int, column: int) -> np.float32:
    """Sum one `column` of `parameters` over the rows ``features[feature_row]``."""
    total = np.float32(0)
    for template in range(features.shape[1]):
        total += parameters[np.uint64(features[feature_row, template]), column]
    return total


@inline_kernel
def _convert_to_gradient(values: np.ndarray, candidate_count: int, model: int, label: int) -> None:
    """Replace the scores in the column `model` with the gradient of the log softmax probability of `label`."""
    max_score = values[0, model]
    for candidate in range(candidate_count):
        max_score = max(max_score, values[candidate, model])
    total = np.float32(0)
    for candidate in range(candidate_count):
        values[candidate, model] = np.exp(values[candidate, model] - max_score)
        total += values[candidate, model]
    for candidate in range(candidate_count):
        values[candidate, model] = (candidate == label) - values[candidate, model] / total


@inline_kernel
def _apply_adagrad_step(
    parameters: np.ndarray,
    features: np.ndarray,
    feature_row: int,
    gradients: np.ndarray,
    gradient_row: int,
    squared_gradient: float,
    learning_rate: float,
    epsilon: float,
) -> None:
    """Update the rows ``features[feature_row]`` by ``gradients[gradient_row]``, and accumulate `squared_gradient`.

    The step is computed in the floating-point precision of `learning_rate`.
    """
    column_count = np.uint64(parameters.shape[1] - 1)  # also the index of the column of squared gradients
    for template in range(features.shape[1]):
        row = np.uint64(features[feature_row, template])
        parameters[row, column_count] += squared_gradient
        step_size = learning_rate / np.sqrt(epsilon + parameters[row, column_count])
        for column in range(column_count):
            parameters[row, column] += step_size * gradients[gradient_row, column]
