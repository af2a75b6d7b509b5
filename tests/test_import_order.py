"""Each part of the package imports only those before it, as docs/architecture.md says."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import mxfp4_linear

ROOT = Path(mxfp4_linear.__file__).parents[1]
# The parts of each package, in order. Those that share a string may not import one another.
ORDERS = {
    "mxfp4_linear": [
        *("errors intmath", "format device", "operation", "migrate", "weights", "recipe"),
        *("checkpoints", "kernels", "ops", "nn", "model", "calibration"),
        *(
            "quantization dequantization convert evaluate",
            "integrations",
            "bench",
            "diagnostics",
            "cli",
        ),
        "__main__",
    ],
    "mxfp4_linear.weights": ["layout", "packed", "packed_experts", "placeholder"],
    "mxfp4_linear.kernels": [
        *(
            "hardware isa",
            "problem",
            "runtime",
            "reference",
            "triton",
            "aiter hip cuda cpu",
            "dispatch",
        ),
    ],
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_in(node):
    """Wherever they stand, inside functions and as strings too, but not for the type checker."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "import by the full name"
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in PATHS else node.module
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from filter(lambda name: "." in name, re.findall(r"^[\w.]+(?=:\w+$|$)", node.value))
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


PATHS = {module_name(path): path for path in (ROOT / "mxfp4_linear").rglob("*.py")}
IMPORTS = {
    module: PATHS.keys() & imports_in(ast.parse(path.read_text())) for module, path in PATHS.items()
}


def part_of(module, package):
    is_inside = module.startswith(f"{package}.")
    return module.removeprefix(f"{package}.").partition(".")[0] if is_inside else None


def faults_of_order(imports):
    for package, order in ORDERS.items():
        ranks = {part: rank for rank, parts in enumerate(order) for part in parts.split()}
        for module, imported in imports.items():
            if not (part := part_of(module, package)):
                continue
            if part not in ranks:
                yield f"{module} has no place in ORDERS"
                continue
            for other in imported:
                other_part = part_of(other, package)
                if other_part != part and ranks.get(other_part, -1) >= ranks[part]:
                    yield f"{module} imports {other}"


def test_no_part_imports_a_later_one():
    assert list(faults_of_order(IMPORTS)) == []


def test_an_import_from_a_string_is_seen():
    source = 'resolve_name("mxfp4_linear.calibration.live:fit_model")'
    assert list(imports_in(ast.parse(source))) == ["mxfp4_linear.calibration.live"]


def test_each_kind_of_fault_is_found():
    planted = {
        "mxfp4_linear.format": {"mxfp4_linear.nn.linear"},
        "mxfp4_linear.weights.packed": {"mxfp4_linear.weights.placeholder"},
        "mxfp4_linear.kernels.hip.plans": {"mxfp4_linear.kernels.cuda"},
        "mxfp4_linear.kernels.stray": set(),
    }
    assert len(list(faults_of_order(planted))) == len(planted)


def test_no_modules_import_one_another_in_a_circle():
    sorter = graphlib.TopologicalSorter()
    for module, imported in IMPORTS.items():  # its own packages are loaded before it in any case
        sorter.add(module, *(other for other in imported if not module.startswith(f"{other}.")))
    sorter.prepare()


def test_no_integrations_import_one_another_in_a_circle():
    sorter = graphlib.TopologicalSorter()
    for module, imported in IMPORTS.items():
        part, *others = (part_of(each, "mxfp4_linear.integrations") for each in (module, *imported))
        if part:
            sorter.add(part, *set(others) - {part, None})
    sorter.prepare()


def test_importing_the_package_and_its_commands_loads_no_torch():
    probe = "import sys, mxfp4_linear.cli as cli; cli.build_app(); print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr
