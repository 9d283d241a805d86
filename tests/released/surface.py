"""What programs can rely on, as plain data; and what of that has been lost. docs/public.md says it in words."""

import argparse
import ast
import inspect
import re
from enum import Enum
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import get_origin
from unittest import mock

from pydantic import BaseModel

import hyper_parallel
from hyper_parallel.cli import main
from hyper_parallel.config import RunConfig

# Public without an `__all__`: the docs name them, or bundles import them.
ALSO_PUBLIC = {
    "checkpoint.export_saved": "export_checkpoint",
    "cli": "main",
    "codegen.bundle": "generate check Findings",
    "codegen.planner_overlay": "CodegenShardingPlanner use_codegen_planner_overlay",
    "distributed.context_parallel.apply": "ContextRanks",
    "distributed.expert_parallel.layer": "RoutedExperts",
    "distributed.pipeline.schedule": "make_schedule Schedule",
    "distributed.recipe_spec": "ModuleShardingSpec NamedPlacement",
    "distributed.tensor_parallel.param_role": "ParamRole",
    "distributed.tensor_parallel.ranks": "TensorRanks",
    "errors": "HyperParallelError InputError ConfigError DataError ModelError CheckpointError DamagedCheckpointError "
    "RunError RunStopped Aborted",
    "platform": "get_platform Platform",
    "trainer.run": "train",
}
_MADE_ONLY_BY_US = ("ContextRanks", "RoutedExperts", "TensorRanks")  # a bundle is given these, and calls their methods
_MARKS = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": ".", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}


def public_names():
    """Each name that can be imported, and each member of a class, as `module:name`."""
    names, first_paths = {}, {}
    for path in _import_paths():
        found = resolve_name(path)
        if first := first_paths.get(id(found)) or _path_in_torch(found):
            names[path] = {"is": first}
            continue
        first_paths[id(found)], names[path] = path, _described(found)
        if path.endswith(_MADE_ONLY_BY_US):
            names[path] = {}
        for member in _members(found) if inspect.isclass(found) else ():
            names[f"{path}.{member}"] = _described(_found_at(f"{path}.{member}"))
    return names


def lost_names(released):
    for path, promised in released.items():
        try:
            found = _found_at(path)
        except (ImportError, AttributeError):
            yield f"{path} is gone"
            continue
        if "is" in promised and found is not resolve_name(promised["is"]):
            yield f"{path} is no longer {promised['is']}"
        now = {} if "is" in promised else _described(found)
        if "value" in promised and now.get("value") != promised["value"]:
            yield f"{path} is no longer {promised['value']}"
        yield from (f"{path} is no {base}" for base in promised.get("bases", ()) if base not in now.get("bases", ()))
        if "takes" in promised:
            yield from (f"{path} {change}" for change in broken_calls(promised["takes"], now.get("takes", [])))


def modules():
    """Every module, with the functions and classes that it defines."""
    root, found = Path(hyper_parallel.__file__).parent, {}
    for file in sorted(root.rglob("*.py")):
        module = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        defined = (
            each for each in ast.parse(file.read_text()).body if isinstance(each, ast.FunctionDef | ast.ClassDef)
        )
        found[module] = [each.name for each in defined if not each.name.startswith("_")]
    return found


def lost_paths(released):
    """Each module that no longer imports, and each function or class that is only to be found in another one."""
    now = modules()
    existing = {name for names in now.values() for name in names}
    for module, names in released.items():
        if module not in now or not set(names) <= set(now[module]):
            try:
                found = import_module(module)
            except ImportError:
                yield module
                continue
            yield from (f"{module}:{name}" for name in names if name in existing and not hasattr(found, name))


def parameters_of(function):
    """As `name=default`. `.name` goes only by keyword, and `/name` only by position."""
    return [
        _MARKS.get(each.kind.name, "") + name + ("" if each.default is each.empty else f"={_plain(each.default)}")
        for name, each in inspect.signature(function).parameters.items()
    ]


def broken_calls(released, now):
    """Each way in which a call that fitted the `released` parameters fails, or means something else."""
    earlier, later = _by_name(released), _by_name(now)
    for name, (place, mark, default) in earlier.items():
        if name not in later:
            yield f"no longer takes {name}"
            continue
        new_place, new_mark, new_default = later[name]
        if new_mark not in ("", mark) or (mark in ("", "/") and new_place != place):
            yield f"takes {name} in another place"
        if default and new_default != default:
            yield f"no longer has {name}={default}"
    for name, (_, mark, default) in later.items():
        if name not in earlier and not default and "*" not in mark:
            yield f"now needs {name}"


def flags():
    """Each command, and each of its arguments."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=EOFError) as parse:
        try:
            main([])
        except EOFError:
            return dict(_arguments_of(parse.call_args.args[0]))


def config_keys():
    schema = RunConfig.model_json_schema()
    return dict(_keys_of(schema, schema["$defs"]))


def lost_options(released, now):
    """Of flags or config keys. A choice may be added, and nothing else may change."""
    for name, promised in released.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        for what, value in promised.items():
            found = now[name].get(what)
            if not (found is None or set(value) <= set(found) if what == "choices" else found == value):
                yield f"{name}: {what} was {value}, and is {found}"
    sections = {_parent(name) for name in released}
    for name, found in now.items():
        if name not in released and found.get("required") and _parent(name) in sections:
            yield f"{name} is now required"


def keys_in(answer, prefix=""):
    """The paths of all keys of a JSON value. The items of a list, and all blocks, count as one."""
    if isinstance(answer, list):
        return {path for item in answer for path in keys_in(item, prefix)}
    if not isinstance(answer, dict):
        return set()
    own = {prefix + re.sub(r"^(\w+\.)+\w+$", "*", key): value for key, value in answer.items()}
    return {*own, *(path for key, value in own.items() for path in keys_in(value, f"{key}/"))}


def _import_paths():
    root = Path(hyper_parallel.__file__).parent
    for file in sorted(root.rglob("*.py"), key=lambda file: (len(file.parts), file)):
        if re.search(r"^__all__ =", file.read_text(), re.MULTILINE):
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            yield from (f"{module}:{name}" for name in import_module(module).__all__)
    yield from (f"hyper_parallel.{module}:{name}" for module, names in ALSO_PUBLIC.items() for name in names.split())


def _path_in_torch(found):
    homes = ("torch.distributed.tensor", "torch.distributed.device_mesh")
    name = getattr(found, "__name__", "")
    return next((f"{home}:{name}" for home in homes if getattr(import_module(home), name, None) is found), None)


def _members(cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("hyper_parallel")]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    machinery = {"model_config", "model_fields", "model_computed_fields", "model_post_init", "prefix"}
    return sorted(name for name in names - machinery if not name.startswith("_"))


def _found_at(path):
    """A field that only instances have is `...`."""
    try:
        return resolve_name(path)
    except AttributeError:
        owner, _, name = path.rpartition(".")
        if ":" in owner and any(name in inspect.get_annotations(each) for each in resolve_name(owner).__mro__):
            return ...
        raise


def _described(found):
    if isinstance(found, Enum):
        return {"value": _plain(found.value)}
    if isinstance(found, int | str):
        return {"value": _plain(found)}
    if inspect.isclass(found) and issubclass(found, Exception):
        return {"bases": [base.__name__ for base in found.__mro__[1:-3]]}
    if inspect.isclass(found) and issubclass(found, Enum | BaseModel):
        return {}
    return {"takes": parameters_of(found)} if callable(found) and not get_origin(found) else {}


def _plain(value):
    """Without what differs between processes, or when a class is renamed."""
    if isinstance(value, Enum):
        return value.name
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "..."


def _by_name(parameters):
    parts = (re.fullmatch(r"(\W*)(\w+)=?(.*)", each).groups() for each in parameters)
    return {mark if "*" in mark else name: (place, mark, default) for place, (mark, name, default) in enumerate(parts)}


def _arguments_of(parser):
    yield parser.prog, {}
    for action in parser._actions:
        if isinstance(action.choices, dict) and action.nargs == argparse.PARSER:
            for command in action.choices.values():
                yield from _arguments_of(command)
            continue
        facts = {"values": action.nargs, "default": action.default}
        facts |= {"required": action.required} if action.nargs != "*" else {}  # argparse's versions differ on that
        for name in action.option_strings or [action.dest.upper()]:
            yield f"{parser.prog} {name}", facts | ({"choices": list(action.choices)} if action.choices else {})


def _keys_of(section, sections, prefix=""):
    for name, field in section["properties"].items():
        kinds = list(_kinds_of(field))
        inner = [sections[kind["$ref"].rpartition("/")[2]] for kind in kinds if "$ref" in kind]
        facts = {"required": name in section.get("required", ())}
        if "default" in field and not (inner and field["default"]):
            facts["default"] = field["default"]
        if choices := [each for kind in kinds for each in kind.get("enum", [kind["const"]] if "const" in kind else [])]:
            facts["choices"] = choices
        yield prefix + name, facts
        for each in inner:
            yield from _keys_of(each, sections, f"{prefix}{name}.")


def _kinds_of(field):
    yield field
    for inner in (*field.get("anyOf", ()), *([field["items"]] if "items" in field else ())):
        yield from _kinds_of(inner)


def _parent(name):
    return re.sub(r"[. ]?[^. ]+$", "", name)
