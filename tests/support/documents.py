"""Pages of known text as PDFs and scans, and a scripted reader."""

import io
import random
import subprocess
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import mlx_vischat as vc
from mlx_vischat.documents import reading
from mlx_vischat.documents.doctags import parse_doctags
from mlx_vischat.engine.engine import Engine
from mlx_vischat.engine.events import Completion, Failed, Finished

# For each language: who, did what, when or where; then headings, column titles and row names.
_WORDS = {
    "en": (
        "The harbour office|Our northern branch|A local contractor|The night shift|The review "
        "board|Each regional depot|The survey team|Her department|The water authority",
        "inspected {n} containers|replaced the oldest pumps|reported a surplus of {x} pounds|"
        "trained {n} new volunteers|postponed the bridge repairs|measured a drop of {p} percent|"
        "ordered {n} crates of seedlings|rewrote its safety manual|didn't renew the lease",
        "before the winter storms|during the spring of {y}|despite a shortage of staff|after a "
        "long public debate|at the request of several residents|without any further delay|in {y}",
        "Overview|Field results|Costs and savings|Open questions|Method|Next steps|Maintenance",
        "Item|Units|Price|Total|Share|Year|Spring|Autumn",
        "Timber|Gravel|Copper wire|Paint|Roof tiles|Diesel|Glass|Cement|Rope|Steel pipe",
    ),
    "de": (
        "Die Stadtverwaltung|Unser größtes Werk|Ein örtlicher Betrieb|Die Frühschicht|Der "
        "Prüfausschuss|Jede Außenstelle|Das Forstamt|Ihre Abteilung|Die Feuerwehr",
        "prüfte {n} Behälter|ersetzte die ältesten Pumpen|meldete einen Überschuss von {x} Euro|"
        "schulte {n} neue Helfer|verschob den Brückenbau|maß einen Rückgang um {p} Prozent|"
        "bestellte {n} Kisten Saatgut|überarbeitete das Handbuch|kündigte den Mietvertrag",
        "vor dem ersten Schnee|im Frühjahr {y}|trotz knapper Mittel|nach einer langen "
        "Aussprache|auf Wunsch mehrerer Anwohner|ohne weitere Verzögerung|im Jahr {y}",
        "Überblick|Ergebnisse|Kosten und Nutzen|Offene Fragen|Vorgehen|Nächste Schritte|Wartung",
        "Posten|Stück|Preis|Summe|Anteil|Jahr|Frühling|Herbst",
        "Bauholz|Kies|Kupferdraht|Farbe|Dachziegel|Heizöl|Glas|Zement|Seile|Stahlrohr",
    ),
    "fr": (
        "La mairie|Notre usine du nord|Un artisan du quartier|L'équipe de nuit|Le comité de "
        "suivi|Chaque dépôt régional|Le service des eaux|Sa direction|La coopérative",
        "a contrôlé {n} conteneurs|a remplacé les vieilles pompes|a déclaré un excédent de {x} "
        "euros|a formé {n} bénévoles|a reporté les travaux du pont|a mesuré une baisse de {p} pour "
        "cent|a commandé {n} caisses de semis|a réécrit son règlement|n'a pas renouvelé le bail",
        "avant les tempêtes d'hiver|au printemps {y}|malgré le manque de personnel|après un long "
        "débat|à la demande des riverains|sans autre délai|en {y}",
        "Résumé|Résultats|Coûts et économies|Questions ouvertes|Méthode|Étapes suivantes|Entretien",
        "Article|Unités|Prix|Total|Part|Année|Printemps|Automne",
        "Bois|Gravier|Fil de cuivre|Peinture|Tuiles|Gazole|Verre|Ciment|Corde|Tube en acier",
    ),
}
_FORMULAS = {
    r"E=mc^{2}": "<mi>E</mi><mo>=</mo><mi>m</mi><msup><mi>c</mi><mn>2</mn></msup>",
    r"v=\frac{s}{t}+3": "<mi>v</mi><mo>=</mo><mfrac><mi>s</mi><mi>t</mi></mfrac>"
    "<mo>+</mo><mn>3</mn>",
    r"r=\sqrt{x^{2}+y^{2}}": "<mi>r</mi><mo>=</mo><msqrt><msup><mi>x</mi><mn>2</mn></msup>"
    "<mo>+</mo><msup><mi>y</mi><mn>2</mn></msup></msqrt>",
    r"p_{n}=\frac{a+b}{2n}": "<msub><mi>p</mi><mi>n</mi></msub><mo>=</mo><mfrac><mrow><mi>a</mi>"
    "<mo>+</mo><mi>b</mi></mrow><mrow><mn>2</mn><mi>n</mi></mrow></mfrac>",
}
_STYLE = """@page { size: A4; margin: 0 } body { margin: 0 }
section { box-sizing: border-box; height: 296mm; padding: 25mm 22mm; position: relative;
  break-after: page; line-height: 1.35 }
header, footer { position: absolute; font-size: 8pt } header { top: 11mm } footer { bottom: 11mm }
h1 { font-size: 1.8em; margin: 0 0 .6em } h2 { font-size: 1.25em; break-after: avoid }
p { margin: 0 0 .8em; break-inside: avoid } .two { columns: 2; column-gap: 10mm }
ul, ol { break-inside: avoid } math { margin: 1em; font-family: "DejaVu Math TeX Gyre" }
table { border-collapse: collapse; margin: 1.4em 0; width: 100% }
td, th { padding: .2em .6em; text-align: right } .name { text-align: left }
.grid td, .grid th { border: 1px solid } .ruled th { border-bottom: 1px solid }
.ruled { border-top: 1.5px solid; border-bottom: 1.5px solid }"""


@dataclass
class KnownPage:
    html: str
    blocks: list[tuple[str, object]]
    """Each element's kind and its text, a list's items, or a table's rows. "" is a merged cell."""


def known_page(seed: int) -> KnownPage:
    """Language, columns and elements take turns by the seed. The text is random."""
    rng, language = random.Random(seed), list(_WORDS)[seed % 3]
    who, what, when, headings, titles, names = (part.split("|") for part in _WORDS[language])
    marks = str.maketrans(",.", {"en": ",.", "de": ".,", "fr": " ,"}[language])
    blocks, html = [], []

    def amount(most):
        return f"{rng.uniform(1, most):,.2f}".translate(marks)

    def sentence():
        text = f"{rng.choice(who)} {rng.choice(what)} {rng.choice(when)}."
        n, y, p = rng.randint(12, 980), rng.randint(1985, 2025), amount(40)
        return text.format(n=n, y=y, p=p, x=amount(90_000))

    def add(kind, content, markup):
        blocks.append((kind, content))
        html.append(markup)

    def line(kind, tag, text):
        add(kind, text, f"<{tag}>{escape(text)}</{tag}>")

    def paragraph():
        line("text", "p", " ".join(sentence() for _ in range(rng.randint(2, 4))))

    title, first, second = rng.sample(headings, 3)
    line("heading", "h1", f"{title} {rng.randint(1990, 2025)}")
    html.append(f'<div class="{"two" * (seed % 2)}">')
    paragraph()
    line("heading", "h2", first)
    paragraph()
    if seed % 4 < 2:
        items, tag = [sentence() for _ in range(3)], rng.choice(["ul", "ol"])
        add("list", items, f"<{tag}>{''.join(f'<li>{escape(i)}</li>' for i in items)}</{tag}>")
    else:
        latex = rng.choice(list(_FORMULAS))
        add("formula", latex, f'<math display="block">{_FORMULAS[latex]}</math>')
    line("heading", "h2", second)
    paragraph()
    html.append("</div>")
    if seed % 5:
        rows = [
            [name, str(rng.randint(2, 950)), amount(400), amount(60_000)]
            for name in rng.sample(names, rng.randint(4, 7))
        ]
        head = [titles[:4]]
        markup = f'<tr><th class="name">{"</th><th>".join(titles[:4])}</th></tr>'
        if seed % 5 > 2:
            head = [[titles[0], titles[6], "", titles[7]], ["", *titles[1:4]]]
            markup = (
                f'<tr><th class="name" rowspan="2">{titles[0]}</th><th colspan="2" '
                f'style="text-align: center">{titles[6]}</th><th>{titles[7]}</th></tr>'
                f"<tr><th>{'</th><th>'.join(titles[1:4])}</th></tr>"
            )
        markup += "".join(f'<tr><td class="name">{"</td><td>".join(r)}</td></tr>' for r in rows)
        add(
            "table", head + rows, f'<table class="{rng.choice(["grid", "ruled"])}">{markup}</table>'
        )
    else:
        paragraph()
    font = rng.choice(["Liberation Serif", "Liberation Sans", "DejaVu Serif"])
    margins = f"<header>{escape(rng.choice(who))}</header><footer>{seed % 90 + 1}</footer>"
    style = f"font-family: '{font}'; font-size: {rng.choice([10, 11, 12])}pt"
    return KnownPage(f'<section style="{style}">{margins}{"".join(html)}</section>', blocks)


def print_pdf(path: Path, pages: list[KnownPage]) -> Path:
    source = path.with_suffix(".source.html")
    body = "".join(page.html for page in pages)
    source.write_text(f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>{body}')
    command = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking"]
    command += ["--no-pdf-header-footer", f"--print-to-pdf={path}", source.resolve().as_uri()]
    subprocess.run(command, check=True, capture_output=True)
    source.unlink()
    return path


def scan(pdf: Path, number: int) -> bytes:
    """A page as an office scanner gives it: 150 dpi, grey, skewed, blurred, noisy and a JPEG."""
    rng = np.random.default_rng(number)
    page = Image.fromarray(vc.load_pages(pdf, number, long_side=1754)[0].pixels).convert("L")
    angle = rng.uniform(0.5, 2) * rng.choice([-1, 1])
    page = page.rotate(angle, Image.Resampling.BICUBIC, fillcolor=255)
    grey = np.asarray(page.filter(ImageFilter.GaussianBlur(0.5))) * 0.88 + 18
    noisy = np.clip(grey + rng.normal(0, 5, grey.shape), 0, 255).astype(np.uint8)
    Image.fromarray(noisy).save(data := io.BytesIO(), "JPEG", quality=60)
    return data.getvalue()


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


class ScriptedReader:
    """Replaces the engine. `reply(request)` gives a text, (text, finish reason) or an error."""

    def __init__(self, monkeypatch, reply=lambda request: request.params.prediction, tags=False):
        self.requests, self.reply = [], reply
        monkeypatch.setattr(Engine, "map", lambda engine, *a, **_: self._map(engine, *a))
        if tags:
            recipe = reading.Recipe("Convert.", parse_doctags)
            for module in ("documents.reading", "cli.read", "caption.generate"):
                monkeypatch.setattr(f"mlx_vischat.{module}.recipe_for", lambda pair: recipe)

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
            yield item, Finished(Completion(text, tokens=tokens, finish_reason=reason))
