"""Every field of a record is honoured, refused or listed."""

import json

import pandas
import pytest
from tokenizers import AddedToken

from hyper_parallel.errors import ConfigError, DataError
from tests.support.data import chat, marked, training_rows

BARE = "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}{{ m.content | trim }}</s>{% endfor %}"
BARE += "{% if add_generation_prompt %}a:{% endif %}"
ROW = {"prompt": "Q", "completion": "A"}


def with_first_answer(**fields):
    question, answer, *rest = chat(*"bcde")
    return {"messages": [question, answer | fields, *rest]}


def part(text, **fields):
    return {"type": "text", "text": text, **fields}


@pytest.fixture
def rows_of(prepare, tokenizer):
    """Each row's text with its labels marked, and the notes."""

    def rows_of(records=None, **settings):
        prepared = prepare(records, **settings)
        return [marked([row], tokenizer) for row in training_rows(prepared)], "\n".join(prepared.notes)

    return rows_of


@pytest.mark.parametrize(
    "mark",
    [
        *({name: False} for name in ("loss", "train", "training", "label")),
        *({name: 0} for name in ("loss_scale", "loss_weight", "step_loss_mask", "Weight")),
        {"masked": True},
        *({"label": value} for value in (0, -1, "rejected")),
        {"content": [part("c", label=False)]},
        {"loss": "False"},
        {"weight": 1, "loss": False},
        {"content": [part("c", weight=0)]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]},
    ],
)
def test_an_answer_that_is_marked_in_any_spelling_is_only_context(labels_of, mark):
    assert labels_of(with_first_answer(**mark), BARE) == "u:b</s>a:c</s>u:d</s>a:[e</s>]"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"content": [part("no no", weight=0), part(" no")]}, "no no[ no</s>]"),
        ({"content": [part(" x"), part(" y ", train=False), part("x"), part("z ", loss=False)]}, "[x] y [x]z[</s>]"),
        ({"content": "wxyz", "train_detail": [{"begin_offset": 1, "end_offset": 2, "train": True}]}, "w[xy]z[</s>]"),
        ({"reasoning_content": [part("x", train=False), part("y")]}, "x[yc</s>]"),
        ({"content": [{"type": "reasoning", "value": "x", "weight": 0}, part("y")]}, "x[y</s>]"),
    ],
)
def test_a_part_of_an_answer_can_be_only_context(labels_of, fields, expected):
    assert labels_of(with_first_answer(**fields), BARE) == f"u:b</s>a:{expected}u:d</s>a:[e</s>]"


def test_a_word_is_trained_on_though_its_space_belongs_to_a_marked_part(labels_of, tokenizer):
    tokenizer.add_tokens([AddedToken(" yes", normalized=False)])
    record = {"messages": chat("b", [part("no ", weight=0), part("yes")])}
    assert labels_of(record, BARE) == "u:b</s>a:no[ yes</s>]"


def test_marks_hold_when_every_token_is_trained_on(labels_of):
    record = with_first_answer(loss=False)
    record["messages"][2]["loss_weight"] = 0
    assert labels_of(record, BARE, train_on="all") == "u[:b</s>a:]c</s>[u:]d[</s>a:e</s>]"


def test_a_mark_to_train_on_a_question_is_reported(rows_of, tokenizer):
    tokenizer.chat_template, messages = BARE, chat("b", "c")
    messages[0]["train"] = True
    rows, notes = rows_of([{"messages": messages}])
    assert rows == ["u:b</s>a:[c</s>]"]
    assert "not the assistant's" in notes


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": "FALSCH"}])
def test_a_record_with_no_weight_is_dropped_and_counted(rows_of, mark):
    rows, notes = rows_of([ROW | {"weight": 1}, {"prompt": "Q", "completion": "Wrong"} | mark])
    assert rows == ["<s>Q[A</s>]"]
    assert "1 of 2 records was dropped, being marked" in notes


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_first_answer(loss_scale=2), "`loss_scale` should be 0 or 1, but is 2"),
        (with_first_answer(content=[part("c", weight=0.5)]), "`weight` should be 0 or 1"),
        (with_first_answer(tool_calls=[{"name": "f", "weight": 0}]), "a call is marked"),
        (with_first_answer(images=["a.png"]), "`images`"),
        (with_first_answer(content=[{"type": "audio_url", "value": "a.wav"}]), "audio_url"),
        (with_first_answer(content=[part("c"), {"type": "reasoning", "value": "x"}]), "reasoning, words, then calls"),
        ({"messages": [{"role": "tool", "content": [part("a"), {"type": "image"}]}]}, "image"),
        (ROW | {"weight": 0.3}, "`weight` should be 0 or 1"),
        *((ROW | {"weight": cell}, "`weight` should be 0 or 1") for cell in ("0,5", ".5", "50 %")),
        (ROW | {"history": [["a", "b"]]}, "`history` .* as `messages`"),
        (ROW | {"label": False}, "`label` is False"),
        *(
            (ROW | {"label": value}, r"may be a class, or may mark .*ignore_fields=\[label\]")
            for value in (0, -1, "no")
        ),
        (ROW | {"label": "rejected"}, "`label` is 'rejected', which marks"),
        ({"input_ids": [1, 2], "label": False}, "`label` is False"),
        ({"messages": chat([{"type": "tool_result", "content": "r"}], "c")}, "`tool_result` parts"),
        (ROW | {"label": "FALSE"}, "`label` is 'FALSE'"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "`kto_tag`"),
        *((with_first_answer() | {name: ["a"]}, f"`{name}`") for name in ("audios", "videos", "image")),
        ({"text": "<image> A cat.", "image": "a.png"}, "`image`"),
        ({"messages": chat(*"bcd"), "chosen": "e", "rejected": "f"}, "`chosen`"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "`position_ids`"),
        ({"input_ids": [1, 2, 3], "loss_weights": [0, 1, 0]}, "`loss_weights`"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(labels_of, record, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        labels_of(record, BARE)


def test_a_label_that_condemns_no_answer_is_not_refused(rows_of):
    assert rows_of([ROW | {"label": True}, {"text": "ab", "label": 0}])[0] == ["<s>Q[A</s>]", "<s>[ab</s>]"]
    assert rows_of([ROW | {"Label": 0}], ignore_fields=["label"]) == (["<s>Q[A</s>]"], "")


@pytest.mark.parametrize("streaming", [False, True])
def test_the_fields_that_were_not_read_are_listed(prepare, tokenizer, streaming):
    tokenizer.chat_template = BARE.replace("{{ m.role[0] }}", "{{ m.role[0] }}{{ m.name }}{# mood #}")
    record = with_first_answer(name="Bo", mood="calm", value="other", content=[part("c", cache=1)])
    record |= {"Source": "web", "empty": "", "chat_template_kwargs": {"tone": 1}}
    (note,) = prepare([record, ROW | {"Source": "web", "text": "QA"}], streaming=streaming).notes
    assert note.endswith(
        "of 2 records, these fields were not read: 'Source' (in 2), 'text' (in 1), "
        "'tone' in 'chat_template_kwargs' (in 1), a content part's 'cache' (in 1), a message's 'mood' (in 1), "
        "a message's 'value' (in 1)."
    )


def test_renamed_columns_are_read_and_those_they_replace_are_not(tmp_path, rows_of):
    (tmp_path / "a.csv").write_text("Question,completion,answer\nQ,old,A\n")
    columns = {"prompt": "question", "completion": "answer"}
    rows, notes = rows_of(train={"path": tmp_path / "a.csv", "columns": columns})
    assert rows == ["<s>Q[A</s>]"]
    assert notes.endswith("were not read: 'completion' (in 1).")


def test_typed_content_is_read(labels_of):
    def typed(role, weight, **parts):
        return {"role": role, "loss_weight": weight, "content": [{"type": k, "value": v} for k, v in parts.items()]}

    call = json.dumps({"name": "f", "arguments": {"x": 1}})
    messages = [
        typed("user", 0.0, text="b"),
        typed("assistant", 1.0, reasoning="r", text="c", tool_call=call),
        typed("tool", 0.0, text="d"),
        {"role": "assistant", "content": [{"type": "tool_use", "name": "g", "input": {"y": 2}}]},
    ]
    calls = "{% for c in m.tool_calls %}@{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>"
    assert labels_of({"messages": messages}, BARE.replace("</s>", calls)) == (
        'u:b</s>a:[rc@f{"x": 1}</s>]t:d</s>a:[@g{"y": 2}</s>]'
    )


def test_messages_in_the_cells_of_a_table_are_messages(tmp_path, rows_of, tokenizer):
    tokenizer.chat_template, (question, answer) = BARE, chat("b", "c")
    pandas.DataFrame([{"prompt": json.dumps([question]), "completion": json.dumps([answer])}]).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert rows_of(train=tmp_path / "a.csv")[0] == ["u:b</s>a:[c</s>]"]


@pytest.mark.parametrize("empty", ["", " ", "\xa0\u3000", None, float("nan")])
def test_a_record_with_an_empty_answer_is_dropped_and_counted(rows_of, empty):
    rows, notes = rows_of([ROW, ROW | {"completion": empty}, {"instruction": "Q", "output": empty}])
    assert rows == ["<s>Q[A</s>]"]
    assert "2 of 3 records were dropped, having an empty `completion` or `output`" in notes


def test_an_empty_cell_does_not_decide_what_a_record_is(tmp_path, rows_of):
    (tmp_path / "a.csv").write_text("id,messages,prompt,completion,text\n1,,Q,A,\n2,[],,,T\n3,,Q,,Q\n4,,,,\n")
    rows, notes = rows_of(train=tmp_path / "a.csv")
    assert rows == ["<s>Q[A</s>]", "<s>[T</s>]"]
    assert "1 of 4 records was dropped, having an empty `completion`" in notes
    assert "1 of 4 records was dropped, having null" in notes


@pytest.mark.parametrize("content", [None, ""])
def test_a_refusal_is_the_answer(labels_of, content):
    record = with_first_answer(content=content, refusal="No")
    assert labels_of(record, BARE) == "u:b</s>a:[No</s>]u:d</s>a:[e</s>]"


def test_a_table_with_only_empty_answers_says_so(tmp_path, prepare):
    (tmp_path / "a.csv").write_text("prompt,completion\nQ,\n")
    with pytest.raises(DataError, match=r"no labelled token: .* an empty `completion`"):
        prepare(train=tmp_path / "a.csv")


def test_numbers_are_text_and_nan_is_absent_as_pandas_means_them(rows_of):
    records = [{"prompt": 2, "completion": 4}, {"instruction": "Q", "input": float("nan"), "output": 2.5}]
    rows, notes = rows_of(records)
    assert rows == ["<s>2[4</s>]", "<s>### Instruction:\nQ\n\n### Response:\n[2.5</s>]"]
    assert "2 of 2 records were read with a number as text" in notes


def test_a_column_that_is_only_named_like_a_mark_is_no_mark(tmp_path, rows_of):
    (tmp_path / "a.csv").write_text("text,label,training\nQ,0,two years\n")
    rows, notes = rows_of(train={"path": tmp_path / "a.csv", "columns": {"prompt": "text", "completion": "label"}})
    assert rows == ["<s>Q[0</s>]"]
    assert notes.endswith("were not read: 'training' (in 1).")


def test_ignoring_a_field_builds_another_cache_and_a_misspelt_one_is_refused(tmp_path, rows_of):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | {'weight': 0})}")
    assert [len(rows_of(train=path, ignore_fields=names)[0]) for names in ([], ["weight"])] == [1, 2]
    with pytest.raises(ConfigError, match="'wieght', which no record has"):
        rows_of(train=path, ignore_fields=["wieght"])


def test_a_bare_name_ignores_only_the_field_of_the_record(labels_of):
    record = with_first_answer(weight=0) | {"weight": 3.2}
    assert labels_of(record, BARE, ignore_fields=["weight"]) == "u:b</s>a:c</s>u:d</s>a:[e</s>]"
    assert labels_of(record, BARE, ignore_fields=["weight", "messages.weight"]) == "u:b</s>a:[c</s>]u:d</s>a:[e</s>]"
    with pytest.raises(DataError, match=r"ignore_fields=\[messages\.weight\]"):
        labels_of(with_first_answer(weight=2), BARE)


def test_a_stream_names_an_ignored_field_that_it_has_not_met(prepare, small_chunks):
    with pytest.raises(ConfigError, match="'wieght', which no record has"):
        prepare([ROW], streaming=True, ignore_fields=["wieght"])
    (note,) = prepare([ROW | {"id": 1}] * 9, streaming=True, ignore_fields=["wieght", "id"]).notes
    assert "'wieght', which no record at the start of the stream has" in note


@pytest.mark.parametrize("field", ["prompt", "completion", "messages"])
@pytest.mark.parametrize("message", [{"role": "user", "content": "Q"}, {"content": "It's", "role": "user"}])
def test_messages_that_pandas_wrote_as_python_are_refused_with_the_cause(tmp_path, prepare, field, message):
    pandas.DataFrame([ROW | {field: [message]}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(DataError, match=f"line 2: `{field}` should be a list.*pandas' to_csv"):
        prepare(train=tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("record", "row"),
    [
        *(({"text": "a"} | score, "<s>[a</s>]") for score in ({"loss": 2.31}, {"weight": 4.5}, {"masked": True})),
        ({"input_ids": None, "prompt": "Q", "completion": " 0", "label": 0}, "<s>Q[ 0</s>]"),
    ],
)
def test_a_score_or_a_class_is_only_listed(rows_of, record, row):
    rows, notes = rows_of([record])
    assert rows == [row]
    assert notes.endswith(f"were not read: {list(record)[-1]!r} (in 1).")


def test_a_class_beside_tokens_and_a_line_break_as_an_answer_are_trained_on(rows_of, tokenizer):
    records = [{"input_ids": tokenizer.encode("ab", add_special_tokens=False), "label": 0}, ROW | {"completion": "\n"}]
    assert rows_of(records)[0] == ["a[b]", "<s>Q[\n</s>]"]


def test_null_texts_and_prompts_are_dropped_and_empty_prompts_are_counted(rows_of):
    nulls = [ROW | {"prompt": float("nan")}, {"text": None}, {"instruction": None, "output": "A"}]
    rows, notes = rows_of([*nulls, ROW | {"prompt": ""}])
    assert rows == ["<s>[A</s>]"]
    assert "3 of 4 records were dropped, having null or NaN" in notes
    assert "1 of 4 records was trained on with an empty `prompt`" in notes


def test_a_position_of_the_first_release_counts_the_records_that_it_kept(prepare, texts, caplog):
    records = [ROW | {"completion": ""}, ROW | {"weight": 0}, *(ROW | {"prompt": each} for each in "abc")]
    data = prepare(records, streaming=True, shuffle=False)
    position, rows = {"sources": [{"passes": 0, "window": [0, 0, 1], "row": 2, "tokens": 7, "counts": {}}]}, []
    for _ in range(2):  # the second from a position of this version, in the same window
        steps = data.steps(1, position=position)
        rows += next(steps).rows
        position = steps.position
    rows += [*next(steps).rows, *next(steps).rows]
    assert texts(rows) == [f"<s>{each}A</s>" for each in "abca"]
    assert "2 records have an empty answer or are marked" in caplog.text


def test_a_stream_does_not_feel_how_its_tokenizer_is_used_meanwhile(prepare, tokenizer, texts):
    data = prepare([{"text": "abcdef"}] * 5, streaming=True)
    tokenizer("abcdef", truncation=True, max_length=2)
    assert texts(next(data.steps(1)).rows) == ["<s>abcdef</s>"]


def test_a_stream_that_resumes_in_other_rows_says_so(prepare, tokenizer, caplog):
    def resume(template, position):
        caplog.clear()
        tokenizer.chat_template = template
        steps = prepare([{"messages": chat("b", "c")}] * 5, streaming=True).steps(1, position=position)
        next(steps)
        return steps.position, "repeated or missed" in caplog.text

    position, _ = resume(BARE, None)
    assert not resume(BARE, position)[1]
    assert resume(f"1 May{BARE}", position)[1]
    released = {key: position["sources"][0][key] for key in ("passes", "window", "row", "tokens", "counts")}
    position, is_warned = resume(BARE, {"sources": [released]})
    assert is_warned
    assert not resume(BARE, position)[1]
