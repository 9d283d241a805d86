"""Write preference pairs from Python's standard library: a function's own summary is chosen over another's.

Each summary is chosen once and rejected once, so neither its length nor its style gives the answer away.
"""

import importlib
import inspect
import json
import random
import sys
from pathlib import Path

MODULES = """ast base64 calendar cmath codecs difflib dis functools heapq inspect json locale logging math mimetypes
operator os platform random re secrets shutil signal socket statistics sysconfig tempfile textwrap threading time
traceback unicodedata urllib.parse uuid warnings"""

names: dict[str, str] = {}  # by their summaries, of which none may be both held out and trained on
for module in map(importlib.import_module, MODULES.split()):
    for name, function in inspect.getmembers(module, inspect.isroutine):
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        if name[0] != "_" and summary.endswith(".") and len(summary.split()) > 3:
            names.setdefault(summary, f"{module.__name__}.{name}")
summaries = random.Random(0).sample(list(names), len(names))

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for part, own in {"held-out": summaries[:100], "train": summaries[100:]}.items():
    with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
        for chosen, rejected in zip(own, own[1:] + own[:1], strict=True):
            pair = {
                "prompt": [{"role": "user", "content": f"What does Python's {names[chosen]} do?"}],
                "chosen": [{"role": "assistant", "content": chosen}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }
            print(json.dumps(pair), file=file)
