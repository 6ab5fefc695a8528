"""Writes the generated pages of the reference. `make docs` runs this.

python -m scripts.manual.reference
"""

from pathlib import Path

from scripts.manual.command_page import command_page
from scripts.manual.python_pages import MODULES, page_of

FOLDER = Path(__file__).resolve().parents[2] / "docs/reference"
NOTICE = "<!-- `make docs` writes this page. To change it, edit the source that it describes. -->"


def generated_pages() -> dict[Path, str]:
    pages = {FOLDER / f"python/{module}.md": page_of(module) for module in MODULES}
    pages[FOLDER / "commands.md"] = command_page()
    return {path: f"{text}\n\n{NOTICE}\n" for path, text in pages.items()}


if __name__ == "__main__":
    for path, text in generated_pages().items():
        path.write_text(text)
