"""Imports go one way, down the list of folders."""

import ast
import subprocess
import sys
from pathlib import Path

import funcshard

LAYERS = ["checkpoint", "training", "weights", "distributed", "optim", "functional", "ops"]


def test_no_folder_imports_from_one_above_it():
    root = Path(funcshard.__file__).parent
    edges = set()
    for file in root.glob("*/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for parts in (f"{prefix}{name.name}".split(".") for name in node.names):
                    if parts[0] == "funcshard":
                        edges.add((file.parent.name, parts[1]))
    assert ("training", "ops") in edges
    assert [edge for edge in edges if LAYERS.index(edge[0]) > LAYERS.index(edge[1])] == []


def test_importing_funcshard_loads_neither_triton_nor_dtensor():
    code = "import funcshard, sys; print({'triton', 'torch.distributed.tensor'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60).strip() == b"set()"
