"""An experiment with a glossary."""

import json
from dataclasses import replace

import treephrase


def test_run_reports_term_accuracy(prepared, write, tmp_path):
    glossary = write("terms.tsv", "report\tdosier\n")
    experiment = replace(prepared, systems=["baseline"], glossary=glossary, outside={"other": prepared.test[1]})
    treephrase.run(experiment, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "results.json").read_text())["term_accuracy"] == {
        "test": {
            "terms": prepared.test[0].read_text("utf-8").split().count("report"),
            "reference": 0,
            "systems": {"baseline": 100, "other": 0},
        }
    }
    assert "baseline 100.0%, other 0.0%" in (tmp_path / "out" / "report.html").read_text("utf-8")
