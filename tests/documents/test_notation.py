"""From a model's DocTags or Markdown to elements, and on to Markdown, HTML and JSON."""

import json
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlx_vischat.documents.doctags import parse_doctags, without_repeats
from mlx_vischat.documents.document import Page, page_html, render
from mlx_vischat.documents.elements import INLINE_MATH, Element, TableCell, table
from mlx_vischat.documents.markdown import parse_markdown

AT = "<loc_50><loc_100><loc_250><loc_200>"
VIEWER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
TAGS = f"""<doctag><page_header><loc_50><loc_10><loc_99><loc_20>ACME</page_header>
<title>{AT}Report</title><section_header_level_1>{AT}Costs</section_header_level_1>
<text>{AT}If a <b> c, pay 15,932.75.</text>
<ordered_list><list_item>{AT}One</list_item>
<unordered_list><list_item>{AT}• Inner</list_item></unordered_list>
<list_item>{AT}Two</list_item></ordered_list>
<formula>{AT}a < \\frac {{ 1 }} {{ 2 }}</formula>
<code>{AT}<_Python_>if x:
    print("```")</code>
<otsl>{AT}<ched>Item<ched>Sum<nl><fcel>a|b<fcel>007.10<nl><caption>{AT}Table 1</caption></otsl>
<chart>{AT}<bar_chart><otsl><fcel>guess<nl></otsl><caption>{AT}Figure 1</caption></chart>
<checkbox_selected>{AT}Agreed</checkbox_selected>
<page_footer><loc_50><loc_480><loc_99><loc_490>7</page_footer></doctag>"""
MARKDOWN = """# Report

## Costs

If a \\<b> c, pay 15,932.75.

1. One
   - Inner
2. Two

$$
a \\lt  \\frac { 1 } { 2 }
$$

````python
if x:
    print("```")
````

| Item | Sum |
| --- | --- |
| a\\|b | 007.10 |

Table 1

<!-- figure -->

Figure 1

☑ Agreed"""


def test_doctags_become_markdown_without_the_running_header_and_footer():
    elements = parse_doctags(TAGS)
    assert Page(1, elements).markdown == MARKDOWN


def test_json_has_every_element_with_its_page_and_box():
    page = Page(3, parse_doctags(TAGS), ["loop: x"])
    (stored,) = json.loads("".join(render("a.pdf", [page], "json")))["pages"]
    assert stored["elements"][0]["kind"] == "page_header"
    assert {element["page"] for element in stored["elements"]} == {3}
    assert stored["elements"][1]["box"] == [0.1, 0.2, 0.5, 0.4]
    assert Page.from_json(stored, {}) == page


def test_html_nests_lists_and_keeps_their_numbers():
    html = page_html(Page(1, parse_doctags(TAGS))).replace("\n", "")
    assert '<ol><li value="1">One<ul><li>Inner</ul><li value="2">Two</ol>' in html


MERGED = [
    TableCell("Item", 0, 0, 2, 1, True),
    TableCell("Year", 0, 1, 1, 2, True),
    TableCell("Sum", 0, 3, 3, 1, True),
    TableCell("x", 1, 1, 2, 2),
    TableCell("", 2, 0),
]


def test_merged_cells_survive_every_notation():
    otsl = (
        "<otsl><ched>Item<ched>Year<lcel><ched>Sum<nl><ucel><fcel>x<lcel><ucel><nl>"
        "<ecel><ucel><xcel><ucel><nl></otsl>"
    )
    elements = parse_doctags(otsl)
    assert list(elements[0].cells) == MERGED and not elements[0].is_ragged
    assert parse_markdown(f"Before\n{Page(1, elements).markdown}")[1] == table(MERGED)


@pytest.mark.parametrize(
    ("reply", "texts"),
    [
        (f"<text>{AT}One<text>{AT}Two</text>stray<text>{AT}Cut <loc_1", "One Two stray Cut"),
        (f"<page_footer>{AT}In the body</page_footer>", "In the body"),
        ("<otsl><fcel>a<nl><fcel>b<fcel>c<nl></otsl>", "a b c"),
        ("A photograph.", "A photograph."),
    ],
)
def test_broken_doctags_lose_no_text(reply, texts):
    elements = parse_doctags(reply)
    assert [
        word for word in Page(1, elements).markdown.split() if word not in "| ---"
    ] == texts.split()


def test_the_top_of_a_second_column_goes_back_to_its_place():
    boxes = {
        "Title": (50, 40, 450, 55),
        "Left": (50, 60, 240, 200),
        "Right": (260, 120, 450, 200),
        "Wide": (50, 210, 450, 300),
        "Skipped": (260, 60, 450, 110),
    }
    tags = (f"<text>{'<loc_{}>' * 4}{name}</text>".format(*box) for name, box in boxes.items())
    footer = "<page_footer><loc_50><loc_480><loc_60><loc_490>7</page_footer>"
    title, left, *rest = tags
    elements = parse_doctags("".join([title, left, footer, *rest]))
    assert Page(1, elements).markdown.split() == ["Title", "Left", "Skipped", "Right", "Wide"]


def test_a_narrow_table_under_two_columns_follows_both():
    reply = (
        "<text><loc_50><loc_65><loc_235><loc_180>Left</text>"
        "<otsl><loc_180><loc_190><loc_320><loc_295><fcel>Table<nl></otsl>"
        "<text><loc_260><loc_90><loc_445><loc_135>Right</text>"
    )
    assert [element.text for element in parse_doctags(reply)] == ["Left", "Right", "Table"]


def test_what_is_read_twice_in_one_place_is_kept_once():
    reply = (
        "<text><loc_50><loc_100><loc_90><loc_110>Rope</text>"
        "<otsl><loc_50><loc_80><loc_450><loc_130><fcel>Rope<fcel>12<nl></otsl>"
        "<text><loc_50><loc_115><loc_90><loc_125>Rope 13</text>"
        "<text><loc_50><loc_200><loc_90><loc_210>Rope</text>"
        "<text><loc_50><loc_202><loc_90><loc_211>Rope</text>"
    )
    texts = [element.text for element in without_repeats(parse_doctags(reply))]
    assert texts == ["Rope\t12", "Rope 13", "Rope"]


def test_a_skipped_formula_goes_before_the_short_heading_below_it():
    reply = (
        "<section_header_level_1><loc_260><loc_85><loc_315><loc_95>Method</section_header_level_1>"
        "<text><loc_260><loc_105><loc_445><loc_165>Then</text>"
        "<formula><loc_330><loc_65><loc_380><loc_80>x</formula>"
    )
    assert [element.text for element in parse_doctags(reply)] == ["x", "Method", "Then"]


def test_a_models_markdown_is_parsed_into_the_same_elements():
    parsed, tagged = parse_markdown(f"```markdown\n{MARKDOWN}\n```"), parse_doctags(TAGS)
    for kind in ("heading", "list_item", "table", "code"):
        ours, theirs = (
            [(e.text, e.level, e.marker, e.cells) for e in elements if e.kind == kind]
            for elements in (parsed, tagged)
        )
        assert ours == theirs


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("**Total** is 2*3*4 or *none*", "Total is 2*3*4 or none"),
        ("[1](2) costs $5 or $6, and $a_1 \\, b_2$", "[1](2) costs $5 or $6, and $a_1 \\, b_2$"),
        ("2024.", "2024."),
        ("| a |\n|---|\n| 1 | 2 |", "a\t\n1\t2"),
    ],
)
def test_a_models_markdown_loses_no_character(reply, text):
    assert Page(1, parse_markdown(reply)).text == text


class Shown(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


SIGNS = [*"\\`*_[]()<>!#&;|~$-+=:.\n ab1", "<script>", "1. ", "&amp;", "---", "    ", "<!--"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(SIGNS), min_size=1, max_size=8).map("".join))
@example("![x](http://localhost/x.png) 15,932.75")
@example("a\n===")
@example("a | b\n-|-")
def test_document_text_stays_text(text):
    if not text.strip() or INLINE_MATH.search(text):
        return
    cell = TableCell(text, 0, 0)
    for element, tags in (
        (Element("text", text), {"p"}),
        (Element("heading", text, level=2), {"h2"}),
        (Element("list_item", text, level=1), {"ul", "li"}),
        (Element("code", text), {"pre", "code"}),
        (table([cell]), {"table", "thead", "tr", "th", "td"}),
        (table([cell._replace(columns=2)]), {"table", "tr", "td"}),
    ):
        page = Page(1, [element])
        for shown in (Shown(VIEWER.render(page.markdown)), Shown(page_html(page))):
            assert shown.tags - {"br"} <= tags
            assert "".join(shown.text.split()) == "".join(text.split())


@pytest.mark.parametrize("latex", ["x^2 <script>alert(1)</script>", "a_1 ![x](y) | `z`", "# a_1"])
def test_a_formula_or_a_flag_carries_no_markup(latex):
    flags = [f'differs: "--> {latex}"', f"loop: {latex}"]
    page = Page(1, [Element("formula", latex), Element("text", f"${latex}$")], flags)
    markdown, html = ("".join(render("<b>.pdf", [page], form)) for form in ("markdown", "html"))
    assert Shown(VIEWER.render(markdown)).tags == {"p", "blockquote", "strong"}
    assert not Shown(html).tags & {"script", "img", "b"}
    assert latex in unescape(html)
