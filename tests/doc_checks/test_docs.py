"""The examples in the README and the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def trimmed(text):
    return [line.rstrip() for line in text.splitlines()]


def anchors(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@each_page
def test_examples_run_on_cpu(page, monkeypatch, capsys):
    """A page's blocks share their names, as they would for a reader who types them in.

    A block in the language `output` holds what the example before it prints.
    """
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.manual_seed(0)
    text = page.read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    for block in CODE_BLOCK.finditer(text):
        if block["language"] == "python":
            # The blank lines make a traceback show the page's own line numbers.
            padding = "\n" * text.count("\n", 0, block.start("code"))
            capsys.readouterr()
            exec(compile(padding + block["code"], page, "exec"), names)
        elif block["language"] == "output":
            assert trimmed(capsys.readouterr().out) == trimmed(block["code"])


@each_page
def test_relative_links_resolve(page):
    assert [link for link in RELATIVE_LINK.findall(prose(page)) if not resolves(page, link)] == []
