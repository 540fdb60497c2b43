"""The code blocks, links and headings of a Markdown page."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]+) -->\n)?"
    r"(?P<indent> *)```(?P<language>[^\n]*)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    """A fenced block. `reason_not_run` is from a comment `<!-- not run: … -->` just above it."""

    language: str
    code: str
    first_line: int
    reason_not_run: str | None

    def commands(self):
        """The arguments of each command in a shell block, without a shell's expansions."""
        lines = self.code.replace("\\\n", " ").splitlines()
        commands = [part for line in lines for part in line.split(" && ")]
        return [words for part in commands if (words := shlex.split(part, comments=True))]


class Page:
    def __init__(self, path: Path):
        self.path = path
        self.text = path.read_text("utf-8")
        self.prose = _BLOCK.sub("", self.text)
        self.blocks = [self._block(match) for match in _BLOCK.finditer(self.text)]

    def _block(self, match):
        first_line = self.text.count("\n", 0, match.start("code")) + 1
        return Block(match["language"], textwrap.dedent(match["code"]), first_line, match["reason"])

    def links(self):
        """The targets of the links and images that stay inside the repository."""
        without_code = re.sub(r"`[^`]*`", "", self.prose)
        targets = re.findall(r"\]\(([^)\s]+)\)", without_code)
        return [target for target in targets if "://" not in target]

    def anchors(self):
        """The anchors that GitHub gives to the headings."""
        headings = re.findall(r"^#+ (.+)$", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    def section(self, heading):
        """The blocks between a heading of the second level and the next one."""
        before, _, rest = self.text.partition(f"\n## {heading}\n")
        start = before.count("\n")
        stop = start + 2 + rest.partition("\n## ")[0].count("\n")
        return [block for block in self.blocks if start < block.first_line <= stop]
