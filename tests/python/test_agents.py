"""The clients of agents each complete a loop of tools, against a scripted model."""

import asyncio
import json

import anthropic
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from scripted import prompter_of, serving_script

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n{{ '<think></think>' if enable_thinking is false }}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
QUESTION = [{"role": "user", "content": "Oslo or Rome?"}]
CITIES = [{"city": "Oslo"}, {"city": " Rome\n"}]


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


LOOP = [
    "<think>Ask.</think>One moment.\n" + "\n".join(call("weather", city) for city in CITIES),
    "Rome.",
]


def weather(city: str) -> str:
    """Tells the weather."""
    return f"sunny in {city!r}"


@pytest.fixture
def server(tmp_path):
    with prompter_of("qwen3", tmp_path, TEMPLATE) as prompter, serving_script(prompter) as server:
        server.script.replies = list(LOOP)
        yield server


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url.removesuffix("/v1"), api_key="k", max_retries=0
    ) as client:
        yield client


def assert_passed_back(server, has_reasoning=True):
    last = server.script.prompts[-1]
    assert ("Ask.One moment.<tool_call>" in last) == has_reasoning
    assert 0 < last.index(weather("Oslo")) < last.index(weather(" Rome\n"))


@pytest.mark.parametrize("stream", [False, True])
def test_openai_chat(server, stream):
    def ask(messages):
        options = {
            "model": "any",
            "messages": messages,
            "tools": [{"type": "function", "function": FUNCTION}],
        }
        if not stream:
            answer = server.client.chat.completions.create(**options)
            return ChatCompletion.model_validate(answer.to_dict(), strict=True).choices[0]
        with server.client.chat.completions.stream(**options) as events:
            for chunk in (event.chunk for event in events if event.type == "chunk"):
                ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
            return events.get_final_completion().choices[0]

    first = ask(QUESTION)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", "One moment.")
    assert [json.loads(each.function.arguments) for each in calls] == CITIES
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": weather(**city)}
        for each, city in zip(calls, CITIES, strict=True)
    ]
    last = ask([*QUESTION, first.message, *results])
    assert (last.finish_reason, last.message.content) == ("stop", "Rome.")
    assert_passed_back(server)


@pytest.mark.parametrize("stream", [False, True])
def test_openai_responses(server, stream):
    def ask(items):
        options = {
            "model": "any",
            "input": items,
            "tools": [{"type": "function", "strict": True, **FUNCTION}],
        }
        options |= {
            "instructions": "Be brief.",
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if not stream:
            answer = server.client.responses.create(**options)
            return type(answer).model_validate(answer.to_dict())
        events = list(server.client.responses.create(**options, stream=True))
        for number, event in enumerate(events):
            assert (
                pydantic.TypeAdapter(ResponseStreamEvent)
                .validate_python(event.to_dict())
                .sequence_number
                == number
            )
        deltas = "".join(
            event.delta for event in events if event.type == "response.output_text.delta"
        )
        assert deltas == events[-1].response.output_text
        return events[-1].response

    first = ask(QUESTION)
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": weather(**json.loads(item.arguments)),
        }
        for item in first.output[2:]
    ]
    last = ask([*QUESTION, *first.output, *results])
    assert (last.status, last.output_text) == ("completed", "Rome.")
    assert_passed_back(server)


def test_a_response_that_is_cut_off_says_so_and_none_is_stored(server):
    answer = server.client.responses.create(model="any", input="Hi", max_output_tokens=3)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    status, error = server.ask("/v1/responses", {"input": "Hi", "previous_response_id": answer.id})
    assert (status, error.param) == (400, "previous_response_id")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(server, claude, stream):
    tool = {"name": "weather", "description": "Tells the weather.", "input_schema": SCHEMA}

    def ask(messages):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: {len(messages)}", "Be brief.")
        ]
        options = {"model": "any", "messages": messages, "tools": [tool], "system": system}
        counted = claude.messages.count_tokens(**options).input_tokens
        if stream:
            with claude.messages.stream(**options, max_tokens=999) as events:
                answer = events.get_final_message()
        else:
            answer = claude.messages.create(**options, max_tokens=999)
            anthropic.types.Message.model_validate(answer.to_dict(), strict=True)
        assert answer.usage.input_tokens == counted
        return answer

    first = ask(QUESTION)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (first.stop_reason, [block.input for block in first.content[2:]]) == ("tool_use", CITIES)
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": weather(**b.input)}
        for b in first.content[2:]
    ]
    last = ask(
        [
            *QUESTION,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
    )
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "Rome.")
    assert_passed_back(server)
    assert server.script.prompts[1].startswith(server.script.prompts[0])


def test_anthropics_stops_thinking_and_errors(server, claude):
    server.script.replies = ["one two three"]
    options = {"model": "any", "max_tokens": 99, "thinking": {"type": "disabled"}}
    answer = claude.messages.create(**options, messages=QUESTION, stop_sequences=["x", " two"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        "one",
        "stop_sequence",
        " two",
    )
    assert server.script.prompts[0].endswith("<think></think>")
    with pytest.raises(anthropic.BadRequestError, match="type is 'image'") as refusal:
        claude.messages.create(
            **options, messages=[{"role": "user", "content": [{"type": "image"}]}]
        )
    assert refusal.value.body["type"] == "error"


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(server, stream):
    agents = pytest.importorskip("agents")
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    async def run():
        async with AsyncOpenAI(base_url=server.url, api_key="k") as client:
            model = agents.OpenAIResponsesModel("any", client)
            agent = agents.Agent(
                "guide",
                instructions="Be brief.",
                tools=[agents.function_tool(weather)],
                model=model,
            )
            if not stream:
                return await agents.Runner.run(agent, "Oslo or Rome?")
            result = agents.Runner.run_streamed(agent, "Oslo or Rome?")
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "Rome."
    assert_passed_back(server)


def test_pydantic_ai(server):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    class Choice(pydantic.BaseModel):
        city: str

    async def run():
        async with AsyncOpenAI(base_url=server.url, api_key="k") as client:
            model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
            return await pydantic_ai.Agent(model, tools=[weather], output_type=Choice).run(
                "Oslo or Rome?"
            )

    # It requires a call in each turn, and takes its result from the last.
    server.script.replies = [
        LOOP[0].replace("One moment.\n", ""),
        call("final_result", {"city": "Rome"}),
    ]
    assert asyncio.run(run()).output == Choice(city="Rome")
    assert_passed_back(server, has_reasoning=False)


def test_anthropics_billing_line_goes_and_an_error_is_marked(server, claude):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no city", "is_error": True}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    system = "x-anthropic-billing-header: cch=1\nBe brief."
    claude.messages.create(model="any", max_tokens=9, system=system, messages=QUESTION + turns)
    assert server.script.prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "tool\nError: no city" in server.script.prompts[0]
