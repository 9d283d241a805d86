"""A class's name finds one class."""

import ast
from collections import defaultdict
from pathlib import Path

import hyper_parallel


def test_no_two_classes_have_the_same_name():
    root, files_of = Path(hyper_parallel.__file__).parent, defaultdict(list)
    for file in root.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                files_of[node.name].append(str(file.relative_to(root)))
    assert {name: files for name, files in files_of.items() if len(files) > 1} == {}
