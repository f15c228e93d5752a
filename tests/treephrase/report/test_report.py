import html
import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import msgspec
import pytest
from playwright.sync_api import sync_playwright

import treephrase
from moses_integration.decoder.nbest_lists import parse_trace
from moses_integration.runtime.io import read_lines
from moses_integration.text.escapes import escape
from tests.helpers import PHRASE_TABLE, read_results, read_table
from treephrase.evaluation.results import EvaluationScores
from treephrase.report.summary import format_headline

MARKUP_TEXT = "<script>document.title='x'</script> =1+1 50% a_b"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def test_report_renders_offline_at_both_widths_and_color_schemes(browser, demo):
    stage_record = json.loads((demo / "stages" / "evaluate,test.json").read_bytes())
    expected_headline = format_headline(msgspec.convert(stage_record["result"], EvaluationScores))
    backgrounds = []
    requests = []
    for width, scheme in ((1280, "light"), (360, "dark")):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((demo / "report.html").as_uri())
        assert page.inner_text("h1") == expected_headline
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".differences .dot").count() == 3 * 4
        assert page.locator("svg.pair").count() == 3
        assert page.locator("details[open] .phrase.both").first.is_visible()
        assert page.locator("table.breakdown").count() == 5
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(21, 25, 29)"]
    assert set(requests) == {(demo / "report.html").as_uri()}


def test_report_escapes_sentences(browser, prepared, write, tmp_path):
    test = [write(path.name, [f"{line} {escape(MARKUP_TEXT)}" for line in read_lines(path)]) for path in prepared.test]
    treephrase.run(replace(prepared, test=test, systems=["tree-only"]), tmp_path / "out")
    page = browser.new_page()
    page.goto((tmp_path / "out" / "report.html").as_uri())
    assert page.locator("script").count() == 0
    assert page.locator("dd").first.inner_text().endswith(MARKUP_TEXT)
    assert page.locator(".change .phrase.copied", has_text="<script>").count() > 0


def test_evaluate_html_escapes_names_and_sentences(browser, cli, write):
    reference = write("ref", [f"we see {MARKUP_TEXT}"])
    worse = write("worse", [MARKUP_TEXT])
    stdout = cli("evaluate", reference, worse, f"<i>x={reference}", "--lang", "en", "--format", "html").stdout
    page = browser.new_page(viewport={"width": 360, "height": 800})
    page.goto(write("report.html", stdout).as_uri())
    assert page.locator("script").count() == 0
    assert page.inner_text("details[open] summary") == "<i>x"
    assert page.locator("dd").nth(1).inner_text() == MARKUP_TEXT
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_report_shows_preordered_source(demo):
    (system,) = (entry for entry in read_results(demo)["analysis"]["systems"] if entry["name"] == "rewrite")
    decoder_input = read_lines(demo / "systems" / "rewrite" / "input" / "test.en")
    displayed = re.findall(r'class="preordered"[^>]*>([^<]*)', (demo / "report.html").read_text("utf-8"))
    assert displayed
    assert list(map(html.unescape, displayed)) == [
        html.unescape(decoder_input[change["line"] - 1]) for change in system["changes"]
    ]


def test_run_writes_markdown_latex_and_csv_tables(demo):
    score = read_results(demo)["systems"][2]["bleu"]
    assert f"| strict | {score:.2f} |" in (demo / "results.md").read_text("utf-8")
    assert re.search(rf"strict & (\\textbf{{)?{score:.2f}", (demo / "results.tex").read_text("utf-8"))
    assert f"test,strict,bleu,{round(score, 6)}," in (demo / "results.csv").read_text("utf-8")


def test_phrase_usage_is_counted_by_provenance(demo):
    extracted_pairs = read_table(demo / "systems" / "baseline" / "filtered" / PHRASE_TABLE)
    treebank_pairs = {
        tuple(line.lower().split(" ||| ")[:2]) for line in read_lines(demo / "systems/tree/filtered/treebank-pairs.gz")
    }
    sources = [line.split() for line in read_lines(demo / "corpus" / "test.en")]
    used_pairs = [
        (" ".join(words[start:end]), escape(" ".join(target)))
        for trace in (demo / "systems" / "tree").glob("run-*/test.trace")
        for words, line in zip(sources, read_lines(trace), strict=True)
        for target, start, end in parse_trace(line)
    ]
    memberships = {"moses": (True, False), "both": (True, True), "treebank": (False, True), "copied": (False, False)}
    expected = {
        name: sum((pair in extracted_pairs, pair in treebank_pairs) == membership for pair in used_pairs) / 3
        for name, membership in memberships.items()
    }
    assert read_results(demo)["systems"][1]["phrases_used"] == pytest.approx(expected)


def test_show_draws_selected_pair_with_phrase_pairs(cli, write, write_treebank):
    treebank = write_treebank([("a", "b", []), ("<script> =1+1 \x02", "x_% y", [[0, 2, 0, 1], [0, 1, 0, 1]])])
    svg = cli("show", treebank, "--pair", 2, "--links", write("alignment", ["", "0-0 1-1"]), "-o", "-").stdout
    texts = [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]
    index = texts.index("Phrase pairs, by provenance")
    assert texts[index + 1 : index + 7] == [
        *("treebank", "<script> =1+1  →  x_%", "both", "<script>  →  x_%", "Moses", "<script> =1+1  →  x_% y")
    ]
    error = cli("show", treebank, "--pair", 3, "-o", "-", status=1).stderr
    assert f"--pair must be between 1 and 2 for {treebank}, got 3" in error
    assert "<svg" in cli("show", treebank, "-o", "-").stdout


def test_show_rejects_non_svg_suffix(cli, write_treebank, tmp_path):
    error = cli("show", write_treebank([("a", "b", [])]), "-o", tmp_path / "x.png", status=1).stderr
    assert f"--output must be an SVG file, got PNG; name it {tmp_path / 'x.svg'}" in error
    assert not (tmp_path / "x.png").exists()
