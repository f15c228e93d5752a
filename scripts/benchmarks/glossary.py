"""BLEU, term accuracy and CPU time of `translate` on raw text, without a glossary and with each given one.

python -m scripts.benchmarks.glossary MOSES_INI SOURCE REFERENCE GLOSSARY...

The time includes loading the model and the glossary, but not imports. Term accuracy is by the first glossary.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import sacrebleu

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.io import read_lines
from treephrase.evaluation.terms import compute_term_accuracy
from treephrase.model_directory import load_text_pipeline
from treephrase.training.glossary import load_glossary


@click.command(help=__doc__)
@click.argument("config")
@click.argument("source")
@click.argument("reference")
@click.argument("glossaries", nargs=-1, required=True)
@click.option("--repeats", default=1, help="Report the least time of this many interleaved runs.")
def main(config: str, source: str, reference: str, glossaries: tuple[str, ...], repeats: int) -> None:
    """Print a row for each glossary."""
    model = read_config(config)
    pipeline = load_text_pipeline(model)
    text = pipeline.preprocess(read_lines(source), source)
    terms = load_glossary(glossaries[0], model, pipeline).find_line_terms(text)
    references = read_lines(reference)
    click.echo(f"{sum(map(len, terms))} terms; the reference has {compute_term_accuracy(terms, references):.1f}%")
    treephrase.Translator(config)  # compiles the kernels and indexes the tables
    seconds: dict[str | None, list[float]] = {glossary: [] for glossary in (None, *glossaries)}
    translations = {}
    with TemporaryDirectory() as directory:
        output = Path(directory, "output")
        for _ in range(repeats):
            for glossary, times in seconds.items():
                start = time.process_time()
                treephrase.translate(config, source, output, raw=True, glossary=glossary, threads=1, trust_input=True)
                times.append(time.process_time() - start)
                translations[glossary] = read_lines(output)
    for glossary, lines in translations.items():
        bleu = sacrebleu.corpus_bleu(lines, [references]).score
        accuracy = compute_term_accuracy(terms, lines)
        click.echo(f"{glossary or 'none'}\tBLEU {bleu:.2f}\tterms {accuracy:.1f}%\t{min(seconds[glossary]):.2f} s")


if __name__ == "__main__":
    main()
