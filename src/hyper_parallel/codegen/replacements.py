"""Building a user's own classes in place of some of the model's."""

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import libcst as cst
from libcst import matchers
from torch import nn

from hyper_parallel.codegen.rewriting.imports import is_dotted_name, standalone_tree, with_imports
from hyper_parallel.codegen.rewriting.rewrite import commented
from hyper_parallel.codegen.rewriting.source import ModelingFile, working_directory_importable
from hyper_parallel.errors import ConfigError, InputError

_BLOCK_NUMBERS = ("layer_idx", "layer_id", "layer_number")


def with_replacements(
    wanted: Mapping[str, str], stock: nn.Module, original: ModelingFile
) -> tuple[ModelingFile, nn.Module]:
    """`wanted` maps a name or glob, of classes or of modules, to `module:Class`. A later one wins."""
    replacements = _Replacements(wanted, stock, original)
    text = replacements.written_into(standalone_tree(original, type(stock).__name__)).code
    try:
        file = ModelingFile.imported(text)
        model = file.build_like(stock, original)
    except InputError:
        raise
    except Exception as error:  # the user's own code
        raise ConfigError(
            f"The model cannot be built with its replacements ({type(error).__name__}: {error}). "
            "A replacement is given the arguments of the class that it replaces."
        ) from None
    replacements.check(model)
    return file, model


class _Replacements:
    def __init__(self, wanted: Mapping[str, str], stock: nn.Module, original: ModelingFile) -> None:
        self._stock, self._original = stock, original
        self._classes = {target: _import_class(target) for target in wanted.values()}
        self._targets: dict[str, str] = {}
        for pattern, target in wanted.items():
            named = [
                n for n, m in stock.named_modules() if fnmatchcase(n, pattern) or fnmatchcase(type(m).__name__, pattern)
            ]
            # `*` also matches dots, and what is inside a replaced module is built by its new class.
            if not (outermost := [n for n in named if n and not any(n.startswith(f"{other}.") for other in named)]):
                raise ConfigError(f"--replace {pattern} matches no class and no module of {type(stock).__name__}.")
            self._targets |= dict.fromkeys(outermost, target)

    def written_into(self, tree: cst.Module) -> cst.Module:
        words = set(re.findall(r"\w+", self._original.text))
        imports, local = [], {}
        for target in self._classes:
            module, _, name = target.partition(":")
            local[target] = name
            while local[target] in words:
                local[target] = f"Own{local[target]}"
            words.add(local[target])
            imports.append(f"from {module} import {name}" + f" as {local[target]}" * (local[target] != name))

        body: list[Any] = list(tree.body)
        places = {each.name.value: place for place, each in enumerate(body) if isinstance(each, cst.ClassDef)}
        whole = self._whole_classes()
        for (holder, attribute, target), names in self._assignments(whole).items():
            if holder.__name__ in places and self._original.defines(holder) and holder not in whole:
                place, numbers = places[holder.__name__], self._numbers(holder, attribute, names)
                body[place] = _with_constructor(body[place], attribute, local[target], numbers)
        for cls, target in whole.items():
            alias = cst.parse_statement(f"{cls.__name__} = {local[target]}")
            body[places[cls.__name__]] = commented(alias, "Replaced by a class of the user's.", blank_lines=2)
        return with_imports(tree.with_changes(body=body), imports)

    def check(self, built: nn.Module) -> None:
        modules = dict(built.named_modules())
        inside = tuple(f"{name}." for name in self._targets)
        for name, _ in self._stock.named_modules():
            wanted, found = self._classes.get(self._targets.get(name, "")), type(modules.get(name))
            if found is not wanted and (wanted or (found in self._classes.values() and not name.startswith(inside))):
                raise ConfigError(
                    f"--replace cannot {'replace' if wanted else 'spare'} {name}: the modeling file does not build it "
                    "by a plain `self.name = Class(...)` that tells it from the others. Replace its whole class."
                )

    def _whole_classes(self) -> dict[type, str]:
        """Those of the file whose every instance is replaced alike. Then the file's other uses of them follow."""
        whole = {}
        for cls, target in {type(self._stock.get_submodule(n)): target for n, target in self._targets.items()}.items():
            targets = {self._targets.get(n) for n, module in self._stock.named_modules() if isinstance(module, cls)}
            if self._original.defines(cls) and targets == {target}:
                whole[cls] = target
            elif re.search(rf'"router_logits":.*\b{cls.__name__}\b', self._original.text):
                raise ConfigError(f"--replace names only some of {cls.__name__}, whose outputs the model collects.")
        return whole

    def _assignments(self, whole: Mapping[type, str]) -> dict[tuple[type, str, str], list[str]]:
        found = defaultdict(list)
        for name, target in self._targets.items():
            if type(self._stock.get_submodule(name)) not in whole:
                parent, _, attribute = name.rpartition(".")
                found[type(self._stock.get_submodule(parent)), attribute, target].append(name)
        return found

    def _numbers(self, holder: type, attribute: str, names: list[str]) -> list[int] | None:
        """The blocks that `names` are in, unless every `holder` has its `attribute` replaced."""
        siblings = [m for m in self._stock.modules() if type(m) is holder and getattr(m, attribute, None) is not None]
        if len(siblings) == len(names):
            return None
        return sorted({int(number) for name in names for number in re.findall(r"\.(\d+)\.", name)[:1]})


def _with_constructor(definition: cst.ClassDef, attribute: str, name: str, numbers: list[int] | None) -> Any:
    """What cannot be changed here is left for `check` to find."""
    counter = next(
        (each for each in _BLOCK_NUMBERS if matchers.findall(definition, matchers.Param(matchers.Name(each)))), None
    )
    if numbers is not None and counter is None:
        return definition

    def construct(assignment: Any, _: Any) -> Any:
        chosen: cst.BaseExpression = cst.Name(name)
        if numbers is not None:
            test = cst.parse_expression(f"{counter} in {numbers}")
            chosen = cst.IfExp(test, chosen, assignment.value.func, lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return assignment.with_changes(value=assignment.value.with_changes(func=chosen))

    target = matchers.AssignTarget(matchers.Attribute(matchers.Name("self"), matchers.Name(attribute)))
    return matchers.replace(definition, matchers.Assign([target], matchers.Call()), construct)


def _import_class(target: str) -> type:
    module, _, name = target.partition(":")
    if not is_dotted_name(module) or not is_dotted_name(name) or "." in name:
        raise ConfigError(f"--replace needs a class as package.module:Class, and got {target!r}.")
    try:
        with working_directory_importable():
            found = getattr(import_module(module), name)
    except Exception as error:  # the user's own code
        raise ConfigError(
            f"The replacement {target} cannot be imported ({type(error).__name__}: {error}). "
            "Its module must be installed, on PYTHONPATH or in the working directory."
        ) from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ConfigError(f"The replacement {target} is not a subclass of torch.nn.Module.")
    return found
