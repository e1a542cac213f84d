"""Small PDFs from lines of text, and a scripted reader."""

from mlx_vischat.documents.recipes import DOCLING
from mlx_vischat.engine.engine import Engine
from mlx_vischat.engine.events import Completion, Failed, Finished, TokenLogprob


def text_pdf(*pages, extra=""):
    """A PDF whose pages have these lines of text, or this content stream. /Im is a grey image."""
    kids = " ".join(f"{5 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        "<</Subtype/Image/Width 2/Height 1/BitsPerComponent 8/ColorSpace/DeviceGray/Length 2>>"
        "stream\n@\xc0\nendstream",
    ]
    for page in pages:
        content = page if isinstance(page, str) else lines_of(page)
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 500]{extra}"
            f"/Contents {len(objects) + 2} 0 R"
            "/Resources<</Font<</F 3 0 R>>/XObject<</Im 4 0 R>>>>>>",
            f"<</Length {len(content)}>>stream\n{content}\nendstream",
        ]
    parts, offsets, size = ["%PDF-1.4\n"], [], 9
    for number, body in enumerate(objects, 1):
        offsets.append(f"{size:010} 00000 n \n")
        parts.append(f"{number} 0 obj\n{body}\nendobj\n")
        size += len(parts[-1])
    count = len(objects) + 1
    index = f"xref\n0 {count}\n0000000000 65535 f \n{''.join(offsets)}"
    end = f"trailer<</Root 1 0 R/Size {count}>>\nstartxref\n{size}\n%%EOF\n"
    return "".join([*parts, index, end]).encode("cp1252")


def lines_of(lines, state=""):
    shown = " ".join(f"({line}) '" for line in lines)
    return f"BT /F 11 Tf 14 TL {state} 40 420 Td {shown} ET"


def ruled_table(rows):
    """A content stream."""
    places = (
        (40 + 105 * column, 355 - 22 * row, cell)
        for row, cells in enumerate(rows)
        for column, cell in enumerate(cells)
    )
    return " ".join(
        f"{x} {y} 105 22 re S BT /F 10 Tf {x + 6} {y + 7} Td ({cell}) Tj ET"
        for x, y, cell in places
    )


class Guess(str):
    """A reply whose tokens the model was unsure of."""


class ScriptedReader:
    """Replaces the engine. `reply(request)` gives a text, (text, finish reason) or an error."""

    def __init__(self, monkeypatch, reply=lambda request: request.params.prediction, tags=False):
        self.requests, self.reply = [], reply
        monkeypatch.setattr(Engine, "map", lambda engine, *a, **_: self._map(engine, *a))
        if tags:
            for module in ("documents.reading", "cli.read", "caption.generate"):
                monkeypatch.setattr(f"mlx_vischat.{module}.recipe_for", lambda pair: DOCLING)

    def _map(self, engine, make_request, items):
        for item in items:
            self.requests.append(request := make_request(item))
            if isinstance(reply := self.reply(request), Exception):
                yield item, Failed(reply)
                continue
            text, reason = (reply, "stop") if isinstance(reply, str) else reply
            cuts = (end for end in range(0, len(text), 7) if request.should_cancel(text[:end]))
            if (end := next(cuts, None)) is not None:
                text, reason = text[:end], "cancelled"
            tokens = engine.resources.prompter.tokenizer.encode(text)
            completion = Completion(text, tokens=tokens, finish_reason=reason)
            if request.top_logprobs is not None:
                logprob = -5.0 if isinstance(reply, Guess) else -0.01
                completion.logprobs = [TokenLogprob(token, logprob, []) for token in tokens]
            yield item, Finished(completion)
