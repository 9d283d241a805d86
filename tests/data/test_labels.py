import pytest
from tokenizers import processors

from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data import IGNORE, load_tokenizer
from hyper_parallel.errors import ConfigError, DataError
from tests.support.data import chat, marked, training_rows


def template(turn):
    return (
        "{{ bos_token }}{% for m in messages %}"
        + turn
        + "{% endfor %}"
        + ("{% if add_generation_prompt %}assistant: {% endif %}" if "{{ m.role }}: " in turn else "")
    )


PLAIN = template("{{ m.role }}: {{ m.content }}{{ eos_token }}\n")


def test_the_real_smollm2_template(prepare):
    tokenizer = load_tokenizer(ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct"), DataConfig())
    messages = chat("Say: Paris.", "Paris.", "You said Paris.", " Oui, café 🙂 ")
    rows = training_rows(prepare([{"messages": messages}], tokenizer=tokenizer))
    assert marked(rows, tokenizer) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nSay: Paris.<|im_end|>\n<|im_start|>assistant\n[Paris.<|im_end|>]\n"
        "<|im_start|>user\nYou said Paris.<|im_end|>\n<|im_start|>assistant\n[ Oui, café 🙂 <|im_end|>]\n"
    )
    assert rows[0].input_ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_labels_cover_exactly_the_answers_when_the_user_quotes_them_and_pad_is_eos(labels_of):
    assert labels_of({"messages": chat("assistant: yes", "yes", "yes", "yes", "ok?", "")}, PLAIN) == (
        "<s>user: assistant: yes</s>\nassistant: [yes</s>]\n"
        "user: yes</s>\nassistant: [yes</s>]\n"
        "user: ok?</s>\nassistant: [</s>]\n"
    )


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            "{{ m.role }}: {{ m.content | trim }}<end>",
            "<s>user: a<end>assistant: [b<end>]user: c<end>assistant: [d<end>]",
        ),
        ("{{ m.content | trim }} {{ eos_token }}", "<s>a </s>[b </s>]c </s>[d </s>]"),
        ("{{ m.content }}<end>{{ eos_token if loop.last else '' }}", "<s>a<end>[ b <end>]c<end>[d<end>]</s>"),
        ("{{ m.content }}<|stop|>{{ '\n' }}", "<s>a<|stop|>\n[ b <|stop|>]\nc<|stop|>\n[d<|stop|>]\n"),
        ("{{ m.role[0] }}{{ m.content | trim }}</s><end>", "<s>ua</s><end>a[b</s><end>]uc</s><end>a[d</s><end>]"),
        ("{{ m.content | trim }}{{ '</s>' if loop.last else '<end>' }}", "<s>a<end>[b<end>]c<end>[d</s>]"),
        ("{% generation %}{{ m.content }}{% endgeneration %}<end>", "<s>a<end>[ b <end>]c<end>[d<end>]"),
    ],
)
def test_templates_close_answers_in_many_ways(labels_of, turn, expected):
    assert labels_of({"messages": chat("a", " b ", "c", "d")}, template(turn)) == expected


def test_a_template_that_strips_earlier_reasoning(labels_of):
    stripping = template("{{ m.role }}: {{ m.content if loop.last else m.content.split('</t>')[-1] }}<end>")
    assert labels_of({"messages": chat("a", "<t>x</t>b", "c", "<t>y</t>d")}, stripping) == (
        "<s>user: a<end>assistant: [b<end>]user: c<end>assistant: [<t>y</t>d<end>]"
    )


@pytest.mark.parametrize("turn", ["{{ m.content[:1] }}", "{{ m.role }}"])
def test_a_template_whose_answers_cannot_be_found_is_refused(labels_of, turn):
    with pytest.raises(DataError, match="line 1: the chat template rewrites or drops message 2"):
        labels_of({"messages": chat("aa", "bb")}, template(turn))


def test_a_template_without_an_end_token_gets_a_note(prepare, tokenizer):
    tokenizer.chat_template = template("<end>{{ m.role }}: {{ m.content }}")
    prepared = prepare([{"messages": chat("a", "b", "c")}])
    assert marked(training_rows(prepared), tokenizer) == "<s><end>user: a<end>assistant: [b]<end>user: c"
    assert "no end token" in prepared.notes[0]


def test_an_end_that_is_not_a_token_gets_a_note(prepare, tokenizer):
    tokenizer.chat_template = template("{{ m.content }}<|stop|>")
    prepared = prepare([{"messages": chat("a", "b")}])
    assert prepared.end_token_ids == []
    assert "'<|stop|>', which is not a token" in prepared.notes[0]


@pytest.mark.parametrize(
    ("train_on", "expected"), [("last", "<s>a</s>b</s>c</s>[d</s>]e</s>"), ("all", "<s>[a</s>b</s>c</s>d</s>e</s>]")]
)
def test_train_on(labels_of, train_on, expected):
    assert labels_of({"messages": chat(*"abcde")}, template("{{ m.content }}</s>"), train_on=train_on) == expected


def test_template_variables_reach_the_template_or_are_refused(labels_of):
    record, greeting = {"messages": chat("a", "b")}, template("{{ tone }}{{ m.content }}</s>")
    assert labels_of(record, greeting, chat_template_kwargs={"tone": "!"}) == "<s>!a</s>![b</s>]"
    with pytest.raises(ConfigError, match=r"chat_template_kwargs\.tune"):
        labels_of(record, greeting, chat_template_kwargs={"tune": "!"})
    with pytest.raises(ConfigError, match=r"chat_template_kwargs\.think"):
        labels_of(record, greeting + "{{ '<think>' }}", chat_template_kwargs={"think": False})


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "ab"}, "<s>[ab</s>]"),
        ({"text": "<s>ab</s>"}, "<s>[ab</s>]"),
        ({"prompt": "2+2=", "completion": "4", "text": "flat"}, "<s>2+2=[4</s>]"),
        ({"prompt": chat("a", "b", "c"), "completion": "d"}, "<s>ua</s>ab</s>uc</s>a[d</s>]"),
        ({"instruction": "Add", "input": "2, 2", "output": "4"}, "<s>uAdd\n\n2, 2</s>a[4</s>]"),
        (
            {"system": "x", "conversations": [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            "<s>sx</s>ua</s>a[b</s>]",
        ),
        ({"messages": chat([{"type": "text", "text": "a"}], "b"), "tools": None}, "<s>ua</s>a[b</s>]"),
    ],
)
def test_each_kind_of_record(labels_of, record, expected):
    assert labels_of(record, template("{{ m.role[0] }}{{ m.content }}</s>")) == expected


def test_alpaca_without_a_template_uses_its_own_headings(labels_of):
    expected = "<s>### Instruction:\nAdd\n\n### Response:\n[4</s>]"
    assert labels_of({"instruction": "Add", "input": "", "output": "4"}, None) == expected


def test_text_gets_no_bos_from_a_tokenizer_that_adds_none(labels_of, tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    assert labels_of({"text": "abc"}, None) == "a[bc</s>]"


def test_input_ids_need_no_tokenizer_and_gain_no_tokens(prepare):
    records = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 9]},
        {"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0]},
    ]
    rows = training_rows(prepare(records, tokenizer=None))
    assert [row.input_ids.tolist() for row in rows] == [[5, 6, 7], [1, 2]]
    assert [row.shift_labels.tolist() for row in rows] == [[IGNORE, 9, IGNORE], [2, IGNORE]]
    assert prepare(records, tokenizer=None).summary == "5 tokens in 2 rows, 2 labelled."


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": chat("a", "b"), "tools": "[{'name': 'f'}]"}, "`tools` should be a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, "a tool call needs a `name`"),
        ({"messages": [{"from": "function_call", "value": '{"name": "f", "arguments": "{x"}'}]}, "`arguments`.*{x"),
        ({"messages": [{"role": "user", "tool_calls": [{"name": "f"}]}]}, "only the assistant"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "the role 'narrator' is unknown"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "`weight`.*0.5"),
        ({"messages": chat([{"type": "file"}], "b")}, "`content` should be text"),
        ({"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}, "no place for `tools`"),
        ({"messages": [{"content": "a"}]}, "should have a `role`"),
        ({"messages": [{"role": "tool", "content": {"a": float("nan")}}]}, "NaN"),
        ({"Text": "a", "TEXT": "b"}, "differ only in case"),
        ({"input_ids": [1, 10**30]}, f"the token {10**30} is outside"),
        ({"messages": chat("a", None)}, "`content` should be text"),
        ({"messages": chat("a", "b")}, "no chat template"),
        ({"text": 7}, "`text` should be text, but is 7"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"body": "a"}, "This one has 'body'"),
        ({"input_ids": [1, 300]}, "the token 300 is outside the model's vocabulary of 300"),
        ({"input_ids": [1, -100]}, "the token -100 is outside"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "the label -1 is outside"),
        ({"input_ids": [1, 2], "labels": [2]}, "1 entries for 2 input_ids"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
    ],
)
def test_a_record_that_cannot_be_labelled_is_refused_by_line(prepare, record, message):
    with pytest.raises(DataError, match=rf"\.jsonl, line 2: .*{message}"):
        prepare([{"text": "fine"}, record], vocab_size=300)


def test_text_without_a_tokenizer_is_refused(prepare):
    with pytest.raises(DataError, match="needs a tokenizer"):
        prepare([{"text": "a"}], tokenizer=None)


def test_a_token_that_the_model_lacks_is_named(prepare, tokenizer):
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(DataError, match=r"line 2: the token 259 \('<new>'\) is outside"):
        prepare([{"text": "a"}, {"text": "a <new>"}], vocab_size=259)


def test_an_answer_with_no_weight_is_only_context(labels_of):
    messages = chat(*"abcd")
    messages[1]["weight"] = 0
    assert labels_of({"messages": messages}, template("{{ m.content }}</s>")) == "<s>a</s>b</s>c</s>[d</s>]"


def test_a_record_can_set_template_variables(labels_of):
    record = {"messages": chat("a", "b"), "chat_template_kwargs": {"tone": "?"}}
    greeting = template("{{ tone }}{{ m.content }}</s>")
    assert labels_of(record, greeting, chat_template_kwargs={"tone": "!"}) == "<s>?a</s>?[b</s>]"


def test_the_assistant_may_speak_first_and_twice(labels_of):
    messages = [{"role": "assistant", "content": "a"}, *chat("b", "c"), {"role": "assistant", "content": "d"}]
    assert labels_of({"messages": messages}, PLAIN) == (
        "<s>assistant: [a</s>]\nuser: b</s>\nassistant: [c</s>]\nassistant: [d</s>]\n"
    )


def test_a_tokenizer_that_was_saved_with_truncation_and_padding_does_neither(labels_of, tokenizer):
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    assert labels_of({"text": "abcd"}, None) == "<s>[abcd</s>]"


def test_the_header_that_a_template_always_adds_is_not_labelled(labels_of, tokenizer):
    tokenizer.add_tokens(["<turn>", "<user>", "<assistant>", "<said>"])
    turn = "<turn><{{ m.role }}>{{ m.content }}{{ '<said>' if m.role == 'assistant' }}<end>"
    assert labels_of({"messages": chat("a", "b")}, template(turn) + "<turn><assistant>") == (
        "<s><turn><user>a<end><turn><assistant>[b<said><end>]<turn><assistant>"
    )
