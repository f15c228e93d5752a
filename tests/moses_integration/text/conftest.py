import shutil
import subprocess

import pytest


@pytest.fixture
def run_script(moses):
    """Return a function that runs one of Moses' Perl scripts on some lines, and returns its output lines."""
    if not shutil.which("perl") or not (moses / "scripts").is_dir():
        pytest.skip("needs Perl and Moses' scripts")

    def run(script, *options, lines=()):
        command = ["perl", moses / "scripts" / script, *options]
        text = "".join(f"{line}\n" for line in lines)
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
        return result.stdout.splitlines()

    return run
