"""The imports of a modeling file."""

import keyword
from collections.abc import Sequence
from importlib.util import resolve_name

import libcst as cst

from hyper_parallel.codegen.rewriting.rewrite import source_of
from hyper_parallel.codegen.rewriting.source import ModelingFile, UntransformableError


def standalone_tree(original: ModelingFile, architecture: str) -> cst.Module:
    """With absolute imports, so that it works outside its package."""

    class Absolute(cst.CSTTransformer):
        def on_visit(self, node: cst.CSTNode) -> bool:
            return not isinstance(node, cst.BaseExpression | cst.Parameters | cst.BaseSmallStatement)

        def leave_ImportFrom(self, original_node: cst.ImportFrom, updated_node: cst.ImportFrom) -> cst.ImportFrom:
            if not updated_node.relative:
                return updated_node
            relative = "." * len(updated_node.relative) + (
                source_of(updated_node.module) if updated_node.module else ""
            )
            name = resolve_name(relative, original.module.__package__)
            if not is_dotted_name(name):
                raise UntransformableError(architecture, f"`from {relative} import` has no absolute form")
            return updated_node.with_changes(relative=[], module=cst.parse_expression(name))

    return cst.parse_module(original.text).visit(Absolute())


def is_dotted_name(text: str) -> bool:
    return all(word.isidentifier() and not keyword.iskeyword(word) for word in text.split("."))


def with_imports(tree: cst.Module, lines: Sequence[str]) -> cst.Module:
    """After the imports that the file begins with."""
    body, end = list(tree.body), 0
    for place, statement in enumerate(body):
        if not isinstance(statement, cst.SimpleStatementLine):
            break
        end = place + 1 if isinstance(statement.body[0], cst.Import | cst.ImportFrom) else end
    return tree.with_changes(body=[*body[:end], *map(cst.parse_statement, lines), *body[end:]])
