"""Write the Python language reference, which comes with every Python, as JSON Lines: one topic a record."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

# Some topics are whole chapters that repeat others. Held-out text must not be in the training text too.
texts = sorted(set(topics.values()), key=lambda text: (len(text), text))
seen: set[str] = set()
path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
with path.open("w", encoding="utf-8") as file:
    for text in texts:
        paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph not in seen]
        seen.update(paragraph for paragraph in paragraphs if len(paragraph) > 80)
        if sum(map(len, paragraphs)) > 300:
            print(json.dumps({"text": "\n\n".join(paragraphs).strip()}), file=file)
