"""The direction of imports between packages and between subpackages."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.conftest import ROOT

# A subpackage or top-level module may import only those that are listed before it.
IMPORT_ORDER = {
    "parser": "config common trees metrics modules decoders network beam_search reranker bundled_models "
    "serialization inference",
    "moses_integration": "runtime text config alignment phrase_table lm decoder tuning",
    "treephrase": "version errors defaults systems progress io corpus validation text neural parsing treebank "
    "preordering model_directory training translation evaluation experiment report run_experiment cli",
}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def read_import_graph(package):
    """Return the project's modules that each module of `package` imports, lazily or not."""
    modules = {get_module_name(path) for name in IMPORT_ORDER for path in (ROOT / name).rglob("*.py")}
    graph = {}
    for path in (ROOT / package).rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        graph[get_module_name(path)] = names & (modules | IMPORT_ORDER.keys())
    return graph


@pytest.mark.parametrize("library", ["parser", "moses_integration"])
def test_library_imports_no_other_top_level_package(library):
    imported = set().union(*read_import_graph(library).values())
    assert {name.partition(".")[0] for name in imported} == {library}


@pytest.mark.parametrize("package", IMPORT_ORDER)
def test_subpackages_import_only_earlier_subpackages(package):
    rank = {f"{package}.{name}": index for index, name in enumerate([*IMPORT_ORDER[package].split(), "__init__"])}

    def get_rank(module):
        return rank[".".join(module.split(".")[:2])]

    violations = [
        (module, imported)
        for module, imports in read_import_graph(package).items()
        for imported in imports
        if imported.startswith(f"{package}.") and get_rank(imported) > get_rank(module)
    ]
    assert violations == []


@pytest.mark.parametrize("package", IMPORT_ORDER)
def test_modules_have_no_import_cycle(package):
    graph = read_import_graph(package)
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_only_the_cli_imports_the_public_api():
    graph = read_import_graph("treephrase")
    assert {module.split(".")[1] for module, imports in graph.items() if "treephrase" in imports} == {"cli"}


def test_cli_starts_without_heavy_libraries():
    code = "import sys, treephrase.cli; print(*{'torch', 'numba', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("name", ["parser.py", "parser/__init__.py", "moses_integration.py"])
def test_import_error_names_the_file_that_shadows_a_package(name, write, tmp_path):
    path = write(name, "raise SystemExit('the shadowing module was imported')")
    script = write("script.py", "import treephrase")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert f"ImportError: {path} hides the package" in process.stderr
