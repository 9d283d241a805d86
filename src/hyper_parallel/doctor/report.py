"""The report, and the journal in which a rank keeps it safe from its own end."""

import json
import os
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hyper_parallel.disk import replace_text

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|KEY|COOKIE|JWT", re.IGNORECASE)
_SHORTEST_SECRET = 6  # hiding every `1` or `true` would leave nothing to read
_LOOKS_SECRET = re.compile(
    r"\b(hf|gh[pousr]|github_pat|wandb_v1)_\w{16,}|\bsk-[\w-]{16,}|\bA[KS]IA[A-Z0-9]{16}\b|(?<=://)[^/\s]+(?=@)"
    r"|(?<=Bearer )\S+|((?<=token=)|(?<=key=)|(?<=secret=)|(?<=password=))[^\s&,]+",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HIDDEN = "<hidden>"


@dataclass(frozen=True)
class Result:
    name: str
    ok: bool
    detail: str
    remedy: str | None = None
    """For a failure, and for what works but is slow or risky."""

    def __str__(self) -> str:
        status = "FAILED" if not self.ok else "warning" if self.remedy else "ok"
        lines = [*self.detail.splitlines(), *([f"Remedy: {self.remedy}"] if self.remedy else [])]
        return f"{status:<8}{self.name}: " + f"\n{'':<10}".join(lines)


@dataclass
class Report:
    checks: list[Result] = field(default_factory=list)
    unfinished: dict[str, str] = field(default_factory=dict)
    """The checks that are still to come, in order, with their remedies."""
    device: dict[str, Any] | None = None
    """What was measured, as the keys of a device file."""

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "checks": list(map(asdict, self.checks)), "device": self.device}

    def __str__(self) -> str:
        failed = [check.name for check in self.checks if not check.ok]
        warnings = sum(check.ok and bool(check.remedy) for check in self.checks)
        ending = f"Failed: {', '.join(failed)}." if failed else f"All {len(self.checks)} checks passed"
        if not failed:
            ending += f", {warnings} of them with a warning." if warnings else "."
        lines, last = [], None
        for check in self.checks:
            lines.append(str(replace(check, remedy="As above.") if last and check.remedy == last else check))
            last = check.remedy or last
        return "\n".join([*lines, "", ending])

    def add(self, name: str, ok: bool, detail: str, remedy: str | None = None) -> None:
        self.checks.append(Result(name, ok, without_secrets(detail), remedy))
        self.unfinished.pop(name, None)

    def save(self, journal: Path) -> None:
        replace_text(journal, json.dumps(asdict(self)))

    @classmethod
    def load(cls, journal: Path) -> "Report":
        fields = json.loads(journal.read_text())
        return cls(**fields | {"checks": [Result(**check) for check in fields["checks"]]})


def without_secrets(text: str) -> str:
    """Errors of other libraries may quote anything. Each process hides the secrets of its own environment."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _LOOKS_SECRET.sub(HIDDEN, _CONTROL.sub("", text))
