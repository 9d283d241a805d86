"""Seeded chats on every chat template that TRL ships, against what the model would have to generate, turn by turn."""

import itertools
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from hyper_parallel.config import DataConfig
from hyper_parallel.data import IGNORE
from hyper_parallel.data.labelling.encoder import Encoder
from hyper_parallel.data.labelling.labeller import Labeller
from hyper_parallel.data.reading.chunks import Chunk
from hyper_parallel.data.reading.records import Bookmark, Piece, Record
from hyper_parallel.errors import DataError
from tests.support.data import byte_tokenizer, chat

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(FOLDER.glob("*.jinja"))
assert TEMPLATES

BAR = "\uff5c"
SPECIAL = re.compile(
    rf"<[|{BAR}][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|</?(?:think|tool_call|assistant|user)>|\[/?[A-Z_]+\]"
)
STOPS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<turn|>"),
    *("<|tool_response>", "<end_of_turn>", "<end_of_utterance>", "<|END_OF_TURN_TOKEN|>", "</assistant>"),
    *(f"<{BAR}end▁of▁sentence{BAR}>", "<|content_model_end_sampling|>"),
)
STOP = re.compile("|".join(map(re.escape, STOPS)))
HANDOVERS = ("<|user|>", "<|observation|>")  # GLM has no other stop tokens
# How each template writes a thought, which it may leave out of an earlier answer or add to the prompt.
THOUGHT = re.compile(
    r"<\|channel\|>analysis<\|message\|>why\d+<\|end\|><\|start\|>assistant|</?think>|<\|channel>thought|<channel\|>|why\d+"
)
TOOL = {
    "name": "look",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}},
}


def random_chat(rng, has_reasoning, has_calls, has_own_results):
    """Each text has a word of its own, which tells whose it is."""
    numbers = itertools.count(100)

    def text(kind):
        return f"{kind}{next(numbers)}" + rng.choice(["", ".", ' "é"\nand so on'])

    def answer(content):
        message = {"role": "assistant", "content": content}
        if has_reasoning and rng.random() < 0.7:
            key, thought = rng.choice(["reasoning_content", "thinking", "reasoning", "content"]), f"why{next(numbers)}"
            message[key] = f"<think>\n{thought}\n</think>\n\n{content or ''}" if key == "content" else thought
        return message

    messages = [{"role": "system", "content": text("given")}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 2) if has_calls else rng.randint(2, 3)):
        messages.append({"role": "user", "content": text("given")})
        for _ in range(has_calls * rng.choice([1, 1, 2])):
            ids = [f"call{next(numbers):05}" for _ in range(rng.choice([1, 1, 2]))]
            calling = answer(text("said") if rng.random() < 0.3 else rng.choice(["", None]))
            calling["tool_calls"] = [
                {"type": "function", "id": each, "function": {"name": "look", "arguments": {"at": text("said")}}}
                for each in ids
            ]
            messages.append(calling)
            if has_own_results:
                calling["tool_responses"] = [{"name": "look", "response": {"seen": text("result")}} for _ in ids]
            else:
                results = [{"role": "tool", "name": "look", "tool_call_id": each} for each in ids]
                messages += [each | {"content": text("result")} for each in rng.sample(results, len(results))]
        messages.append(answer(text("said")))
    last = rng.choice([turn for turn, each in enumerate(messages) if each["role"] == "assistant"][-2:])
    return messages[: last + 1]


def forms_of(messages):
    """The ways in which templates want the same chat."""
    for as_parts, as_text, no_words, tool in itertools.product(
        (False, True), (False, True), ("", "as given", None), ("tool", "environment")
    ):
        written = json.loads(json.dumps(messages))
        for message in written:
            if thought := message.get("reasoning_content") or message.get("thinking") or message.get("reasoning"):
                message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning", "tool_plan"), thought)
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if not message["content"] and no_words != "as given":
                message["content"] = no_words
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"] or ""}]
            message["role"] = message["role"].replace("tool", tool)
        yield written


def own_words(value, kinds):
    return set(re.findall(rf"(?:{kinds})\d+", str(value)))


def essence(text):
    """Without what a template may change once an answer is no longer the last. Gemma changes even the order."""
    return sorted(re.findall(r"<[^<>]*>|said\d+|\S", STOP.sub("", THOUGHT.sub("", text)).replace("<|turn>model", "")))


class Template:
    def __init__(self, path):
        self.source, self.tokenizer = path.read_text(), byte_tokenizer()
        self.tokenizer.chat_template = self.source
        self.tokenizer.add_tokens(sorted(set(SPECIAL.findall(self.source))))
        self.hands_over = "<|observation|>" in self.source
        data = DataConfig(seq_len=10**6)
        self._labeller = Labeller(data, Encoder(data, self.tokenizer, 10**4), {})

    def label(self, record):
        """The text, and each stretch of it that is labelled."""
        ids, labels, *_ = self._labeller(Chunk([Piece([Record(record, "it")], 0, Bookmark())], None)).documents[0]
        decode = self.tokenizer.backend_tokenizer.decode
        runs = itertools.groupby(labels.tolist(), key=lambda label: label != IGNORE)
        return decode(ids.tolist(), False), [decode(list(run), False) for is_labelled, run in runs if is_labelled]

    def render(self, record, messages, **options):
        options |= record["chat_template_kwargs"]
        try:
            return self.tokenizer.apply_chat_template(messages, record.get("tools"), tokenize=False, **options)
        except Exception:
            return ""

    def generated(self, record, messages, turn):
        """What the model writes up to its stop token, and whether the prompt is exactly what stands before that."""
        answer = {key: value for key, value in messages[turn].items() if key != "tool_responses"}
        # Some templates move the system message to the last question, or close words after results only at the end.
        plainer = [
            each | {"content": ""} if "tool_calls" in each and "<|tool_response>" in self.source else each
            for each in messages[:turn]
            if each["role"] != "system"
        ]
        for context, is_exact in itertools.product((messages[:turn], plainer), (True, False)):
            prompt = self.render(record, context, add_generation_prompt=True)
            whole = self.render(record, [*context, answer])
            if not is_exact:
                prompt, whole = (re.sub(r"\s", "", THOUGHT.sub("", each)) for each in (prompt, whole))
            if whole.startswith(prompt):
                break
        else:
            return None, False
        text = whole[len(prompt) :]
        if self.hands_over:
            stop = HANDOVERS["tool_calls" in answer]
            return text.removesuffix(stop) + stop, is_exact
        last_words = [text.rindex(word) for word in own_words(text, "said")]
        stop = STOP.search(text, max(last_words, default=0))
        return text[: stop.end()] if stop else text.rstrip(), is_exact and context is not plainer


def check(template, record):
    """Whether the chat was labelled. It may be refused only if the template cannot write it turn by turn."""
    turns = [turn for turn, each in enumerate(record["messages"]) if each["role"] == "assistant"]
    needed = own_words(record["messages"], "said|result")
    try:
        text, runs = template.label(record)
    except DataError as error:
        for messages in forms_of(record["messages"]):
            whole = template.render(record, messages)
            if needed <= own_words(whole, "said|result") and not re.search("'at'|.type.: .text|None", whole):
                assert not all(template.generated(record, messages, turn)[0] for turn in turns), (error, whole)
        return False

    texts = {text, *(text.removesuffix(each) for each in HANDOVERS * template.hands_over)}
    messages = next(each for each in forms_of(record["messages"]) if template.render(record, each) in texts)
    labelled = "".join(runs)
    assert needed <= own_words(text, "said|result")
    assert own_words(labelled, "given|result|said|why") == own_words(text, "said|why")
    expected, are_exact = zip(*(template.generated(record, messages, turn) for turn in turns), strict=True)
    assert essence(labelled) == essence("".join(expected))
    if (
        are_exact[-1]
        and "tool_responses" not in messages[-1]
        and own_words(messages[-1], "why") <= own_words(text, "why")
    ):
        assert runs[-1].strip() == expected[-1].strip()
    stops = re.compile("|".join(map(re.escape, (*STOPS, *HANDOVERS))))
    last_stops = [each for each in expected if stops.search(each[-40:])]
    assert sum(any(run.endswith(stop) for stop in (*STOPS, *HANDOVERS)) for run in runs) >= len(last_stops)
    return True


def records_for(template, rng):
    kinds = [(False, False, False), (True, False, False), (False, True, False), (True, True, False)]
    for kind in kinds + [(True, True, True)] * ("tool_responses" in template.source):
        record = {"messages": random_chat(rng, *kind), "chat_template_kwargs": {}}
        if "enable_thinking" in template.source and rng.random() < 0.5:
            record["chat_template_kwargs"]["enable_thinking"] = rng.random() < 0.5
        yield record | ({"tools": [{"type": "function", "function": TOOL}]} if kind[1] else {})


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_labels_are_what_the_model_would_generate(path):
    template = Template(path)
    for record in records_for(template, random.Random(path.stem)):
        check(template, record)
    assert check(template, {"messages": chat("given1", "said2", "given3", "said4"), "chat_template_kwargs": {}})


def calling(*places, **fields):
    calls = [{"function": {"name": "look", "arguments": {"at": each}}} for each in places]
    return {"role": "assistant", "tool_calls": calls, **fields}


def around(answer, *results):
    question, last = chat("Where?", "There.")
    return {"messages": [question, answer, *({"role": "tool", "content": each} for each in results), last]}


@pytest.mark.parametrize(
    ("name", "answer", "lacking"),
    [
        ("gptoss", calling("a", "a"), "its call 2"),
        ("gptoss", calling("a", content="look"), "its words, which stand beside a call"),
        ("llama3_1", calling("a", content="at"), "its words"),
        ("qwen3", {"role": "assistant", "content": "First <think>why</think> then."}, "some of its words"),
        ("qwen2_5", {"role": "assistant", "function_calls": "look(at=1)"}, "its `function_calls`"),
    ],
)
def test_an_answer_that_the_template_writes_in_part_is_refused(name, answer, lacking):
    with pytest.raises(DataError, match=f"message 2: as it is written, it lacks {lacking}"):
        Template(FOLDER / f"{name}.jinja").label(around(answer, *["rain"] * ("tool_calls" in answer)))


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2"])
def test_results_inside_an_answer_are_not_labelled(name):
    answer = calling("a", content="Rain.", tool_responses=[{"name": "look", "response": {"sky": "<|tool_response>"}}])
    _, runs = Template(FOLDER / f"{name}.jinja").label({"messages": [*chat("Where?"), answer]})
    assert runs == ['<|tool_call>call:look{at:<|"|>a<|"|>}<tool_call|><|tool_response>', "Rain.<turn|>"]


def test_calls_that_are_given_as_text_are_labelled_with_their_end_token():
    answer = {"role": "assistant", "content": "Wait.", "function_calls": "look(at=1)"}
    _, runs = Template(FOLDER / "olmo3_think.jinja").label(around(answer, "rain"))
    assert runs == ["Wait.<function_calls>look(at=1)</function_calls><|im_end|>", "There.</s>"]


def test_the_next_roles_marker_ends_an_answer_also_the_last_and_is_an_end_token(prepare):
    template = Template(FOLDER / "glm4moe.jinja")
    record = around(calling("a"), "rain")
    text, (first, last) = template.label(record)
    assert first.endswith("</tool_call><|observation|>")
    assert last == "\n<think></think>\nThere.<|user|>"
    assert text.endswith(last)
    prepared = prepare([record], tokenizer=template.tokenizer)
    assert template.tokenizer.convert_ids_to_tokens(prepared.end_token_ids) == list(HANDOVERS)
    assert prepared.notes == []


def test_the_empty_thought_that_replaces_dropped_reasoning_is_not_labelled():
    messages = chat(*"abcd")
    messages[1]["reasoning_content"] = "why"
    _, runs = Template(FOLDER / "glm4moe.jinja").label({"messages": messages})
    assert runs == ["b<|user|>", "\n<think></think>\nd<|user|>"]


def test_no_empty_message_is_labelled_before_a_call():
    _, (run,) = Template(FOLDER / "inkling.jinja").label({"messages": [*chat("Where?"), calling("a")]})
    assert run.startswith("look<|content_invoke_tool_json|>")


def test_a_message_that_the_template_leaves_out_is_counted(prepare):
    record = {"messages": [{"role": "developer", "content": "Be brief."}, *chat("a", "b")]}
    (note,) = prepare([record], tokenizer=Template(FOLDER / "qwen2_5.jinja").tokenizer).notes
    assert "without some of the context" in note
