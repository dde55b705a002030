from xml.etree import ElementTree

import pytest

from tests.bench import report
from tests.bench.report import chart, page

PAGE = """\
## Dense, on one host
Prose.
<!-- bench dense -->
old
<!-- end -->
<!-- bench dense-c++ -->
kept
<!-- end -->
"""


def record_of(ratio, target=None, date="2030-01-01 12:00"):
    with report.recording() as record:
        report.speed("dense", "DDP", ratio, target)
    return record | {"machine": "two cores", "date": date}


def test_only_the_sections_that_ran_are_rewritten():
    with report.recording() as record:
        report.title("dense", "Two workers")
        report.table(["", "ms"], [["DDP", "4"]])
        report.speed("dense", "DDP", 0.8, target=1.5)
    sections = {"dense": page.section("dense", record), "links": "new"}
    new = (
        "Benchmark `dense`. Two workers.\n\n| Case | ms |\n|---|---|\n| DDP | 4 |\n\n"
        "- dense, speed over DDP: 0.80x (target at least 1.5x: MISSED)"
    )
    assert page.rewrite(PAGE, sections) == (PAGE.replace("old", new), ["links"])


def test_the_summary_keeps_losses_and_missed_targets():
    with report.recording() as memory:
        report.verdict("peak", 3, " MiB", at_most=2)
    records = {"dense": record_of(0.8, target=1.5), "memory": record_of(1) | memory}
    summary = page.summary(records, ["links"], page.headings(PAGE))
    assert "| [dense](#dense-on-one-host) | DDP | **0.80x (slower)** | 1.5x | **no** |" in summary
    assert "not in the table: `memory`." in summary
    assert summary.endswith("Not run: links.")


@pytest.mark.parametrize(("ratio", "slower"), [(0.994, True), (0.996, False), (1.0, False)])
def test_a_ratio_that_rounds_to_one_is_not_slower(ratio, slower):
    record = record_of(ratio)
    assert ("slower" in page.summary({"dense": record}, [], {})) == slower
    in_legend = chart.chart(record_of(1.1)["speeds"]).count('class="slower"')
    assert (chart.chart(record["speeds"]).count('class="slower"') > in_legend) == slower


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ("2030-01-01 23:50", "one run, on 2030-01-01."),
        ("2030-01-02 00:20", "one run, on 2030-01-01 and 2030-01-02."),
        ("2030-01-01 23:20", "separate runs, on 2030-01-01."),
        ("2030-01-02 09:00", "separate runs, on 2030-01-01 and 2030-01-02."),
    ],
)
def test_the_summary_says_when_the_records_were_made(second, said):
    records = {"a": record_of(1, date="2030-01-01 23:30"), "b": record_of(1, date=second)}
    assert page.summary(records, [], {}).endswith(said)


def test_the_readmes_chart_gives_each_label_its_own_figure():
    records = {name: {"speeds": []} for name in chart.HEADLINE_BENCHMARKS}
    for number, (name, workload, peer) in enumerate(chart.HEADLINES):
        records[name]["speeds"] += [
            {"workload": workload, "peer": peer, "ratio": number + 0.5},
            {"workload": workload, "peer": "another", "ratio": 99},
        ]
    svg = ElementTree.fromstring(chart.headline_chart(records, "two cores"))
    texts = [each.text for each in svg.findall("{*}text")]
    figures = [texts[texts.index(label) + 2] for label, _ in chart.HEADLINES.values()]
    assert figures == ["0.50x (slower)", *(f"{n}.50x" for n in range(1, len(figures)))]
    assert any("two cores" in text for text in texts)


def test_a_mark_without_its_end_does_not_swallow_the_next_section():
    with pytest.raises(ValueError, match="bench dense --> has no"):
        page.rewrite(PAGE.replace("<!-- end -->", "", 1), {"dense": "new"})
