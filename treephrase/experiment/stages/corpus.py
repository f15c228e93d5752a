"""Stages that prepare the corpus and the additional test sets, and train the recaser for post-processing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moses_integration.runtime.io import StrPath, read_lines
from moses_integration.text.corpus import Corpus, find_near_duplicates
from moses_integration.text.tokenizer import TokenRules
from treephrase.corpus.reader import read_parallel_text
from treephrase.defaults import Case, Side
from treephrase.experiment.resolve import ResolvedExperiment
from treephrase.experiment.setting_groups import MAIN_TEST
from treephrase.experiment.stage import Stage, StageResources, StageResults
from treephrase.io.atomic import write_blocks, write_lines
from treephrase.text.pipeline import TRUECASE_MODEL_FILE, TextPipeline
from treephrase.text.prepared_corpus import CorpusDirectory, train_recaser
from treephrase.text.source_text import SourceText
from treephrase.training.extra_corpora import add_extra_corpora
from treephrase.training.prepare import CorpusCounts, prepare_corpus
from treephrase.validation.commands import validate_parallel_text


@dataclass(frozen=True)
class PrepareSettings:
    """Keyword arguments of `prepare_corpus`, which documents them. The field names are part of the cache key.

    The language codes keep their region, which selects a language variety in a file.
    """

    source_lang: str
    target_lang: str
    columns: Sequence[str]
    tokenized: bool
    rules: TokenRules | None
    case: Case
    max_tokens: int
    dev_size: int | None
    test_size: int | None
    train_size: int | None
    seed: int
    trust_input: bool


class PrepareInputs(NamedTuple):
    """The user's corpus files, as keyword arguments of `prepare_corpus`.

    Attributes:
        source: The source side, or a file with both sides.
        target: The target side, or None.
        dev: The source and reference of the dev set, or None to sample it.
        test: The source and first reference of the main test set, or None to sample it.
    """

    source: StrPath
    target: StrPath | None
    dev: Sequence[StrPath] | None
    test: Sequence[StrPath] | None


class JointPrepareInputs(NamedTuple):
    """The user's corpus files in an experiment with extra corpora.

    Attributes:
        main: The main corpus, with its dev and main test set.
        extra_corpora: The source and target file of each extra corpus.
        other_tests: The source and first reference of each additional test set.
    """

    main: PrepareInputs
    extra_corpora: Sequence[Sequence[StrPath]]
    other_tests: Sequence[Sequence[StrPath]]


@dataclass(frozen=True)
class JointCorpusCounts(CorpusCounts):
    """The counts of the main corpus in an experiment with extra corpora.

    Attributes:
        extra: The counts of each extra corpus.
    """

    extra: Sequence[CorpusCounts] = ()


class PipelineFiles(NamedTuple):
    """The files of the text pipeline that the ``prepare`` stage wrote.

    Attributes:
        config: The pipeline's configuration file.
        truecase_models: The source and target truecasers, or none unless the models are truecased.
    """

    config: Path
    truecase_models: Sequence[Path]

    def read_pipeline(self) -> TextPipeline:
        """Load the text pipeline."""
        return TextPipeline.read(self.config.parent, self.truecase_models)

    def read_source(self, path: Path, raw: bool) -> SourceText:
        """Read and preprocess the dev or test source at `path`, which is tokenised already unless `raw`."""
        return self.read_pipeline().preprocess(read_lines(path), path, raw)


class TextSettings(NamedTuple):
    """The settings that apply to all of the user's text files.

    Attributes:
        languages: The source and target language codes, with their regions.
        tokenized: Whether the text is tokenised already.
        trust_input: Whether to skip the statistical validation.
    """

    languages: tuple[str, str]
    tokenized: bool
    trust_input: bool


class TestSetInputs(NamedTuple):
    """The inputs for preparing an additional test set.

    Attributes:
        source: The user's source file.
        reference: The user's first reference file.
        training_source: The source side of the training corpus, which is searched for duplicates.
        pipeline: The text pipeline.
    """

    source: StrPath
    reference: StrPath
    training_source: Path
    pipeline: PipelineFiles


class TestSetOutputs(NamedTuple):
    """The files of a prepared additional test set.

    Attributes:
        source: The source text, tokenised and cased for the models.
        target: The first reference, tokenised and cased likewise.
        raw_source: The source text before preprocessing.
        reference: The first reference before preprocessing.
    """

    source: Path
    target: Path
    raw_source: Path
    reference: StrPath


def build_stages(resolved: ResolvedExperiment) -> Iterator[Stage]:
    """Yield the stages that prepare the corpus and each additional test set of `resolved`, and train the recaser."""
    experiment = resolved.experiment
    corpus = resolved.layout.corpus
    options = experiment.corpus
    settings = PrepareSettings(
        options.source_lang,
        options.target_lang,
        options.columns,
        options.tokenized,
        resolved.token_rules,
        resolved.case,
        options.max_tokens,
        options.dev_size,
        test_size=options.test_size if MAIN_TEST in experiment.test_files else 0,
        train_size=max(options.train_sizes, default=None),
        seed=experiment.seed,
        trust_input=options.trust_input,
    )
    corpus_inputs = PrepareInputs(options.source, options.target, options.dev, options.test and options.test[:2])
    files = corpus.list_files(resolved.case)
    if options.extra_corpus:
        extra_corpora = [(files[0], files[-1]) for files in options.extra_corpus]
        joint_inputs = JointPrepareInputs(corpus_inputs, extra_corpora, [files[:2] for files in options.tests.values()])
        # The number of corpora is in the key, which does not otherwise tell their files from those of the test sets.
        joint_settings = settings, len(extra_corpora)
        outputs = [*files, corpus.sizes_path]
        yield Stage("prepare", 3, joint_settings, joint_inputs, outputs, _prepare_joint_corpus, preflight=True)
    else:
        yield Stage("prepare", 3, settings, corpus_inputs, files, _prepare_corpus, preflight=True)

    for test in resolved.layout.test_sets:
        if test.name != MAIN_TEST:
            source, reference, *_ = experiment.test_files[test.name]
            inputs = TestSetInputs(
                source, reference, corpus.get_text_path("train", Side.SOURCE), get_pipeline_files(resolved)
            )
            test_outputs = TestSetOutputs(test.source, test.target, test.raw_source, test.references[0])
            yield Stage(
                f"prepare {test.name}",
                3,
                get_text_settings(resolved),
                inputs,
                test_outputs,
                _prepare_test_set,
                preflight=True,
            )

    yield Stage("recaser", 1, experiment.languages, corpus.recaser_input_paths, corpus.recaser_path, _train_recaser)


def get_text_settings(resolved: ResolvedExperiment) -> TextSettings:
    """Return the settings of `resolved` that apply to all of the user's text files."""
    options = resolved.experiment.corpus
    return TextSettings((options.source_lang, options.target_lang), options.tokenized, options.trust_input)


def get_pipeline_files(resolved: ResolvedExperiment) -> PipelineFiles:
    """Return the paths of the text pipeline of `resolved`."""
    corpus = resolved.layout.corpus
    return PipelineFiles(
        corpus.pipeline_config_path, corpus.get_text_paths(TRUECASE_MODEL_FILE) if resolved.case == "true" else ()
    )


def get_corpus_counts(results: StageResults) -> CorpusCounts:
    """Return the counts of the prepared corpus from the stage `results`."""
    return results.get_result("prepare", CorpusCounts)


def get_extra_counts(results: StageResults) -> Sequence[CorpusCounts]:
    """Return the counts of each extra corpus from the stage `results`."""
    return results.get_result("prepare", JointCorpusCounts).extra


def get_input_pair_count(results: StageResults) -> int:
    """Return, from the stage `results`, the number of pairs in the files of the main and the extra corpora."""
    return sum(counts.pairs for counts in (get_corpus_counts(results), *get_extra_counts(results)))


def get_training_overlap(results: StageResults, test: str) -> int:
    """Return, from the stage `results`, how many source sentences of the test set `test` are in the training corpus."""
    if test == MAIN_TEST:
        return get_corpus_counts(results).test_in_training
    return results.get_result(f"prepare {test}", int)


def _prepare_corpus(
    settings: PrepareSettings, inputs: PrepareInputs, outputs: list[Path], resources: StageResources
) -> CorpusCounts:
    keywords = inputs._asdict() | vars(settings)
    prepared = prepare_corpus(**keywords, progress=resources.progress)
    prepared.write(outputs[0].parent)
    return prepared.counts


def _prepare_joint_corpus(
    joint_settings: tuple[PrepareSettings, int],
    inputs: JointPrepareInputs,
    outputs: list[Path],
    resources: StageResources,
) -> JointCorpusCounts:
    """Prepare the main corpus as without extra corpora, and append those. The last of `outputs` gets their sizes."""
    settings, _ = joint_settings
    keywords = inputs.main._asdict() | vars(settings)
    main = prepare_corpus(**keywords, progress=resources.progress)
    with resources.progress.task("prepare extra corpora"):
        languages = settings.source_lang, settings.target_lang
        joint, extra_counts = add_extra_corpora(
            main, inputs.extra_corpora, inputs.other_tests, languages, settings.max_tokens, settings.trust_input
        )
    joint.write(outputs[0].parent)
    write_lines(outputs[-1], (str(counts.train) for counts in (main.counts, *extra_counts)))
    return JointCorpusCounts(**vars(main.counts), extra=extra_counts)


def _prepare_test_set(settings: TextSettings, inputs: TestSetInputs, outputs: TestSetOutputs, _: StageResources) -> int:
    """Preprocess an additional test set, and return how many of its source sentences are in the training corpus."""
    text = read_parallel_text(inputs.source, inputs.reference, settings.languages)
    if not settings.trust_input:
        validate_parallel_text(text, settings.languages, settings.tokenized)
    pipeline = inputs.pipeline.read_pipeline()
    raw = not settings.tokenized
    sentences = pipeline.preprocess(text.sides[Side.SOURCE], inputs.source, raw)
    source = sentences.merge_by_line(sentences.tokens)
    target_tokens = pipeline.tokenize(text.sides[Side.TARGET], inputs.reference, Side.TARGET, raw)
    target = pipeline.apply_model_case(target_tokens, Side.TARGET)
    write_blocks(outputs.source, [source.to_bytes()])
    write_blocks(outputs.target, [target.to_bytes()])
    write_lines(outputs.raw_source, text.sides[Side.SOURCE])
    write_lines(outputs.reference, text.sides[Side.TARGET])
    training_hashes = Corpus.read(inputs.training_source).hash_normalized()
    return int(find_near_duplicates(source.hash_normalized(), training_hashes).sum())


def _train_recaser(languages: tuple[str, str], inputs: list[Path], output: Path, resources: StageResources) -> None:
    train_recaser(CorpusDirectory(output.parent, languages), resources.progress)
