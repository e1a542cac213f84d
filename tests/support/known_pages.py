"""Generated pages of known text, as PDFs and as scans."""

import io
import random
import subprocess
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import mlx_vischat as vc

# For each language: who, did what, when or where; then headings, column titles, titles
# of column groups, and row names.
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
        "Item|Total|Units|Price|Cost|Share|Year|Weight in kg",
        "Spring|Autumn|Planned|Delivered|North|South",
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
        "Posten|Summe|Stück|Preis|Kosten|Anteil|Jahr|Gewicht in kg",
        "Frühling|Herbst|Geplant|Geliefert|Nord|Süd",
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
        "Article|Total|Unités|Prix|Coût|Part|Année|Poids en kg",
        "Printemps|Automne|Prévu|Livré|Nord|Sud",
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
table { border-collapse: collapse; margin: 1.4em auto } .wide { width: 100% }
td, th { padding: .2em .7em; text-align: right; white-space: nowrap } .centred td,
.centred th, th[colspan] { text-align: center } table .name { text-align: left }
.grid td, .grid th { border: 1px solid } .ruled th, .lined tr { border-bottom: 1px solid }
.ruled { border-top: 1.5px solid; border-bottom: 1.5px solid }
.banded th { background: #ccd6e4 } .banded tr:nth-child(even) td { background: #eef1f5 }"""


@dataclass
class KnownPage:
    html: str
    blocks: list[tuple[str, object]]
    """Each element's kind and its text, a list's items, or a table's rows. "" is a merged cell."""


def known_page(seed: int) -> KnownPage:
    """Language, columns and elements take turns by the seed. The text is random."""
    rng, language = random.Random(seed), list(_WORDS)[seed % 3]
    who, what, when, headings, *table_words = (part.split("|") for part in _WORDS[language])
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
        line("text", "p", " ".join(sentence() for _ in range(rng.randint(3, 5))))

    title, first, second, third = rng.sample(headings, 4)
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
        add("table", *_table(rng, amount, *table_words, is_grouped=seed % 5 > 2))
    else:
        paragraph()
    line("heading", "h2", third)
    for _ in range(rng.randint(1, 2)):
        paragraph()
    font, size = rng.choice(
        [("Liberation Serif", 12), ("Liberation Sans", 11), ("DejaVu Serif", 10)]
    )
    margins = f"<header>{escape(rng.choice(who))}</header><footer>{seed % 90 + 1}</footer>"
    style = f"font-family: '{font}'; font-size: {size - rng.randint(0, 1)}pt"
    return KnownPage(f'<section style="{style}">{margins}{"".join(html)}</section>', blocks)


def _table(rng, amount, titles, groups, names, is_grouped):
    """The rows and the markup of 3 to 6 columns, perhaps under merged titles or over a total."""
    stub, total, *titles = titles
    values = [
        lambda: str(rng.randint(2, 950)),
        lambda: amount(400),
        lambda: amount(60_000),
        lambda: f"{amount(40)}%",
        lambda: str(rng.randint(1985, 2025)),
        lambda: amount(3_000),
    ]
    columns = rng.sample(range(len(titles)), rng.randint(3 if is_grouped else 2, 5))
    rows = [
        [name, *(values[c]() for c in columns)] for name in rng.sample(names, rng.randint(4, 9))
    ]
    if rng.random() < 0.3:
        rows.append([total, *[""] * (len(columns) - 1), values[columns[-1]]()])
    head = [[stub, *(titles[c] for c in columns)]]
    below = f"<th>{'</th><th>'.join(head[0][1:])}</th></tr>"
    markup = f'<tr><th class="name">{stub}</th>{below}'
    if is_grouped:
        cut = rng.randint(2, len(columns) - 1)
        spans = list(zip(rng.sample(groups, 2), (cut, len(columns) - cut), strict=True))
        above = [text for group, span in spans for text in (group, *[""] * (span - 1))]
        head = [[stub, *above], ["", *head[0][1:]]]
        merged = "".join(f'<th colspan="{span}">{group}</th>' for group, span in spans)
        markup = f'<tr><th class="name" rowspan="2">{stub}</th>{merged}</tr><tr>{below}'
    markup += "".join(f'<tr><td class="name">{"</td><td>".join(r)}</td></tr>' for r in rows)
    looks = [["grid", "ruled", "lined", "banded"], ["wide", ""], ["centred", "", ""]]
    return head + rows, f'<table class="{" ".join(map(rng.choice, looks))}">{markup}</table>'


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


def photograph(pdf: Path, number: int) -> bytes:
    """A page as a phone sees it: on a desk, in perspective, under a lamp at one side."""
    rng, size = np.random.default_rng(number), (1800, 2400)
    page = Image.fromarray(vc.load_pages(pdf, number, long_side=2000)[0].pixels).convert("RGBA")
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    seen = (corners * (0.78, 0.82) + (0.11, 0.09) + rng.uniform(-0.05, 0.05, (4, 2))) * size
    equations = [
        row
        for (x, y), (u, v) in zip(seen, corners * page.size, strict=True)
        for row in ([x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y])
    ]
    terms = np.linalg.solve(equations, (corners * page.size).ravel())
    page = page.transform(size, Image.Transform.PERSPECTIVE, terms, Image.Resampling.BICUBIC)
    desk = Image.new("RGBA", size, (120, 85, 55))
    shot = np.asarray(Image.alpha_composite(desk, page).filter(ImageFilter.GaussianBlur(0.8)))
    light = np.linspace(0.92, 0.6, size[0])[:, None] * (1, 0.96, 0.88)
    noisy = (shot[..., :3] * 0.9 + 25) * light + rng.normal(0, 4, (*size[::-1], 1))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()
