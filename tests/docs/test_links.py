"""The Markdown pages, as a reader moves among them."""

import re
import subprocess

import pytest

from manual import ROOT

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        found.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if n else name for name in found for n in range(found.count(name))}


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *DOCS], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_the_readme_leads_to_every_page():
    """The site's home page takes the README's place there."""
    lists = README, ROOT / "docs/internals/architecture.md"
    listed = {path for page in lists for path, _ in links(page)}
    assert set(DOCS) - listed == {ROOT / "docs/index.md"}


def test_the_sites_navigation_has_every_page():
    names = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert {ROOT / "docs" / name for name in names if name != "CHANGELOG.md"} == set(DOCS)


def test_every_page_that_the_code_names_exists():
    folders = "bench checkpoint cli common configs consumer examples include kernels producer"
    folders += " python relay scripts tests Makefile"
    # The files of an earlier release stay as they were.
    command = [
        "grep",
        "-rIhoE",
        "--exclude-dir=release_*",
        r"docs/[a-z0-9/-]+\.md",
        *folders.split(),
    ]
    named = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# NCCL's `id`\n## Twice\n## Twice\n```sh\n# Comment\n```\n"
        "[a](#nccls-id) [`b`](page.md#twice-1) `x[0](y)` [c](gone.md) [d](page.md#comment)\n"
    )
    assert broken_links(page) == [("gone.md", ""), ("page.md", "comment")]
