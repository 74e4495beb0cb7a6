"""Brings the files outside docs/ that pages link to into the site.

The pages' links are relative, so that they work in the repository. In the site, the changelog is
a page like any other, and each other such file is shown on a page under source/.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
DOCS, CHANGELOG = ROOT / "docs", ROOT / "CHANGELOG.md"
LINK = re.compile(r"\]\(((?:\.\./|docs/)[^)#]+)")


def place_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return path.name if path == CHANGELOG else f"source/{path.relative_to(ROOT)}.md"


def on_files(files: Files, config: Any) -> Files:
    linked = {
        (page.parent / target).resolve()
        for page in DOCS.rglob("*.md")
        for target in LINK.findall(page.read_text())
    }
    for path in sorted(linked - {CHANGELOG}):
        if not path.is_relative_to(DOCS):
            text = "---\nsearch: {exclude: true}\nhide: [navigation, toc]\n---\n"
            text += f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(
                File.generated(config, place_in_site(path), content=text, inclusion=unlisted)
            )
    files.append(File.generated(config, CHANGELOG.name, content=CHANGELOG.read_text()))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    name = Path(page.file.src_uri)
    folder = ROOT if name.name == CHANGELOG.name else DOCS / name.parent

    def relink(link: re.Match[str]) -> str:
        return "](" + os.path.relpath(place_in_site((folder / link[1]).resolve()), name.parent)

    return LINK.sub(relink, markdown)
