"""Distillation through `run` and `augment`, on a part of the sample corpus."""

from types import SimpleNamespace

import pytest

import treephrase
from moses_integration.config.reader import read_config
from moses_integration.runtime.io import read_lines
from tests.helpers import read_results, read_table
from treephrase.errors import ValidationError
from treephrase.io.atomic import write_lines
from treephrase.translation import teacher

LANGUAGES = "--source-lang", "en", "--target-lang", "es"
FAST_OPTIONS = "--target-parser", "none", "--runs", 1, "--iterations", 1, "--metrics", "bleu", "--context-epochs", 1


@pytest.fixture(scope="module")
def distilled(cli, sample, tmp_path_factory):
    """An experiment on 150 pairs. Its source text has those pairs' sources, the held-out ones too, and 100 others."""
    directory = tmp_path_factory.mktemp("distilled")
    corpus = [directory / side.name for side in sample]
    for side, path in zip(sample, corpus, strict=True):
        write_lines(path, read_lines(side)[:150])
    source_text = directory / "monolingual.en"
    write_lines(source_text, read_lines(sample[0])[:250])
    output = directory / "run"
    options = *LANGUAGES, *FAST_OPTIONS, "--systems", "distilled", "--export", "all"
    arguments = "run", *corpus, *options, "--source-parser", "none", "--source-text", source_text, "-o", output
    result = cli(*arguments)
    return SimpleNamespace(output=output, corpus=corpus, source_text=source_text, text=result.output, options=options)


def test_run_never_translates_held_out_sentences(distilled):
    selected = read_lines(distilled.output / "systems/distilled/synthetic/source")
    held_out = [line for split in ("dev", "test") for line in read_lines(distilled.output / f"corpus/{split}.en")]
    counts = read_results(distilled.output)["distillation"]["distilled"]["sentences"]
    assert counts["selected"] == len(selected) > 0
    assert counts["held_out"] >= len(held_out)
    assert not set(selected) & set(held_out)


def test_run_exports_a_plain_superset_of_the_baseline(distilled):
    baseline, student = (distilled.output / "systems" / system / "model" for system in ("baseline", "distilled"))
    config = read_config(student / "moses.ini")
    baseline_features = read_config(baseline / "moses.ini").features
    assert [feature.name for feature in config.features] == [*(feature.name for feature in baseline_features), "LM1"]
    assert {file.parent for file in config.list_files()} == {student}
    baseline_pairs, student_pairs = (read_table(model / "phrase-table.gz").keys() for model in (baseline, student))
    assert baseline_pairs < student_pairs
    assert len(student_pairs) <= 1.5 * len(baseline_pairs)


def test_run_reports_the_expected_time_and_the_division_of_the_gain(distilled):
    results = read_results(distilled.output)
    scores = {system["name"]: system["bleu"] for system in results["systems"]}
    assert list(results["gains"]["distilled"]) == ["table", "second language model"]
    assert sum(results["gains"]["distilled"].values()) == pytest.approx(scores["distilled"] - scores["baseline"])
    assert results["distillation"]["distilled"]["teacher_gain"] == pytest.approx(scores["context"] - scores["baseline"])
    assert distilled.text.index("the teacher will translate") < distilled.text.index("align words")
    assert "For distilled, context translated" in (distilled.output / "report.html").read_text("utf-8")


def test_run_makes_text_from_trees_for_an_existing_model(cli, distilled, tmp_path):
    corpus = distilled.output / "corpus"
    train, dev, test = ([corpus / f"{split}.{side}" for side in ("en", "es")] for split in ("train", "dev", "test"))
    baseline = distilled.output / "systems/baseline/model/moses.ini"
    options = "--tokenized", "--baseline", baseline, "--dev", *dev, "--test", *test, "--source-limit", 40
    cli("run", *train, *distilled.options, *options, "-o", tmp_path)
    result = read_results(tmp_path)["distillation"]["distilled"]
    assert (result["from_trees"], result["sentences"]["selected"]) == (True, 40)
    models = read_config(tmp_path / "systems/distilled/model/moses.ini").get_features("KENLM")
    assert [model.arguments["path"] for model in models] == [
        str(baseline.with_name("lm.arpa")),
        str(tmp_path / "systems/distilled/model/lm.distilled.arpa"),
    ]


def test_augment_resumes_the_teacher_and_tunes_the_student(distilled, tmp_path, monkeypatch):
    corpus = distilled.output / "corpus"
    baseline = distilled.output / "systems/baseline/model/moses.ini"
    options = {
        "corpus": [corpus / "train.en", corpus / "train.es"],
        "links": corpus / "train.links",
        "system": treephrase.recipe("distilled", context_epochs=1),
        "source_text": distilled.source_text,
        "dev": [corpus / "dev.en", corpus / "dev.es"],
        "exclude": corpus / "test.raw.en",
        "threads": 1,
    }
    shards = []
    translate_shard = teacher.Teacher.translate_shard

    def fail_on_second_shard(self, shard):
        shards.append(list(shard[0]))
        if len(shards) == 2:
            raise OSError("interrupted")
        return translate_shard(self, shard)

    monkeypatch.setattr(teacher, "SENTENCES_PER_SHARD", 30)
    monkeypatch.setattr(teacher.Teacher, "translate_shard", fail_on_second_shard)
    monkeypatch.setattr("treephrase.translation.distillation.DEFAULT_ITERATIONS", 1)
    with pytest.raises(OSError, match="interrupted"):
        treephrase.augment(baseline, tmp_path, **options)
    statistics = treephrase.augment(baseline, tmp_path, **options)

    assert shards.count(shards[0]) == 1
    translated = {" ".join(words) for shard in shards for words in shard}
    assert not translated & {*read_lines(corpus / "dev.en"), *read_lines(corpus / "test.en")}
    assert statistics.rows > statistics.base_types
    assert read_config(tmp_path / "moses.ini").list_files()[-1] == tmp_path / "lm.distilled.arpa"
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "distilled"}, "needs `source_text`"),
        ({"system": "context", "source_text": "text"}, "is for the system distilled"),
        ({"source_limit": 5}, "`source_limit` requires `source_text`"),
        ({"source_text": "text", "source_limit": 0}, "at least 1"),
        ({"source_text": "-"}, "not a regular file"),
    ],
)
def test_augment_rejects_invalid_distillation(tmp_path, options, message):
    with pytest.raises(ValidationError, match=message):
        treephrase.augment("moses.ini", tmp_path, corpus=["f", "e"], **options)
