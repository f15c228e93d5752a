"""Compare a bundled parser with a spaCy pipeline: speed on one core, and accuracy on a treebank.

The bundled English parser is timed on the same text, as a reference for the speed.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import spacy
from spacy.tokens import Doc

import treephrase
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from parser.config import Precision
from treephrase.parsing.options import ParserOptions

N_WARM_UP_SENTENCES = 50
PRECISIONS: tuple[Precision, ...] = ("auto", "float32")


def _measure_words_per_second(parse: Callable[[Corpus], object], text: Corpus) -> float:
    """Return the speed of `parse` on `text` in CPU time, after a warm-up call that loads and compiles the parser."""
    parse(text[:N_WARM_UP_SENTENCES].prune_vocabulary())
    start = time.process_time()
    parse(text)
    return len(text.ids) / (time.process_time() - start)


def _format_accuracy(gold: Path, model: str, precision: Precision = "auto") -> str:
    """Return the tagging accuracy and LAS as two table cells. LAS is meaningful only with the relations of `gold`."""
    scores = treephrase.evalb(gold, model=model, precision=precision)
    assert scores.attachment
    return f"{scores.all.tagging_accuracy:.1f} | {scores.attachment.las:.1f}"


def main() -> None:
    """Parse the command line, and print the table."""
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("lang", help="the language code")
    argument_parser.add_argument("pipeline", help="the name or directory of a spaCy pipeline")
    argument_parser.add_argument("text", type=Path, help="raw text for measuring the speed")
    argument_parser.add_argument("gold", type=Path, help="a CoNLL-U treebank for measuring the accuracy")
    args = argument_parser.parse_args()
    text = Corpus.from_sentences(treephrase.tokenize(line, args.lang) for line in read_lines(args.text))

    print("| Parser | Words a second | Tags | LAS |\n|---|--:|--:|--:|")
    pipeline = spacy.load(args.pipeline, exclude=["ner", "lemmatizer", "senter"])
    speed = _measure_words_per_second(
        lambda sentences: list(pipeline.pipe(Doc(pipeline.vocab, words) for words in sentences)), text
    )
    print(f"| spaCy | {speed:,.0f} | {_format_accuracy(args.gold, f'spacy:{args.pipeline}')} |")
    for precision in PRECISIONS:
        for model in (args.lang, "en"):
            speed = _measure_words_per_second(
                ParserOptions(model, device="cpu", precision=precision).parser.parse_to_lines, text
            )
            accuracy = "|" if model == "en" else _format_accuracy(args.gold, model, precision)
            print(f"| {model}, {precision} | {speed:,.0f} | {accuracy} |", flush=True)


if __name__ == "__main__":
    main()
