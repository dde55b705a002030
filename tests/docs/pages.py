"""The fenced blocks of the README and the manual, and the whole programs among them."""

import re
import shlex
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.processes import BIN, ROOT

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """What a whole program's first line calls it. None for any other block."""
        match = re.match(r"# (\w+\.py)\n", self.text)
        return match[1] if match and self.language == "python" else None

    @property
    def commands(self):
        """The words of each command of a shell block."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks_of(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, match[2], textwrap.dedent(match[3]))
        for match in _FENCE.finditer(text)
    ]


def python_blocks():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return [block for page in pages for block in blocks_of(page) if block.language == "python"]


def usage_of(program):
    """The first later command that names the program, and the output that is shown under it."""
    later = [block for block in blocks_of(program.page) if block.line > program.line]
    for block, following in zip(later, [*later[1:], None], strict=False):
        for words in block.commands:
            if program.file_name in words:
                return words, following.text if following and following.language == "text" else ""
    raise AssertionError(f"{program}: no later sh block runs {program.file_name}")


def start(host, words, **variables):
    """Starts a documented command, with this build's programs and this Python."""
    programs = {name: BIN / name for name in ("shardstep", "shardstep-ckpt", "shardstep-server")}
    programs["python"] = sys.executable
    command = [programs.get(word, word) for word in words if word != "&"]
    return host.start(*command, PYTHONUNBUFFERED=1, HF_HUB_OFFLINE=1, **variables)


def missing_lines(shown, output):
    """The lines that a page shows and the output lacks. Figures may differ, and ... is anything."""

    def without_figures(text):
        return re.sub(r"\b[0-9a-f]{16}\b|\d+", "0", text)

    def is_printed(line):
        pattern = ".*".join(re.escape(without_figures(part)) for part in line.split("..."))
        return re.search(pattern, without_figures(output))

    return [line for line in shown.splitlines() if not is_printed(line)]
