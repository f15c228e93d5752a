"""Report which phrase pairs the parallel treebank of a completed experiment adds to its baseline.

The experiment must include the system `tree`. With a gold word alignment, the quality of the treebank is reported too.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import treephrase
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reader import read_config
from moses_integration.decoder.builtin import BuiltinDecoder
from moses_integration.phrase_table.extraction import PhraseInstances, extract_phrases
from moses_integration.runtime.io import read_lines
from moses_integration.text.corpus import Corpus
from scripts.benchmarks.gold_alignments import align_with_gold_pairs, format_alignment_scores, read_alignment_points
from treephrase.defaults import Side
from treephrase.io.atomic import write_lines
from treephrase.treebank.formats import read_subtree_alignment, read_treebank

LENGTH_CLASSES = ("one word on each side", "one word on one side", "2 to 7 words", "longer")
type PhrasePair = tuple[str, str]


def classify_length(pair: PhrasePair) -> str:
    """Return the element of `LENGTH_CLASSES` that describes `pair`."""
    min_length, max_length = sorted(phrase.count(" ") + 1 for phrase in pair)
    return LENGTH_CLASSES[0 if max_length == 1 else 3 if max_length > 7 else 1 if min_length == 1 else 2]


def collect_treebank_pairs(directory: Path, corpus_paths: list[Path]) -> tuple[set[PhrasePair], set[PhrasePair]]:
    """Collect the distinct phrase pairs of an experiment's treebank.

    Args:
        directory: The experiment's directory.
        corpus_paths: Its source and target training text.

    Returns:
        All treebank pairs, and those that the baseline's phrase extraction does not find.
    """
    sides = [Corpus.read(path) for path in corpus_paths]
    alignment = WordAlignment.read(directory / "corpus" / "train.links", *(side.lengths for side in sides))
    source, target = map(list, sides)

    def format_pairs(instances: PhraseInstances) -> Iterator[PhrasePair]:
        for sentence, (source_start, source_end, target_start, target_end) in zip(
            instances.sentences.tolist(), instances.spans.tolist(), strict=True
        ):
            yield (
                " ".join(source[sentence][source_start:source_end]),
                " ".join(target[sentence][target_start:target_end]),
            )

    pairs = set(format_pairs(read_subtree_alignment(directory / "treebank" / "train.jsonl", sides)))
    return pairs, pairs.difference(
        format_pairs(extract_phrases(sides[Side.SOURCE], sides[Side.TARGET], alignment, treephrase.Recipe.max_length))
    )


def print_pair_usage(directory: Path, corpus_paths: list[Path]) -> None:
    """Print how many treebank pairs are new, and how often the decoder uses them on the dev set.

    Args:
        directory: The experiment's directory.
        corpus_paths: Its source and target training text.
    """
    pairs, new_pairs = collect_treebank_pairs(directory, corpus_paths)
    dev = Corpus.read(corpus_paths[Side.SOURCE].with_stem("dev"))
    dev_phrases = {" ".join(words[start:end]) for words in dev for end in range(len(words) + 1) for start in range(end)}
    decoder = BuiltinDecoder(read_config(directory / "systems" / "tree" / "filtered" / "moses.ini"), dev)
    traces = decoder.translate(dev).get_best_traces()
    used_pairs = [
        (" ".join(words[start:end]), " ".join(target))
        for words, trace in zip(dev, traces, strict=True)
        for target, start, end in trace
    ]
    groups = (
        pairs,
        new_pairs,
        [pair for pair in new_pairs if pair[Side.SOURCE] in dev_phrases],
        [pair for pair in used_pairs if pair in new_pairs],
    )
    group_counts = [Counter(map(classify_length, group)) for group in groups]
    print("| Treebank pairs | Distinct | New | New, with a source in the dev text | Times that a new one is used |")
    print("|---" * 5 + "|")
    for length_class in LENGTH_CLASSES:
        print(f"| {length_class} | {' | '.join(f'{counts[length_class]:,}' for counts in group_counts)} |")
    print(f"| all | {' | '.join(f'{len(group):,}' for group in groups)} |")
    treebank_count = sum(map(pairs.__contains__, used_pairs))
    print(f"\nOf the {len(used_pairs):,} phrase pairs used on the dev text, {treebank_count:,} are in the treebank.")


def print_alignment_quality(directory: Path, corpus_paths: list[Path], gold_prefix: Path) -> None:
    """Score the word aligner and the subtree aligner against a gold word alignment.

    Intermediate files are written to the working directory.

    Args:
        directory: The experiment's directory.
        corpus_paths: Its source and target training text.
        gold_prefix: The path without suffix of the gold alignment (``.links``) and of its two texts.
    """
    print(
        f"\nThe word aligner: {format_alignment_scores(align_with_gold_pairs(gold_prefix, corpus_paths), gold_prefix)}"
    )
    for side, path in zip(("source", "target"), corpus_paths, strict=True):
        treephrase.parse(f"{gold_prefix}{path.suffix}", side, model=path.suffix[1:], tokenized=True)
        write_lines(side, read_lines(directory / "treebank" / f"{side}.mrg") + read_lines(side))
    treephrase.align_trees("source", "target", "treebank", links="links")
    gold_points = read_alignment_points(f"{gold_prefix}.links")
    treebank = read_treebank("treebank")
    gold_start = len(treebank) - len(gold_points)  # the gold sentence pairs follow the training corpus
    write_lines("words", treebank.node_pairs.to_word_alignment(len(treebank))[gold_start:].format_lines().to_strings())
    print(f"The treebank's word alignment: {format_alignment_scores(read_alignment_points('words'), gold_prefix)}")
    phrasal_pairs = treebank.node_pairs[
        (treebank.node_pairs.sentences >= gold_start) & ~treebank.node_pairs.is_word_pair()
    ]
    consistent_count = sum(
        {
            (source_start <= source < source_end, target_start <= target < target_end)
            for source, target in gold_points[sentence - gold_start]
        }
        - {(False, False)}
        == {(True, True)}
        for sentence, (source_start, source_end, target_start, target_end) in zip(
            phrasal_pairs.sentences.tolist(), phrasal_pairs.spans.tolist(), strict=True
        )
    )
    print(
        f"Of its {len(phrasal_pairs):,} other node pairs, {consistent_count / len(phrasal_pairs):.0%} "
        "are consistent with the gold alignment."
    )


def main() -> None:
    """Print the reports that the command line selects."""
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("experiment", type=Path, help="an output directory of `treephrase run`")
    argument_parser.add_argument(
        "--gold-links",
        type=Path,
        metavar="PREFIX",
        help="a gold word alignment PREFIX.links, with its texts PREFIX.LANG",
    )
    arguments = argument_parser.parse_args()
    directory = arguments.experiment.absolute()
    gold_prefix = arguments.gold_links and arguments.gold_links.absolute()
    settings = json.loads((directory / "experiment.json").read_text())["settings"]
    corpus_paths = [directory / "corpus" / f"train.{settings[key]}" for key in ("source_lang", "target_lang")]
    print_pair_usage(directory, corpus_paths)
    if gold_prefix:
        with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
            print_alignment_quality(directory, corpus_paths, gold_prefix)


if __name__ == "__main__":
    main()
