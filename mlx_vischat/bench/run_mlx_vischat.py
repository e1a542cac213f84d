"""Time mlx-vischat."""

from __future__ import annotations

import json
import resource
import sys
import tempfile
from time import perf_counter
from typing import Any

import mlx.core as mx

import mlx_vischat as vc
from mlx_vischat.caption.api import caption_pictures
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.wording import Wording
from mlx_vischat.engine.events import Failed, Finished, Token
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.text.message import Message


def measure(job: dict[str, Any]) -> dict[str, Any]:
    started = perf_counter()
    pair = vc.load(
        job["decoder"],
        job["mmproj"],
        dtype=job["dtype"],
        max_image_tokens=job["image_tokens"],
        draft="off",  # A reply that is forced to go on tends to loop, which drafts would win.
    )
    tokenizer = pair.model.tokenizer
    # Every engine writes the same number of tokens, so none may stop early.
    tokenizer.suppressed_ids = (*tokenizer.suppressed_ids, *tokenizer.stop_ids)
    pair.ask(None, "Hello", max_tokens=1)
    figures = {"load_seconds": perf_counter() - started}
    figures |= _caption(pair, job) if job["folder"] else _converse(pair, job)
    # Read now, since the other engines hold only one sequence.
    figures["max_rss"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["mlx_peak"] = mx.get_peak_memory()
    if job["sequences"] and not job["folder"]:
        figures |= _decode_together(pair, job)
    return figures | {"ran_on": pair.model.kernels.describe()}


def _converse(pair: vc.Pair, job: dict[str, Any]) -> dict[str, Any]:
    chat = pair.create_chat(max_tokens=job["new_tokens"])
    started = perf_counter()
    chat.add_user_image(job["picture"])
    encoded = perf_counter()
    chat.add_user(job["question"])
    reply = chat.respond()
    prefilled = perf_counter()
    reply.read()
    decoded = perf_counter()
    chat.add_user(job["follow_up"])
    chat.respond()
    return {
        "prompt_tokens": reply.usage.prompt_tokens,
        "encode_seconds": encoded - started,
        "prefill_seconds": prefilled - encoded,
        "decode_tokens_per_second": len(reply.tokens) / (decoded - prefilled),
        "follow_up_seconds": perf_counter() - decoded,
    }


def _decode_together(pair: vc.Pair, job: dict[str, Any]) -> dict[str, Any]:
    """Different questions about the picture, timed over the steps in which all of them decode."""
    count, params = job["sequences"], vc.SamplingParams(max_tokens=job["new_tokens"])
    turns = [
        Message("user", [Attachment(job["picture"]), f"{number}. {job['question']}"])
        for number in range(count)
    ]
    engine = pair.model.create_engine(count)
    group = engine.submit(GenerateRequest([turn], params, pair.embedder) for turn in turns)
    tokens, seconds, writing = 0, 0.0, set[int]()
    while group in engine:
        is_full, started = len(writing) == count, perf_counter()
        updates = engine.step()
        seconds += is_full * (perf_counter() - started)
        for _, number, event in updates:
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Token):
                writing.add(number)
            elif isinstance(event, Finished):
                writing.discard(number)
        # A reply's last step also reports the text that it had held back.
        tokens += is_full * len({u.number for u in updates if isinstance(u.event, Token)})
    return {"batch_tokens_per_second": tokens / seconds} if tokens else {}


def _caption(pair: vc.Pair, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as captions:
        started = perf_counter()
        results = caption_pictures(
            pair,
            job["folder"],
            wording=Wording(prompt=job["question"]),
            outputs=Outputs(output_dir=captions),
            params=vc.SamplingParams(max_tokens=job["new_tokens"]),
        )
        return {"pictures_per_minute": 60 * len(list(results)) / (perf_counter() - started)}


if __name__ == "__main__":
    print(json.dumps(measure(json.load(sys.stdin))))
