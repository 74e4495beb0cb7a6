"""What the pages say, beside what the code has."""

import ast
import re
import subprocess

import pytest

import weightsync
from manual import ROOT, Page
from weightsync import integrations, layouts, sources

DOCS = ROOT / "docs"
GUIDES = [Page(path) for path in sorted(DOCS.glob("guides/*.md"))]
PAGES = [Page(path) for path in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]]


def name_of(page):
    return str(page.path.relative_to(ROOT))


def source_text():
    """The product's code, with each message that spans several literals joined into one."""
    folders = "checkpoint", "cli", "common", "consumer", "producer", "python", "relay"
    files = (path for each in folders for path in (ROOT / each).rglob("*"))
    text = "".join(path.read_text() for path in files if path.suffix in (".c", ".h", ".py"))
    return re.sub(r'"\s+f?"', "", text)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_all_code_parses(page):
    for block in page.blocks:
        if block.language == "python":
            ast.parse(block.text)
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)


@pytest.mark.parametrize("page", [PAGES[0], *GUIDES], ids=name_of)
def test_a_test_runs_every_program_of_a_guide(page):
    tests = [path.read_text() for path in (ROOT / "tests").glob("**/test_guides.py")]
    of_page = "".join(text for text in tests if name_of(page) in text)
    for block in page.blocks:
        if block.language == "python":
            assert block.title, "give the block a title, by which a test finds it"
            assert block.title in of_page


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_has_at_most_five_pitfalls(page):
    assert page.text.partition("## Pitfalls")[2].count("\n- ") <= 5


def test_every_recipe_for_a_cluster_allows_the_fast_transports():
    launchers = Page("docs/guides/launchers.md")
    recipes = [launchers.block(words) for words in ("$NODE", "#SBATCH", "ray.remote")]
    for recipe in [*recipes, Page("docs/guides/several-hosts.md").block("SECURITY")]:
        assert "trusted-network" in recipe


def test_the_reference_has_every_public_name():
    reference = "".join(path.read_text() for path in DOCS.glob("reference/*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", reference))))
    modules = weightsync, integrations, layouts, sources
    assert {name for module in modules for name in module.__all__} - words == set()


def test_every_message_under_troubleshooting_is_one_of_the_products():
    tables = Page("docs/guides/troubleshooting.md").text.split("| Message |", 1)[1]
    cells = re.findall(r"^\| (`.*?`) \|", tables, re.MULTILINE)
    messages, code = re.findall(r"`(.*?)`", " ".join(cells)), source_text()
    assert len(messages) > 30
    assert [message for message in messages if message not in code] == []


def test_the_example_has_the_releases_that_its_tests_install():
    def pins(*paths):
        return {pin for path in paths for pin in re.findall(r"\S+==\S+", (ROOT / path).read_text())}

    tested = (f"tests/engines/{name}/requirements.txt" for name in ("trl", "vllm-0.35"))
    assert pins("examples/grpo/requirements.txt") <= pins(*tested)
