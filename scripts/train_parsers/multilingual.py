"""Train the two bundled Universal Dependencies parsers. parser/models/README.md describes the data.

The universal parser is trained on a sample of the treebanks, over a frozen multilingual encoder. It then parses
Europarl text for the languages with the smallest treebanks, and the fast multilingual parser is trained on both. Each
step is skipped if its output is in the working directory.
"""

import argparse
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import treephrase
from moses_integration.runtime.io import iter_lines, read_lines
from parser.bundled_models import MULTILINGUAL_LANGUAGES
from parser.config import MULTILINGUAL, UNIVERSAL_ENCODER
from parser.serialization import dump_network, load_network
from scripts.train_parsers.monolingual import PrintingProgress
from treephrase.io.atomic import write_blocks, write_lines
from treephrase.parsing.treebank_reader import TreebankReader

COMMON_OPTIONS: dict[str, Any] = {"lang": MULTILINGUAL, "dependencies": True, "progress": PrintingProgress()}
UNIVERSAL_OPTIONS: dict[str, Any] = {
    **{"encoder": UNIVERSAL_ENCODER, "max_features": 100, "embedding_size": 32},
    **{"epochs": 10, "batch_words": 800, "learning_rate": 3e-3, "dropout": 0.25},
}
MULTILINGUAL_OPTIONS: dict[str, Any] = {
    **{"pieces_from": UNIVERSAL_ENCODER, "max_features": 36_000},
    **{"epochs": 12, "batch_words": 1_500, "dropout": 0.2, "word_dropout": 0.12, "weight_decay": 0.05},
}

UNIVERSAL_TREES_PER_LANGUAGE = 1_500
"""The maximum number of each language's trees that the universal parser is trained on."""
HELD_OUT_LANGUAGES = ("lt", "ro")
"""The languages that are excluded from its training, to measure zero-shot parsing."""

SENTENCE_RANGES = {"pl": slice(1390, 2140)}
"""The sentences that are used, if not all. The rest of the Polish training file is under the GPL."""

EUROPARL_FILES = {
    "de": ("de-en/train.de.xz", 9_000),
    "cs": ("cs-en/train.cs.xz", 5_000),
    "da": ("europarl-monolingual/da.xz", 4_500),
    "el": ("europarl-monolingual/el.xz", 4_000),
}
"""For each language, a file that starts with Europarl text, and the number of lines for the universal parser."""

_MAX_WORDS = 45
_REFERENCE_TREEBANK_SIZE = 4_000
"""A treebank of this many trees is seen once per epoch. The weight of others grows as the square root of their size."""
_DETACHED_APOSTROPHE = re.compile(r"(?<=\w) ?' (?=\w)")


def read_training_trees(data_directory: Path, work_directory: Path, language: str) -> list[str]:
    """Convert a language's training treebank to LANGUAGE.train.mrg, unless that exists, and read it.

    Args:
        data_directory: The directory with ud/.
        work_directory: The output directory.
        language: The language code.

    Returns:
        The bracketed trees, over the treebank's own tokenization and over that of `treephrase.tokenize`.
    """
    trees_path = work_directory / f"{language}.train.mrg"
    conllu_path = work_directory / f"{language}.conllu"
    if not trees_path.exists():
        sentences = "\n".join(read_lines(data_directory / "ud" / f"{language}.train.conllu.xz")).strip().split("\n\n")
        write_lines(
            conllu_path, (f"{sentence}\n" for sentence in sentences[SENTENCE_RANGES.get(language, slice(None))])
        )
        write_lines(trees_path, map(str, TreebankReader([conllu_path]).read_examples(language)))
    return read_lines(trees_path)


def get_dev_paths(data_directory: Path, languages: list[str]) -> list[Path]:
    """Return the dev treebank of each of `languages` in `data_directory`."""
    return [data_directory / "ud" / f"{language}.dev.conllu.xz" for language in languages]


def export_bundled_model(model_path: Path) -> None:
    """Write a quantized copy of the parser `model_path`, without a pretrained encoder, with the suffix .safetensors."""
    network = load_network(model_path, "cpu", "float32")
    write_blocks(model_path.with_suffix(".safetensors"), [dump_network(network, quantized=True, with_encoder=False)])


def train_universal_parser(data_directory: Path, work_directory: Path, **runtime_options: Any) -> None:
    """Train the teacher, and write it to universal.safetensors.

    Args:
        data_directory: The directory with ud/.
        work_directory: The output directory.
        **runtime_options: The ``device`` and ``threads`` to train with.
    """
    languages = [language for language in MULTILINGUAL_LANGUAGES if language not in HELD_OUT_LANGUAGES]
    rng = Random(1)
    sample = []
    for language in languages:
        trees = read_training_trees(data_directory, work_directory, language)
        sample += rng.sample(trees, min(len(trees), UNIVERSAL_TREES_PER_LANGUAGE))
    write_lines(work_directory / "sample.mrg", sample)
    dev_paths = get_dev_paths(data_directory, ["cs", "da", "de", "el"])
    treephrase.train_parser(
        work_directory / "sample.mrg",
        work_directory / "universal",
        dev=dev_paths,
        **runtime_options,
        **COMMON_OPTIONS,
        **UNIVERSAL_OPTIONS,
    )
    export_bundled_model(work_directory / "universal")


def iter_europarl_lines(path: Path) -> Iterator[str]:
    """Return the distinct lines of the file `path` that have 3 to 45 words, with detached apostrophes reattached."""
    lines = (_DETACHED_APOSTROPHE.sub("'", line) for line in iter_lines(path) if 2 <= line.count(" ") < _MAX_WORDS)
    return iter(dict.fromkeys(lines))


def write_silver_trees(data_directory: Path, work_directory: Path, language: str, **runtime_options: Any) -> Path:
    """Parse a language's Europarl text with the universal parser, unless the output exists.

    Args:
        data_directory: The directory with `EUROPARL_FILES`.
        work_directory: The output directory, which has universal.safetensors.
        language: The language code.
        **runtime_options: The ``device`` and ``threads`` to parse with.

    Returns:
        The path of the trees.
    """
    text_path = work_directory / f"{language}.europarl.txt"
    trees_path = work_directory / f"{language}.europarl.mrg"
    if not trees_path.exists():
        file_name, line_count = EUROPARL_FILES[language]
        lines = islice(iter_europarl_lines(data_directory / file_name), line_count)
        write_lines(text_path, (" ".join(treephrase.tokenize(line, language)) for line in lines))
        treephrase.parse(
            text_path, trees_path, model=work_directory / "universal.safetensors", tokenized=True, **runtime_options
        )
    return trees_path


def train_multilingual_parser(data_directory: Path, work_directory: Path, **runtime_options: Any) -> None:
    """Train the student, and write it to multilingual.safetensors.

    Small treebanks are oversampled. Large ones are pooled with the silver trees, which each epoch subsamples.

    Args:
        data_directory: The directory with ud/ and `EUROPARL_FILES`.
        work_directory: The output directory, which has universal.safetensors.
        **runtime_options: The ``device`` and ``threads`` to train with.
    """
    languages = list(MULTILINGUAL_LANGUAGES)
    gold_paths = []
    subsampled_paths = [
        write_silver_trees(data_directory, work_directory, language, **runtime_options) for language in EUROPARL_FILES
    ]
    for language in languages:
        repeat_count = round(
            math.sqrt(_REFERENCE_TREEBANK_SIZE / len(read_training_trees(data_directory, work_directory, language)))
        )
        gold_paths += [work_directory / f"{language}.train.mrg"] * repeat_count
        subsampled_paths += [work_directory / f"{language}.train.mrg"] * (not repeat_count)
    options: dict[str, Any] = {
        "dev": get_dev_paths(data_directory, languages),
        "silver": subsampled_paths,
        "silver_ratio": 0.4,
    }
    treephrase.train_parser(
        gold_paths,
        work_directory / "multilingual",
        **options,
        **runtime_options,
        **COMMON_OPTIONS,
        **MULTILINGUAL_OPTIONS,
    )
    export_bundled_model(work_directory / "multilingual")


def main() -> None:
    """Train each of the two parsers that is not yet in the working directory."""
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("data", type=Path, help="the directory with ud/ and the Europarl text")
    argument_parser.add_argument(
        "work", type=Path, help="the output directory for universal.safetensors and multilingual.safetensors"
    )
    argument_parser.add_argument("--device", default="auto")
    argument_parser.add_argument("--threads", type=int)
    arguments = argument_parser.parse_args()
    for name, train_model in (("universal", train_universal_parser), ("multilingual", train_multilingual_parser)):
        if not (arguments.work / f"{name}.safetensors").exists():
            train_model(arguments.data, arguments.work, device=arguments.device, threads=arguments.threads)


if __name__ == "__main__":
    main()
