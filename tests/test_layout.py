"""Imports point one way, and torch's private names stay in `_compat.py`."""

import ast
import graphlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import monofast as mf
from monofast import _compat

PACKAGE = Path(mf.__file__).parent
# A part may import from itself and from earlier lines only.
LEVELS = [
    ["_provenance"],
    ["_compat", "_native"],
    ["spec"],
    ["distributed"],
    ["network"],
    ["ops"],
    ["fallback"],
    ["layers"],
    ["training", "auditing"],
    ["functional"],
    ["_moved"],
    ["__init__"],
    ["demo"],
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


TREES = {module_name(path): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imported_names(nodes):
    """Yields the dotted name of all that these statements import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def running_nodes(node):
    """`ast.walk`, without the blocks that only a type checker enters."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running_nodes(child)


def own_imports(module, walk=ast.walk):
    """Returns the package's modules that `module` imports, also inside functions."""
    names = [n for n in imported_names(walk(TREES[module])) if n.split(".")[0] == "monofast"]
    return {name if name in TREES else name.rpartition(".")[0] for name in names}


def test_every_part_has_a_level():
    assert {part_of(module) for module in TREES} == LEVEL_OF.keys()


def test_imports_point_one_way():
    wrong = [
        f"{module} imports {other}"
        for module in TREES
        for other in own_imports(module)
        if part_of(other) != part_of(module)
        and LEVEL_OF[part_of(other)] >= LEVEL_OF[part_of(module)]
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: own_imports(module, running_nodes) for module in TREES}
    graphlib.TopologicalSorter(graph).prepare()


def test_nothing_needs_unix():
    unix_only = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios"}
    unix_only |= {"os.fork", "os.getuid", "os.sched_getaffinity", "os.sysconf", "os.uname"}
    for module, tree in TREES.items():
        names = {*imported_names(ast.walk(tree))}
        names |= {name.split(".")[0] for name in names}
        names |= {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert not names & unix_only, module


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_names(nodes):
    """Yields the names that the package gives to its functions, classes, fields and members."""
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if is_self(node.value) else []


OUTSIDE_COMPAT = {module: tree for module, tree in TREES.items() if module != "monofast._compat"}
OURS = {name for tree in OUTSIDE_COMPAT.values() for name in defined_names(ast.walk(tree))}
OURS -= {*dir(nn.Module()), *dir(torch.Tensor), *dir(torch.optim.SGD)}
NOT_TORCHS = {
    *("_replace", "_asdict", "_fields", "_make", "_getframe"),  # Python's
    *("_cpu", "_cuda", "_table"),  # our binaries, and a member in old pickles
    "_saved_part",  # ours, and set by name
    "_is_hf_initialized",  # Hugging Face's
    "_extra_state",  # a documented key of state dicts
}
# Members of its base class that one of our subclasses must name other than as `self.member`.
INHERITED = {
    "monofast.training.optimizer": {"_step_supports_amp_scaling"},  # passed on from the inner one
    "monofast.training.state": {"_buffers"},  # in the argument of `__setstate__`
}


def fragments_of_names(node):
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".endswith"):
        return node.args
    return node.values if isinstance(node, ast.JoinedStr) else []


def foreign_private_names(tree):
    """Yields the private names in `tree` that are not ours, and not members of `self`."""
    for name in imported_names(ast.walk(tree)):
        if name.split(".")[0] != "monofast":
            yield from filter(is_private, name.split("."))
    fragments = {part for node in ast.walk(tree) for part in fragments_of_names(node)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            names = [node.attr]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            names = [] if node in fragments else re.split("[.:]", str(node.value))  # as in getattr
        else:
            continue
        yield from (name for name in names if is_private(name) and name not in OURS | NOT_TORCHS)


def test_private_names_of_torch_appear_only_in_compat():
    found = {
        module: names
        for module, tree in OUTSIDE_COMPAT.items()
        if (names := set(foreign_private_names(tree)) - INHERITED.get(module, set()))
    }
    assert found == {}


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.x",
        "tensor._version",
        "m._buffers",
        "getattr(m, '_modules')",
        "import torch._dynamo",
    ],
)
def test_a_private_name_would_be_found(code):
    assert [*foreign_private_names(ast.parse(code))]


def test_this_torch_has_every_private_name():
    assert _compat.MISSING == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_missing_private_name_costs_neither_the_import_nor_the_results():
    command = [sys.executable, "-m", "tests.without_names"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True
    )
    failures = json.loads(done.stdout)
    assert len(failures) > 15 and "_version" in failures
    assert {name: failure for name, failure in failures.items() if failure} == {}


def test_fsdp_with_other_internals_gives_a_clear_error():
    class Unit(nn.Module):
        def _get_fsdp_state(self):
            return object()

    with pytest.raises(RuntimeError, match="cannot read FSDP's parameters"):
        [*_compat.fsdp_shards(Unit())]
