import csv
import io
import json
import re
import shutil
import subprocess

import pytest

from treephrase.evaluation.results import (
    ConfidenceInterval,
    EvaluationResults,
    EvaluationScores,
    MetricScore,
    SystemScores,
)
from treephrase.report.summary import format_conclusion
from treephrase.report.tables import format_latex


def test_tables_escape_system_names(cli, write):
    files = [write(name, ["a b c d"] * 50) for name in ("ref", "=1+1", "<script>50%_a|b")]

    def format_results(table_format):
        return cli("evaluate", *files, "--lang", "en", "--resamples", 10, "--format", table_format).stdout

    rows = list(csv.DictReader(io.StringIO(format_results("csv"))))
    assert [(row["system"], row["p"]) for row in rows[::4]] == [("'=1+1", ""), ("<script>50%_a|b", "1.0")]
    assert r"| \<script\>50%\_a\|b | 100.00 | +0.00 | +0.00 to +0.00 | 1.000 |" in format_results("markdown")
    assert r"\textless{}script\textgreater{}50\%\_a\textbar{}b & \textbf{100.00} &" in format_results("latex")


@pytest.mark.parametrize("table_format", ["text", "markdown", "csv", "latex"])
def test_tables_have_signatures_and_no_p_for_one_sentence(cli, write, table_format):
    files = write("ref", ["a b c d"]), write("worse", ["a b c"]), write("better", ["a b c d"])
    arguments = "evaluate", *files, "--lang", "en", "--resamples", 10
    stdout = cli(*arguments, "--format", table_format).stdout.replace(r"\textbar{}\allowbreak{}", "|")
    for signature in json.loads(cli(*arguments, "--json").stdout)["signatures"].values():
        assert signature in stdout
    assert not re.search(r"significantly|p = |\^\{\*|None", stdout)
    assert (",,nrefs" if table_format == "csv" else "There is no p-value") in stdout


@pytest.mark.parametrize(
    ("metric", "p", "expected"),
    [
        ("bleu", 0.049, "b (+1.00 BLEU, p = 0.049) is significantly better than a."),
        ("bleu", 0.05, "No system differs significantly from a; the best of the others is b (+1.00 BLEU, p = 0.050)."),
        ("ter", 0.01, "b (+1.00 TER, p = 0.010) is significantly worse than a."),
    ],
)
def test_conclusion_uses_corrected_p(metric, p, expected):
    score = MetricScore(
        metric, 30, [30], ConfidenceInterval(29, 31), 1, ConfidenceInterval(0, 2), p=p, p_uncorrected=0.001
    )
    systems = [SystemScores(name, {metric: score}) for name in "ab"]
    assert format_conclusion(EvaluationScores(systems, {metric: ""}, 100, False, "bootstrap", 1000)) == expected


@pytest.fixture
def latex_table():
    def make_results(name, p, signature):
        baseline = MetricScore("bleu", 30, [30], ConfidenceInterval(29, 31), 0, ConfidenceInterval(0, 0), 1, 1)
        worse = MetricScore("bleu", 28.5, [28, 29], ConfidenceInterval(27, 30), -1.5, ConfidenceInterval(-2, -1), p, p)
        systems = [SystemScores("[a]", {"bleu": baseline}), SystemScores("b_#^", {"bleu": worse})]
        return EvaluationResults(
            EvaluationScores(systems, {"bleu": signature}, 100, False, "bootstrap", 1000), test_name=name
        )

    return format_latex(
        [make_results("news_1", 0.02, "nrefs:1|eff:no"), make_results("talks", 0.001, "nrefs:2|eff:no")]
    )


def test_latex_table_contains_all_test_sets(latex_table):
    assert latex_table.count(r"\begin{tabular}") == latex_table.count(r"\label{") == 1
    assert re.findall(r"& 28.50 & \{\\scriptsize\$(.*)\$", latex_table) == ["-1.50^{*}", "-1.50^{**}"]
    assert "On talks: BLEU: nrefs:2" in latex_table
    assert latex_table.count("paired bootstrap") == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
def test_latex_table_compiles_without_packages(latex_table, write):
    paper = write("paper.tex", [r"\documentclass{article}\begin{document}", latex_table, r"\end{document}"])
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", paper.name], cwd=paper.parent, capture_output=True, input=b""
    )
    assert process.returncode == 0, process.stdout.decode()
