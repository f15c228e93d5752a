"""The `augment` command: adding phrase pairs, neural components or synthetic text to an existing Moses model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC
from moses_integration.alignment.lexicon import find_lexicon_files
from moses_integration.config.reader import MosesConfig
from moses_integration.decoder.external_moses import find_moses
from moses_integration.decoder.model import list_unsupported_settings
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.phrase_pairs import TableStatistics
from moses_integration.phrase_table.reader import is_binarized, is_table
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from treephrase.errors import ValidationError
from treephrase.io.atomic import to_path_list, validate_outputs_are_not_inputs
from treephrase.io.output_directory import OutputDirectory
from treephrase.io.temp_directory import open_workspace
from treephrase.model_directory import commit_model
from treephrase.neural.component import TrainingJob
from treephrase.neural.registry import (
    add_components,
    apply_default_weights,
    remove_components,
    train_components,
    validate_training_device,
)
from treephrase.progress import SILENT, Progress
from treephrase.systems import AUTO_TEACHER, DISTILLED_SYSTEM, SYSTEMS, Recipe, get_default_augment_system
from treephrase.training import distill
from treephrase.training.build import UNTUNED_MESSAGE, add_language_models, resolve_recipe
from treephrase.training.compatibility import find_decoder_incompatibilities
from treephrase.training.existing_model import ExistingModel
from treephrase.training.glossary import GLOSSARY_TABLE_NAME, add_glossary_table, load_glossary
from treephrase.training.phrase_sources import AlignedCorpus
from treephrase.training.word_alignment import compute_word_alignment, read_tokenized_corpus
from treephrase.translation.distillation import TEACHER_SYSTEM, ModelDistiller
from treephrase.treebank.align import read_leaf_alignment
from treephrase.treebank.compatibility import match_vocabulary, read_validated_lexicon
from treephrase.treebank.formats import read_subtree_alignment, read_treebank
from treephrase.validation.commands import validate_aligned_corpus

_COMMAND = "augment"


def augment(
    model: StrPath,
    output: StrPath,
    *,
    corpus: Sequence[StrPath] | None = None,
    treebank: StrPath | None = None,
    links: StrPath | None = None,
    lex: StrPath | None = None,
    glossary: StrPath | None = None,
    system: str | Recipe | None = None,
    filter_for: StrPath | None = None,
    source_text: StrPath | Sequence[StrPath] = (),
    source_limit: int | None = None,
    source_lang: str | None = None,
    dev: Sequence[StrPath] | None = None,
    exclude: StrPath | Sequence[StrPath] = (),
    moses: StrPath | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress = SILENT,
) -> TableStatistics:
    """Add phrase pairs, model components or a teacher's translations to an existing Moses model, which is only read.

    Args:
        model: The model's moses.ini, or a phrase table.
        output: The model directory to write.
        corpus: The tokenised source and target files of the model's training corpus.
        treebank: A parallel treebank whose pairs are added.
        links: The word alignment of `corpus` or of the treebank's sentences. Without it, the words are aligned for
            training a component, and added pairs use the treebank's own word alignment.
        lex: The prefix of the model's lexicon files.
        glossary: A TSV, CSV or TBX file of terms, which become an additional table that outscores the others.
            If nothing else is added, the moses.ini names the model's own tables.
        system: A system name or a recipe. With `source_text`, the default is ``distilled``. With a `corpus` and no
            `treebank`, it is ``context``, whose moses.ini names the model's own tables. Otherwise it is ``tree``.
        filter_for: A tokenised source text. Only the entries that can translate it are written; the system
            ``baseline`` only filters.
        source_text: Files of monolingual source text, raw or tokenised. The model translates it with a context model,
            and the translations are added as phrase pairs and as a second language model.
        source_limit: The maximum number of sentences to translate; by default five per pair of the corpus.
        source_lang: The language of `source_text`, if the model does not record it.
        dev: With `source_text`, the tokenised source and reference on which the teacher and the new model are tuned.
        exclude: Files of test sentences, which are dropped from `source_text`, like those of `dev` and `filter_for`.
        moses: With `source_text`, a Moses installation, for a model that the built-in decoder does not support.
        device: The torch device on which model components are trained.
        threads: The number of threads. The default is all cores.
        progress: Receives progress updates.

    Returns:
        The statistics of the unfiltered table.

    Raises:
        ValueError: A parameter or an input file is invalid, the model is incompatible with the system, or `output`
            holds a conflicting file of the user's.
    """
    text_files = to_path_list(source_text)
    excluded_files = to_path_list(exclude)
    recipe = resolve_recipe(system or get_default_augment_system(treebank, corpus, text_files, glossary), treebank)
    options = {
        "source_limit": source_limit,
        "source_lang": source_lang,
        "dev": dev,
        "exclude": excluded_files or None,
        "moses": moses,
    }
    _validate_distillation(recipe, model, text_files, options)
    if dev and filter_for:
        raise ValidationError("`dev` cannot be combined with `filter_for`, since a filtered model cannot be tuned")
    _validate_corpus(recipe, corpus, treebank)
    trained_recipe = SYSTEMS[TEACHER_SYSTEM] if recipe.teacher else recipe
    validate_training_device(trained_recipe, device)
    moses_path = find_moses(moses) if moses else None
    check_decoder = partial(find_decoder_incompatibilities, recipes={}, moses=moses_path)
    existing_model = ExistingModel.read(
        model, {"this system": recipe}, threads, progress, check_decoder if recipe.teacher else lambda _: ()
    )
    model_directory = existing_model.get_output_directory(Path(output), recipe)
    inputs = [
        model,
        *(corpus or ()),
        treebank,
        links,
        filter_for,
        glossary,
        *text_files,
        *excluded_files,
        *(dev or ()),
        *existing_model.config.list_files(),
        *find_lexicon_files(lex),
    ]
    outputs = [
        *model_directory.files,
        *([model_directory.path / distill.LANGUAGE_MODEL_NAME] if recipe.teacher else []),
    ]
    validate_outputs_are_not_inputs(inputs, outputs)
    terms = load_glossary(glossary, existing_model.config) if glossary else None
    keeps_tables = not filter_for and bool(recipe.component_names or terms) and not _changes_entries(recipe)
    output_directory = OutputDirectory(model_directory.path, _COMMAND)
    pipeline_files = (
        {} if keeps_tables else output_directory.select_files_to_write(existing_model.read_pipeline_files())
    )
    extra_files = [*pipeline_files, *([GLOSSARY_TABLE_NAME] if terms else [])]
    output_directory.validate_writable([*(file.name for file in outputs), *extra_files])
    training_corpus = AlignedCorpus.empty()
    if (corpus or treebank) and (recipe.needs_subtree_alignment or _uses_corpus(recipe)):
        with progress.task("read corpus" if corpus else "read treebank"):
            training_corpus = _read_training_corpus(existing_model, corpus, treebank, links, lex)
    filter_text = Corpus.read(filter_for) if filter_for else None
    dev_set = _read_dev_set(existing_model, dev) if dev else None
    with open_workspace(output, threads) as workspace, output_directory.stage() as staging:
        staged_directory = model_directory.with_staging(staging)
        n_threads = workspace.workers.threads
        distiller = ModelDistiller(
            existing_model, recipe, dev_set, moses_path, model_directory.path, device, workspace, progress
        )
        added_models = []
        if recipe.teacher:
            held_out = [*excluded_files, *filter(None, [filter_for])]
            selection = distiller.select_text(training_corpus.source, text_files, source_limit, source_lang, held_out)
            if not links:
                alignment = _realign_corpus(training_corpus, n_threads, progress).alignment
                training_corpus = replace(training_corpus, alignment=alignment)
            synthetic = distiller.translate_text(training_corpus, selection)
            lm_path = staging.path / distill.LANGUAGE_MODEL_NAME
            lm_order = distill.SETTINGS.lm_order
            distill.write_second_lm(training_corpus.target, synthetic.target, lm_path, lm_order, workspace, progress)
            added_models.append((lm_path, lm_order))
            training_corpus = distill.add_synthetic_text(training_corpus, synthetic, recipe)
        if keeps_tables:
            statistics = existing_model.compute_statistics(workspace)
            config = add_components(existing_model.config, staged_directory.component_files)
        else:
            table_summary = existing_model.write_tables(
                training_corpus, staged_directory, filter_text, workspace, progress
            )
            statistics = table_summary.statistics
            config = existing_model.build_config(staged_directory, table_summary)
        config = distiller.tune_config(add_language_models(config, added_models), "student")
        staging.write_files(pipeline_files)
        if terms:
            config = add_glossary_table(config, terms, staging.path, existing_model.table)
        if staged_directory.component_files:
            aligned_corpus = training_corpus if links else _realign_corpus(training_corpus, n_threads, progress)
            job = TrainingJob(
                aligned_corpus.source,
                aligned_corpus.target,
                aligned_corpus.alignment,
                recipe,
                model_directory.path,
                device,
                n_threads,
                progress,
            )
            train_components(staged_directory.component_files, job)
        config = apply_default_weights(config, staged_directory.component_files, original=existing_model.config)
        commit_model(staging, config)
        distiller.remove_checkpoints()
    if model_directory.component_files or (recipe.teacher and not dev):
        progress.note(UNTUNED_MESSAGE + ", with --moses DIR for this model" * _needs_moses(existing_model.config))
    return statistics


def _validate_distillation(
    recipe: Recipe, model: StrPath, source_text: Sequence[StrPath], options: Mapping[str, Any]
) -> None:
    """Validate that `source_text` and the `options` that depend on it are given only for a distilled `recipe`."""
    if not recipe.teacher:
        if source_text:
            raise ValidationError(f"`source_text` is for the system {DISTILLED_SYSTEM}; omit `system`")
        for name in (name for name, value in options.items() if value is not None):
            raise ValidationError(f"`{name}` requires `source_text`")
        return
    validate_choice("teacher", recipe.teacher, [AUTO_TEACHER, TEACHER_SYSTEM])
    if not source_text:
        raise ValidationError("a distilled system needs `source_text`; only run can make its own text from trees")
    for file in source_text:
        if str(file) == "-" or (Path(file).exists() and not Path(file).is_file()):
            raise ValidationError(f"{file} is not a regular file; `source_text` is read more than once")
    if options["source_limit"] is not None and options["source_limit"] < 1:
        raise ValidationError(f"`source_limit` must be at least 1, got {options['source_limit']}")
    if (dev := options["dev"]) is not None and (isinstance(dev, str) or len(dev) != 2):
        raise ValidationError(f"`dev` must be a source file and one reference, got {dev!r}")
    if is_binarized(model) or is_table(model):
        raise ValidationError(f"the teacher needs the moses.ini of a model, but {model} is a phrase table")


def _read_dev_set(existing_model: ExistingModel, files: Sequence[StrPath]) -> list[Corpus]:
    """Read the tokenised source and reference in `files`, with the casing and escaping of the existing model."""
    source, reference = read_tokenized_corpus(*files)
    validate_aligned_corpus(source, reference, files)
    return list(map(match_vocabulary, (source, reference), existing_model.table.word_counts, strict=True))


def _validate_corpus(recipe: Recipe, corpus: Sequence[StrPath] | None, treebank: StrPath | None) -> None:
    """Validate that `corpus` is two files, and that it is supplied if and only if `recipe` needs it."""
    if corpus and (isinstance(corpus, str) or len(corpus) != 2):
        raise ValidationError(f"`corpus` must be two files, the source and the target, got {corpus!r}")
    if corpus and not _uses_corpus(recipe):
        raise ValidationError(
            "`corpus` is for training a context model, and this system has none; set `context` to words"
        )
    if (recipe.component_names or recipe.teacher) and not (corpus or treebank):
        raise ValidationError("a context model is trained on the model's corpus; specify it with `corpus`")


def _uses_corpus(recipe: Recipe) -> bool:
    """Return whether a recipe has a component, a teacher or an extra phrase source, which read the corpus."""
    return bool(recipe.component_names or recipe.teacher or recipe.extra_sources)


def _needs_moses(config: MosesConfig) -> bool:
    """Return whether `config` has settings that the built-in decoder does not support."""
    try:
        return bool(list_unsupported_settings(remove_components(config)))
    except ValueError:  # a language model is missing, which `tune` will report
        return False


def _read_training_corpus(
    existing_model: ExistingModel,
    corpus: Sequence[StrPath] | None,
    treebank: StrPath | None,
    links: StrPath | None,
    lex: StrPath | None,
) -> AlignedCorpus:
    """Read `corpus`, or else the leaves of `treebank`, with the casing and escaping of the existing model."""
    if corpus:
        corpora = read_tokenized_corpus(*corpus)
        node_pairs = read_subtree_alignment(treebank, corpora) if treebank else PhraseInstances.empty()
    else:
        parallel_treebank = read_treebank(treebank or "")
        corpora = parallel_treebank.leaves
        node_pairs = parallel_treebank.node_pairs
    source, target = map(match_vocabulary, corpora, existing_model.table.word_counts, strict=True)
    existing_model.validate_vocabulary([source, target])
    alignment = read_leaf_alignment(links, corpora) if links else node_pairs.to_word_alignment(len(source))
    return AlignedCorpus(source, target, alignment, node_pairs, read_validated_lexicon(lex, [source, target]))


def _realign_corpus(training_corpus: AlignedCorpus, threads: int, progress: Progress) -> AlignedCorpus:
    """Run the word aligner on `training_corpus`, since a treebank's word alignment is too sparse for training."""
    lowercased = [side.map_words(str.lower) for side in (training_corpus.source, training_corpus.target)]
    alignment = compute_word_alignment(lowercased, DEFAULT_HEURISTIC, seed=1, threads=threads, progress=progress)
    return AlignedCorpus(training_corpus.source, training_corpus.target, alignment)


def _changes_entries(recipe: Recipe) -> bool:
    """Return whether a recipe adds, rescores or prunes entries of an existing table."""
    return bool(recipe.adds_pairs or recipe.smoothing != "none" or recipe.min_count or recipe.provenance)
