"""Imports go one way, down the list of folders."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch

import funcshard

pytestmark = pytest.mark.cpu("packaging")

LAYERS = [
    {"integrations", "notebook"},
    {"launcher"},
    {"checkpoint"},
    {"step", "capture"},
    {"state", "data"},
    {"memory"},
    {"weights", "display", "weighing", "context"},
    {"formats"},
    {"distributed"},
    {"ops"},
    {"optim"},
    {"module"},
    {"runtime"},
]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}


def imports():
    """Each import of funcshard: the file, the folder imported, and whether it is in a function."""
    root = Path(funcshard.__file__).parent
    for file in root.glob("*/**/*.py"):
        tree = ast.parse(file.read_text())
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        lazy = {node for function in functions for node in ast.walk(function)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for parts in (f"{prefix}{name.name}".split(".") for name in node.names):
                    if parts[0] == "funcshard" and parts[1:]:
                        yield file.relative_to(root), parts[1], node in lazy


def test_no_folder_imports_from_one_above_or_beside_it():
    against = [
        (file.as_posix(), folder, lazy)
        for file, folder, lazy in imports()
        if folder != file.parts[0] and DEPTH[folder] <= DEPTH[file.parts[0]]
        if {folder, file.parts[0]} != {"step", "capture"}  # A step calls what records its stages.
    ]
    assert against == []


def test_the_integrations_reach_a_step_only_through_the_adapter():
    files = {str(file) for file, folder, _ in imports() if folder in ("step", "state")}
    assert {Path(file).parent.name for file in files if "integrations" in file} == {"integrations"}


def test_no_method_of_torchs_classes_is_replaced_and_no_mock_is_shipped():
    classes = torch.Tensor, torch.nn.Module, torch.distributed.ProcessGroup, torch.optim.Optimizer
    before, seen = [dict(vars(cls)) for cls in classes], []

    def loss(model, x):
        seen.append([dict(vars(cls)) for cls in classes] == before)
        return model(x).sum()

    for options in ({}, {"capture": True}):
        state, step = funcshard.init(torch.nn.Linear(2, 2)), funcshard.train_step(loss, **options)
        funcshard.profile(step, state, torch.ones(1, 2))
    assert len(seen) > 3 and all(seen)
    root = Path(funcshard.__file__).parent
    assert not [file for file in root.rglob("*.py") if "unittest" in file.read_text()]


def test_importing_funcshard_loads_neither_triton_nor_dtensor_nor_notebook_code():
    heavy = {"triton", "torch.distributed.tensor", "funcshard.notebook", "IPython"}
    heavy |= {"transformers", "lightning", "bitsandbytes", "torchao"}
    code = f"import funcshard, sys; print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60).strip() == b"set()"


def test_no_files_import_each_other():
    root, graph = Path(funcshard.__file__).parents[1], {}
    files = {
        ".".join(f.relative_to(root).with_suffix("").parts): f
        for f in root.glob("funcshard/*/**/[!_]*.py")
    }
    for module, file in files.items():
        nodes = (n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom))
        names = {m for n in nodes for m in (n.module, *(f"{n.module}.{a.name}" for a in n.names))}
        graph[module] = names & files.keys()
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)
