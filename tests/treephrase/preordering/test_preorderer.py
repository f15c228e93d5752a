"""Pre-ordering and source annotation: brute-force comparisons, learning on a toy language, and model files."""

import random
import shutil
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treephrase
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.io import read_lines
from moses_integration.runtime.log_linear import ExampleBatch, LogLinearTrainer, hash_contexts, score_candidates
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import read_tree_batch
from tests.helpers import PHRASE_TABLE, make_alignment, make_corpus, read_results, read_table, trees
from treephrase.preordering.annotations import train_annotator
from treephrase.preordering.block_reordering import BlockSwaps
from treephrase.preordering.local_trees import NO_INDEX, PreorderingInput
from treephrase.preordering.preorderer import SourcePermutation, train_reordering_weights
from treephrase.preordering.tree_reordering import SiblingSwaps, find_best_order


def make_parsed_input(bracketings):
    batch = read_tree_batch("".join(f"{tree}\n" for tree in bracketings).encode())
    return PreorderingInput.from_corpus(Corpus.from_sentences(tree.words for tree in batch), [batch])


def find_children(tree):
    """Return the maximal spans inside each branching span, by brute force."""
    spans = {span[1:] for span in tree.spans} | {(index, index + 1) for index in range(len(tree.words))}

    def find_subspans(outer):
        return {span for span in spans if span != outer and outer[0] <= span[0] and span[1] <= outer[1]}

    return {
        span: sorted(find_subspans(span).difference(*map(find_subspans, find_subspans(span))))
        for span in spans
        if find_subspans(span)
    }


@given(trees())
def test_local_trees_are_branching_nodes(tree):
    local_trees = make_parsed_input([tree]).build_local_trees()
    spans = list(zip(local_trees.start.tolist(), local_trees.end.tolist(), strict=True))
    children_by_span = {}
    for first_row, end_row in zip(local_trees.offsets, local_trees.offsets[1:], strict=False):
        parent_span = spans[first_row][0], spans[end_row - 1][1]
        children_by_span[parent_span] = spans[first_row:end_row]
        is_root = parent_span == (0, len(tree.words))
        assert spans[local_trees.parent_row[first_row]] == ((NO_INDEX, NO_INDEX) if is_root else parent_span)
    assert children_by_span == find_children(tree)
    assert all(start <= head < end for (start, end), head in zip(spans[:-1], local_trees.head, strict=False))


def test_failed_parse_keeps_its_order_and_does_not_shift_other_trees():
    batch = read_tree_batch(b"(())\n(S (A c) (B d))\n")
    source = PreorderingInput.from_corpus(make_corpus("a b a", "c d"), [batch])
    assert source.tags.tolist() == [0, 0, 0, *make_parsed_input(["(S (A c) (B d))"]).tags]
    assert SiblingSwaps(source).compute_displacements(np.ones(1, np.float32)).tolist() == [0, 0, 0, 1, -1]


@given(st.integers(2, 5), st.integers(0, 1000))
def test_find_best_order_matches_exhaustive_search(child_count, seed):
    pairs = sorted(combinations(range(child_count), 2), key=lambda pair: pair[::-1])
    log_odds = np.random.default_rng(seed).normal(size=len(pairs)).astype(np.float32)

    def score_order(order):
        return sum(score for score, (a, b) in zip(log_odds, pairs, strict=True) if order.index(a) > order.index(b))

    assert tuple(find_best_order(log_odds, child_count)) == max(permutations(range(child_count)), key=score_order)


@given(st.lists(trees(), min_size=1, max_size=3), st.integers(0, 1000), st.booleans())
def test_permutation_is_consistent_for_tokens_alignment_and_node_pairs(treebank, seed, with_trees):
    source = make_parsed_input(treebank)
    source = source if with_trees else PreorderingInput.from_corpus(source.text, None)
    permutation = SourcePermutation(source, np.random.default_rng(seed).normal(size=64).astype(np.float32))
    position_text = Corpus.from_sentences([str(index) for index in range(len(tree.words))] for tree in treebank)
    orders = [list(map(int, words)) for words in permutation.permute_text(position_text)]
    assert [sorted(order) for order in orders] == [list(range(len(tree.words))) for tree in treebank]
    alignment = permutation.permute_alignment(make_alignment([[(index, index) for index in order] for order in orders]))
    assert alignment.to_bytes() == make_alignment([list(enumerate(order)) for order in orders]).to_bytes()

    node_pairs = [(sentence, *span, *span) for sentence, tree in enumerate(treebank) for span in find_children(tree)]
    rows = np.array(node_pairs, np.int16).reshape(-1, 5)
    permuted = permutation.permute_node_pairs(PhraseInstances(rows[:, 0].astype(np.int32), rows[:, 1:].copy()))
    for sentence, (start, end, old_start, old_end) in zip(permuted.sentences, permuted.spans, strict=True):
        assert sorted(orders[sentence][start:end]) == list(range(old_start, old_end))
    assert len(permuted) == len(node_pairs) or not with_trees


@given(trees(), st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7))))
def test_sibling_swap_labels_count_removed_crossings(tree, points):
    points = [point for point in points if point[0] < len(tree.words)]
    expected = [
        sum(
            np.sign(a_target - b_target)
            for a_source, a_target in points
            if a[0] <= a_source < a[1]
            for b_source, b_target in points
            if b[0] <= b_source < b[1]
        )
        for children in find_children(tree).values()
        for a, b in combinations(children, 2)
    ]
    assert sorted(SiblingSwaps(make_parsed_input([tree])).compute_labels(make_alignment([points]))) == sorted(expected)


def test_block_swaps_follow_inverted_translations():
    swaps = BlockSwaps(PreorderingInput.from_corpus(make_corpus("the big red house", "ends"), None))
    labels = swaps.compute_labels(make_alignment([[(0, 0), (1, 2), (2, 3), (3, 1)], []]))
    assert swaps.compute_displacements(10.0 * labels).tolist() == [0, 1, 1, -2, 0]


def test_held_out_scores_exclude_own_sentence():
    """Each example has a unique feature and a random label, which only a model that was trained on it can predict."""
    example_count = 600
    labels = np.random.default_rng(0).integers(2, size=example_count)
    candidates = np.tile(np.array([[1], [2]], np.uint32), (example_count, 1))
    contexts = hash_contexts(["unique"], {"unique": np.arange(example_count)})
    examples = ExampleBatch(
        contexts, np.zeros(1, np.int64), candidates, 2 * np.arange(example_count + 1), np.arange(example_count)
    )
    trainer = LogLinearTrainer(lambda _: (examples, labels), [slice(None)], 10**6, fold_count=6)
    assert np.mean(score_candidates(trainer.weights, examples).reshape(-1, 2).argmax(axis=1) == labels) > 0.99
    assert np.mean(trainer.score_held_out(examples) == 0) > 0.99


def test_feature_hashing_is_compatible_with_stored_preorderers():
    contexts = hash_contexts(["", "a b"], {"a": np.array([1]), "b": np.array([NO_INDEX])})
    examples = ExampleBatch(
        contexts, np.zeros(2, np.int64), np.array([[7]], np.uint32), np.arange(2), np.zeros(1, np.int64)
    )
    assert score_candidates(np.arange(4096, dtype=np.float32), examples).tolist() == [5989]


def make_toy_pair(adjective, noun, filler_count):
    """Return (tree, target, alignment points). The target adjective follows its noun, and the distant verb agrees."""
    is_plural = noun.endswith("s")
    phrase = f"(PP {' '.join(f'(X w{index})' for index in range(filler_count))})"
    tree = f"(ROOT (S (NP (NP (J {adjective}) ({'NS' if is_plural else 'N'} {noun})) {phrase}) (V can)))"
    target = [
        noun.upper(),
        adjective.upper(),
        *(f"W{index}" for index in range(filler_count)),
        "PUEDEN" if is_plural else "PUEDE",
    ]
    return tree, target, [(0, 1), (1, 0), *((index, index) for index in range(2, len(target)))]


def test_learned_order_and_agreement_generalize_to_unseen_words():
    rng = random.Random(0)
    nouns = [f"n{index}" for index in range(30)] + [f"n{index}s" for index in range(20)]
    pairs = [make_toy_pair(f"j{rng.randrange(50)}", rng.choice(nouns), rng.randrange(3, 6)) for _ in range(400)]
    bracketings, targets, points = zip(*pairs, strict=True)
    source = make_parsed_input(bracketings)
    alignment = make_alignment(points)
    weights = train_reordering_weights(source, alignment)
    annotator, _ = train_annotator(
        source, SourcePermutation(source, weights).positions, Corpus.from_sentences(targets), alignment
    )
    unseen = make_parsed_input([make_toy_pair("odd", "cats", 3)[0], make_toy_pair("odd", "cat", 3)[0]])
    permutation = SourcePermutation(unseen, weights)
    output = permutation.permute_text(annotator.annotate(unseen, permutation.positions))
    assert list(map(" ".join, output)) == ["cats odd w0 w1 w2 can§PUEDEN", "cat odd w0 w1 w2 can"]
    blocking_annotator = replace(annotator, blocked_tokens=["can§PUEDEN"])
    assert "can§PUEDEN" not in blocking_annotator.annotate(unseen, permutation.positions).words


@pytest.fixture(scope="module")
def model(cli, demo, demo_corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("preordering")
    options = "--system", "rewrite", "--smoothing", "good-turing", "--source-parser", "en", "--lm", demo / "lm.arpa"
    cli("build-table", *demo_corpus, "--treebank", demo / "treebank" / "train.jsonl", *options, "-o", directory)
    return directory / "moses.ini"


def test_commands_preorder_like_run_after_model_is_moved(cli, demo, model, tmp_path):
    system_directory = demo / "systems" / "rewrite"
    dev = demo / "corpus" / "dev.raw"
    test = demo / "corpus" / "test.raw.en"
    assert (
        read_table(system_directory / "filtered" / PHRASE_TABLE).items()
        < read_table(model.with_name(PHRASE_TABLE)).items()
    )
    moved_config = shutil.copytree(model.parent, tmp_path / "moved") / "moses.ini"
    moved_config.write_text(moved_config.read_text().replace(str(model.parent), "/gone"))
    preordered = cli("translate", "-f", moved_config, test, "--raw", "--input-only").stdout.splitlines()
    assert preordered == read_lines(system_directory / "input" / "test.en") != read_lines(demo / "corpus" / "test.en")
    cli("tune", "-f", moved_config, f"{dev}.en", f"{dev}.es", "--raw", "-o", tmp_path / "tuned.ini")
    output = cli("translate", "-f", tmp_path / "tuned.ini", test, "--raw").stdout
    assert output.splitlines() == read_lines(system_directory / "run-1" / "test.es")
    assert "§" in "".join(preordered)
    assert "§" not in output


def test_preorderer_is_used_without_metadata_but_not_after_table_is_rebuilt(cli, demo_corpus, model, write, tmp_path):
    def preorder_line(config):
        return cli("translate", "-f", config, "--input-only", text="the member states").stdout

    config_without_metadata = write("bare.ini", [line for line in read_lines(model) if not line.startswith("#")])
    assert preorder_line(config_without_metadata) == preorder_line(model) != "the member states\n"
    reused_directory = shutil.copytree(model.parent, tmp_path / "reused")
    treephrase.build_table(*demo_corpus, reused_directory)
    assert preorder_line(reused_directory / "moses.ini") == "the member states\n"


def test_preordering_preserves_lines_and_tokens_of_unusual_input(cli, model):
    lines = ["", "§ 12 &#124; ( x§y", "a", "", " ".join(["the vote"] * 300)]
    output = cli("translate", "-f", model, "--input-only", text="\n".join(lines)).stdout.splitlines()
    for output_line, input_line in zip(output, lines, strict=True):
        assert sorted("the" if word.startswith("the§") else word for word in output_line.split()) == sorted(
            input_line.split()
        )
    assert cli("translate", "-f", model, text="").stdout == ""


def test_block_preordering_needs_no_parser_and_combines_with_treebank_pairs(prepared, tmp_path):
    results = treephrase.run(
        replace(prepared, source_lang="eu", target_lang="gl", trust_input=True, systems=["rewrite-words"]), tmp_path
    )
    assert results["systems"][1]["bleu"] > 40
    assert list(tmp_path.glob("*/rewriter.safetensors")) == [tmp_path / "rewriting-model" / "rewriter.safetensors"]
    assert not list(tmp_path.glob("*/source-parser.safetensors"))
    assert results["model"]["system"] == "baseline"
    treephrase.run(replace(prepared, systems={"mixed": treephrase.recipe("strict", rewrite="words")}), tmp_path)
    assert read_results(tmp_path)["systems"][0]["table"]["shared_types"] > 500


def test_default_systems_preorder_only_with_source_parser(prepared):
    default = replace(prepared, systems=None)
    assert "rewrite-context" in default.recipes
    for overrides in ({"source_lang": "mt"}, {"source_parser": "none"}, {"source_trees": "trees"}):
        assert list(replace(default, **overrides).recipes) == ["baseline", "tree", "strict", "context"]
    with pytest.raises(
        ValueError, match=r"no parser for mt; supply .* `source_parser`.* rewrite-words needs no parser"
    ):
        replace(prepared, source_lang="mt", systems=["rewrite"])


def test_incompatible_trees_tables_and_files_are_rejected(cli, demo, demo_corpus, model, tmp_path):
    treebank = demo / "treebank" / "train.jsonl"
    build_command = "build-table", *demo_corpus, "--treebank", treebank, "--system", "rewrite", "-o", tmp_path / "new"
    assert "--source-parser" in cli(*build_command, status=1).stderr
    assert "do not match the parser" in cli(*build_command, "--source-parser", "es", status=1).stderr
    for existing_path in (model, model.with_name(PHRASE_TABLE)):
        assert (
            "pre-ordered text"
            in cli("augment", existing_path, "--treebank", treebank, "-o", tmp_path / "new", status=1).stderr
        )

    copied_config = shutil.copytree(model.parent, tmp_path / "copy") / "moses.ini"
    copied_config.write_text(copied_config.read_text().replace(str(model.parent), "."))
    preorderer_path = copied_config.with_name("rewriter.safetensors")
    preorderer_path.write_bytes(preorderer_path.read_bytes()[:-1] + b"\x55")
    assert "corrupt" in cli("translate", "-f", copied_config, text="a", status=1).stderr
    preorderer_path.unlink()
    assert f"needs {preorderer_path}" in cli("translate", "-f", copied_config, text="a", status=1).stderr
