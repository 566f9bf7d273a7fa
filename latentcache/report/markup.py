"""Builds HTML in which every string is text, unless it was made here."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


class Html(str):
    """Markup that needs no more escaping."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """An element. `class_` stands for class, and `aria_label` for aria-label."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    opening = f"<{name}{written}>"
    return Html(opening if name in ("img", "meta", "link") else f"{opening}{join(children)}</{name}>")


def join(content: Any) -> Html:
    """Text, markup and nested collections of them, as markup. None is left out."""
    if isinstance(content, Html):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return Html("".join(map(join, content)))
    return Html("" if content is None else _escape(str(content)))


def table(headings: Sequence[str], rows: Iterable[Html]) -> Html:
    head = tag("thead", tag("tr", (tag("th", heading, scope="col") for heading in headings)))
    return tag("div", tag("table", head, tag("tbody", rows)), class_="scroll", tabindex=0)


def row(cells: Iterable[Any], class_: str | None = None) -> Html:
    return tag("tr", (tag("td", cell) for cell in cells), class_=class_)


def shorten(text: str, length: int = 160) -> str:
    """Keep both ends: a path's last part matters as much as its first."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"


def _escape(text: str) -> str:
    return escape(_UNSHOWABLE.sub("\ufffd", text))
