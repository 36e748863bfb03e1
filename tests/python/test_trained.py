"""Real clients against trained Granite, which is downloaded."""

import asyncio
import json

import anthropic
import jsonschema
import pytest
from openai import AsyncOpenAI

from servers import serving

pytestmark = pytest.mark.long

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the weather in Oslo?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Gets the current weather in a city."}
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 96}


@pytest.fixture(scope="module")
def server():
    with serving(GRANITE, "--cache-tokens", 4096) as server:
        yield server


def get_weather(city: str) -> str:
    """Gets the current weather in a city."""
    return json.dumps({"city": city, "weather": "snowing", "celsius": -17})


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_openai(server, choice):
    tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
    messages = [{"role": "user", "content": QUESTION}]
    message = (
        server.chat(messages=messages, tools=tools, tool_choice=choice, **GREEDY).choices[0].message
    )
    (call,) = message.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = server.chat(messages=messages, tools=tools, **GREEDY)
    assert "-17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_anthropic(server):
    options = {"tools": [FUNCTION | {"input_schema": SCHEMA}], "extra_body": GREEDY}
    messages = [{"role": "user", "content": QUESTION}]
    with anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="k") as client:
        (call,) = client.messages.create(
            model="any", max_tokens=96, messages=messages, **options
        ).content
        result = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": get_weather(**call.input),
        }
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
        answer = client.messages.create(model="any", max_tokens=96, messages=messages, **options)
    assert "-17" in answer.content[0].text


def test_openai_agents(server):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def run():
        async with AsyncOpenAI(base_url=server.url, api_key="k") as client:
            agent = agents.Agent(
                "guide",
                tools=[agents.function_tool(get_weather)],
                model=agents.OpenAIResponsesModel("any", client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=96),
            )
            return await agents.Runner.run(agent, QUESTION)

    assert "-17" in asyncio.run(run()).final_output


def test_pydantic_ai(server):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run():
        async with AsyncOpenAI(base_url=server.url, api_key="k") as client:
            model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
            agent = pydantic_ai.Agent(model, tools=[get_weather])
            return await agent.run(QUESTION, model_settings={"temperature": 0, "max_tokens": 96})

    assert "-17" in asyncio.run(run()).output


def test_a_schema_gets_a_sensible_answer(server):
    schema = SCHEMA | {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "capital", "schema": schema}}
    question = [{"role": "user", "content": "Which city is the capital of Norway? Answer in JSON."}]
    answer = json.loads(server.text(messages=question, response_format=form))
    jsonschema.validate(answer, schema)
    assert answer == {"city": "Oslo"}


@pytest.mark.parametrize("batch_size", [1, 3])
def test_lm_eval_scores_as_it_does_with_transformers(server, batch_size):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs = [
        ("The capital of Norway is", " Oslo"),
        ("The capital of Norway is", " a small green teapot"),
        ("def add(a, b):\n    return", " a + b"),
        ("Grüße aus", " 東京 🙂"),
        ("One, two, three, four. " * 20 + "One, two,", " three, four"),
    ]
    requests = [Instance("loglikelihood", {}, pair, n) for n, pair in enumerate(pairs)]
    served = LocalCompletionsAPI(f"{server.url}/completions", model=GRANITE, batch_size=batch_size)
    ours = served.loglikelihood(requests)
    theirs = HFLM(GRANITE, dtype="float32", device="cpu").loglikelihood(requests)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    assert {is_greedy for _, is_greedy in ours} == {False, True}
