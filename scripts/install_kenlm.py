#!/usr/bin/env python
"""Install KenLM's Python module into the environment of the running interpreter. This needs a C++ compiler.

KenLM's release contains C++ that an old Cython generated, which does not compile for any Python after 3.12. This
script regenerates it with a current Cython.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

KENLM_VERSION = "0.3.0"


def run_pip(command: str, *arguments: str | Path) -> None:
    """Run the pip subcommand `command` with `arguments`, and raise `CalledProcessError` if it fails."""
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *arguments], check=True)


def main() -> None:
    """Download KenLM, regenerate its extension module, and install it."""
    with TemporaryDirectory() as temp_directory:
        build_directory = Path(temp_directory)
        source_directory = build_directory / f"kenlm-{KENLM_VERSION}"
        cython_directory = build_directory / "tools"
        run_pip("download", "--no-deps", "--dest", build_directory, f"kenlm=={KENLM_VERSION}")
        shutil.unpack_archive(f"{source_directory}.tar.gz", build_directory)
        run_pip("install", "--target", cython_directory, "cython")
        cython_command = [sys.executable, "-m", "cython", "--cplus", "python/kenlm.pyx"]
        subprocess.run(
            cython_command, cwd=source_directory, env={**os.environ, "PYTHONPATH": str(cython_directory)}, check=True
        )
        run_pip("install", source_directory)


if __name__ == "__main__":
    main()
