"""The on-disk cache of compiled kernels, in both packages that define a `kernel` decorator."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

HELPER_SOURCE = """
from numba.extending import register_jitable

@register_jitable
def get_constant():
    return {}
"""
KERNEL_SOURCE = """
from {package}.helper import get_constant
from {jit_module} import kernel

@kernel
def call_helper():
    return get_constant()

print(call_helper(), sum(call_helper.stats.cache_hits.values()))
"""


@pytest.fixture(params=["moses_integration.runtime.jit", "parser.common.jit"])
def package(request, tmp_path):
    """A package with a copy of one jit module, and a kernel whose helper is in another file."""
    jit_path = f"{request.param.replace('.', '/')}.py"
    (tmp_path / jit_path).parent.mkdir(parents=True)
    shutil.copy(ROOT / jit_path, tmp_path / jit_path)
    directory = tmp_path / request.param.partition(".")[0]
    (directory / "__init__.py").touch()
    (directory / "helper.py").write_text(HELPER_SOURCE.format(1))
    (directory / "example.py").write_text(KERNEL_SOURCE.format(package=directory.name, jit_module=request.param))
    return directory


def run_kernel(package, **environment):
    """Return the kernel's result and its number of cache hits, in a new process."""
    command = [sys.executable, "-B", "-c", f"import {package.name}.example"]
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    output = subprocess.check_output(command, cwd=package.parent, env=inherited | environment)
    return tuple(map(int, output.split()))


def test_kernel_cache_is_invalidated_by_helper_in_another_file(package):
    assert run_kernel(package) == (1, 0)
    assert run_kernel(package) == (1, 1)
    (package / "helper.py").write_text(HELPER_SOURCE.format(2))
    assert run_kernel(package) == (2, 0)


def test_kernel_runs_without_a_writable_cache_directory(package):
    regular_file = package / "__pycache__"  # unlike missing permissions, this also stops root
    regular_file.touch()
    assert run_kernel(package, HOME=str(regular_file), XDG_CACHE_HOME=str(regular_file)) == (1, 0)
