"""Each part of the package imports only those before it, as docs/architecture.md says."""

import ast
import subprocess
import sys
from pathlib import Path

import mxfp4_linear

PACKAGE = Path(mxfp4_linear.__file__).parent
ORDER = [
    *("errors", "format", "weights", "kernels", "ops", "layer"),
    *("integrations", "benchmarking", "cli"),
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                package, *rest = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(
                    "."
                )
                if package == "mxfp4_linear" and rest and rest[0] in ORDER:
                    yield rest[0]


def test_no_part_imports_a_later_one():
    parts = {path: path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    backwards = [
        f"{path} imports {imported}"
        for path, part in parts.items()
        if not part.startswith("__")
        for imported in imported_parts(path)
        if ORDER.index(imported) > ORDER.index(part.removesuffix(".py"))
    ]
    assert backwards == []


def test_importing_the_package_and_its_commands_loads_no_torch():
    probe = "import sys, mxfp4_linear.cli as cli; cli.build_app(); print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr
