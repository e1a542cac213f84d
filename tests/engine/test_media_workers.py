"""A long clip holds up nobody else, and its decoding stops once its request has ended."""

import threading

import mlx_vischat as vc
from mlx_vischat.engine.events import Finished
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.media.video.containers import ContainerReader
from mlx_vischat.text.message import Message
from support.clips import numbered_clip
from support.engine import picture

PATIENCE = 120  # Only a failure waits this long.


def test_others_go_on_beside_a_clip_and_it_stops_when_cancelled(tiny, tmp_path, monkeypatch):
    pair, clip = tiny("qwen3vl"), numbered_clip(tmp_path / "a.mp4", 300)
    begun, may_go_on, ended = (threading.Event() for _ in range(3))
    read, frames = ContainerReader.read, []

    def held_after_one_frame(*arguments):
        try:
            for frame in read(*arguments):
                frames.append(frame)
                begun.set()
                frames.append(may_go_on.wait(PATIENCE))
                yield frame
        finally:
            ended.set()

    def request(source, **options):
        message = Message("user", [Attachment(source), "What?"])
        return GenerateRequest([message], vc.SamplingParams(max_tokens=2, **options), pair.embedder)

    monkeypatch.setattr(ContainerReader, "read", held_after_one_frame)
    engine = pair.model.create_engine(workers=1)
    slow = engine.submit([request(clip)])
    while not begun.is_set():
        engine.step()
    engine.submit([request(picture(), json_schema={"type": "boolean"})])
    while not any(isinstance(update[-1], Finished) for update in engine.step()):
        pass
    assert len(frames) == 1

    engine.cancel(slow)
    engine.step()
    may_go_on.set()
    assert ended.wait(PATIENCE)
    assert len(frames) <= 4
