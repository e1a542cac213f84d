"""Stock clients with their default settings, against the default model on a loopback server."""

import base64
import json
import os
import subprocess
import sys
from importlib.resources import files
from typing import Literal

import pytest
from pydantic import BaseModel

import mlx_vischat as vc
from support.live_server import live_server
from support.serving import client_of

pytestmark = pytest.mark.clients

CAT = (files("mlx_vischat") / "assets/cat.jpg").read_bytes()
CAT_URL = f"data:image/jpeg;base64,{base64.b64encode(CAT).decode()}"
QUESTION = "Which animal is in this photograph?"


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
    with client_of(url) as client:
        yield client


def test_openai_calls_a_tool_about_a_photograph_and_sends_the_result_back(client):
    animal = {"animal": {"enum": ["dog", "cat", "bird", "horse"]}}
    function = {
        "name": "feeding_time",
        "description": feeding_time.__doc__,
        "parameters": {"type": "object", "properties": animal, "required": ["animal"]},
    }
    tools = [{"type": "function", "function": function}]
    messages = [about_the_cat("When is this animal fed?")]
    message = (
        client.chat.completions.create(model="any", messages=messages, tools=tools)
        .choices[0]
        .message
    )
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"animal": "cat"}
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": feeding_time("cat")}]
    answer = client.chat.completions.create(model="any", messages=messages, tools=tools)
    assert "7" in answer.choices[0].message.content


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
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, api)("any", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="-"))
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
