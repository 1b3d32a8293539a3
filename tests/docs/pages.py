"""The manual's examples, as they are printed."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def blocks(page, language):
    text = next(each for each in PAGES if each.name == page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    """The arguments of each `silotune` command in the page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    found = [shlex.split(line, comments=True) for line in lines if line.strip().startswith("silotune ")]
    return [[word for word in words[1:] if word != "&"] for words in found]
