"""YAML as people type it.

PyYAML's own reading follows YAML 1.1, where `2e-5` is text, `010` is 8 and a repeated key silently wins. So it only
parses here, and this module gives the nodes their values.
"""

import re
from typing import Any

import yaml

from hyper_parallel.errors import ConfigError

_WORDS = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")

# Keys that name something, so that a folder called 2024 or a revision 1.10 stays as it was typed.
_NAME_KEY = re.compile(
    r"model\.(path|generated)|output\.(dir|resume)|data\.(train|eval|cache_dir|chat_template)"
    r"|data\.(train|eval)\.(path|name|split|revision|columns\..+)"
)
_NO_BREAK_SPACE_AS_SYNTAX = re.compile(r"^[ -]*(\w+:)?\xa0", re.MULTILINE)
_ADVICE = {
    r"character '\t'": "Indent with spaces, not tabs.",
    "scanning an alias": "If this is a glob, put it in quotes.",
    "escape": "Put a path with backslashes in single quotes.",
}
_UNTAGGED = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}
_MAX_DEPTH = 32
_TOO_DEEP = f"the config is nested more than {_MAX_DEPTH} levels deep"
_MAX_VALUES = 100_000
_MAX_EXPANDED_CHARACTERS = 4 << 20
_MAX_NUMBER_CHARACTERS = 100


def parse_yaml(text: str, origin: str, key: str = "") -> Any:
    """The value of `text`, which stands at the dotted `key`. Messages name `origin`."""
    if pasted := _NO_BREAK_SPACE_AS_SYNTAX.search(text):
        where = origin if key else f"{origin}, line {len(text[: pasted.end()].splitlines())}"
        raise ConfigError(f"{where}: a no-break space, as pasted from a web page. Type a plain space.")
    try:
        node = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if node is None else _Values().of(node, key, depth=0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and not key else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = next((f" {advice}" for sign, advice in _ADVICE.items() if sign in problem), "")
        raise ConfigError(f"{origin}{line}: {problem}.{advice}") from None
    except RecursionError:
        raise ConfigError(f"{origin}: {_TOO_DEEP}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape that is no character
        raise ConfigError(f"{origin} is not YAML: {error}") from None


def parse_override_value(text: str, key: str) -> Any:
    # In a path, `*` and `#` are not YAML's alias and comment.
    if _NAME_KEY.fullmatch(key) and not text.startswith(("[", "{", "'", '"')):
        return _scalar(text, key)
    return parse_yaml(text, f"{key}={text:.200}", key)


def format_yaml(values: dict[str, Any]) -> str:
    """Text that `parse_yaml` reads back as `values`."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _scalar(text: str, key: str = "") -> Any:
    if len(text) > _MAX_NUMBER_CHARACTERS:
        return text
    value: Any = _WORDS.get(text.lower(), text)
    if _INTEGER.fullmatch(text):
        value = int(text)
    elif _FLOAT.fullmatch(text):
        value = float(text)
    is_share_or_off = key == "data.eval" and not isinstance(value, str)
    return text if _NAME_KEY.fullmatch(key) and value is not None and not is_share_or_off else value


class _Values:
    """Gives nodes their values, and counts them, since a few nested aliases can stand for billions."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def of(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._count(node)
        if node.tag not in _UNTAGGED:
            raise _problem(node, f"{key or 'the config'} has the tag {node.tag}, but a config is never evaluated")
        if depth > _MAX_DEPTH:
            raise _problem(node, _TOO_DEEP)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value, key)
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item, key, depth + 1) for item in node.value]
        return self._mapping(node, key, depth)

    def _mapping(self, node: yaml.Node, key: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for name_node, value_node in node.value:
            self._count(name_node)
            name = name_node.value
            if not isinstance(name, str):
                raise _problem(name_node, "a key must be a name, not a list or a mapping")
            full_name = f"{key}.{name}" if key else name
            if name in mapping:
                raise _problem(name_node, f"{full_name} is a duplicate key. Keep one")
            if ":" in name and not value_node.value:
                raise _problem(name_node, f"{name} needs a space after its colon")
            if name != "<<":
                mapping[name] = self.of(value_node, full_name, depth + 1)
                continue
            others = self.of(value_node, key, depth + 1)
            for other in others if isinstance(others, list) else [others]:
                if not isinstance(other, dict):
                    raise _problem(name_node, "<< merges a mapping, or a list of them")
                merged = other | merged
        return merged | mapping

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > _MAX_VALUES or self._characters > _MAX_EXPANDED_CHARACTERS:
            raise _problem(
                node,
                f"with its aliases written out, the config has more than {_MAX_VALUES:,} keys and values, "
                f"or {_MAX_EXPANDED_CHARACTERS:,} characters",
            )


def _problem(node: yaml.Node, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        looks_like_text = isinstance(_scalar(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if looks_like_text else "'")


_Dumper.add_representer(str, _Dumper.represent_text)
