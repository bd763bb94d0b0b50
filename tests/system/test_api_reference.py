"""The signatures in docs/api.md match the code.

`python tests/system/test_api_reference.py` prints the page with current signatures; `--write` saves it.
"""

import ast
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

import pytest

import fissure.engine

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "api.md"
# An entry is a comment with an import path, followed by the signature, up to a blank line or a code fence.
ENTRY_PATTERN = re.compile(r"^# (fissure\.\S+)\n((?:(?!```).+\n)*)", re.MULTILINE)
ENTRIES = dict(ENTRY_PATTERN.findall(REFERENCE_PATH.read_text()))
MAX_LINE_LENGTH = 110


def format_parameter(argument, default):
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def format_function(node):
    """Format a signature on one line, or with one parameter per line if it exceeds MAX_LINE_LENGTH."""
    arguments = node.args
    positional_defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, arguments.args, positional_defaults, strict=True))
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(f"*{ast.unparse(arguments.vararg)}" if arguments.vararg else "*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    prefix, suffix = f"def {node.name}(", f") -> {ast.unparse(node.returns)}: ...\n"
    if len(line := prefix + ", ".join(parameters) + suffix) <= MAX_LINE_LENGTH:
        return line
    return f"{prefix}\n{''.join(f'    {parameter},\n' for parameter in parameters)}{suffix}"


def format_class(node):
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    fields = [f"    {ast.unparse(member)}\n" for member in node.body if isinstance(member, ast.AnnAssign)]
    return f"class {node.name}{bases}:" + ("\n" + "".join(fields) if fields else " ...\n")


def format_signature(import_path):
    """Format from source, since the repr of a default such as `Setup()` lists all of its fields."""
    source = inspect.getsource(pkgutil.resolve_name(import_path))
    node = ast.parse(textwrap.dedent(source)).body[0]
    return format_class(node) if isinstance(node, ast.ClassDef) else format_function(node)


@pytest.mark.parametrize("import_path", ENTRIES)
def test_documented_signature_matches_code(import_path):
    assert ENTRIES[import_path] == format_signature(import_path), f"Run: python {__file__} --write"


def test_every_engine_export_has_an_entry():
    assert {f"fissure.engine.{name}" for name in fissure.engine.__all__} <= ENTRIES.keys()


if __name__ == "__main__":
    page = ENTRY_PATTERN.sub(
        lambda entry: f"# {entry[1]}\n{format_signature(entry[1])}", REFERENCE_PATH.read_text()
    )
    if sys.argv[1:] == ["--write"]:
        REFERENCE_PATH.write_text(page)
    else:
        print(page, end="")
