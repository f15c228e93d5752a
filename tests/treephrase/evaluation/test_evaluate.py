import json
import re
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import sacrebleu

import treephrase
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import unescape
from treephrase.evaluation.metrics import ReferenceSet, build_metric

METRICS = ("bleu", "nist", "meteor", "chrf")
# From mteval-v13a.pl -c, and Meteor 1.5 with -l es -m 'exact stem' -w '1.0 1.0' -p '0.9 3.0 0.5 0.5'.
NIST_AND_METEOR = {"base": (7.5379, 64.238), "tree": (7.5279, 64.229), "strict": (7.5150, 64.358)}
NIST_OF_TWO_REFERENCES = 11.9329


def test_scores_match_reference_implementations(cli, shared):
    paths = [shared / "reference" / "metrics" / f"{name}.es.xz" for name in ("ref", *NIST_AND_METEOR)]
    systems = json.loads(cli("evaluate", *paths, "--lang", "es", "--json").stdout)["systems"]
    reference, *outputs = (list(map(unescape, read_lines(path))) for path in paths)
    for system, output, (nist, meteor) in zip(systems, outputs, NIST_AND_METEOR.values(), strict=True):
        assert system["bleu"] == sacrebleu.corpus_bleu(output, [reference], force=True).score
        assert system["chrf"] == sacrebleu.corpus_chrf(output, [reference]).score
        assert system["nist"] == pytest.approx(nist, abs=0.001)
        assert system["meteor"] == pytest.approx(meteor, abs=0.2)


@pytest.mark.parametrize("significance", ["bootstrap", "randomization"])
def test_p_is_one_for_identical_system_and_small_for_worse_system(sample, write, significance):
    lines = read_lines(sample[1])[:80]
    good = write("good", [line.replace(" la ", " una ") for line in lines])
    bad = write("bad", [" ".join(line.split()[::2]) for line in lines])
    baseline, same, worse = treephrase.evaluate(
        write("ref", lines), {"a": good, "b": good, "c": bad}, lang="es", significance=significance
    )["systems"]
    assert same["p"] == dict.fromkeys(METRICS, 1.0)
    for metric in METRICS:
        assert worse["p"][metric] < 0.003
        assert (
            worse["difference_interval"][metric][0]
            < worse["difference"][metric]
            < worse["difference_interval"][metric][1]
            < 0
        )
        assert (
            worse["interval"][metric][1]
            < baseline["interval"][metric][0]
            < baseline[metric]
            < baseline["interval"][metric][1]
        )


def test_meteor_counts_stem_matches_and_chunks_against_best_reference():
    meteor = build_metric("meteor", ReferenceSet([["a dog"], ["the cats sat on the mat"]], "en", False, False))
    statistics = meteor.compute_statistics(0, "on the mat the cat sat down")
    assert statistics == [6, 2, 7, 6]
    assert meteor.compute_score(np.array(statistics)) == pytest.approx(100 * 6 / 6.1 * (1 - 0.5 / 27))
    assert "match:exact|" in build_metric("meteor", ReferenceSet([[]], "zh", False, False)).signature


@pytest.fixture
def wordnet(write, tmp_path):
    """A tiny WordNet without ``lexnames``, as in Debian's package. A synset's id is its offset in the data file."""
    synsets_by_pos = {"noun": ["car automobile", "care", "bus"], "verb": ["buy purchase"], "adj": [], "adv": []}
    for pos, synsets in synsets_by_pos.items():
        data = "  1 WordNet 3.0 Copyright\n"
        index = []
        for words in map(str.split, synsets):
            index += [f"{word} {pos[0]} 1 0 1 0 {len(data):08}" for word in words]
            data += f"{len(data):08} 00 {pos[0]} {len(words):02} {' 0 '.join(words)} 0 000 | a gloss\n"
        write(f"wordnet/data.{pos}", data)
        write(f"wordnet/index.{pos}", index)
        write(f"wordnet/{pos}.exc", ["bought buy"] if pos == "verb" else [])
    return tmp_path / "wordnet"


def test_meteor_matches_wordnet_synonyms(wordnet):
    references = ReferenceSet([["we bought automobiles"]], "en", False, False)
    meteor = build_metric("meteor", references, wordnet)
    assert meteor.compute_statistics(0, "we purchased cars") == [3, 0, 3, 3]
    assert meteor.compute_statistics(0, "we bus cares")[0] == 1
    assert build_metric("meteor", references).compute_statistics(0, "we purchased")[0] == 1
    assert re.search(
        rf"\+wordnet\|.*\|stemmer:snowballstemmer-{version('snowballstemmer')}\|wordnet:3.0$", meteor.signature
    )
    with pytest.raises(ValueError, match="English synonyms only"):
        build_metric("meteor", ReferenceSet([[]], "es", False, False), wordnet)


@pytest.mark.parametrize(("name", "content"), [("index.noun", "car n"), ("index.verb", "buy v x")])
def test_corrupt_wordnet_is_rejected(wordnet, name, content):
    (wordnet / name).write_text(content)
    with pytest.raises(ValueError, match="corrupt WordNet file"):
        build_metric("meteor", ReferenceSet([["cars"]], "en", False, False), wordnet)


def test_evaluate_imports_neither_nltk_nor_numba():
    code = "import sys, treephrase.evaluation.evaluate; print(*{'nltk', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_ter_and_multiple_references_match_reference_implementations(cli, shared, write):
    names = ("base", "ref", "tree")
    output, *references = (read_lines(shared / "reference" / "metrics" / f"{name}.es.xz")[:200] for name in names)
    files = [write(name, lines) for name, lines in zip(names, (output, *references), strict=True)]
    options = "--reference", files[2], "--lang", "es", "--metrics", "ter,bleu,chrf,nist", "--json"
    results = json.loads(cli("evaluate", files[1], files[0], *options).stdout)
    output, *references = (list(map(unescape, lines)) for lines in (output, *references))
    for metric in ("ter", "bleu", "chrf"):
        assert results["systems"][0][metric] == getattr(sacrebleu, f"corpus_{metric}")(output, references).score
    assert results["systems"][0]["nist"] == pytest.approx(NIST_OF_TWO_REFERENCES, abs=0.001)
    assert all(re.fullmatch("nrefs:2.*text:tokenized", text) for text in results["signatures"].values())


def test_raw_text_is_not_unescaped_and_lowercase_ignores_case(write):
    reference = write("ref", ["Él dijo: sí, &amp; no."])
    output = write("out", ["e\u0301l dijo: sí, &amp; no."])
    cased, uncased = (
        treephrase.evaluate(reference, output, lang="es", raw=True, lowercase=lowercase) for lowercase in (False, True)
    )
    assert cased["systems"][0]["bleu"] < 99 < uncased["systems"][0]["bleu"]
    assert uncased["systems"][0]["meteor"] == 100
    assert uncased["signatures"]["bleu"].startswith("nrefs:1|case:lc|eff:no|tok:13a")
    chinese = write("zh", ["我们支持这份报告。"])
    assert treephrase.evaluate(chinese, chinese, lang="zh", raw=True)["systems"][0]["bleu"] == pytest.approx(100)


def test_evaluate_averages_runs_and_accepts_any_baseline(cli, sample, write):
    lines = read_lines(sample[1])[:50]
    reference = write("ref", lines)
    outputs = [write(f"truncated{k}", [" ".join(line.split()[k:]) for line in lines]) for k in range(4)]
    single_runs = treephrase.evaluate(reference, outputs, lang="es", metrics=["ter"])["systems"]
    options = "--lang", "es", "--runs", 2, "--compare-with", "truncated2", "--metrics", "ter", "--json"
    baseline, other = json.loads(cli("evaluate", reference, *outputs, *options).stdout)["systems"]
    assert (baseline["name"], baseline["runs"]["ter"]) == ("truncated2", [single_runs[2]["ter"], single_runs[3]["ter"]])
    assert other["difference"]["ter"] == pytest.approx(single_runs[1]["ter"] / 2 - baseline["ter"])
    assert [system["p"]["ter"] / system["p_uncorrected"]["ter"] for system in single_runs] == pytest.approx(
        [1, 3, 3, 3]
    )


def test_evaluate_scores_empty_lines_and_rejects_missing_lines(write):
    reference = write("ref", ["a b c d", ""])
    (empty,) = treephrase.evaluate(reference, [write("empty", ["", ""])], lang="en")["systems"]
    assert [empty[metric] for metric in METRICS] == [0, 0, 0, 0]
    with pytest.raises(ValueError, match=r"ref has 2 lines but .*short has 1"):
        treephrase.evaluate(reference, [write("short", ["a"])], lang="en")


@pytest.mark.parametrize("language", ["th", "tha"])
def test_thai_is_scored_by_characters(write, language):
    reference = "เราต้องสนับสนุนรายงานฉบับนี้"
    output = "เราควรสนับสนุนรายงานฉบับนี้"
    files = write("ref", [reference]), write("out", [output])
    results = treephrase.evaluate(*files, lang=language, raw=True, metrics=[*METRICS, "ter"])
    (system,) = results["systems"]
    assert system["bleu"] == sacrebleu.corpus_bleu([output], [[reference]], tokenize="char").score > 75
    assert system["ter"] == pytest.approx(100 * 4 / len(reference))
    assert system["meteor"] > 80
    assert system["nist"] > 3
    assert all("char" in results["signatures"][metric] for metric in ("bleu", "nist", "meteor", "ter"))


def test_evaluate_aligns_sgml_segments_and_uses_all_references(write):
    def write_sgml(tag, *documents):
        docs = [
            f'<doc sysid="{system_id}" docid="{name}">\n<seg id="1">{text}</seg>\n</doc>'
            for system_id, name, text in documents
        ]
        return write(tag, [f"<{tag}>", *docs, f"</{tag}>"])

    first = ["the vote is late", "R&D"]
    second = ["the vote came late", "RD"]
    output = ["the vote came", "R&D"]
    references = write_sgml("refset", ("A", 1, first[0]), ("A", 2, "R&amp;D"), ("B", 1, second[0]), ("B", 2, second[1]))
    results = treephrase.evaluate(
        references, {"a": write_sgml("tstset", ("x", 2, output[1]), ("x", 1, output[0]))}, lang="en"
    )
    plain = [write("first", first), write("second", second)]
    assert results == treephrase.evaluate(plain, {"a": write("output", output)}, lang="en")
    assert results["sentences"] == 2


def test_evaluate_rejects_mixed_tokenization_unless_trusted(cli, sample, write):
    raw = read_lines(sample[1])[:20]
    tokens = write("tokens", [" ".join(re.findall(r"\w+|\S", line)) for line in raw])
    arguments = "evaluate", tokens, tokens, write("raw", raw), "--lang", "es"
    assert re.search("raw is raw text.*tokens is tokenised.*--trust-input", cli(*arguments, status=1).stderr)
    assert "100.00" in cli(*arguments, "--trust-input").stdout


def test_results_have_documented_json_keys(write):
    results = treephrase.evaluate(write("ref", ["a b"]), [write("x", ["a"]), write("y", ["b"])], lang="en")
    assert list(results) == ["systems", "signatures", "sentences", "tokenized", "significance", "resamples"]
    statistic_keys = ["p", "p_uncorrected", "interval", "difference", "difference_interval", "runs"]
    assert list(results["systems"][1]) == ["name", *METRICS, *statistic_keys]
    assert results.record.to_json() == results == json.loads(json.dumps(results))
