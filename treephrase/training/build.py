"""The `build_table` command: building the tables and the moses.ini of a model from a word-aligned corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from moses_integration.alignment.lexicon import Lexicon, find_lexicon_files
from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.config.reader import LANGUAGE_MODEL, FeatureFunction, MosesConfig, build_default_config
from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS
from moses_integration.lm.kenlm_binary import read_validated_order
from moses_integration.phrase_table.builder import CountedTable, count_table
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.phrase_pairs import N_STANDARD_SCORES, TableStatistics
from moses_integration.phrase_table.scoring import TableText
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.io import StrPath
from moses_integration.text.corpus import Corpus
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.io.atomic import validate_outputs_are_not_inputs
from treephrase.io.output_directory import OutputDirectory
from treephrase.io.temp_directory import open_workspace, parse_memory_size
from treephrase.model_directory import (
    PREORDERING_METADATA_KEY,
    ModelDirectory,
    TableSummary,
    commit_model,
    raise_max_phrase_length,
)
from treephrase.neural.component import TrainingJob
from treephrase.neural.registry import (
    add_components,
    add_guard_feature,
    apply_default_weights,
    get_reweighted_features,
    resize_rescoring_features,
    train_components,
    validate_training_device,
)
from treephrase.parsing.external import find_parser
from treephrase.preordering.preorderer import Preorderer
from treephrase.progress import SILENT, Progress
from treephrase.systems import Recipe, get_default_build_system, recipe
from treephrase.text.pipeline import TextPipeline
from treephrase.text.prepared_corpus import collect_pipeline_files
from treephrase.training.phrase_sources import AlignedCorpus, create_sources, validate_source_names
from treephrase.training.word_alignment import read_tokenized_corpus
from treephrase.treebank.compatibility import read_validated_lexicon
from treephrase.treebank.formats import iter_corpus_trees, iter_source_trees, read_subtree_alignment
from treephrase.validation.commands import validate_aligned_corpus, validate_language_model

UNTUNED_MESSAGE = "the new features have default weights; run tune to fit them to a dev set"

_COMMAND = "build-table"
_DEFAULT_LM_WEIGHT = 0.5


def build_table(
    source: StrPath,
    target: StrPath,
    links: StrPath,
    output: StrPath,
    *,
    treebank: StrPath | None = None,
    system: str | Recipe | None = None,
    source_trees: StrPath | None = None,
    source_parser: StrPath | None = None,
    lex: StrPath | None = None,
    lm: StrPath | None = None,
    filter_for: StrPath | None = None,
    trust_input: bool = False,
    device: str = "auto",
    memory: str | None = None,
    temp_dir: StrPath | None = None,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> TableStatistics:
    """Build a Moses model from a tokenised corpus and its word alignment.

    Args:
        source: The tokenised source text.
        target: The tokenised target text.
        links: Their word alignment.
        output: The model directory to write.
        treebank: A parallel treebank of the corpus.
        system: A system name or a recipe. The default is ``tree`` with a `treebank`, else ``baseline``.
        source_trees: The source trees for pre-ordering. The default is those of `treebank`.
        source_parser: The parser that produced the source trees. Pre-ordering by trees requires it.
        lex: The prefix of lexicon files to use instead of estimating them.
        lm: A language model to name in moses.ini.
        filter_for: A tokenised source text. Only the entries that can translate it are written.
        trust_input: Whether to skip the validation of the text's language, case and tokenisation.
        device: The torch device on which model components are trained.
        memory: A memory limit for counting, such as ``4G``.
        temp_dir: The directory to which counts spill. The default is `output`.
        threads: The number of threads. The default is all cores.
        progress: Receives progress updates.

    Returns:
        The statistics of the unfiltered table.

    Raises:
        ValueError: A parameter or an input file is invalid, or `output` holds a conflicting file of the user's.
    """
    model_directory = ModelDirectory(
        Path(output), resolve_recipe(system or get_default_build_system(treebank), treebank)
    )
    if model_directory.recipe.teacher:
        raise ValidationError("a distilled system needs a teacher; use run, or augment this model with --source-text")
    parser = find_parser(source_parser) if source_parser else None
    _validate_trees_and_parser(model_directory.recipe, source_trees, treebank, parser)
    inputs = [source, target, links, treebank, source_trees, parser, lm, filter_for, *find_lexicon_files(lex)]
    validate_outputs_are_not_inputs(inputs, model_directory.files)
    language_model = (Path(lm), read_validated_order(lm)) if lm else None
    parse_memory_size(memory)
    validate_training_device(model_directory.recipe, device)
    pipeline_files, metadata = _read_corpus_pipeline(source, target, model_directory)
    output_directory = OutputDirectory(model_directory.path, _COMMAND)
    pipeline_files = output_directory.select_files_to_write(pipeline_files)
    output_directory.validate_writable([*(file.name for file in model_directory.files), *pipeline_files])
    with progress.task("read corpus"):
        corpora = read_tokenized_corpus(source, target)
        filter_text = Corpus.read(filter_for) if filter_for else None
        if filter_for and filter_text and model_directory.recipe.rewrite != "none":
            filter_text.validate_max_tokens(MAX_TRANSLATED_TOKENS, filter_for)
        if not trust_input:  # first, or untokenised text would be reported as an invalid word alignment
            validate_aligned_corpus(
                *corpora, (source, target), (filter_text, filter_for) if filter_for and filter_text else None
            )
            if lm:
                validate_language_model(lm, corpora[Side.TARGET], target)
        alignment = WordAlignment.read(links, corpora[Side.SOURCE].lengths, corpora[Side.TARGET].lengths)
        node_pairs = PhraseInstances.empty()
        if treebank and model_directory.recipe.needs_subtree_alignment:
            node_pairs = read_subtree_alignment(treebank, corpora)
        if source_trees:
            read_source_trees = partial(iter_corpus_trees, source_trees, corpora[Side.SOURCE])
        else:
            read_source_trees = partial(iter_source_trees, treebank or "", corpora[Side.SOURCE])
        training_corpus = AlignedCorpus(
            *corpora, alignment, node_pairs, read_validated_lexicon(lex, corpora), read_source_trees, parser
        )
    with open_workspace(temp_dir or output, threads, memory) as workspace, output_directory.stage() as staging:
        staged_directory = model_directory.with_staging(staging)
        table_summary = write_tables(training_corpus, staged_directory, filter_text, workspace, progress)
        staging.write_files(pipeline_files)
        job = TrainingJob(
            *corpora,
            alignment,
            model_directory.recipe,
            model_directory.path,
            device,
            workspace.workers.threads,
            progress,
        )
        train_components(staged_directory.component_files, job)
        config = apply_default_weights(
            build_config(staged_directory, table_summary, language_model), staged_directory.component_files
        )
        commit_model(staging, replace(config, metadata={**config.metadata, **metadata}))
    if model_directory.component_files:
        progress.note(UNTUNED_MESSAGE)
    return table_summary.statistics


def resolve_recipe(system: str | Recipe, treebank: StrPath | None) -> Recipe:
    """Resolve a system to its recipe, and validate that its phrase sources are available.

    Args:
        system: A system name or a recipe.
        treebank: The treebank file, if any.

    Returns:
        The recipe.

    Raises:
        ValidationError: The system or one of its phrase sources is unknown, or it needs a missing treebank.
    """
    resolved_recipe = recipe(system)
    validate_source_names(resolved_recipe)
    if resolved_recipe.needs_subtree_alignment and not treebank:
        raise ValidationError(
            "this system needs a treebank; create one with align-trees, and specify it with `treebank`"
        )
    return resolved_recipe


def _validate_trees_and_parser(
    recipe: Recipe, source_trees: StrPath | None, treebank: StrPath | None, parser: Path | None
) -> None:
    """Validate that source trees and their parser are supplied if `recipe` pre-orders by trees, and no trees if not."""
    if source_trees and not recipe.needs_source_trees:
        raise ValidationError("`source_trees` requires a system that pre-orders by trees, such as `system` rewrite")
    if recipe.needs_source_trees and not (source_trees or treebank):
        raise ValidationError("this system pre-orders by trees; create them with parse, and specify `source_trees`")
    if recipe.needs_source_trees and not parser:
        raise ValidationError("this system parses its input; set `source_parser` to the parser of the source trees")


def _read_corpus_pipeline(
    source: StrPath, target: StrPath, model_directory: ModelDirectory
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return the text pipeline's files and moses.ini metadata, if `prepare` wrote `source` and `target`.

    With them, the model can translate raw text.
    """
    corpus_directory = Path(source).parent
    if corpus_directory.resolve() == model_directory.path.resolve():  # the files are already in the model directory
        return {}, {}
    files = collect_pipeline_files(source, target)
    metadata = TextPipeline.read(corpus_directory, truecase_models=[]).metadata if files else {}
    return files, metadata


def write_tables(
    training_corpus: AlignedCorpus,
    model_directory: ModelDirectory,
    filter_text: Corpus | None,
    workspace: Workspace,
    progress: Progress,
    escaped: bool = True,
    is_preordered: bool = False,
) -> TableSummary:
    """Extract, count and score the phrase pairs of a corpus, and write the tables, the lexicon and any preorderer.

    Args:
        training_corpus: The word-aligned corpus.
        model_directory: The directory to write to, with its recipe.
        filter_text: If not None, only the entries whose source phrase occurs in this text are written.
        workspace: The workers, the temporary directory and the memory limit.
        progress: Receives progress updates.
        escaped: Whether words are written with all of Moses' escapes.
        is_preordered: Whether `filter_text` is already pre-ordered. If not, it is pre-ordered as the recipe requires.

    Returns:
        The table's statistics and the length of its longest source phrase.

    Raises:
        ValidationError: The corpus has no phrase pairs, or the memory limit is too small for it.
    """
    original_corpus = training_corpus
    training_corpus, preorderer = training_corpus.preorder(model_directory.recipe, progress)
    if preorderer and filter_text is not None and not is_preordered:
        with progress.task("pre-order"):
            filter_text = preorderer(filter_text, workspace.workers.threads)
    with progress.task("count phrases"):
        inputs = training_corpus.prepare_source_inputs(model_directory.recipe)
        sources = create_sources(inputs)
        filter_text = original_corpus.add_oov_substitutes(filter_text, model_directory.recipe)
        max_source_length = max(source.max_source_length for source in sources)
        table = count_table(
            sources,
            model_directory.recipe,
            workspace,
            reordering_types=list(model_directory.reordering_tables.values()),
            source_filter=None if filter_text is None else filter_text.build_phrase_index(max_source_length),
            escaped=escaped,
            max_length=model_directory.recipe.max_length,
        )
    if not table.max_source_length:
        raise ValidationError("this system finds no phrase pairs in the corpus")
    return write_counted_table(table, model_directory, inputs.text.lexicon, preorderer, progress)


def write_counted_table(
    table: CountedTable,
    model_directory: ModelDirectory,
    lexicon: Lexicon | None,
    preorderer: Preorderer | None,
    progress: Progress,
) -> TableSummary:
    """Score a counted table and write its files.

    Args:
        table: The counted table.
        model_directory: The directory to write to.
        lexicon: The lexicon to write beside the table, if any.
        preorderer: The preorderer to write beside the table, if any.
        progress: Receives progress updates.

    Returns:
        The table's statistics and the length of its longest source phrase.
    """

    def render_blocks() -> Iterator[TableText]:
        with progress.task("write tables", table.part_count) as advance:
            for part in table.render_parts():
                yield from part
                advance(1)

    model_directory.write_files(render_blocks(), lexicon, preorderer)
    return TableSummary(table.statistics, table.max_source_length)


def build_config(
    model_directory: ModelDirectory, table_summary: TableSummary, language_model: tuple[Path, int] | None
) -> MosesConfig:
    """Build the moses.ini of a new model.

    Args:
        model_directory: The model's files and recipe.
        table_summary: The result of `write_tables`.
        language_model: The path and the order of a language model, if any.

    Returns:
        The configuration, with Moses' default weights.
    """
    n_scores = N_STANDARD_SCORES + model_directory.recipe.n_provenance_scores
    config = raise_max_phrase_length(
        build_default_config(
            model_directory.phrase_tables, n_scores, model_directory.reordering_tables, language_model
        ),
        table_summary,
    )
    if model_directory.preorderer_files:
        config = add_guard_feature(replace(config, metadata={PREORDERING_METADATA_KEY: model_directory.recipe.rewrite}))
    return add_components(config, model_directory.component_files)


def add_language_models(config: MosesConfig, models: Sequence[tuple[Path, int]]) -> MosesConfig:
    """Add language models to a configuration, each as a feature with its own weight.

    Args:
        config: The configuration.
        models: The path and the order of each ARPA file. Their features get the first unused names from ``LM1`` on.

    Returns:
        A copy in which the weight of the first language model is divided equally between it and `models`.
    """
    if not models:
        return config
    used_names = {feature.name for feature in config.features}
    names = (name for index in count(1) if (name := f"LM{index}") not in used_names)
    added = [
        FeatureFunction(LANGUAGE_MODEL, name, {"factor": "0", "path": str(path.absolute()), "order": str(order)})
        for (path, order), name in zip(models, names, strict=False)
    ]
    first = config.get_features(LANGUAGE_MODEL)[:1]
    total_weight = config.get_weights(first[0])[0] if first else _DEFAULT_LM_WEIGHT
    weights = {feature.name: [total_weight / len(first + added)] for feature in first + added}
    extended = replace(config, features=[*config.features, *added], weights={**config.weights, **weights})
    return resize_rescoring_features(extended, get_reweighted_features(config))
