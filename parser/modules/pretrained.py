"""Contextual word vectors from a Hugging Face encoder. This needs the extra ``transformers``."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
lazy from tokenizers import Tokenizer

from parser.config import ENCODER_REVISIONS
from parser.modules.batching import pad_sequences, to_device

_FROZEN_LAYER_FRACTION = 2 / 3
"""A frozen model keeps only its lower layers: the top ones encode its pretraining task more than syntax."""

_MAX_SUBWORDS_PER_WORD = 8
_MAX_WINDOW_SIZE = 256
_WORD_CACHE_SIZE = 500_000

_MODEL_TYPES = """
    albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie eurobert flaubert
    gpt2 gte jina_embeddings_v3 llama longformer luke megatron-bert mistral mobilebert modernbert mpnet nomic_bert qwen2
    qwen3 rembert roberta roberta-prelayernorm roformer squeezebert xlm xlm-roberta xlm-roberta-xl xmod
"""
"""The allow-list of architectures. Some others download a kernel or another model when they are instantiated."""

_UNDECLARED_CONFIG_KEYS = """
    attention_head_size conv_act conv_groups conv_kernel_size embedding_size global_attn_every_n_layers
    global_rope_theta head_dim local_rope_theta norm_rel_ebd position_buckets rope_scaling rope_theta share_att_key
    talking_head
"""
"""Hyperparameters that those architectures read, although their configuration classes do not declare them."""


def _import_transformers() -> Any:
    """Return the transformers package, with its warnings and progress bars disabled."""
    try:
        import transformers
    except ImportError:
        raise ValueError("a pretrained encoder needs the extra 'transformers': pip install '.[transformers]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _build_config(stored_config: Mapping[str, Any]) -> Any:
    """Build a transformers configuration from untrusted JSON, keeping only the architecture's hyperparameters.

    Other keys, such as `attn_implementation`, `auto_map` and `quantization_config`, can import or download code.

    Args:
        stored_config: The content of a ``config.json``, or its copy in a parser file.

    Returns:
        The configuration.

    Raises:
        ValueError: `model_type` is not on the allow-list.
    """
    library = _import_transformers()
    model_type = stored_config.get("model_type")
    model_types = _MODEL_TYPES.split()
    if model_type not in model_types:
        raise ValueError(f"unsupported encoder model_type {model_type!r}; choose from {', '.join(model_types)}")
    declared_keys = library.AutoConfig.for_model(model_type).to_dict().keys() - library.PreTrainedConfig().to_dict()
    allowed_keys = {*declared_keys, *_UNDECLARED_CONFIG_KEYS.split()}
    hyperparameters = {key: value for key, value in stored_config.items() if key in allowed_keys}
    return library.AutoConfig.for_model(model_type, **hyperparameters)


class PretrainedEncoder(nn.Module):
    """A transformer whose output for a word is the normalised mean of its subwords' states.

    Args:
        model: The transformers model.
        description: JSON data from which `from_description` builds this module offline: the ``config``, the
            ``tokenizer``, the special token IDs ``before`` and ``after`` a sentence, and the ``unknown`` token's ID.
        fine_tune: Whether `model` is trained.

    Attributes:
        hidden_size: The dimension of the word vectors.
        sentence_cache: If it is set to a dictionary, a frozen model encodes each distinct sentence only once.
    """

    def __init__(self, model: Any, description: dict[str, Any], fine_tune: bool) -> None:
        super().__init__()
        self.model = model.requires_grad_(fine_tune)
        self.description = description
        self.fine_tune = fine_tune
        self.hidden_size: int = model.config.hidden_size
        self.sentence_cache: dict[tuple[str, ...], Tensor] | None = None
        self._tokenizer = Tokenizer.from_str(description["tokenizer"])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenize_word_cached = lru_cache(_WORD_CACHE_SIZE)(self.tokenize_word)
        max_positions = getattr(model.config, "max_position_embeddings", _MAX_WINDOW_SIZE)
        self._window_size = min(_MAX_WINDOW_SIZE, max_positions - 4)

    @classmethod
    def from_pretrained(cls, name: str, fine_tune: bool) -> PretrainedEncoder:
        """Load an encoder from the Hugging Face hub, at its pinned revision if it has one, or from a directory.

        Args:
            name: The repository name or the directory.
            fine_tune: Whether the encoder is trained. A frozen one keeps only its lower layers.

        Returns:
            The encoder with its pretrained weights.

        Raises:
            ValueError: The encoder cannot be loaded, or its architecture is not supported.
        """
        library = _import_transformers()
        revision = ENCODER_REVISIONS.get(name)
        try:
            config = _build_config(library.PreTrainedConfig.get_config_dict(name, revision=revision)[0])
            if not fine_tune and not hasattr(config, "layer_types"):
                config.num_hidden_layers = max(1, round(config.num_hidden_layers * _FROZEN_LAYER_FRACTION))
            options = {"config": config, "revision": revision, "trust_remote_code": False}
            tokenizer = library.AutoTokenizer.from_pretrained(name, **options)
            model = library.AutoModel.from_pretrained(name, dtype=torch.float32, **options)
            probe = tokenizer("a", return_special_tokens_mask=True)
            ids = probe["input_ids"]
            special_mask = probe["special_tokens_mask"]
            description = {
                "config": json.loads(config.to_json_string(use_diff=False)) | {"_name_or_path": ""},
                "tokenizer": tokenizer.backend_tokenizer.to_str(),
                "before": ids[: special_mask.index(0)],
                "after": ids[len(ids) - special_mask[::-1].index(0) :],
                "unknown": tokenizer.unk_token_id or 0,
            }
        except (OSError, ValueError, AttributeError) as error:
            raise ValueError(f"cannot load the encoder {name!r}: {str(error).splitlines()[0]}") from None
        return cls(model, description, fine_tune)

    @classmethod
    def from_description(cls, description: dict[str, Any], fine_tune: bool) -> PretrainedEncoder:
        """Build an encoder with random weights, into which a parser file's weights are loaded.

        Args:
            description: The `description` of the stored encoder, which is untrusted.
            fine_tune: Whether the encoder is trained.

        Returns:
            The encoder.

        Raises:
            ValueError: Its architecture is not supported.
        """
        model = _import_transformers().AutoModel.from_config(
            _build_config(description["config"]), trust_remote_code=False
        )
        return cls(model, description, fine_tune)

    @override
    def train(self, mode: bool = True) -> PretrainedEncoder:
        return super().train(mode and self.fine_tune)

    def forward(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        """Return the word vectors [max length + 2, sentences, hidden_size] of `sentences`, zero at the boundaries."""
        keys = list(map(tuple, sentences))
        cache = {} if self.sentence_cache is None or self.fine_tune else self.sentence_cache
        if uncached := [key for key in dict.fromkeys(keys) if key not in cache]:
            cache.update(zip(uncached, self._encode_sentences(uncached), strict=True))
        return nn.functional.pad(pad_sequence([cache[key] for key in keys]), (0, 0, 0, 0, 1, 1))

    def tokenize_word(self, word: str) -> list[int]:
        """Return the IDs of the first subwords of `word`, or the unknown token's if it has none."""
        encoding = self._tokenizer.encode(f" {word}", add_special_tokens=False)  # some tokenisers encode the space
        return encoding.ids[:_MAX_SUBWORDS_PER_WORD] or [self.description["unknown"]]

    def _encode_sentences(self, sentences: Sequence[Sequence[str]]) -> list[Tensor]:
        """Return the word vectors [words, hidden_size] of each of `sentences`."""
        prefix_ids = self.description["before"]
        suffix_ids = self.description["after"]
        subword_ids = [list(map(self._tokenize_word_cached, sentence)) for sentence in sentences]
        windows = []
        for ids_by_word in subword_ids:  # a sentence that exceeds the model's input length is split into windows
            ids = list(chain.from_iterable(ids_by_word))
            windows += [ids[k : k + self._window_size] for k in range(0, len(ids), self._window_size)]

        device = self.model.device
        input_ids = pad_sequences([prefix_ids + window + suffix_ids for window in windows]).T.contiguous()
        window_lengths = np.array(list(map(len, windows)))[:, None]
        positions = np.arange(input_ids.shape[1]) - len(prefix_ids)
        attention_mask = to_device(positions < window_lengths + len(suffix_ids), device)
        states = self.model(input_ids=input_ids.to(device), attention_mask=attention_mask.long())[0]

        subword_rows = to_device(np.flatnonzero((positions >= 0) & (positions < window_lengths)), device)
        word_offsets = to_device(np.array([0, *accumulate(map(len, chain.from_iterable(subword_ids)))][:-1]), device)
        vectors = nn.functional.embedding_bag(subword_rows, states.flatten(0, 1), word_offsets, mode="mean")
        return list(nn.functional.layer_norm(vectors, [self.hidden_size]).split(list(map(len, sentences))))
