"""Formatting generated source with ruff, in the same way wherever it runs."""

import json
import subprocess
import sys
import tempfile

from hyper_parallel.errors import RunError

_LINE_LENGTH = 119  # that of transformers, so that what is not edited stays as it is
RUFF_SETTINGS = f'line-length = {_LINE_LENGTH}\nlint.ignore = ["RUF100"]\n'


def formatted(text: str, original: str) -> str:
    """Rules that the `original` breaks too are turned off for the file. To fix those would bury the changes."""
    width = f"--line-length={_LINE_LENGTH}"
    text = _ruff(_ruff(text, "check", width, "--select=I,F401", "--fix-only"), "format", width)
    if inherited := sorted(_broken_rules(text) & (_broken_rules(original) | {"I001"})):
        header, _, rest = text.partition("\n\n")
        exemption = f"# These rules are left as the original has them.\n# ruff: noqa: {', '.join(inherited)}"
        return f"{header}\n#\n{exemption}\n\n{rest}"
    return text


def _broken_rules(text: str) -> set[str]:
    return {finding["code"] for finding in json.loads(_ruff(text, "check", "--exit-zero", "--output-format=json"))}


def _ruff(text: str, *arguments: str) -> str:
    with tempfile.TemporaryDirectory() as empty:  # ruff sorts imports by what the working directory holds
        command = [sys.executable, "-m", "ruff", *arguments, "--isolated", "--no-cache", "--quiet", "-"]
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", cwd=empty, check=False)
    if done.returncode:
        raise RunError(f"ruff failed on the generated file: {done.stderr.strip()}")
    return done.stdout
