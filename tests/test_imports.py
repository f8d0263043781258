"""Imports go one way."""

import ast
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support.command_line import ROOT

# A part of the `tracker` package may import only from the lines above its own.
LAYERS = """
    __version__ errors migrations runners.probe runners.reference
    storage runners.process
    logs runners.gpu_check
    analysis
    api detectors
    integrations monitor
    store
    compare exporters lineage reading
    importers render
    dashboard history launch testing
    demo pytest_plugin
    cli
    __init__ __main__
"""
HEIGHTS = {part: n for n, line in enumerate(LAYERS.splitlines()) for part in line.split()}


def modules():
    """Each source file, with its name as installed."""
    for top in ("tracker", "runners", "dashboard", "migrations"):
        for file in (ROOT / top).rglob("*.py"):
            name = file.resolve().relative_to(ROOT.resolve()).with_suffix("").parts
            yield file, name if name[0] == "tracker" else ("tracker", *name)


def imports(file, module):
    """The full name of each thing that it imports, and whether it was given as relative."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from ((tuple(alias.name.split(".")), False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = (*module[: -node.level or 0], *filter(None, (node.module or "").split(".")))
            yield from (((*base, alias.name), bool(node.level)) for alias in node.names)


def part_of(name):
    if name[1:2] == ("runners",) and name[2:] != ("__init__",):
        return ".".join(name[1:3])
    return "__init__" if name[1:2] in ((), ("runners",)) else name[1]


@pytest.fixture(scope="module")
def edges():
    return [(module, *one) for file, module in modules() for one in imports(file, module)]


def test_each_part_imports_only_from_those_below_it(edges):
    pairs = {(part_of(module), part_of(name)) for module, name, _ in edges if name[0] == "tracker"}
    assert ("cli", "store") in pairs
    assert [(a, b) for a, b in sorted(pairs) if a != b and HEIGHTS[a] <= HEIGHTS[b]] == []


def test_no_modules_import_each_other_in_a_circle(edges):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    files = {name[:-1] if name[-1] == "__init__" else name: name for _, name in modules()}
    graph = defaultdict(set)
    for module, name, _ in edges:
        if target := files.get(name) or files.get(name[:-1]):
            graph[".".join(module)].add(".".join(target))
    assert "tracker.runners.probe.events" in graph["tracker.logs.decoder"]
    TopologicalSorter(graph).prepare()  # its CycleError names the circle


def test_runners_import_only_each_other_and_only_its_command_imports_the_dashboard(edges):
    ours = [(module[1], name[1]) for module, name, _ in edges if name[0] == "tracker" and name[1:]]
    assert {to for origin, to in ours if origin == "runners"} == {"runners"}
    assert {origin for origin, to in ours if to == "dashboard"} == {"dashboard", "cli"}


def test_the_probe_needs_only_python_and_torch_and_loads_under_any_name(edges):
    probe = (edge for edge in edges if part_of(edge[0]) == "runners.probe")
    named = {name[0] for _, name, is_relative in probe if not is_relative}
    only_for_mypy = {"typing_extensions"}
    assert named - sys.stdlib_module_names == {"torch", "triton", *only_for_mypy}
