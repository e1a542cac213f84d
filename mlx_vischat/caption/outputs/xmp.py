"""Read and set the title, description and keywords of an XMP sidecar.

The change is spliced into the file's own bytes, so that nothing else in it can be lost.
"""

import re
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from mlx_vischat.errors import OutputError
from mlx_vischat.text.files import decode_text

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_DC = "http://purl.org/dc/elements/1.1/"
_LANGUAGE = "http://www.w3.org/XML/1998/namespace lang"
_PHOTOSHOP = "http://ns.adobe.com/photoshop/1.0/"
_CAMERA_RAW = "http://ns.adobe.com/camera-raw-settings/1.0/"
_BIND_RDF = f'xmlns:rdf="{_RDF}"'
_EMPTY_SIDECAR = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="{_RDF}">
</rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
""".encode()
# The encodings that decode_text reads. A sidecar is always saved as UTF-8.
_DECLARED_ENCODING = re.compile(
    r"""^(<\?xml[^>]*?)\s+encoding=["'](?:utf-8|utf-16|iso-8859-1|windows-1252)["']""",
    re.IGNORECASE,
)
_ATTRIBUTE = re.compile(rb"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_START_TAG = re.compile(rb"<([^\s/>]+)(?:" + _ATTRIBUTE.pattern + rb")*\s*/?>")


@dataclass
class _Element:
    name: str
    attributes: dict[str, str]
    tag: re.Match[bytes]
    content_end: int = 0
    text: str = ""
    children: list["_Element"] = field(default_factory=list)

    def named(self, name: str) -> list["_Element"]:
        return [child for child in self.children if child.name == name]


def read_property(data: bytes, key: str, name: str) -> list[str]:
    """The values of dc:`key` in the file `name`, with the default language's first."""
    return _Sidecar(data, name).values(f"{_DC} {key}")


def read_owner(data: bytes, name: str) -> tuple[str, str]:
    """The extension and the MIME type of the file that a sidecar says it is for. May be empty."""
    sidecar = _Sidecar(data, name)
    names = sidecar.values(f"{_PHOTOSHOP} SidecarForExtension")
    names += sidecar.values(f"{_CAMERA_RAW} RawFileName")
    extension = "".join(names[:1]).rpartition(".")[2]
    return extension.strip().lower(), "".join(sidecar.values(f"{_DC} format")[:1]).strip().lower()


def empty_sidecar_for(extension: str) -> bytes:
    """A sidecar that says which of the files of its stem it is for."""
    key = "photoshop:SidecarForExtension"
    markup = f'<{key} xmlns:photoshop="{_PHOTOSHOP}">{escape(extension.upper())}</{key}>'
    return _Sidecar(b"", "").with_block(markup)


def with_text(data: bytes, key: str, text: str, name: str) -> bytes:
    """The sidecar with `text` as dc:`key` in the default language. Other languages stay."""
    sidecar, full_key = _Sidecar(data, name), f"{_DC} {key}"
    item = f'xml:lang="x-default">{escape(text)}</rdf:li>'
    for block in sidecar.rdf.children:
        if full_key in block.attributes:
            return with_text(sidecar.without_attribute(block, full_key), key, text, name)
        for element in block.named(full_key):
            for group in element.children:
                if default := _default_item(group.children):
                    return sidecar.put(default, escape(text), replace=True)
            for group in element.named(f"{_RDF} Alt"):
                return sidecar.put(group, f"<rdf:li {_BIND_RDF} {item}")
            alternatives = f"<rdf:Alt {_BIND_RDF}><rdf:li {item}</rdf:Alt>"
            return sidecar.put(element, alternatives, replace=True)
    return sidecar.with_block(f"<dc:{key}><rdf:Alt><rdf:li {item}</rdf:Alt></dc:{key}>")


def with_keywords(data: bytes, keywords: list[str], name: str) -> bytes:
    """The sidecar with these keywords after those that dc:subject has, each of them once."""
    sidecar, full_key = _Sidecar(data, name), f"{_DC} subject"
    old = sidecar.values(full_key)
    known = {keyword.strip().casefold() for keyword in old}
    new = [keyword for keyword in keywords if keyword.casefold() not in known]

    def items(texts: list[str], binding: str = "") -> str:
        return "".join(f"<rdf:li{binding}>{escape(text)}</rdf:li>" for text in texts)

    for block in sidecar.rdf.children:
        if full_key in block.attributes:
            return with_keywords(sidecar.without_attribute(block, full_key), old + new, name)
        for element in block.named(full_key):
            for group in element.children:
                return sidecar.put_last(group, items(new, f" {_BIND_RDF}"))
            bag = f"<rdf:Bag {_BIND_RDF}>{items(old + new)}</rdf:Bag>"
            return sidecar.put(element, bag, replace=True)
    return sidecar.with_block(f"<dc:subject><rdf:Bag>{items(new)}</rdf:Bag></dc:subject>")


def _default_item(items: list[_Element]) -> _Element | None:
    defaults = (i for i in items if i.attributes.get(_LANGUAGE, "x-default").lower() == "x-default")
    return next(defaults, None)


class _Sidecar:
    def __init__(self, data: bytes, name: str) -> None:
        try:
            text = decode_text(data, name, keep_line_ends=True).lstrip()
            self._data = _DECLARED_ENCODING.sub(r"\1", text).encode() or _EMPTY_SIDECAR
            self.rdf = self._parse()
        except (expat.ExpatError, ValueError) as error:
            raise OutputError(
                f"{name}: not a sound XMP sidecar ({error}), so it is left as it is. "
                "Repair it or move it away."
            ) from error

    def values(self, key: str) -> list[str]:
        for block in self.rdf.children:
            if key in block.attributes:
                return [block.attributes[key]]
            for element in block.named(key):
                items = [item for group in element.children for item in group.children]
                items.sort(key=lambda item: not _default_item([item]))
                return [item.text for item in items] or [element.text] * bool(element.text.strip())
        return []

    def with_block(self, markup: str) -> bytes:
        """The file with a new rdf:Description that holds `markup`."""
        # Every block of a packet must be about the same thing.
        abouts = (block.attributes.get(f"{_RDF} about") for block in self.rdf.children)
        about = quoteattr(next(filter(None, abouts), ""))
        start = f'<rdf:Description rdf:about={about} {_BIND_RDF} xmlns:dc="{_DC}">'
        return self.put(self.rdf, f"\n {start}\n  {markup}\n </rdf:Description>")

    def put_last(self, element: _Element, markup: str) -> bytes:
        """The file with `markup` at the end of the element's content."""
        if not element.children:
            return self.put(element, markup)
        end = element.content_end
        return self._data[:end] + markup.encode() + self._data[end:]

    def put(self, element: _Element, markup: str, *, replace: bool = False) -> bytes:
        """The file with `markup` at the start of the element's content, or in its place."""
        content, start = markup.encode(), element.tag.end()
        if element.tag[0].endswith(b"/>"):
            closed = b">%b</%b>" % (content, element.tag[1])
            return self._data[: start - 2] + closed + self._data[start:]
        return (
            self._data[:start] + content + self._data[element.content_end if replace else start :]
        )

    def without_attribute(self, element: _Element, name: str) -> bytes:
        written = _ATTRIBUTE.finditer(self._data, *element.tag.span())
        plain = [match for match in written if match[1].partition(b":")[0] != b"xmlns"]
        start, end = plain[list(element.attributes).index(name)].span()
        return self._data[:start] + self._data[end:]

    def _parse(self) -> _Element:
        parser = expat.ParserCreate(namespace_separator=" ")
        elements: list[_Element] = []
        open_elements: list[_Element] = []

        def start(name: str, attributes: dict[str, str]) -> None:
            tag = _START_TAG.match(self._data, parser.CurrentByteIndex)
            assert tag is not None  # Expat has just read it.
            elements.append(_Element(name, attributes, tag))
            if open_elements:
                open_elements[-1].children.append(elements[-1])
            open_elements.append(elements[-1])

        def end(_name: str) -> None:
            open_elements.pop().content_end = parser.CurrentByteIndex

        def characters(text: str) -> None:
            open_elements[-1].text += text

        def declaration(_version: str, encoding: str | None, _standalone: int) -> None:
            if encoding:
                raise ValueError(f"XMP is never {encoding}")

        def doctype(*_: object) -> None:
            raise ValueError("XMP allows no DOCTYPE")

        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler = characters
        parser.XmlDeclHandler, parser.StartDoctypeDeclHandler = declaration, doctype
        parser.Parse(self._data, True)
        for element in elements:
            if element.name == f"{_RDF} RDF":
                return element
        raise ValueError("no rdf:RDF element")
