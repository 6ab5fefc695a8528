"""A hook for MkDocs, which gives the site the layout of the repository.

A link then leads to the same place on the site as in plain Markdown, also outside `docs/`.
"""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_OUTSIDE_DOCS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "bench/README.md",
    "csrc/README.md",
    "examples/*.py",
    "fastcl/estimators/export/c/arithmetic.c",
    "fastcl/strategies/der.py",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [f"docs/{file.src_uri}" for file in files if file.src_dir == config.docs_dir]
    paths += [str(path.relative_to(root)) for glob in _OUTSIDE_DOCS for path in root.glob(glob)]
    ours = [File(path, str(root), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*of_theme, *ours])
