"""Stock clients with their default settings, against the default model on a loopback server."""

import asyncio
import base64
import json
import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import BaseModel

import mlx_vischat as vc
from support.live_server import live_server

pytestmark = pytest.mark.clients

CAT = (files("mlx_vischat") / "assets/cat.jpg").read_bytes()
CAT_URL = f"data:image/jpeg;base64,{base64.b64encode(CAT).decode()}"
QUESTION, WHEN = "Which animal is in this photograph?", "When is this animal fed?"
ARGUMENTS = {
    "type": "object",
    "properties": {"animal": {"enum": ["dog", "cat", "bird", "horse"]}},
    "required": ["animal"],
}


class Animal(BaseModel):
    """The animal in the photograph."""

    kind: Literal["dog", "cat", "bird", "horse"]


def feeding_time(animal: Literal["dog", "cat", "bird", "horse"]) -> str:
    """Look up when an animal is fed."""
    return f"The {animal} is fed at 7 o'clock."


def about_the_cat(text):
    photo = {"type": "image_url", "image_url": {"url": CAT_URL}}
    return {"role": "user", "content": [photo, {"type": "text", "text": text}]}


@pytest.fixture(scope="module")
def url():
    with live_server(vc.load(max_image_tokens=64)) as url:
        yield url


@pytest.fixture
def client(url):
    options = {"api_key": "unused", "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{url}/v1", **options) as client:
        yield client


def test_openai_streams_a_tool_loop_about_a_photograph(client):
    function = {
        "name": "feeding_time",
        "description": feeding_time.__doc__,
        "parameters": ARGUMENTS,
    }
    messages = [about_the_cat(WHEN)]

    def step():
        tools = [{"type": "function", "function": function}]
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            model="any", messages=messages, tools=tools, stream=True
        ):
            state.handle_chunk(chunk)
        messages.append(state.get_final_completion().choices[0].message)
        return messages[-1]

    (call,) = step().tool_calls
    assert json.loads(call.function.arguments) == {"animal": "cat"}
    messages.append({"role": "tool", "tool_call_id": call.id, "content": feeding_time("cat")})
    assert "7" in step().content


def test_anthropic_streams_a_tool_loop_about_a_photograph(url):
    client = anthropic.Anthropic(base_url=url, api_key="unused", _strict_response_validation=True)
    tools = [
        {"name": "feeding_time", "description": feeding_time.__doc__, "input_schema": ARGUMENTS}
    ]
    source = {"type": "base64", "media_type": "image/jpeg", "data": CAT_URL.partition(",")[2]}
    messages = []

    def step(*blocks):
        messages.append({"role": "user", "content": blocks})
        with client.messages.stream(
            model="any", max_tokens=100, messages=messages, tools=tools
        ) as stream:
            messages.append({"role": "assistant", "content": stream.get_final_message().content})
        return messages[-1]["content"]

    with client:
        (call,) = step({"type": "image", "source": source}, {"type": "text", "text": WHEN})
        result = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": feeding_time(**call.input),
        }
        assert (call.input, "7" in step(result)[0].text) == ({"animal": "cat"}, True)


@pytest.mark.parametrize("provider", ["responses", "chat", "anthropic"])
def test_the_ai_sdk_streams_a_tool_loop_and_a_second_turn(url, provider):
    folder = Path(os.environ["AI_SDK_FOLDER"])  # Node looks for packages beside the script.
    script = shutil.copy(Path(__file__).with_name("ai_sdk.mjs"), folder)
    photo = files("mlx_vischat") / "assets/cat.jpg"
    run = subprocess.run(["node", script, url, provider, photo], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])  # after any warnings of the SDK's
    assert (result["animals"], "7" in result["answer"]) == (["cat"], True)
    assert "cat" in result["later"].lower()


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai_streams_a_tool_loop(url, api, monkeypatch):
    from pydantic_ai import Agent, BinaryContent

    for name, base in (("OPENAI", f"{url}/v1"), ("ANTHROPIC", url)):
        monkeypatch.setenv(f"{name}_BASE_URL", base)
        monkeypatch.setenv(f"{name}_API_KEY", "unused")

    async def run():
        photo = BinaryContent(CAT, media_type="image/jpeg")
        async with Agent(f"{api}:any", tools=[feeding_time]).run_stream([photo, WHEN]) as result:
            return await result.get_output(), result.all_messages()

    answer, messages = asyncio.run(run())
    assert (messages[2].parts[0].content, "7" in answer) == (feeding_time("cat"), True)


def test_openai_streams_a_response(client):
    parts = [
        {"type": "input_image", "image_url": CAT_URL},
        {"type": "input_text", "text": QUESTION},
    ]
    events = client.responses.create(
        model="any", input=[{"role": "user", "content": parts}], stream=True
    )
    *earlier, last = events
    text = "".join(event.delta for event in earlier if event.type == "response.output_text.delta")
    assert (last.type, last.response.output_text) == ("response.completed", text)
    assert "cat" in text.lower()


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_returns_a_typed_object(url, api):
    from pydantic_ai import Agent, BinaryContent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(models, api)("any", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="-"))
    photo = BinaryContent(CAT, media_type="image/jpeg")
    assert Agent(model, output_type=Animal).run_sync([photo, QUESTION]).output == Animal(kind="cat")


def test_instructor_returns_a_typed_object(client):
    import instructor

    animal = instructor.from_openai(client).chat.completions.create(
        model="any", messages=[about_the_cat(QUESTION)], response_model=Animal
    )
    assert animal.kind == "cat"


def test_langchain_calls_a_bound_tool(url):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=f"{url}/v1", api_key="-").bind_tools([feeding_time])
    (call,) = model.invoke([about_the_cat("When is this animal fed?")]).tool_calls
    assert (call["name"], call["args"]) == ("feeding_time", {"animal": "cat"})


def test_llm_runs_a_tool(url, tmp_path):
    entry = {
        "model_id": "local",
        "model_name": "any",
        "api_base": f"{url}/v1",
        "supports_tools": True,
    }
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps([entry]))
    command = [sys.executable, "-m", "llm", "-m", "local", "-T", "llm_version", "--td"]
    run = subprocess.run(
        [*command, "Which version of llm is installed?"],
        env={**os.environ, "LLM_USER_PATH": str(tmp_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "Tool call: llm_version" in run.stderr
