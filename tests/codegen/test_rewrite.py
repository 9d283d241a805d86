"""The shapes of source that edits are written into, and those that are refused."""

import ast
from textwrap import dedent, indent

import libcst as cst
import pytest

from hyper_parallel.codegen.rewriting.edits import Argument, Edit
from hyper_parallel.codegen.rewriting.rewrite import ClassRewriter, source_of
from hyper_parallel.codegen.rewriting.source import UntransformableError

ENTER = Edit("Layer", "self.proj", "before", "tp.all_reduce_in_backward", (Argument("input", 0),))
SUM = Edit("Layer", "self.proj", "after", "tp.all_reduce")
LEAVE = Edit("Layer", "", "after", "tp.keep_own_tokens")


def rewritten(body, *edits):
    """Without comments and brackets."""

    def refuse(construct):
        raise UntransformableError("Model", construct)

    head = "class Layer:\n    def forward(self, x):\n"
    definition = cst.parse_statement(head + indent(body, " " * 8))
    text = source_of(ClassRewriter(definition, dict.fromkeys(edits, ()), refuse).run()).removeprefix(head)
    return ast.unparse(ast.parse(dedent(text)))


@pytest.mark.parametrize(
    ("edits", "body", "expected"),
    [
        (
            (ENTER, SUM),
            "return x + self.proj(input=x * 2)",
            "proj_input = x * 2\nproj_input = self.tp.all_reduce_in_backward(proj_input)\n"
            "proj_output = self.proj(input=proj_input)\nproj_output = self.tp.all_reduce(proj_output)\n"
            "return x + proj_output",
        ),
        (
            (SUM,),
            "y = self.proj(x) if self.on else x",
            "if self.on:\n    y = self.proj(x)\n    y = self.tp.all_reduce(y)\nelse:\n    y = x",
        ),
        (
            (SUM,),
            "proj_output += self.proj(x)",
            "proj_output_2 = self.proj(x)\nproj_output_2 = self.tp.all_reduce(proj_output_2)\n"
            "proj_output += proj_output_2",
        ),
        (
            (LEAVE,),
            "def inner():\n    return 1\nif self.on:\n    return x, x\nreturn x",
            "def inner():\n    return 1\nif self.on:\n    output = x\n    output = self.tp.keep_own_tokens(output)\n"
            "    return (output, x)\nx = self.tp.keep_own_tokens(x)\nreturn x",
        ),
    ],
)
def test_each_transfer_gets_a_line_of_its_own(edits, body, expected):
    assert rewritten(body, *edits) == expected


@pytest.mark.parametrize(
    ("body", "construct"),
    [
        ("return [self.proj(y) for y in x]", r"`\[self\.proj\(y\) for y in x\]` in Layer\.forward .* comprehension"),
        ("return self.on and self.proj(x)", "inside a condition"),
        ("if self.proj(x).any():\n    return x", "head of a compound statement"),
        ("return self.proj(*x)", "does not spell out its argument input"),
        ("return x.add_(1) + self.proj(x)", "in place"),
        ("x = self.proj(x); return x", "several statements"),
        ("return getattr(self, 'proj')(x)", r"has no plain `self\.proj"),
    ],
)
def test_other_constructs_are_refused_by_name(body, construct):
    with pytest.raises(UntransformableError, match=construct):
        rewritten(body, ENTER, SUM)
