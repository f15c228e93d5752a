"""Mutation fuzzing: a command must accept a corrupt file, or reject it with an error that identifies it.

TREEPHRASE_FUZZ_CASES sets the number of mutations per file.
"""

import os
import random
import re

import pytest

import treephrase
from moses_integration.runtime.io import read_bytes
from tests.helpers import TOY_TREES
from treephrase.parsing.treebank_reader import TreebankReader

CASE_COUNT = int(os.environ.get("TREEPHRASE_FUZZ_CASES", 150))
FUZZ_TOKENS = [
    *(bytes([byte]) for byte in b" \t\n\r()[]{}|-=#\\\"',:.0e&;\x00\xff"),
    *b"||| -1 1e39 1e400 nan inf -inf 99999999999 9999999999999999999999".split(),
    *b"NULL <s> </s> <unk> -NONE- \xc3\xa9 \xd9\xa3".split(),
]
FILE_MENTION_PATTERN = r"trees|links|lex|table|lm\.arpa|moses\.ini|treebank|dublin|x\.t|directory|, line \d+: "
DUBLIN = "(S-1 (A-2 a)(B-3 b))\n(S-1 (A-2 x)(B-3 y))\n1 1 2 2 \n\n" * 2
TOML = (
    'source = "f"\nsource_lang = "en"\ntarget_lang = "es"\nruns = 2\n[tests]\na = ["f", "e"]\n[custom.b]\nweight = 2\n'
)
TMX = '<?xml version="1.0" encoding="UTF-8"?>'
TMX += '<tmx><tu><tuv lang="en"><seg>a</seg></tuv><tuv lang="es"><seg>b</seg></tuv></tu></tmx>'


def run_translate():
    treephrase.translate("moses.ini", "f", "out", n_best_list=("n-best", 3), pop_limit=20, threads=1)


def run_augment():
    treephrase.augment("moses.ini", "new", treebank="treebank", threads=1)


def run_build_table():
    treephrase.build_table("f", "e", "links", "new", treebank="treebank", lex="lex", threads=1)


def run_align_trees():
    treephrase.align_trees("trees", "other-trees", "out", lex="lex", threads=1)


def make_treebank_commands(name):
    return [lambda: treephrase.extract(name, "out"), lambda: treephrase.show(name, "out")]


COMMANDS_BY_FILE = {
    "trees": [
        run_align_trees,
        lambda: treephrase.evalb("other-trees", "trees"),
        lambda: TreebankReader(["trees"]).read_examples("en"),
    ],
    "links": [run_build_table, lambda: treephrase.align_trees("trees", "e", "out", links="links", unparsed="target")],
    "lex.f2e": [run_build_table, run_align_trees],
    "phrase-table": [run_translate, run_augment],
    "reordering-table.wbe-msd-bidirectional-fe": [run_translate, run_augment],
    "lm.arpa": [run_translate, lambda: treephrase.score_lm("lm.arpa", "e")],
    "moses.ini": [run_translate, run_augment],
    "treebank": [run_build_table, *make_treebank_commands("treebank")],
    "dublin": make_treebank_commands("dublin"),
    "x.toml": [lambda: treephrase.read_experiment("x.toml")],
    "x.tmx": [lambda: treephrase.prepare("x.tmx", None, "new", source_lang="en", target_lang="es", tokenized=True)],
}


def mutate_content(content, rng):
    tokens = re.findall(rb"[\w.]+|.", content, re.DOTALL)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(tokens) + 1)
        end = start + rng.choice([0, 1, 1, 1, 2, 20, 10**6])
        copy_start = rng.randrange(len(tokens) + 1)
        tokens[start:end] = rng.choice(
            [
                [],
                [rng.choice(FUZZ_TOKENS)],
                [rng.choice(FUZZ_TOKENS)],
                tokens[copy_start : copy_start + rng.choice([1, 30])],
            ]
        )
    return b"".join(tokens)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", COMMANDS_BY_FILE)
def test_corrupt_file_is_accepted_or_named_in_error(write, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for file, content in {
        "trees": TOY_TREES,
        "other-trees": TOY_TREES,
        "dublin": DUBLIN,
        "x.toml": TOML,
        "x.tmx": TMX,
    }.items():
        write(file, content)
    sentences = [re.findall(r"([^ ()]+)\)", tree) for tree in TOY_TREES.splitlines()]
    for side in "fe":
        write(side, map(" ".join, sentences))
    write("links", [" ".join(f"{k}-{k}" for k in range(len(words))) for words in sentences])
    treephrase.train_lm("e", "lm.arpa", order=3)
    treephrase.align_trees("trees", "trees", "treebank", links="links")
    treephrase.build_table("f", "e", "links", ".", lm="lm.arpa", system=treephrase.recipe("baseline", max_length=2))
    for table in tmp_path.glob("*.gz"):
        write(table.stem, read_bytes(table))
        table.unlink()
    write("moses.ini", (tmp_path / "moses.ini").read_text().replace(f"{tmp_path}/", "").replace(".gz", ""))
    for command in COMMANDS_BY_FILE[name]:
        command()

    original = (tmp_path / name).read_bytes()
    seeds_by_vague_error = {}
    for seed in range(CASE_COUNT):
        write(name, mutate_content(original, random.Random(seed)))
        for command in COMMANDS_BY_FILE[name]:
            try:
                command()
            except (ValueError, FileNotFoundError, IsADirectoryError) as error:
                if not re.search(FILE_MENTION_PATTERN, str(error)):
                    seeds_by_vague_error[str(error)[:100]] = seed
    assert not seeds_by_vague_error
