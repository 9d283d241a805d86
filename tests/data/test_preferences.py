"""Pairs and judged answers: their forms, what is dropped or refused, and their rows."""

import itertools
import json
import random

import numpy as np
import pandas
import pytest
from datasets import Dataset
from tokenizers import AddedToken

from hyper_parallel.data import IGNORE, collate
from hyper_parallel.data.show import marked_text
from hyper_parallel.errors import ConfigError, DataError
from tests.support.data import chat, evaluation_rows, ids_of, training_rows

BARE = (
    "{% for t in tools or [] %}t:{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>|"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
PAIR = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
JUDGED = {"prompt": "Q", "completion": "yes", "label": True}
ASKED, (_, YES), (_, NO) = chat("a", "b", "Q"), chat("", "yes"), chat("", "no")
SHARED = [
    {"from": "human" if each["role"] == "user" else "gpt", "value": each["content"]} for each in [*ASKED, YES, NO]
]
AS_TEXT = ["<s>Q[yes</s>]", "<s>Q[no</s>]"]
ONE_TURN = ["u:Q</s>|a:[yes</s>|]", "u:Q</s>|a:[no</s>|]"]
TWO_TURNS = [f"u:a</s>|a:b</s>|{each}" for each in ONE_TURN]
SYSTEM = {"role": "system", "content": "S"}

PAIRS = {
    "text": (PAIR, AS_TEXT),
    "text with its EOS": (PAIR | {"chosen": "yes</s>"}, AS_TEXT),
    "numbers": (PAIR | {"chosen": 4, "rejected": 0}, ["<s>Q[4</s>]", "<s>Q[0</s>]"]),
    "answers in JSON": (PAIR | {"chosen": '{"role": "cook"}'}, ['<s>Q[{"role": "cook"}</s>]', AS_TEXT[1]]),
    "an empty list as text": (PAIR | {"chosen": "[]"}, ["<s>Q[[]</s>]", AS_TEXT[1]]),
    "capitals": ({"Prompt": "Q", "Chosen": [{"Role": "Assistant", "Content": "yes"}], "REJECTED": [NO]}, ONE_TURN),
    "implied text": ({"chosen": "Q: A: yes", "rejected": "Q: A: no"}, ["<s>Q: A:[ yes</s>]", "<s>Q: A:[ no</s>]"]),
    "messages": ({"prompt": ASKED, "chosen": [YES], "rejected": [NO]}, TWO_TURNS),
    "messages and text": ({"prompt": ASKED, "chosen": "yes", "rejected": "no"}, TWO_TURNS),
    "text and messages": ({"prompt": "Q", "chosen": [YES], "rejected": NO}, ONE_TURN),
    "implied messages": ({"chosen": [*ASKED, YES], "rejected": [*ASKED, NO]}, TWO_TURNS),
    "repeated messages": ({"prompt": ASKED, "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]}, TWO_TURNS),
    "system before whole chats": (
        {"prompt": [SYSTEM], "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        [f"s:S</s>|{each}" for each in ONE_TURN],
    ),
    "UltraFeedback": (
        {"prompt": "Q", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no"), "messages": chat("Q", "yes")},
        ONE_TURN,
    ),
    "LlamaFactory sharegpt": ({"conversations": SHARED[:3], "chosen": SHARED[3], "rejected": SHARED[4]}, TWO_TURNS),
    "LlamaFactory alpaca": (
        {"instruction": "Q", "input": "", "system": "S", "chosen": "yes", "rejected": "no"},
        [f"s:S</s>|{each}" for each in ONE_TURN],
    ),
    "LlamaFactory whole": ({"chosen_messages": [*ASKED, YES], "rejected_messages": [*ASKED, NO]}, TWO_TURNS),
    "OpenAI": (
        {
            "input": {"messages": ASKED, "tools": [{"name": "f"}]},
            "preferred_output": [YES],
            "non_preferred_output": [NO],
        },
        [f"t:f {each}" for each in TWO_TURNS],
    ),
    "ms-swift": ({"messages": [*ASKED, YES], "rejected_response": "no"}, TWO_TURNS),
    "ms-swift whole": ({"messages": [*ASKED, YES], "rejected_messages": [*ASKED, NO]}, TWO_TURNS),
    "a chat that has the chosen answer": ({"messages": [*ASKED, YES], "chosen": "yes", "rejected": "no"}, TWO_TURNS),
    "a call, whose result is not labelled": (
        {
            "prompt": chat("Q"),
            "chosen": [{"role": "function_call", "content": '{"name": "f"}'}, {"role": "tool", "content": "r"}, YES],
            "rejected": [NO],
        },
        ["u:Q</s>|a:[f{}</s>]|t:r</s>|a:[yes</s>|]", ONE_TURN[1]],
    ),
    "ids": ({"prompt_ids": [0, 67], "chosen_ids": [68, 1], "rejected_ids": [69]}, ["<s>a[b</s>]", "<s>a[c]"]),
    "implied ids": ({"chosen_ids": [0, 67, 68, 1], "rejected_ids": [0, 67, 69]}, ["<s>a[b</s>]", "<s>a[c]"]),
}
ANSWERS = {
    "text": (JUDGED, AS_TEXT[0]),
    "messages": ({"prompt": ASKED, "completion": [YES], "label": True}, TWO_TURNS[0]),
    "whole completion": ({"prompt": "a", "completion": [*ASKED, YES], "label": True}, TWO_TURNS[0]),
    "ms-swift": ({"messages": [*ASKED, YES], "label": True}, TWO_TURNS[0]),
    "LlamaFactory sharegpt": ({"conversations": SHARED[:4], "kto_tag": True}, TWO_TURNS[0]),
    "LlamaFactory alpaca": ({"instruction": "Q", "output": "yes", "kto_tag": True}, ONE_TURN[0]),
    "ids": ({"prompt_ids": [0, 67], "completion_ids": [68, 1], "label": True}, "<s>a[b</s>]"),
    "input_ids": ({"input_ids": [0, 67, 68], "labels": [-100, -100, 68], "label": True}, "<s>a[b]"),
}


@pytest.fixture
def read(prepare, tokenizer):
    """Each document's text with its labels marked, and the notes."""
    tokenizer.chat_template = BARE

    def read(records=None, kind="pairs", **settings):
        prepared = prepare(records, kind=kind, **settings)
        shown = [marked_text(row, tokenizer).replace("⟦", "[").replace("⟧", "]") for row in training_rows(prepared)]
        return "\n--- next document ---\n".join(shown).split("\n--- next document ---\n"), "\n".join(prepared.notes)

    return read


def saved(records, form, folder):
    """The settings that read them from another kind of source."""
    if form == "dataset":
        return {"dataset": Dataset.from_list(records)}
    path = folder / f"records.{form}"
    if form == "csv":
        cells = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in each.items()} for each in records]
        pandas.DataFrame(cells).to_csv(path, index=False)
    elif form == "parquet":
        pandas.DataFrame(records).to_parquet(path)
    else:
        path.write_text(json.dumps(records[0], indent=1))
    return {"train": path}


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("form", ["json", "csv", "parquet", "dataset"])
@pytest.mark.parametrize("name", PAIRS)
def test_every_form_of_a_pair_gives_its_two_documents(read, tmp_path, name, form):
    record, expected = PAIRS[name]
    documents, notes = read(**saved([record], form, tmp_path))
    assert documents == expected
    assert not notes or name in ("numbers", "implied text")


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("form", ["json", "csv", "parquet"])
@pytest.mark.parametrize("name", ANSWERS)
def test_every_form_of_a_judged_answer_gives_its_document(read, tmp_path, name, form):
    record, expected = ANSWERS[name]
    documents, notes = read(kind="judged", **saved([record], form, tmp_path))
    assert documents == [f"{expected}\n--- label: True"]
    assert "has 1 good and 0 bad answers. With one kind alone" in notes
    assert "not read" not in notes


def test_forms_can_be_mixed_in_a_table(read, tmp_path):
    names = ["text", "LlamaFactory sharegpt", "OpenAI", "ms-swift", "implied messages", "ids"]
    documents, _ = read(**saved([PAIRS[name][0] for name in names], "csv", tmp_path))
    assert documents == [each for name in names for each in PAIRS[name][1]]


def test_labels_are_read_as_people_type_them(prepare):
    good = [True, 1, 1.0, "1", "TRUE", " Yes", "good", "WAHR", "desirable"]
    bad = [False, 0, 0.0, -1, "0", "False", "no", "Bad", "FALSCH", "undesirable"]
    prepared = prepare([JUDGED | {"label": each} for each in good + bad], kind="judged")
    labels = collate(training_rows(prepared))["label"]
    assert labels.tolist() == [True] * len(good) + [False] * len(bad)
    assert prepared.notes[-1] == "data.train has 9 good and 10 bad answers."
    assert prepared.summary.startswith("19 answers, ")


def test_judged_objectives_unpair_pairs_and_hold_out_both_answers_together(read, prepare, tokenizer):
    assert read([PAIR], "judged")[0] == [f"{AS_TEXT[0]}\n--- label: True", f"{AS_TEXT[1]}\n--- label: False"]
    prepared = prepare([PAIR | {"prompt": letter} for letter in "abcdefghij"], kind="judged", eval=0.3)
    kept, held_out = ([row.input_ids[1] for row in rows(prepared)] for rows in (training_rows, evaluation_rows))
    assert (len(kept), len(held_out)) == (14, 6)
    assert set(kept).isdisjoint(held_out)


def test_columns_name_the_fields(read, tmp_path):
    (path := tmp_path / "a.csv").write_text("Question;Better;Worse;Fine\nQ;yes;no;no\n")
    columns = {"chosen": "Better", "rejected": "Worse"}
    assert read(train={"path": path, "columns": columns | {"prompt": "Question"}})[0] == AS_TEXT
    assert read(train={"path": path, "columns": columns | {"instruction": "Question"}})[0] == ONE_TURN
    columns = {"prompt": "Question", "completion": "Worse", "label": "Fine"}
    assert read(kind="judged", train={"path": path, "columns": columns})[0] == [f"{AS_TEXT[1]}\n--- label: False"]
    (path := tmp_path / "b.json").write_text(json.dumps(PAIR))
    assert read(train={"path": path, "columns": {"chosen": "rejected", "rejected": "chosen"}})[0] == AS_TEXT[::-1]


def test_a_token_that_one_answer_changes_is_labelled_in_both(read, tokenizer):
    tokenizer.add_tokens([AddedToken("Qy", normalized=False)])
    assert read([PAIR | {"prompt": "aQ"}])[0] == ["<s>a[Qyes</s>]", "<s>a[Qno</s>]"]


def test_train_on_last_and_marks_hold_within_an_answer(read):
    record = {"prompt": chat("Q"), "chosen": chat("", "b", "c", "yes")[1:], "rejected": [NO]}
    assert read([record])[0][0] == "u:Q</s>|a:[b</s>]|u:c</s>|a:[yes</s>|]"
    assert read([record], train_on="last")[0] == ["u:Q</s>|a:b</s>|u:c</s>|a:[yes</s>|]", ONE_TURN[1]]
    parts = [{"type": "text", "text": "ye", "weight": 0}, {"type": "text", "text": "s"}]
    assert read([record | {"chosen": [YES | {"content": parts}]}])[0] == ["u:Q</s>|a:ye[s</s>|]", ONE_TURN[1]]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (PAIR | {"rejected": "yes"}, "having equal answers"),
        ({"chosen": [*ASKED, YES], "rejected": [*ASKED, YES]}, "having equal answers"),
        (PAIR | {"prompt": "Q" * 7}, "having a prompt that leaves no room for an answer in data.seq_len=8"),
        (
            PAIR | {"chosen": "abcdefg", "rejected": "abcdefh"},
            "having answers that do not differ within data.seq_len=8",
        ),
        *((PAIR | {"rejected": each}, "having an answer that is empty") for each in ("", " ", None, [])),
        ({"prompt_ids": [5], "chosen_ids": [], "rejected_ids": [6]}, "having an answer that is empty"),
        ({"prompt_ids": [5], "chosen_ids": None, "rejected_ids": None}, "having an answer that is empty"),
        ({"prompt": ASKED, "chosen": [YES | {"weight": 0}], "rejected": [NO]}, "having an answer with no token"),
        (PAIR | {"prompt": None}, "having null"),
        (PAIR | {"weight": 0}, "being marked"),
    ],
)
def test_a_pair_with_nothing_to_compare_is_dropped_and_counted(read, record, reason):
    documents, notes = read([record, PAIR], seq_len=8)
    assert documents == AS_TEXT
    assert f"1 of 2 records was dropped, {reason}" in notes
    assert "truncated" not in notes
    with pytest.raises(DataError, match=f"no labelled token: of 1 records, 1 were dropped, {reason}"):
        read([record], seq_len=8)


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"chosen": "yes", "rejected": "no"}, "with an empty `prompt`"),
        (PAIR | {"prompt": " "}, "with an empty `prompt`"),
        ({"chosen": [YES], "rejected": [NO]}, "with an empty `prompt`"),
        ({"task": "Q", "chosen": "It is", "rejected": "It is not"}, "in place of a `prompt`"),
        ({"prompt": "Q", "chosen": "Q yes", "rejected": "Q no"}, "ignore_fields=[prompt]"),
        ({"chosen": chat("a", "yes"), "rejected": chat("b", "no")}, "chats that differ in more than"),
        ({"prompt": "other", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}, "not read: 'prompt'"),
        (PAIR | {"margin": 2}, "not read: 'margin'"),
    ],
)
def test_a_doubtful_pair_is_reported(read, record, note):
    assert note in read([record])[1]


def test_overlong_pairs_are_truncated_unless_their_endings_count(read):
    records = [PAIR | {"chosen": "abcdefgh"}, PAIR]
    for settings in ({}, {"needs_endings": True, "overlong": "truncate"}):
        documents, notes = read(records, seq_len=6, **settings)
        assert documents == ["<s>Q[abcd]", AS_TEXT[1], *AS_TEXT]
        assert "1 of 2 records was truncated" in notes
    for settings in ({"needs_endings": True}, {"overlong": "drop"}):
        documents, notes = read(records, seq_len=6, **settings)
        assert documents == AS_TEXT
        assert "1 of 2 records was dropped, being longer" in notes


@pytest.mark.parametrize(
    ("kind", "record", "settings", "message"),
    [
        *(
            ("text", PAIRS[name][0], {}, "a pair.*objective.name to dpo")
            for name in ("text", "implied messages", "LlamaFactory sharegpt", "LlamaFactory alpaca", "OpenAI", "ids")
        ),
        ("text", JUDGED | {"label": False}, {}, "objective.name=kto"),
        ("text", ANSWERS["ids"][0], {}, "objective.name=kto"),
        ("pairs", {"messages": chat("Q", "yes")}, {}, "objective.name=sft"),
        ("pairs", {"text": "a"}, {}, "objective.name=sft"),
        ("pairs", JUDGED, {}, "objective.name=kto"),
        ("judged", {"messages": chat("Q", "yes")}, {}, "`label`.*objective.name=sft"),
        ("judged", {"text": "a", "label": 1}, {}, "needs `prompt`, `completion`"),
        ("judged", {"completion": "a", "label": 1}, {}, "no `prompt`"),
        ("judged", {"completion_ids": [5], "label": 1}, {}, "needs `prompt_ids`"),
        *(("judged", JUDGED | {"label": each}, {}, "`label` should say") for each in (0.5, 2, "maybe", None, "")),
        ("pairs", {"prompt": "Q", "chosen": "yes"}, {}, "needs `chosen` and `rejected`"),
        ("pairs", {"question": "Q", "chosen": "yes", "rejected": "no"}, {}, "{instruction: question}"),
        ("pairs", PAIR | {"system": "S"}, {}, "no place for `system`"),
        ("pairs", PAIR | {"images": ["a.png"]}, {}, "`images`"),
        ("pairs", PAIR | {"chosen": str([YES])}, {}, "Python's spelling"),
        ("pairs", PAIR | {"chosen": json.dumps([YES])[:-4]}, {}, "is not valid JSON"),
        ("pairs", PAIR | {"chosen": str(YES)}, {}, "Python's spelling"),
        ("pairs", PAIR | {"chosen": chat("Q", "yes")}, {}, "its whole chat"),
        ("pairs", {"messages": chat("Q", "hm"), "chosen": "yes", "rejected": "no"}, {}, "an answer of its own"),
        ("pairs", PAIRS["ids"][0] | {"chosen_ids": [10**6]}, {}, "outside the model's vocabulary"),
        ("pairs", PAIR | {"margin": 1}, {"needs_endings": True}, r"ignore_fields=\[margin\]"),
        ("pairs", PAIR, {"seq_len": 5, "overlong": "error"}, "the longer answer have 6 tokens"),
        ("pairs", PAIR | {"score": [1, 2, 3]}, {"document_fields": ["score"]}, "a list of two entries"),
    ],
)
def test_a_record_that_the_objective_cannot_take_is_refused_with_the_way_out(read, kind, record, settings, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        read([record], kind, **settings)


def test_a_table_of_pairs_under_sft_is_refused_with_the_key(read, tmp_path):
    with pytest.raises(DataError, match=r"objective\.name to dpo"):
        read(kind="text", **saved([PAIR], "csv", tmp_path))
    with pytest.raises(ConfigError, match=r"objective\.name=dpo"):
        read(kind="text", train={"path": tmp_path / "records.csv", "columns": {"chosen": "rejected"}})


@pytest.mark.parametrize("kind", ["pairs", "judged"])
@pytest.mark.parametrize(("key", "value"), [("train_on", "all"), ("overlong", "split")])
def test_keys_that_make_no_sense_for_answers_are_refused(read, kind, key, value):
    with pytest.raises(ConfigError, match=f"data.{key}={value}"):
        read([PAIR], kind, **{key: value})


def test_an_objectives_fields_are_for_both_answers_or_for_each(prepare):
    record = PAIR | {"margin": 0.5, "score": [3, 1], "gain": [[0, 0, 1, 2, 3, 4], 7]}
    fields = {"document_fields": ["margin", "score"], "token_fields": ["gain"]}
    (row,) = training_rows(
        prepare([record], kind="pairs", needs_endings=True, overlong="truncate", seq_len=5, **fields)
    )
    assert {name: each.tolist() for name, each in (row.document_fields | row.token_fields).items()} == {
        "margin": [0.5, 0.5],
        "score": [3, 1],
        "gain": [0, 0, 1, 2, 3, 7, 7, 7, 7, 7],
    }


def test_show_names_both_answers(prepare, tokenizer):
    (row,) = training_rows(prepare([PAIR], kind="pairs"))
    assert marked_text(row, tokenizer, "pairs") == "--- chosen ---\n<s>Q⟦yes</s>⟧\n--- rejected ---\n<s>Q⟦no</s>⟧"


def numbered_pairs(first, count):
    """Each starts with its number. Its chosen answer is of 3s, and its rejected one of 4s."""
    rng = random.Random(first)
    return [
        {
            "prompt_ids": [number] * rng.randint(1, 12),
            "chosen_ids": [3] * rng.randint(1, 30),
            "rejected_ids": [4] * rng.randint(1, 30),
        }
        for number in range(first, first + count)
    ]


def pairs_in(rows, seq_len):
    """Their numbers, if every row holds whole pairs within its bounds."""
    numbers = []
    for row in rows:
        cuts = np.flatnonzero(row.position_ids == 0)[1:]
        documents, labels = np.split(row.input_ids, cuts), np.split(row.shift_labels, cuts)
        assert len(row) <= 2 * seq_len
        assert max(map(len, documents)) <= seq_len
        assert [set(each) - {IGNORE} for each in labels] == [{3}, {4}] * (len(documents) // 2)
        assert [each[0] for each in documents[::2]] == [each[0] for each in documents[1::2]]
        numbers += [int(each[0]) for each in documents[::2]]
    return numbers


@pytest.mark.parametrize("packing", [False, True])
def test_packing_and_holding_out_keep_pairs_whole(prepare, small_windows, packing):
    prepared = prepare(numbered_pairs(10, 200), kind="pairs", seq_len=40, packing=packing, eval=0.25)
    kept, held_out = pairs_in(training_rows(prepared), 40), pairs_in(evaluation_rows(prepared), 40)
    assert (len(held_out), sorted(kept + held_out)) == (50, list(range(10, 210)))
    assert (len(training_rows(prepared)) < 120) if packing else (len(training_rows(prepared)) == 150)
    assert prepared.longest_row == 40
    assert prepared.summary.startswith("150 pairs, ")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mix_keeps_pairs_whole_and_resumes(prepare, small_windows, tmp_path, streaming):
    sources = [{"path": tmp_path / f"{first}.jsonl", "weight": 1} for first in (100, 200)]
    for source, first in zip(sources, (100, 200), strict=True):
        source["path"].write_text("\n".join(map(json.dumps, numbered_pairs(first, 40))))
    prepared = prepare(train=sources, kind="pairs", seq_len=40, packing=True, streaming=streaming)
    steps = prepared.steps(4)
    before = [row for step in itertools.islice(steps, 5) for row in step.rows]
    resumed = prepared.steps(4, position=json.loads(json.dumps(steps.position)))
    after, again = ([row for step in itertools.islice(each, 20) for row in step.rows] for each in (steps, resumed))
    assert ids_of(after) == ids_of(again)
    assert set(pairs_in(before + after, 40)) == {*range(100, 140), *range(200, 240)}


def test_each_kind_has_its_own_cache(read, tmp_path):
    settings = saved([PAIRS["ms-swift"][0]], "json", tmp_path)
    assert [len(read(kind=kind, **settings)[0]) for kind in ("text", "pairs")] == [1, 2]
    settings = saved([PAIR | {"margin": 1}], "csv", tmp_path) | {"overlong": "drop"}
    read(**settings)
    with pytest.raises(DataError, match="`margin`"):
        read(needs_endings=True, **settings)
