"""Requests for the server's tests, and a way to hold its model thread still."""

import base64
import io
import json
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import numpy as np
import openai
from PIL import Image

CHAT = "/v1/chat/completions"
SCHEMA = {
    "animal": {"type": "enum", "choices": ["cat", "dog", "cow"]},
    "legs": {"type": "integer", "minimum": 0, "maximum": 4},
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Oslo", "Rome"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 3},
            },
            "required": ["city", "days"],
        },
    },
}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def picture(seed, size=(64, 48)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return png(Image.fromarray(pixels))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def image_part(url):
    url = f"data:image/png;base64,{b64(url)}" if isinstance(url, bytes) else url
    return {"type": "image_url", "image_url": {"url": url}}


def user(*items):
    """Bytes are a picture."""
    parts = [image_part(i) if isinstance(i, bytes) else {"type": "text", "text": i} for i in items]
    return {"role": "user", "content": parts}


def chat_body(*items, **options):
    return {"messages": [user(*items or ["Hello"])], "max_tokens": 4, **options}


class Answer(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """(name, data) of each server-sent event."""
        blocks = [
            dict(line.split(": ", 1) for line in block.splitlines())
            for block in self.text.strip().split("\n\n")
        ]
        return [(b.get("event"), json.loads(b["data"])) for b in blocks if b["data"] != "[DONE]"]

    def refusal(self, status=400):
        """The message, once the status and the error body's shape are checked."""
        assert self.status == status, self.text
        error = self.json["error"]
        assert error.keys() - {"param"} == {"code", "type", "message"}
        if "param" in error:
            openai.types.ErrorObject.model_validate(error, strict=True)
        else:
            assert error["code"] == status
        return error["message"]


def send(url, path, body=None, headers=None, method=None):
    """The open connection, with the reply still unread."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def receive(connection):
    response = connection.getresponse()
    answer = Answer(response.status, response.headers, response.read().decode(errors="replace"))
    connection.close()
    return answer


def call(*request, **options):
    return receive(send(*request, **options))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def wait_for_load(url, running, waiting=0):
    wanted = {"running": running, "waiting": waiting}
    wait_until(lambda: call(url, "/props").json["requests"] == wanted)


class Passes:
    """Counts a decoder's passes, and can hold them back or make them fail."""

    def __init__(self, decoder, monkeypatch):
        self.sizes, self.rows, self.error = [], 0, None
        self._open, self.reached = threading.Event(), threading.Event()
        self._open.set()
        original = type(decoder).__call__

        def watched(this, segments, *rest):
            self.reached.set()
            self._open.wait()
            if self.error:
                raise self.error
            self.sizes.append(len(segments))
            self.rows += sum(map(len, segments))
            return original(this, segments, *rest)

        monkeypatch.setattr(type(decoder), "__call__", watched)

    @contextmanager
    def held(self):
        self._open.clear()
        self.reached.clear()
        try:
            yield
        finally:
            self._open.set()


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def long_chat(tokens, *items, **options):
    """A request whose reply can't end before `tokens`."""
    endless = schema_format({"type": "string", "pattern": "^[a-z]+$", "minLength": 100_000})
    return chat_body(*items, max_tokens=tokens, response_format=endless, **options)


def decision_body(*pictures, **options):
    """A context for each picture, or one of text."""
    images = [b64(data) for data in pictures] or [None]
    return {
        "schema": SCHEMA,
        "contexts": ["What is it?"] * len(images),
        "images": images,
        **options,
    }


def content(answer):
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]["message"]["content"]
