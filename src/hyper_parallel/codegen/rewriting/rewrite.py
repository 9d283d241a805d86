"""Writing edits into the syntax tree of one class."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, groupby
from typing import Any, NoReturn

import libcst as cst
from libcst import matchers

from hyper_parallel.codegen.rewriting.edits import COMMENTS, Argument, Edit

Statements = list[cst.BaseStatement]

_EXPERTS_FORWARD = """
# A row for each token and each expert that it chose, in the order of the experts.
rows, routing = self.ep.sort_by_expert({hidden}, {index})
# ep: each rank learns how many rows it will get. The host waits for that.
trip = self.ep.all_to_all_counts(routing)
# ep: Shard(tokens) -> Shard(experts). Any shared experts run meanwhile, in backward too.
arriving = trip.all_to_all_out.start(rows)
self.ep.while_tokens_travel()
rows = trip.all_to_all_out.finish(arriving)
# The weights are Shard(0) on ep. One grouped product for each, with the activation between.
rows = self.ep.run_own_experts(rows, trip)
# ep: Shard(experts) -> Shard(tokens).
returning = trip.all_to_all_back.start(rows)
rows = trip.all_to_all_back.finish(returning)
return self.ep.sum_by_token(rows, routing, {weights}).to({hidden}.dtype)
"""
_RUN_ONLY_SOMETIMES = (cst.IfExp, cst.BooleanOperation, cst.Lambda, cst.BaseComp, cst.NamedExpr)


def source_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def commented(statement: Any, *comments: str, blank_lines: int = 0) -> Any:
    lines = [cst.EmptyLine()] * blank_lines + [cst.EmptyLine(comment=cst.Comment(f"# {text}")) for text in comments]
    return statement.with_changes(leading_lines=[*lines, *statement.leading_lines])


def with_first_statements(definition: Any, statements: Sequence[cst.BaseStatement]) -> Any:
    """For a class or a function. They follow its docstring."""
    body, start = list(definition.body.body), int(definition.get_docstring() is not None)
    return definition.with_changes(body=definition.body.with_changes(body=[*body[:start], *statements, *body[start:]]))


class ClassRewriter(cst.CSTTransformer):
    """Each transfer becomes a statement of its own, where a debugger can stop."""

    def __init__(
        self, definition: cst.ClassDef, edits: Mapping[Edit, tuple[str, ...]], refuse: Callable[[str], NoReturn]
    ) -> None:
        super().__init__()
        self._definition, self._edits, self._refuse = definition, edits, refuse
        self._class_name, self._words = definition.name.value, set(re.findall(r"\w+", source_of(definition)))
        self._callees = {edit.callee for edit in edits if edit.callee}
        self._functions: list[str] = []
        self._made: set[Edit] = set()
        self._hoisted: Statements = []

    def run(self) -> cst.ClassDef:
        rewritten = self._definition.visit(self)
        for edit in (edit for edit in self._edits if edit not in self._made):
            self._refuse(f"{self._class_name} has no plain `{edit.callee or 'def forward'}(...)`")
        assert isinstance(rewritten, cst.ClassDef)
        return rewritten

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self._functions.append(node.name.value)

    def leave_FunctionDef(self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef) -> cst.FunctionDef:
        is_forward, _ = self._functions == ["forward"], self._functions.pop()
        if not is_forward or not isinstance(updated_node.body, cst.IndentedBlock):
            return updated_node
        if self._at("", "instead"):
            names = [param.name.value for param in updated_node.params.params[1:4]]
            if len(names) < 3:
                self._refuse(f"{self._class_name}.forward does not take hidden states, choices and weights")
            body = cst.parse_module(_EXPERTS_FORWARD.format(hidden=names[0], index=names[1], weights=names[2]).lstrip())
            first = body.body[0].with_changes(leading_lines=body.header)
            return updated_node.with_changes(body=cst.IndentedBlock([first, *body.body[1:]]))
        befores = [(edit, [each.name for each in edit.arguments]) for edit in reversed(self._at("", "before"))]
        return with_first_statements(updated_node, self._transfers(befores))

    def visit_SimpleStatementLine(self, node: cst.SimpleStatementLine) -> bool:
        return False

    def leave_SimpleStatementLine(self, original_node: cst.SimpleStatementLine, updated_node: Any) -> Any:
        statements = self._line(updated_node.with_changes(leading_lines=[]))
        first: Any = statements[0]
        statements[0] = first.with_changes(leading_lines=[*updated_node.leading_lines, *first.leading_lines])
        return cst.FlattenSentinel(statements)

    def visit_Call(self, node: cst.Call) -> None:
        """Only those outside a line of their own get here."""
        if source_of(node.func) in self._callees:
            self._refuse_node(node, "is in the head of a compound statement")

    def visit_Return(self, node: cst.Return) -> None:
        if self._functions == ["forward"] and self._at("", "after"):
            self._refuse_node(node, "is not on a line of its own")

    def _line(self, line: cst.SimpleStatementLine) -> Statements:
        text, statement = source_of(line), line.body[0]
        is_exit = self._functions == ["forward"] and any(isinstance(each, cst.Return) for each in line.body)
        exits = self._at("", "after") if is_exit else []
        if not any(f"{callee}(" in text for callee in self._callees) and not exits:
            return [line]
        if len(line.body) > 1:
            self._refuse_node(line, "has several statements on one line")
        if isinstance(statement, cst.Assign | cst.Return) and isinstance(choice := statement.value, cst.IfExp):
            branches = (
                cst.SimpleStatementLine([statement.with_changes(value=v)]) for v in (choice.body, choice.orelse)
            )
            chosen, other = (cst.IndentedBlock(self._line(branch)) for branch in branches)
            choice.test.visit(self)
            return [cst.If(choice.test, chosen, cst.Else(other))]

        self._hoisted, target, afterwards = [], _first_target(statement), []
        if target and isinstance(statement, cst.Assign) and self._is_edited(call := statement.value):
            assert isinstance(call, cst.Call)
            value = self._prepared(call.with_changes(args=[self._hoist_calls(each) for each in call.args]))
            statement = statement.with_changes(value=value)
            afterwards = self._transfers((edit, [target]) for edit in self._at(source_of(call.func), "after"))
        else:
            statement = self._hoist_calls(statement)
        if exits and isinstance(statement, cst.Return):
            statement = self._leaving(statement, exits)
        return [*self._hoisted, line.with_changes(body=[statement]), *afterwards]

    def _leaving(self, statement: cst.Return, edits: Sequence[Edit]) -> cst.Return:
        value: Any = statement.value or self._refuse_node(statement, "returns nothing")
        is_tuple = isinstance(value, cst.Tuple) and isinstance(value.elements[0], cst.Element)
        first = value.elements[0].value if is_tuple else value
        is_only_use = isinstance(first, cst.Name) and len(matchers.findall(value, matchers.Name(first.value))) == 1
        name = first if is_only_use else self._stored(first, "output")
        self._hoisted += self._transfers((edit, [name.value]) for edit in edits)
        if is_tuple:
            name = value.with_changes(elements=[value.elements[0].with_changes(value=name), *value.elements[1:]])
        return statement.with_changes(value=name, whitespace_after_return=cst.SimpleWhitespace(" "))

    def _hoist_calls(self, node: Any) -> Any:
        calls = matchers.findall(node, matchers.Call())
        if not any(map(self._is_edited, calls)):
            return node
        for part in matchers.findall(node, matchers.MatchIfTrue(lambda each: isinstance(each, _RUN_ONLY_SOMETIMES))):
            if any(map(self._is_edited, matchers.findall(part, matchers.Call()))):
                self._refuse_node(part, "needs a transfer inside a condition or a comprehension")
        if any(re.search(r"[^_]_$", source_of(call.func)) for call in calls if isinstance(call, cst.Call)):
            self._refuse_node(node, "changes a tensor in place beside a call that needs a transfer")
        return matchers.replace(node, matchers.Call(), lambda call, _: self._hoisted_call(call))

    def _hoisted_call(self, call: Any) -> cst.BaseExpression:
        if not self._is_edited(call):
            return call
        callee, prepared = source_of(call.func), self._prepared(call)
        if not (afters := self._at(callee, "after")):
            return prepared
        name = self._stored(prepared, f"{_stem(callee)}_output")
        self._hoisted += self._transfers((edit, [name.value]) for edit in afters)
        return name

    def _prepared(self, call: cst.Call) -> cst.Call:
        """`call`, on arguments that have been through their transfers."""
        callee, arguments = source_of(call.func), list(call.args)
        names: dict[Argument, str] = {}
        for edit in reversed(self._at(callee, "before")):
            sources = []
            for wanted in edit.arguments:
                place = self._place_of(wanted, call)
                value = arguments[place].value
                if wanted not in names:
                    stem = f"{_stem(callee)}_{wanted.name}"
                    is_direct = isinstance(value, cst.Name) and not self._condition(edit)
                    names[wanted] = self._new_name(stem) if is_direct else self._stored(value, stem).value
                    arguments[place] = arguments[place].with_changes(value=cst.Name(names[wanted]))
                    value = value if is_direct else arguments[place].value
                sources.append(source_of(value))
            self._hoisted += self._transfers([(edit, [names[each] for each in edit.arguments])], sources)
        for edit in self._at(callee, "instead"):
            is_direct = not self._condition(edit)
            name = self._new_name("attend") if is_direct else self._stored(call.func, "attend").value
            self._hoisted += self._transfers([(edit, [name])], [callee])
            call = call.with_changes(func=cst.Name(name))
        return call.with_changes(args=arguments)

    def _place_of(self, wanted: Argument, call: cst.Call) -> int:
        for place, argument in enumerate(call.args):
            if argument.keyword is not None and argument.keyword.value == wanted.name:
                return place
            if place == wanted.position and not any(each.star or each.keyword for each in call.args[: place + 1]):
                return place
        return self._refuse_node(call, f"does not spell out its argument {wanted.name}")

    def _transfers(self, steps: Iterable[tuple[Edit, list[str]]], sources: Sequence[str] = ()) -> Statements:
        """Each edit's call on its variables, or on `sources`, assigned to those variables."""
        statements: Statements = []
        for condition, own in groupby(steps, key=lambda step: self._condition(step[0])):
            lines = []
            for edit, names in own:
                given = ", ".join([*(sources or names), *filter(None, [edit.layer])])
                line = cst.parse_statement(f"{', '.join(names)} = self.{edit.call}({given})")
                lines.append(commented(line, COMMENTS[edit.call]))
            statements += [cst.If(cst.parse_expression(condition), cst.IndentedBlock(lines))] if condition else lines
        return statements

    def _condition(self, edit: Edit) -> str:
        variants = self._edits[edit]
        tests = [f"self.{edit.flag}"] if edit.flag else []
        if variants:
            tests.append(f"self.variant == {variants[0]!r}" if len(variants) == 1 else f"self.variant in {variants!r}")
        return " and ".join(tests)

    def _stored(self, value: cst.BaseExpression, stem: str) -> cst.Name:
        """In brackets, since it may span lines. The formatter drops those that are not needed."""
        name = self._new_name(stem)
        bracketed = value.with_changes(lpar=value.lpar or [cst.LeftParen()], rpar=value.rpar or [cst.RightParen()])
        self._hoisted.append(cst.SimpleStatementLine([_assignment(name, bracketed)]))
        return cst.Name(name)

    def _new_name(self, stem: str) -> str:
        taken = self._words | set(re.findall(r"\w+", "".join(map(source_of, self._hoisted))))
        return next(name for number in count(1) if (name := stem + f"_{number}" * (number > 1)) not in taken)

    def _at(self, callee: str, kind: str) -> list[Edit]:
        found = [edit for edit in self._edits if (edit.callee, edit.kind) == (callee, kind)]
        self._made.update(found)
        return found

    def _is_edited(self, node: cst.CSTNode) -> bool:
        return isinstance(node, cst.Call) and source_of(node.func) in self._callees

    def _refuse_node(self, node: cst.CSTNode, problem: str) -> NoReturn:
        where = ".".join([self._class_name, *self._functions])
        self._refuse(f"`{' '.join(source_of(node).split()):.120}` in {where} {problem}")


def _first_target(statement: cst.CSTNode) -> str | None:
    """The variable that gets an assignment's value, or the first of its values."""
    if not isinstance(statement, cst.Assign) or len(statement.targets) > 1:
        return None
    target: Any = statement.targets[0].target
    if isinstance(target, cst.Tuple) and isinstance(target.elements[0], cst.Element):
        target = target.elements[0].value
    return target.value if isinstance(target, cst.Name) and target.value != "_" else None


def _assignment(name: str, value: cst.BaseExpression) -> cst.Assign:
    return cst.Assign([cst.AssignTarget(cst.Name(name))], value)


def _stem(callee: str) -> str:
    return re.findall(r"[A-Za-z]\w*", callee)[-1].removesuffix("_interface")
