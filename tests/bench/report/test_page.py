import pytest

from tests.bench import report
from tests.bench.report import page

PAGE = """\
Prose.
<!-- bench dense -->
old
<!-- end -->
<!-- bench dense-c++ -->
kept
<!-- end -->
"""


def test_only_the_sections_that_ran_are_rewritten():
    with report.recording() as record:
        report.title("dense", "Two workers")
        report.table(["", "ms"], [["DDP", "4"]])
        report.speed("dense", "DDP", 0.8, target=1.5)
    sections = {"dense": page.section(record), "links": "new"}
    new = (
        "Two workers.\n\n|  | ms |\n|---|---|\n| DDP | 4 |\n\n"
        "- dense, speed over DDP: 0.80x (target at least 1.5x: MISSED)"
    )
    assert page.rewrite(PAGE, sections) == (PAGE.replace("old", new), ["links"])
    summary = page.summary([record | {"machine": "two cores"}], missing=["links"])
    assert "| dense | DDP | 1.5x | **0.80x, slower** | **no** |" in summary
    assert summary.endswith("Not run: links.")


def test_a_mark_without_its_end_does_not_swallow_the_next_section():
    with pytest.raises(ValueError, match="bench dense --> has no"):
        page.rewrite(PAGE.replace("<!-- end -->", "", 1), {"dense": "new"})
