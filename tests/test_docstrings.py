"""Docstrings name every parameter. ruff checks that only for docstrings with an `Args:` section."""

import ast
import re

import pytest

from tests.conftest import ROOT

EXEMPT_DECORATORS = re.compile("command|overload|override|setter")


def iter_public_functions(module):
    """Yield each public function and method with its documentation. That of `__init__` includes its class's."""
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and not node.name.startswith("_")]
    for scope in [module, *classes]:
        for node in scope.body:
            if not isinstance(node, ast.FunctionDef):
                continue
            if any(EXEMPT_DECORATORS.search(ast.unparse(decorator)) for decorator in node.decorator_list):
                continue
            if node.name == "__init__":
                yield node, f"{ast.get_docstring(scope)}\n{ast.get_docstring(node)}"
            elif not node.name.startswith("_"):
                yield node, ast.get_docstring(node) or ""


@pytest.mark.parametrize("package", ["parser", "moses_integration", "treephrase"])
def test_public_functions_document_every_parameter(package):
    undocumented = [
        f"{path.relative_to(ROOT)}: {function.name}({parameter.arg})"
        for path in (ROOT / package).rglob("*.py")
        for function, docstring in iter_public_functions(ast.parse(path.read_text("utf-8")))
        for parameter in ast.iter_child_nodes(function.args)
        if isinstance(parameter, ast.arg)
        and parameter.arg not in ("self", "cls")
        and not parameter.arg.startswith("_")
        and not re.search(rf"`\**{parameter.arg}\b|^\s+\**{parameter.arg}:", docstring, re.MULTILINE)
    ]
    assert undocumented == []
