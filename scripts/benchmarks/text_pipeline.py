"""Measure the text pipeline: its accuracy in restoring raw text, its fidelity on copied text, and its latency."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import sacrebleu

import treephrase
from moses_integration.config.reader import build_default_config
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import unescape
from treephrase.defaults import Side
from treephrase.io.atomic import write_lines
from treephrase.model_directory import write_config
from treephrase.text.postprocessing import OutputSentence, OutputToken
from treephrase.text.prepared_corpus import CorpusDirectory, train_recaser

_N_TIMED_LINES = 200
_N_REPEATS = 3


@click.group(help=__doc__)
def main() -> None:
    """Dispatch to a subcommand."""


@main.command("restore")
@click.argument("source")
@click.argument("target")
@click.argument("languages", nargs=2)
def measure_restoration(source: str, target: str, languages: tuple[str, str]) -> None:
    """Print the cased BLEU of 2,000 held-out lines of TARGET, restored from lower-cased tokens with no source."""
    with tempfile.TemporaryDirectory() as directory:
        # A sampled dev set, unlike a test set, has sentences of any length.
        source_lang, target_lang = languages
        treephrase.prepare(
            source, target, directory, source_lang=source_lang, target_lang=target_lang, dev_size=2_000, test_size=0
        )
        corpus = CorpusDirectory(Path(directory), languages)
        train_recaser(corpus)
        sentences = [unescape(line).split(" ") for line in read_lines(corpus.get_text_path("dev", Side.TARGET))]
        restored = corpus.read_pipeline().postprocessor(
            [OutputSentence([OutputToken(word, None) for word in words]) for words in sentences]
        )
        references = read_lines(corpus.get_text_path("dev.raw", Side.TARGET))
        click.echo(f"{sacrebleu.corpus_bleu(restored, [references]).score:.1f}")


@main.command("copy")
@click.argument("text")
@click.argument("language")
def measure_copying(text: str, language: str) -> None:
    """Print the percentage of TEXT's lines that are unchanged by a lower-cased model for which every word is OOV."""
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "table")
        config = Path(directory, "moses.ini")
        write_lines(table, ["zzz ||| zzz ||| 1 1 1 1"])
        write_config(config, build_default_config([table], 4, None, None))
        translator = treephrase.Translator(
            config, source_lang=language, target_lang=language, case="lower", pop_limit=1
        )
        lines = read_lines(text)
        click.echo(f"{100 * statistics.mean(map(str.__eq__, lines, translator.translate(lines), strict=True)):.1f}")


@main.command("answer")
@click.argument("config")
@click.argument("text")
def measure_latency(config: str, text: str) -> None:
    """Print the CPU time of `translate --raw` for TEXT's first line, and of a Translator call for one line."""
    lines = read_lines(text)[:_N_TIMED_LINES]
    translator = treephrase.Translator(config)
    seconds = []
    for line in lines:
        start = time.process_time()
        translator.translate(line)
        seconds.append(time.process_time() - start)
    click.echo(f"a call, median: {1000 * statistics.median(seconds):.1f} ms")
    import_seconds = _measure_cpu_seconds("import click, numba, sacremoses")
    command_seconds = _measure_cpu_seconds(
        "from treephrase.cli import main; main()", "translate", "--raw", "-f", config, line=lines[0]
    )
    click.echo(
        f"translate --raw: {command_seconds:.2f} s; importing click, numba and sacremoses: {import_seconds:.2f} s"
    )


def _measure_cpu_seconds(code: str, *arguments: str, line: str = "") -> float:
    """Return the minimum CPU time of several runs of the Python `code`, with `line` as its standard input."""
    seconds = []
    for _ in range(_N_REPEATS):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-c", code, *arguments], input=line.encode(), capture_output=True, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(seconds)


if __name__ == "__main__":
    main()
