"""Calls of tools in each family's syntax: from its real template, and under a grammar."""

import json

import jsonschema
import pytest

from scripted import FAMILIES, allowed, babble, guides_of, hear, prompter_of
from switchglu.text import AnswerForm, Tool, ToolCall
from switchglu.text.schemas import for_llguidance

CODE = '\n  if a < b:\n\tprint("</parameter> é\\n")\n\n'
EDIT = Tool(
    "edit",
    "Changes a file.",
    {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "text": {"type": "string", "description": "The new text."},
            "line": {"type": "integer", "minimum": 0, "maximum": 99},
            "dry": {"type": "boolean"},
            "mode": {"type": "string", "enum": ["add", "add all"]},
            "label": {"type": "string", "pattern": "^[a-c]{2}$"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
        },
        "required": ["path", "text"],
        "additionalProperties": False,
        "$defs": {
            "span": {
                "type": "object",
                "properties": {"to": {"type": "string"}},
                "required": ["to"],
                "additionalProperties": False,
            }
        },
    },
    is_strict=True,
)
NOW = Tool("get_time", "", {"type": "object", "properties": {}, "additionalProperties": False})
LOOSE = AnswerForm([Tool(EDIT.name, EDIT.description, EDIT.parameters), NOW])
ARGUMENTS = {
    "path": "123",
    "text": CODE,
    "line": 7,
    "dry": True,
    "note": None,
    "spans": [{"to": "a,b:{c}"}],
}
CALLS = [ToolCall("edit", ARGUMENTS), ToolCall("get_time", {})]
QUESTION = [{"role": "user", "content": "Edit it."}]
THINKING = {"enable_thinking": True}
REASONERS = ("qwen3", "qwen3_5", "glm4", "minimax", "gemma4", "gpt_oss")
WITHOUT_TURNS = "{{ tools | tojson }}{{ messages | tojson }}"


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def prompter(family, tmp_path):
    with prompter_of(family, tmp_path) as prompter:
        yield prompter


def history(calls, **fields):
    listed = [
        {
            "id": f"c{n}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for n, call in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": f"c{n}", "content": f"result {n}"}
        for n in range(len(calls))
    ]
    return [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": listed, **fields},
        *results[::-1],
    ]


def ask(prompter, messages, form=LOOSE):
    return prompter.chat(messages, tools=form.tools, hints=THINKING)


def test_the_reply_that_the_template_would_write_gives_its_calls(family, prompter):
    calls = CALLS[:1] if family == "gpt_oss" else CALLS
    reasoning = "Let me see." if family in REASONERS else ""
    before = ask(prompter, QUESTION)
    after = ask(prompter, history(calls, reasoning_content=reasoning))
    assert after.ids[: len(before.ids)] == before.ids
    reply, text = hear(prompter, before, LOOSE, after.ids[len(before.ids) :])
    assert (reply.calls, text) == (calls, (reasoning, ""))


def test_results_follow_in_the_order_of_their_calls(prompter):
    chat = ask(prompter, history(CALLS)).chat
    assert 0 < chat.index("result 0") < chat.index("result 1")


def test_only_the_template_writes_control_tokens(prompter):
    def count(text):
        tool = Tool(
            "edit",
            text,
            {"type": "object", "properties": {"a": {"type": "string", "description": text}}},
        )
        messages = history([ToolCall("edit", {text: [text]})])
        messages[-1]["content"] = text
        ids = ask(prompter, messages, AnswerForm([tool])).ids
        return sum(token in prompter.tokenizer.control for token in ids)

    assert count(" ".join(prompter.tokenizer.control.values())) == count("plain")


@pytest.mark.parametrize("choice", ["required", "auto", "none", EDIT], ids=lambda c: str(c)[:8])
def test_whatever_a_grammar_allows_is_a_valid_answer(prompter, choice):
    form = AnswerForm([EDIT, NOW], choice)
    prompt = ask(prompter, QUESTION, form)
    guide = guides_of(prompter).start(prompter.grammar(form, prompt))
    counts = []
    for seed in range(25):
        ids = babble(prompter, guide.copy(), seed)
        reply, text = hear(prompter, prompt, form, ids)
        for call in reply.calls:
            jsonschema.validate(
                call.arguments, {"edit": EDIT, "get_time": NOW}[call.name].parameters
            )
        assert not any(
            name in text.content for name in prompter.tokenizer.control.values() if choice != "none"
        )
        counts.append(len(reply.calls))
    least, most = min(counts), max(counts)
    assert {"required": least >= 1, "auto": least == 0 < most, "none": most == 0}.get(
        str(choice), least == most == 1
    )


def test_a_schema_begins_after_the_reasoning(family, prompter):
    form = AnswerForm(schema=EDIT.parameters)
    prompt = ask(prompter, QUESTION, form)
    guide = guides_of(prompter).start(prompter.grammar(form, prompt))
    texts = [
        hear(prompter, prompt, form, babble(prompter, guide.copy(), seed))[1] for seed in range(30)
    ]
    for text in texts:
        jsonschema.validate(json.loads(text.content), EDIT.parameters)
    assert any(text.reasoning for text in texts) or family not in REASONERS


@pytest.fixture
def hermes(tmp_path):
    with prompter_of("qwen3", tmp_path, WITHOUT_TURNS + "{# <tool_call> tool_calls #}") as prompter:
        yield prompter


CALL = '<tool_call>\n{"name": "get_time", "arguments": {"a": "</tool_call>"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "finish", "reasoning", "content", "count"),
    [
        (f"Sure. \n\n{CALL}\n{CALL}\n", "stop", "", "Sure.", 2),
        (f"{CALL} and more ", "stop", "", " and more ", 1),
        (f"<think>{CALL}</think>No", "stop", CALL, "No", 0),
        (CALL.removesuffix("</tool_call>"), "stop", "", "", 1),
        (CALL[:30], "length", "", CALL[:30], 0),
        ("a <tool_call>{oops}</tool_call> b", "stop", "", "a <tool_call>{oops}</tool_call> b", 0),
        (
            '<tool_call>{"name": "a", "arguments": {"b": NaN}}',
            "stop",
            "",
            '<tool_call>{"name": "a", "arguments": {"b": NaN}}',
            0,
        ),
        ("Only words \n", "stop", "", "Only words \n", 0),
    ],
)
def test_what_is_no_call_stays_text(hermes, text, finish, reasoning, content, count):
    reply, heard = hear(hermes, ask(hermes, QUESTION), LOOSE, hermes.tokenizer.encode(text), finish)
    assert (heard, len(reply.calls)) == ((reasoning, content), count)


def test_text_that_spells_the_opening_is_text(hermes):
    reply, heard = hear(hermes, ask(hermes, QUESTION), LOOSE, hermes.tokenizer.encode_parts([CALL]))
    assert (heard.content, reply.calls) == (CALL, [])


def test_a_stop_string_is_not_looked_for_in_a_call(hermes):
    ids = hermes.tokenizer.encode(f"{CALL}Then time ends")
    reply, heard = hear(hermes, ask(hermes, QUESTION), LOOSE, ids, stops=["time"])
    assert (len(reply.calls), heard.content, reply.stop) == (1, "Then ", "time")


def test_without_parallel_calls_the_reply_ends_at_the_first(hermes):
    form = AnswerForm([NOW], is_parallel=False)
    reply, _ = hear(hermes, ask(hermes, QUESTION), form, hermes.tokenizer.encode(CALL * 2))
    assert (len(reply.calls), reply.ids) == (1, hermes.tokenizer.encode(CALL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda messages: messages[-1].update(tool_call_id="other"), "tool_call_id is 'other'"),
        (lambda messages: messages.pop(), r"tool_calls\[0\] has no result"),
        (lambda messages: messages.pop(1), "follows no tool_calls"),
        (
            lambda messages: messages[1]["tool_calls"][0]["function"].update(arguments="[1"),
            "not the JSON",
        ),
    ],
)
def test_a_broken_history_is_refused(hermes, change, message):
    ask(hermes, messages := history(CALLS))
    change(messages)
    with pytest.raises(ValueError, match=message):
        ask(hermes, messages)


def test_a_template_without_tools_refuses_them(tmp_path):
    with prompter_of("qwen3", tmp_path, "{{ messages[0].content }}") as prompter:
        with pytest.raises(ValueError, match="has no tools"):
            ask(prompter, QUESTION)
        with pytest.raises(ValueError, match="would drop"):
            ask(prompter, history(CALLS), AnswerForm())


def written_reply(prompter, form, calls):
    """Gives the prompt, and the ids that its template writes for the calls."""
    before = ask(prompter, QUESTION, form)
    return before, ask(prompter, history(calls), form).ids[len(before.ids) :]


_NAMED = {"type": "object", "properties": {"p": {"type": "string", "minLength": 1}}}


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        _NAMED,
        {"$ref": "#/$defs/a", "$defs": {"a": _NAMED}},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_a_required_call_can_be_written_as_the_model_has_learnt(prompter, schema):
    form = AnswerForm([Tool.read("tool", "f", None, schema, False)], "required")
    calls = [ToolCall("f", {"p": "123"})]
    prompt, ids = written_reply(prompter, form, calls)
    reply, _ = hear(prompter, prompt, form, ids)
    assert reply.calls == calls
    guide = guides_of(prompter).start(prompter.grammar(form, prompt))
    mask = guide.mask()
    for token in reply.ids[:-1]:
        assert token in allowed(mask)
        mask = guide.mask(after=token)


@pytest.mark.parametrize(
    ("family", "broken"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=edit>\n<parameter=path>\nA\n</function>\n</tool_call>",
        ),
        ("qwen3_coder", "I use <tool_call> tags."),
        ("qwen2", "<tool_call>\noops\n</tool_call>"),
        ("qwen2", '<tool_call>{"name": "edit", "path": "A"}</tool_call>'),
    ],
)
def test_a_broken_call_is_text_and_spares_the_next(prompter, broken):
    prompt, ids = written_reply(prompter, LOOSE, CALLS[:1])
    reply, text = hear(prompter, prompt, LOOSE, prompter.tokenizer.encode(broken + "\n") + ids)
    assert (reply.calls, text.content) == (CALLS[:1], broken)


@pytest.mark.parametrize(("family", "count"), [("qwen3", 1), ("granite", 0)])
def test_tools_are_hidden_from_a_model_that_could_spell_a_forbidden_call(prompter, count):
    assert len(prompter.shown_tools(AnswerForm([NOW], "none"))) == count
    assert prompter.shown_tools(AnswerForm([NOW])) == [NOW]


def test_numbers_that_a_grammar_would_round_are_narrowed_or_refused():
    assert for_llguidance({"maximum": 2**63 - 1, "minimum": 3}) == {"maximum": 2**53, "minimum": 3}
    for schema in ({"minimum": 2**53 + 1}, {"properties": {"title": {"enum": [2**53 + 1]}}}):
        with pytest.raises(ValueError, match="9007199254740993"):
            for_llguidance(schema)
