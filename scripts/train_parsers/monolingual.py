"""Train the bundled monolingual parsers. parser/models/README.md describes the data.

A language with a teacher is trained by distillation: a parser with a frozen pretrained encoder is trained on the gold
treebanks, it parses plain text into silver trees, and the bundled parser is trained on both. Each step is skipped if
its output is in the working directory, and interrupted training resumes.
"""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, override

import treephrase
from parser.config import Architecture, Preset
from scripts.train_parsers.distillation_data import generate_sentences, iter_word_vectors, sample_lines
from treephrase.io.atomic import write_lines
from treephrase.parsing.treebank_reader import TreebankReader


@dataclass(frozen=True)
class TeacherConfig:
    """A teacher parser, and the text that it parses for its student.

    Attributes:
        encoder: The Hugging Face name of its frozen encoder.
        epochs: Its number of training epochs.
        text_path: The plain text to parse, relative to the data directory.
        tokenized: Whether that text is tokenized.
        sentence_count: The number of lines to sample from it.
        silver_ratio: The number of silver trees per gold tree in an epoch of the student.
        generator: A language model that generates further text, prompted with the starts of the gold sentences.
        provides_vectors: Whether the student's embeddings are initialized from those of `encoder`.
    """

    encoder: str
    epochs: int
    text_path: str
    tokenized: bool
    sentence_count: int
    silver_ratio: float
    generator: str | None = None
    provides_vectors: bool = False


@dataclass(frozen=True)
class LanguageConfig:
    """The training configuration of one bundled parser.

    Attributes:
        train: The names of the training treebanks. A repeated name doubles that treebank's weight.
        dev: The names of the dev treebanks.
        epochs: The number of epochs.
        teacher: The teacher for distillation, if any.
        dropout: The dropout probability.
    """

    train: tuple[str, ...]
    dev: tuple[str, ...]
    epochs: int
    teacher: TeacherConfig | None = None
    dropout: float = Preset.dropout


LANGUAGE_CONFIGS = {
    "en": LanguageConfig(
        train=("en-masc", "en-masc", "en-mctb", "en-gum"),
        dev=("en-masc", "en-mctb"),
        epochs=36,
        teacher=TeacherConfig(
            encoder="FacebookAI/roberta-base",
            epochs=8,
            text_path="europarl-en-es/train.en.xz",
            tokenized=True,
            sentence_count=30_000,
            silver_ratio=1.2,
            generator="distilbert/distilgpt2",
            provides_vectors=True,
        ),
        dropout=0.25,
    ),
    "es": LanguageConfig(train=("es-ancora",), dev=("es-ancora",), epochs=26),
    "fr": LanguageConfig(
        train=("fr-sequoia",),
        dev=("fr-sequoia",),
        epochs=18,
        teacher=TeacherConfig(
            encoder="FacebookAI/xlm-roberta-base",
            epochs=24,
            text_path="europarl-en-fr/europarl.fr.xz",
            tokenized=False,
            sentence_count=22_000,
            silver_ratio=3.5,
        ),
    ),
}


class PrintingProgress(treephrase.Progress):
    """Prints progress messages to standard output."""

    @override
    def note(self, message: str) -> None:
        print(message, flush=True)


def prepare_distillation(
    language: str,
    teacher: TeacherConfig,
    gold_paths: list[Path],
    arguments: argparse.Namespace,
    **training_options: Any,
) -> dict[str, Any]:
    """Train a teacher, and write the silver trees and word vectors for its student.

    Args:
        language: The language code.
        teacher: The teacher's configuration.
        gold_paths: The gold training treebanks.
        arguments: The command line.
        **training_options: Further keyword arguments of `train_parser` for the teacher.

    Returns:
        The keyword arguments of `train_parser` that give the student this data.
    """
    teacher_path = arguments.work / f"{language}.teacher"
    vectors_path = arguments.work / f"{language}.vectors"
    if not teacher_path.exists():
        f1 = treephrase.train_parser(
            gold_paths, teacher_path, encoder=teacher.encoder, epochs=teacher.epochs, **training_options
        )
        print(f"{language}: the teacher's best dev F1 is {f1:.2f}", flush=True)

    def write_silver_trees(name: str, tokenized: bool, get_lines: Callable[[], Iterable[str]]) -> Path:
        text_path = arguments.work / f"{language}.{name}.txt"
        trees_path = arguments.work / f"{language}.{name}.mrg"
        if not text_path.exists():
            write_lines(text_path, get_lines())
        if not trees_path.exists():
            treephrase.parse(
                text_path, trees_path, model=teacher_path, tokenized=tokenized, device=arguments.device, threads=1
            )
        return trees_path

    def generate_lines(generator: str) -> Iterable[str]:
        detokenize = partial(treephrase.detokenize, lang=language)
        return dict.fromkeys(
            generate_sentences(
                generator, [detokenize(tree.words) for tree in TreebankReader(gold_paths).read_examples(language)]
            )
        )

    silver_paths = [
        write_silver_trees(
            "europarl",
            teacher.tokenized,
            lambda: sample_lines(arguments.data / teacher.text_path, teacher.sentence_count),
        )
    ]
    if teacher.generator:
        silver_paths.append(write_silver_trees("written", False, partial(generate_lines, teacher.generator)))
    if teacher.provides_vectors and not vectors_path.exists():
        tokens = (
            word
            for tree in TreebankReader(gold_paths).read_examples(language)
            + TreebankReader(silver_paths).read_examples(None)
            for word in tree.words
        )
        write_lines(vectors_path, iter_word_vectors(teacher.encoder, tokens, Architecture.embedding_size))
    return {
        "silver": silver_paths,
        "silver_ratio": teacher.silver_ratio,
        "vectors": vectors_path if teacher.provides_vectors else None,
    }


def train_bundled_parser(language: str, arguments: argparse.Namespace) -> None:
    """Train the parser of `language`, and write it to the working directory of `arguments`."""
    config = LANGUAGE_CONFIGS[language]
    treebank_directory = arguments.data / "treebanks"
    gold_paths = [treebank_directory / f"{name}.train.mrg.xz" for name in config.train]
    dev_paths = [treebank_directory / f"{name}.dev.mrg.xz" for name in config.dev]
    options: dict[str, Any] = {
        "threads": 1,
        "dev": dev_paths,
        "lang": language,
        "device": arguments.device,
        "progress": PrintingProgress(),
    }
    if config.teacher:
        options |= prepare_distillation(language, config.teacher, gold_paths, arguments, **options)
    output_path = arguments.work / f"{language}.safetensors"
    f1 = treephrase.train_parser(gold_paths, output_path, epochs=config.epochs, dropout=config.dropout, **options)
    print(f"{language}: the best dev F1 is {f1:.2f}")


def main() -> None:
    """Train the parsers that the command line selects."""
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("data", type=Path, help="the directory with treebanks/ and the Europarl text")
    argument_parser.add_argument(
        "work", type=Path, help="the output directory for teachers, silver trees and LANGUAGE.safetensors"
    )
    argument_parser.add_argument("languages", nargs="+", choices=list(LANGUAGE_CONFIGS))
    argument_parser.add_argument("--device", default="auto")
    arguments = argument_parser.parse_args()
    for language in arguments.languages:
        train_bundled_parser(language, arguments)


if __name__ == "__main__":
    main()
