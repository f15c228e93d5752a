"""Fixtures that all test modules share."""

import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

import treephrase
from moses_integration.decoder.external_moses import find_moses
from moses_integration.runtime.io import read_lines
from treephrase.cli import main

ROOT = Path(__file__).parents[1]

# On a loaded machine, torch's OpenMP threads would busy-wait for each other after every small operation.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the array cache of the tests separate from the user's."""
    os.environ["TREEPHRASE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The directory of public corpora and reference outputs of other tools, which cannot be redistributed."""
    directory = Path(os.environ.get("TREEPHRASE_DATA", ROOT.parent / "shared"))
    if not (directory / "reference").is_dir():
        pytest.skip(f"needs the reference data in {directory}; set TREEPHRASE_DATA to its directory")
    return directory


@pytest.fixture(scope="session")
def moses_1k(shared):
    """The directory of a model that Moses trained on 1,000 sentence pairs."""
    return shared / "reference" / "moses-1k"


@pytest.fixture(scope="session")
def moses():
    """The directory of a Moses installation."""
    if "TREEPHRASE_MOSES" not in os.environ:
        pytest.skip("needs Moses; set TREEPHRASE_MOSES to an installation")
    return Path(os.environ["TREEPHRASE_MOSES"])


@pytest.fixture(scope="session")
def original_moses(moses):
    """A Moses installation that has bin/moses, not only moses2."""
    if find_moses(moses).name == "moses2":
        pytest.skip("needs bin/moses: moses2 lacks some options, and lists features in another order and no phrases")
    return moses


@pytest.fixture(scope="session")
def cli():
    """A function that runs a command in this process with `text` as input, and asserts the exit code `status`."""

    def invoke_cli(*arguments, text=None, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=text, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_cli


@pytest.fixture
def write(tmp_path):
    """A function that writes text, bytes or lines to a file in `tmp_path`, and returns its path."""

    def write_file(name, content):
        text = content if isinstance(content, str | bytes) else "".join(f"{line}\n" for line in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


@pytest.fixture(scope="session")
def sample():
    """The English and Spanish files of the sample corpus."""
    return ROOT / "examples" / "sample.en", ROOT / "examples" / "sample.es"


@pytest.fixture(scope="session")
def demo(cli, sample, tmp_path_factory):
    """The directory of a completed experiment on the sample. Tests only read it."""
    directory = tmp_path_factory.mktemp("demo")
    options = "--source-lang", "en", "--target-lang", "es", "--systems", "tree,strict,rewrite", "--export", "baseline"
    cli("run", *sample, *options, "-o", directory)
    return directory


@pytest.fixture(scope="session")
def demo_corpus(demo):
    """The source, target and word alignment files of the demo's training set."""
    return [demo / "corpus" / f"train.{suffix}" for suffix in ("en", "es", "links")]


@pytest.fixture(scope="session")
def plain_model(demo, demo_corpus, tmp_path_factory):
    """The moses.ini of the demo's corpus as Moses would train it. Tests only read it."""
    directory = tmp_path_factory.mktemp("plain")
    treephrase.build_table(*demo_corpus, directory, lm=demo / "lm.arpa")
    return directory / "moses.ini"


@pytest.fixture(scope="session")
def trees_1k(shared, tmp_path_factory):
    """The source and target tree files for the corpus of `moses_1k`."""
    directory = tmp_path_factory.mktemp("trees")
    for language in ("en", "es"):
        lines = read_lines(shared / "reference" / "subtree" / f"train.{language}.mrg.xz")[:1000]
        (directory / language).write_text("\n".join(lines), "utf-8")
    return directory / "en", directory / "es"


@pytest.fixture(scope="session")
def treebank_1k(trees_1k, moses_1k):
    """The parallel treebank of `trees_1k`."""
    path = trees_1k[0].with_name("treebank.jsonl")
    treephrase.align_trees(*trees_1k, path, lex=moses_1k / "lex")
    return path


@pytest.fixture
def write_treebank(write):
    """A function that writes (source text, target text, subtree alignment) triples as a treebank of flat trees."""

    def format_flat_tree(text):
        return f"(ROOT {' '.join(f'(X {word})' for word in text.split())})"

    def write_pairs(pairs, name="treebank.jsonl"):
        records = (
            {"source": format_flat_tree(source), "target": format_flat_tree(target), "links": node_pairs}
            for source, target, node_pairs in pairs
        )
        return write(name, map(json.dumps, records))

    return write_pairs


@pytest.fixture
def prepared(demo):
    """An `Experiment` on the demo's corpus, supplied tokenised and with its word alignment."""
    corpus = demo / "corpus"
    return treephrase.Experiment(
        *(corpus / "train.cased.en", corpus / "train.cased.es", "en", "es"),
        tokenized=True,
        dev=(corpus / "dev.en", corpus / "dev.es"),
        test=(corpus / "test.en", corpus / "test.es"),
        links=corpus / "train.links",
        systems=["tree"],
        iterations=1,
        runs=1,
    )
