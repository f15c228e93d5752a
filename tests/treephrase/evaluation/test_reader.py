"""Scoring against test sets in WMT's formats, and rejection of output in another order."""

import random

import pytest

import treephrase
from moses_integration.runtime.io import read_lines
from treephrase.corpus.wmt import is_test_set_start, read_segment_pairs
from treephrase.errors import ValidationError
from treephrase.evaluation.reader import read_scored_texts

# Each document has its own translator, one is translated into the source language, and one segment has no reference.
DATASET = """<?xml version="1.0" encoding="utf-8"?>
<dataset id="news">
<doc id="suite" testsuite="idioms"><src><p><seg id="1">suite</seg></p></src></doc>
<doc id="a"><src><p><seg id="1">one</seg><seg id="2">two</seg><seg id="3">three</seg></p></src>
<ref translator="A"><p><seg id="1">uno</seg><seg id="2"/></p></ref></doc>
<doc id="b"><src translator="B"><p><seg id="1">four</seg></p></src><ref><p><seg id="1">cuatro</seg></p></ref></doc>
</dataset>"""


def format_mteval(tag, **documents):
    body = "".join(
        f'<doc sysid="x" docid="{name}">\n<seg id="1">{text}</seg>\n</doc>\n' for name, text in documents.items()
    )
    return f"<{tag}>\n{body}</{tag}>"


def read_output(reference, output, test_files=()):
    return read_scored_texts([reference], {"system": [output]}, raw=True, test_files=test_files).outputs[0].lines


def compute_bleu(reference, output, lang="es", **options):
    results = treephrase.evaluate(reference, output, lang=lang, raw=True, metrics=["bleu"], resamples=1, **options)
    return results["systems"][0]["bleu"]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("output", '<?xml version="1.0"?>\n<!DOCTYPE mteval SYSTEM "mteval.dtd">\n<mteval>{}</mteval>'),
        ("output.xml", "{}"),
        ("output.sgm", "{}"),
    ],
)
def test_character_references_and_cdata_are_resolved(write, name, template):
    output = format_mteval("tstset", a="raz&#243;n &#xF1; &amp;lt;", b="<![CDATA[I+D & <b>&amp;]]>")
    reference = write("reference", ["a", "b"])
    assert read_output(reference, write(name, template.format(output))) == ["razón ñ &lt;", "I+D & <b>&amp;"]


def test_mteval_xml_is_read_by_an_xml_parser(write):
    output = format_mteval("tstset", a='uno<!-- <seg id="2">dos</seg> -->')
    reference = write("reference", ["uno"])
    assert read_output(reference, write("output.xml", output)) == ["uno"]
    with pytest.raises(ValidationError, match=r"not well-formed XML: .*line 3"):
        read_output(reference, write("output.xml", format_mteval("tstset", a="R&D")))


def test_different_segment_ids_are_rejected(write):
    reference = write("ref.sgm", format_mteval("refset", a="uno", b="dos"))
    assert read_output(reference, write("out.sgm", format_mteval("tstset", b="dos", a="uno"))) == ["uno", "dos"]
    with pytest.raises(ValidationError, match=r"only in .*ref.sgm.* document 'b'.* only in .*out.sgm.* document 'c'"):
        compute_bleu(reference, write("out.sgm", format_mteval("tstset", c="dos", a="uno")), trust_input=True)
    with pytest.raises(ValidationError, match="document 'c'"):
        read_segment_pairs(write("src.sgm", format_mteval("srcset", a="one", b="two", c="three")), reference)


def test_test_files_supply_the_ids_of_an_extracted_reference(write):
    source = write("src.sgm", format_mteval("srcset", b="two", a="one"))
    test_files = source, write("ref.sgm", format_mteval("refset", a="uno", b="dos"))
    extracted = write("reference", read_segment_pairs(*test_files)[1].lines)
    assert read_output(extracted, write("out.sgm", format_mteval("tstset", a="1", b="2")), test_files) == ["2", "1"]
    with pytest.raises(ValidationError, match="different segments"):
        read_output(extracted, write("out.sgm", format_mteval("tstset", a="1", c="2")), test_files)


def test_segments_without_a_reference_are_excluded(write):
    dataset = write("news.xml", DATASET)
    assert [side.lines for side in read_segment_pairs(dataset, dataset)] == [["one", "four"], ["uno", "cuatro"]]


@pytest.mark.parametrize("output", ["1 4", "1 2 3 4", "suite 1 2 3 4"])
def test_plain_output_may_include_unscored_segments(write, output):
    assert read_output(write("news.xml", DATASET), write("output", output.split())) == ["1", "4"]


def test_line_count_error_names_the_test_suites(write):
    with pytest.raises(
        ValidationError, match=r"3 lines, .* 2 segments with a .* 4 source .* 5 including the test suites"
    ):
        read_output(write("news.xml", DATASET), write("output", ["1", "2", "3"]))


def test_html_does_not_start_a_test_set():
    assert all(map(is_test_set_start, ['<?xml version="1.0"?>', "<!DOCTYPE mteval>", " <SRCSET>", "<dataset"]))
    assert not any(map(is_test_set_start, ["<!DOCTYPE html>", "<seg id=1>", "<datasets>", "text"]))


@pytest.fixture
def reference_lines(sample):
    return read_lines(sample[1])[:200]


def corrupt_words(lines, fraction):
    """Return `lines` with about `fraction` of the words replaced by random words of the same text."""
    rng = random.Random(1)
    words = " ".join(lines).split()
    return [" ".join(rng.choice(words) if rng.random() < fraction else word for word in line.split()) for line in lines]


@pytest.mark.parametrize(
    "reorder",
    [
        sorted,
        lambda lines: random.Random(1).sample(lines[:20], 20) + lines[20:],
        lambda lines: lines[150:160] + lines[10:150] + lines[:10] + lines[160:],
    ],
    ids=["sorted", "partly shuffled", "two documents swapped"],
)
def test_reordered_output_is_rejected(write, reference_lines, reorder):
    reference = write("reference", reference_lines)
    output = write("output", reorder(corrupt_words(reference_lines, 0.3)))
    with pytest.raises(ValueError, match="output is in another order than"):
        compute_bleu(reference, output)
    assert compute_bleu(reference, output, trust_input=True) < 50


def test_shuffled_unsegmented_output_is_rejected(write):
    rng = random.Random(1)
    lines = ["".join(chr(0x4E00 + rng.randrange(500)) for _ in range(25)) for _ in range(30)]
    with pytest.raises(ValueError, match="in another order"):
        compute_bleu(write("reference", lines), write("output", sorted(lines)), lang="zh")


def test_poor_output_in_order_is_scored(write, sample, reference_lines):
    outputs = corrupt_words(reference_lines, 0.9), read_lines(sample[0])[:200], reference_lines[:1] * 200, [""] * 200
    reference = write("reference", reference_lines)
    assert all(compute_bleu(reference, write("output", output), lowercase=True) < 5 for output in outputs)


def test_run_validates_external_output(cli, write, sample, tmp_path):
    source, target = (read_lines(path)[:130] for path in sample)
    documents = [{f"d{index}": line for index, line in enumerate(side[100:])} for side in (source, target)]
    corpus = write("train.en", source[:100]), write("train.es", target[:100])
    test = (
        write("src.sgm", format_mteval("srcset", **documents[0])),
        write("ref.sgm", format_mteval("refset", **documents[1])),
    )
    arguments = "run", *corpus, "--source-lang", "en", "--target-lang", "es", "--systems", "baseline", "--test", *test

    def plan_run(output, status):
        external_system = f"other={write('output', output)}"
        return cli(*arguments, "-o", tmp_path / "run", "--dry-run", "--outside", external_system, status=status).stderr

    reversed_documents = format_mteval("tstset", **dict(reversed(documents[1].items())))
    plan_run(reversed_documents, status=0)
    assert "document 'x5'" in plan_run(reversed_documents.replace('"d5"', '"x5"'), status=1)
    assert "in another order" in plan_run(sorted(target[100:]), status=1)
