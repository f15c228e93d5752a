"""Distillation data for the bundled parsers: plain text for a teacher to parse, and pretrained word vectors."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from moses_integration.runtime.io import read_lines

_SENTENCE_PATTERN = re.compile(r"\S.*?[a-z\d)][.!?]+[\"”]?(?=\s+[A-Z\"“]|\s*$)")
_PROMPT_TOKENS = 4
_GENERATED_TOKENS = 48
_TOP_K = 100
_BATCH_SIZE = 192
_VECTOR_STANDARD_DEVIATION = 0.15


def sample_lines(path: Path, count: int) -> list[str]:
    """Return a seeded sample of `count` distinct lines of the file `path` that have a capital and 4 to 60 words."""
    lines = dict.fromkeys(line for line in read_lines(path) if line != line.lower() and 3 <= line.count(" ") < 60)
    return random.Random(1).sample(list(lines), count)


@torch.inference_mode()
def generate_sentences(model_name: str, prompt_texts: Sequence[str]) -> Iterator[str]:
    """Generate text by top-k sampling from a language model.

    Args:
        model_name: The Hugging Face name of a causal language model.
        prompt_texts: Texts whose first `_PROMPT_TOKENS` subword tokens are each used as a prompt.

    Yields:
        The complete sentences in the generated text.
    """
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    encoded = tokenizer([f"\n{text}" for text in prompt_texts]).input_ids
    prompts = torch.tensor([ids[: _PROMPT_TOKENS + 1] for ids in encoded if len(ids) > _PROMPT_TOKENS])
    torch.manual_seed(1)
    for batch in prompts.split(_BATCH_SIZE):
        token_ids = [batch]
        cache = None
        for _ in range(_GENERATED_TOKENS):  # `generate` would sample over the whole vocabulary, which is slower
            output = model(token_ids[-1], cache, logits_to_keep=1)
            top_logits, top_ids = output.logits[:, -1].topk(_TOP_K)
            cache = output.past_key_values
            token_ids.append(top_ids.gather(1, torch.multinomial(top_logits.float().softmax(dim=-1), 1)))
        for text in tokenizer.batch_decode(torch.cat(token_ids, dim=1)):
            for line in text.replace(tokenizer.eos_token, "\n").splitlines():
                yield from (
                    sentence
                    for sentence in _SENTENCE_PATTERN.findall(line)
                    if sentence.isprintable() and "�" not in sentence
                )


@torch.inference_mode()
def iter_word_vectors(model_name: str, tokens: Iterable[str], vector_size: int) -> Iterator[str]:
    """Derive word vectors from the principal components of an encoder's input embeddings.

    Args:
        model_name: The Hugging Face name of the encoder.
        tokens: A corpus. Each lower-cased word gets the vector of its most frequent surface form.
        vector_size: The number of principal components.

    Yields:
        A line in GloVe's text format for each lower-cased word.
    """
    import transformers

    surface_forms = {word.lower(): word for word, _ in reversed(Counter(tokens).most_common())}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    embeddings = transformers.AutoModel.from_pretrained(model_name).get_input_embeddings().weight
    subword_ids = tokenizer([f" {word}" for word in surface_forms.values()], add_special_tokens=False).input_ids
    vectors = torch.stack([embeddings[ids].mean(dim=0) for ids in subword_ids])
    vectors -= vectors.mean(dim=0)
    vectors = vectors @ torch.linalg.svd(vectors, full_matrices=False).Vh[:vector_size].T
    for word, vector in zip(
        surface_forms, (vectors * _VECTOR_STANDARD_DEVIATION / vectors.std()).tolist(), strict=True
    ):
        yield " ".join([word, *(f"{value:.4f}" for value in vector)])
