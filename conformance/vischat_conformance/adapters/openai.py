"""Any server with OpenAI's chat completions as a backend, judged by what that API shows."""

import base64
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vischat_conformance.adapters.server import HOST, Refused, Server, free_port
from vischat_conformance.cases import Case
from vischat_conformance.conversations import CONVERSATIONS, TEMPLATE_ARGUMENTS, Picture
from vischat_conformance.errors import ConformanceError
from vischat_conformance.golden import Golden
from vischat_conformance.hf import write_checkpoint
from vischat_conformance.logprobs import Vocabulary, judge_logprobs
from vischat_conformance.outcome import Check, Stage, failure
from vischat_conformance.tolerances import Limits

CHAT = "/v1/chat/completions"
TOP_LOGPROBS = 20  # the most that OpenAI's API allows
EXAMPLE = "-o command='llama-server -m {decoder} --mmproj {mmproj} --port {port} --no-warmup'"


class OpenAiServer:
    """Starts `command` for each pair, and sends it the cases that are conversations.

    In the command, {decoder} and {mmproj} become the GGUF files, {checkpoint} the pair as a Hugging
    Face folder, and {host} and {port} where to listen. `name` is for the report. `timeout` is the
    seconds to wait for the server to load or to answer.
    """

    stages = (Stage.TOKENS, Stage.END_TO_END, Stage.STEPS)

    def __init__(self, command: str = "", name: str = "", timeout: str = "120") -> None:
        self.words, self.timeout = shlex.split(command), float(timeout)
        if "{port}" not in command:
            raise ConformanceError(
                f"give a command that serves a pair on {{port}}, as in {EXAMPLE}"
            )
        if not shutil.which(self.words[0]):
            raise ConformanceError(f"the program {self.words[0]} was not found")
        self.name = name or Path(self.words[0]).name
        self._files: tuple[Path, Path] | None = None
        self._server: Server | None = None

    def describe(self) -> str:
        return f"{self.name}, through OpenAI's chat completions"

    def judge(
        self,
        case: Case,
        golden: Golden,
        files: tuple[Path, Path],
        pictures: Mapping[str, Path],
        limits: Limits,
    ) -> list[Check]:
        """The prompt's length, then the top log-probabilities of each token of a greedy reply."""
        if case.name not in CONVERSATIONS:
            return []
        server, vocabulary = self._serve(files), Vocabulary.read(files[0])
        request = {
            "model": server.request("/v1/models")["data"][0]["id"],
            "messages": [
                {"role": role, "content": _content(parts, pictures)}
                for role, parts in CONVERSATIONS[case.name]
            ],
            "chat_template_kwargs": TEMPLATE_ARGUMENTS,
            "temperature": 0,
            "max_tokens": vocabulary.reply_length(golden),
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
        }
        try:
            reply = server.request(CHAT, request | {"logit_bias": vocabulary.logit_bias()})
        except Refused:  # not every server has logit_bias, or needs it
            reply = server.request(CHAT, request)
        entries = (reply["choices"][0].get("logprobs") or {}).get("content") or []
        return [
            _judge_count(reply["usage"]["prompt_tokens"], case, golden),
            *judge_logprobs(entries, golden, vocabulary, limits.logits),
        ]

    def _serve(self, files: tuple[Path, Path]) -> Server:
        if self._server is None or files != self._files:
            self.close()
            port, checkpoint = free_port(), files[0].with_suffix("")
            if any("{checkpoint}" in word for word in self.words):
                write_checkpoint(*files, checkpoint)
            values = {"decoder": files[0], "mmproj": files[1], "checkpoint": checkpoint}
            command = self.words
            for name, value in {**values, "host": HOST, "port": port}.items():
                command = [word.replace(f"{{{name}}}", str(value)) for word in command]
            self._files, self._server = files, Server(command, port, self.timeout)
        return self._server

    def close(self) -> None:
        """Stop the server, if one is running."""
        if self._server:
            self._server.stop()
        self._server = None


def _content(parts: tuple[str | Picture, ...], pictures: Mapping[str, Path]) -> Any:
    """A message's content as clients send it: a string if it can be, else typed parts."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [
        _image_part(pictures[part.name])
        if isinstance(part, Picture)
        else {"type": "text", "text": part}
        for part in parts
    ]


def _image_part(path: Path) -> dict[str, Any]:
    data = base64.b64encode(path.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def _judge_count(got: int, case: Case, golden: Golden) -> Check:
    want, picture_rows = len(golden["positions"]), int(golden["spans"][:, 0].sum())
    if got == want:
        return Check(Stage.TOKENS)
    return failure(
        Stage.TOKENS,
        f"usage.prompt_tokens is {got}, not {want} ({want - picture_rows} tokens and "
        f"{picture_rows} picture rows); the template gives {case.turns[0].text!r}",
    )
