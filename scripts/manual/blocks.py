"""Finds the examples of a page, and says whether an output is the one that the page shows."""

import dataclasses
import math
import re

# An example, and the block of text right after it, which is its output.
_EXAMPLE = re.compile(
    r"^```(?P<language>sh|python|c)\n(?P<code>.*?)^```\n"
    r"(?:\n(?P<varies><!-- may vary -->\n)?```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
_FILE_NAME = re.compile(r"(?:#|/\*) ([\w-]+\.(?:py|c))(?: \*/)?\n")
_INSTALLING = re.compile(r"(pip install|make|python3 -m venv|\. \.venv)")
_FIGURE = re.compile(r"(\d+(?:\.\d+)?%|\d+\.\d+)")


@dataclasses.dataclass(frozen=True)
class Example:
    language: str
    code: str
    line: int
    output: str | None
    output_span: tuple[int, int]
    may_vary: bool  # as sampled words, times and versions do

    @property
    def file_name(self) -> str | None:
        """An example that starts with a file's name, as a comment, is to be saved under it."""
        match = _FILE_NAME.match(self.code)
        return match[1] if match else None

    @property
    def is_setup(self) -> bool:
        """Whether it only installs or tests fastcl, which `make test-installs` and CI do."""
        lines = self.code.splitlines()
        return self.language == "sh" and all(map(_INSTALLING.match, lines))


def examples_in(page: str) -> list[Example]:
    return [
        Example(
            match["language"],
            match["code"],
            page.count("\n", 0, match.start()) + 1,
            match["output"],
            match.span("output"),
            bool(match["varies"]),
        )
        for match in _EXAMPLE.finditer(page)
    ]


def agree(shown: str, printed: str) -> bool:
    """Words and counts must be the same. Another processor may move other figures a little."""
    ours, theirs = (_FIGURE.split(" ".join(text.split())) for text in (shown, printed))
    if ours[::2] != theirs[::2]:
        return False
    return all(map(_figures_agree, ours[1::2], theirs[1::2]))


def _figures_agree(shown: str, printed: str) -> bool:
    tolerance = 5 if shown.endswith("%") else 0.05
    first, second = (float(figure.rstrip("%")) for figure in (shown, printed))
    return math.isclose(first, second, rel_tol=0.05, abs_tol=tolerance)
