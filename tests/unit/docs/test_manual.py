"""The manual's links, source paths and imports are right."""

import builtins
import re
import symtable

import pytest
from manual import PAGES, ROOT, blocks

SOURCE_PATH = r"`((?:papayya|tests|benchmarks|examples|deploy|docs|\.ci)/[\w./-]*)`"


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    assert page == "README.md" or f"]({page})" in (ROOT / "README.md").read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.+)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES)
def test_every_source_path_on_a_page_exists(page):
    text = (ROOT / page).read_text()
    assert [path for path in re.findall(SOURCE_PATH, text) if not (ROOT / path).exists()] == []
    # A module must be named by its whole path, so that the check above covers it.
    assert re.findall(r"`\w+/[\w/]+\.py`", re.sub(SOURCE_PATH, "", text)) == []


def globals_used(scope):
    used = {each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()}
    return used.union(*map(globals_used, scope.get_children()))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_each_example_imports_or_defines_every_name_that_it_uses(page):
    """This also covers the functions that running the example never calls."""
    for source in blocks(page, "python"):
        module = symtable.symtable(source, page, "exec")
        defined = {each.get_name() for each in module.get_symbols() if each.is_local()}
        assert globals_used(module) - defined - vars(builtins).keys() == set(), source
