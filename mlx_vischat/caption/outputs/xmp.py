"""Read and set the title, description and keywords of an XMP sidecar.

The change is spliced into the file's own bytes, so that nothing else in it can be lost.
"""

import re
from collections.abc import Mapping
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
_NAMESPACES = {
    "hierarchicalSubject": ("lr", "http://ns.adobe.com/lightroom/1.0/"),
    "TagsList": ("digiKam", "http://www.digikam.org/ns/1.0/"),
}
HIERARCHIES = {"hierarchicalSubject": "|", "TagsList": "/"}
"""The lists of nested keywords, each with the sign between its levels."""
_VALUE = f"{_RDF} value"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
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

    @property
    def value(self) -> "_Element":
        """What holds the value. If that has qualifiers, it is an rdf:value among them."""
        inner = self.named(_VALUE) or self.named(f"{_RDF} Description")
        return inner[0].value if inner else self

    @property
    def value_text(self) -> str:
        return self.value.attributes.get(_VALUE, self.value.text)


def read_property(data: bytes, key: str, name: str) -> list[str]:
    """The values of a property in the file `name`, with the default language's first."""
    return _Sidecar(data, name).values(f"{_namespace(key)[1]} {key}")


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
    item = f'xml:lang="x-default">{_escape(text)}</rdf:li>'
    for block in sidecar.rdf.children:
        if full_key in block.attributes:
            return with_text(sidecar.with_attribute(block, full_key, None), key, text, name)
        for element in (one.value for one in block.named(full_key)):
            if _VALUE in element.attributes:
                return sidecar.with_attribute(element, _VALUE, text)
            for group in element.children:
                if default := _default_item(group.children):
                    if _VALUE in default.value.attributes:
                        return sidecar.with_attribute(default.value, _VALUE, text)
                    return sidecar.put(default.value, _escape(text), replace=True)
            for group in element.named(f"{_RDF} Alt"):
                return sidecar.put(group, f"<rdf:li {_BIND_RDF} {item}")
            alternatives = f"<rdf:Alt {_BIND_RDF}><rdf:li {item}</rdf:Alt>"
            return sidecar.put(element, alternatives, replace=True)
    return sidecar.with_block(f"<dc:{key}><rdf:Alt><rdf:li {item}</rdf:Alt></dc:{key}>")


def with_keywords(
    data: bytes, keywords: list[str], name: str, embedded: Mapping[str, list[str]] | None = None
) -> bytes:
    """The sidecar with these keywords added to the flat list and to both nested lists.

    Immich and digiKam read only the first nested list that they find, and a sidecar's lists hide
    those `embedded` in the picture. So each list also gets what the others hold.
    """
    lists = {
        key: read_property(data, key, name) or (embedded or {}).get(key, [])
        for key in ("subject", *HIERARCHIES)
    }
    flat = [*lists["subject"], *keywords]
    paths = [text.split(sign) for key, sign in HIERARCHIES.items() for text in lists[key]]
    nested = {level.strip().casefold() for path in paths for level in path}
    paths += [[keyword] for keyword in flat if keyword.strip().casefold() not in nested]
    data = _with_items(data, "subject", flat, name)
    for (key, sign), other_sign in zip(HIERARCHIES.items(), "/|", strict=True):
        texts = [sign.join(level.replace(sign, other_sign) for level in path) for path in paths]
        data = _with_items(data, key, texts, name)
    return data


def _with_items(data: bytes, key: str, texts: list[str], name: str) -> bytes:
    """The sidecar with these texts after those that a list has, each of them once."""
    sidecar, (prefix, namespace) = _Sidecar(data, name), _namespace(key)
    full_key = f"{namespace} {key}"
    old = sidecar.values(full_key)
    unique: dict[str, str] = {}
    for text in (*old, *texts):
        unique.setdefault(text.strip().casefold(), text)
    new = [text for text in unique.values() if text not in old]

    def items(texts: list[str], binding: str = "") -> str:
        return "".join(f"<rdf:li{binding}>{_escape(text)}</rdf:li>" for text in texts)

    for block in sidecar.rdf.children:
        if full_key in block.attributes:
            return _with_items(sidecar.with_attribute(block, full_key, None), key, old + new, name)
        for element in (one.value for one in block.named(full_key)):
            for group in element.children:
                return sidecar.put_last(group, items(new, f" {_BIND_RDF}"))
            bag = f"<rdf:Bag {_BIND_RDF}>{items(old + new)}</rdf:Bag>"
            return sidecar.put(element, bag, replace=True)
    tag, group_tag = f"{prefix}:{key}", "rdf:Seq" if key == "TagsList" else "rdf:Bag"
    content = f"<{group_tag}>{items(new)}</{group_tag}>"
    return sidecar.with_block(f'<{tag} xmlns:{prefix}="{namespace}">{content}</{tag}>')


def _namespace(key: str) -> tuple[str, str]:
    return _NAMESPACES.get(key, ("dc", _DC))


def _escape(text: str) -> str:
    """A parser would read a bare carriage return as a line feed."""
    return escape(_NOT_XML.sub("", text), {"\r": "&#xD;"})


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
                items = [item for group in element.value.children for item in group.children]
                items.sort(key=lambda item: not _default_item([item]))
                text = element.value_text
                return [item.value_text for item in items] or [text] * bool(text.strip())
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

    def with_attribute(self, element: _Element, name: str, text: str | None) -> bytes:
        """The file with another text in one of the element's attributes. None removes it."""
        written = _ATTRIBUTE.finditer(self._data, *element.tag.span())
        plain = [match for match in written if match[1].partition(b":")[0] != b"xmlns"]
        old = plain[list(element.attributes).index(name)]
        new = "" if text is None else f" {old[1].decode()}={quoteattr(_NOT_XML.sub('', text))}"
        return self._data[: old.start()] + new.encode() + self._data[old.end() :]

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
