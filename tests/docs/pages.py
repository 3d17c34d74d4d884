"""Read the code blocks and the tables of a Markdown page."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def rows(page, *header):
    """The rows of every table with this header, as lists of cells."""
    table, found = [], []
    for token in tokens(page):
        if token.type == "table_open":
            table = []
        elif token.type == "tr_open":
            table.append([])
        elif token.type == "inline" and token.level > 3:
            table[-1].append(token.content)
        elif token.type == "table_close" and tuple(table[0]) == header:
            found += table[1:]
    assert found, f"{page} has no table with the header {header}"
    return found


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [child.attrs["href"] for child in inline if child.type == "link_open"]


@cache
def anchors(page):
    parsed = tokens(page)
    titles = (parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
