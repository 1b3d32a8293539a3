import re
import runpy
import tomllib

import pytest

from silotune.schema.job import Job
from silotune.schema.site import Site
from tests.docs.pages import PAGES, ROOT, blocks


def test_the_reference_is_that_of_the_code():
    assert (ROOT / "docs/reference.md").read_text() == runpy.run_path(ROOT / "docs/make_reference.py")["reference"]()


@pytest.mark.parametrize(
    ("page", "schema"), [("jobs.md", Job), ("deployment.md", Job), ("tutorial.md", Job), ("site.md", Site)]
)
def test_a_pages_first_whole_example_is_a_valid_file(page, schema):
    example = next(block for block in blocks(page, "toml") if not block.startswith("["))
    assert schema.model_validate(tomllib.loads(example)).format == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
