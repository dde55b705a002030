"""Turns the benchmarks' records into the marked parts of docs/performance.md."""

import itertools
import re
from datetime import datetime, timedelta

from tests.bench.report import is_slower

LONGEST_BENCHMARK = timedelta(minutes=90)
"""Well over what the longest, quality, takes on two cores."""


def rewrite(page, sections):
    """Replaces what is between each section's marks. Also returns the names that have none."""
    unmarked = []
    for name, text in sections.items():
        mark = f"<!-- bench {name} -->"
        before, found, rest = page.partition(mark)
        old, end, after = rest.partition("<!-- end -->")
        if not found:
            unmarked.append(name)
        elif not end or re.search(r"<!-- bench \S+ -->", old):
            raise ValueError(f"{mark} has no <!-- end --> of its own")
        else:
            page = f"{before}{mark}\n{text}\n{end}{after}"
    return page, unmarked


def headings(page):
    """By the name in each mark, the anchor of the heading that the mark is under."""
    anchors, anchor = {}, ""
    for heading, name in re.findall(r"^(?:##+ (.*)|<!-- bench (\S+) -->)$", page, re.MULTILINE):
        if heading:
            anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        else:
            anchors[name] = anchor
    return anchors


def section(name, record):
    text, last_was_note = "", False
    for block in record["blocks"]:
        is_note = "note" in block
        text += "\n" if is_note and last_was_note else "\n\n"
        if "table" in block:
            (first, *others), *rows = block["table"]
            text += _table((first or "Case", *others), *rows)
        else:
            text += f"- {block['note']}" if is_note else f"{block['text'].removesuffix('.')}."
        last_was_note = is_note
    return f"Benchmark `{name}`. {text.lstrip()}"


def summary(records, missing, anchors):
    """`records` are by name, in the order in which a whole run makes them."""

    def link(text, name):
        return f"[{text}](#{anchors[name]})" if name in anchors else text

    header = ("Workload", "Compared with", "Speed-up (higher is better)", "Target", "Target met")
    rows = [
        (link(speed["workload"], name), speed["peer"], *_verdict(speed["ratio"], speed["target"]))
        for name, record in records.items()
        for speed in record["speeds"]
    ]
    paragraphs = [_table(header, *rows)]
    if others := [link(f"`{name}`", name) for name in records if _misses_more(records[name])]:
        paragraphs.append(
            f"These benchmarks miss a target that is not in the table: {', '.join(others)}."
        )
    not_run = f" Not run: {', '.join(missing)}." if missing else ""
    paragraphs.append(f"Measured on {machines(records)}. {_dates(records)}{not_run}")
    return "\n\n".join(paragraphs)


def machines(records):
    return "; ".join(sorted({record["machine"] for record in records.values()}))


def _dates(records):
    """Records are taken for one run's if each was made soon after the one before it."""
    ends = [datetime.fromisoformat(record["date"]) for record in records.values()]
    *earlier, last = sorted({end.date().isoformat() for end in ends})
    days = f"{', '.join(earlier)} and {last}" if earlier else last
    gaps = [after - before for before, after in itertools.pairwise(ends)]
    if all(timedelta(0) <= gap <= LONGEST_BENCHMARK for gap in gaps):
        return f"All the results are from one run, on {days}."
    return f"The results are from separate runs, on {days}."


def _misses_more(record):
    """Whether it misses a target besides those of its speed-ups."""
    misses = sum(block.get("note", "").endswith("MISSED)") for block in record["blocks"])
    return misses > sum(each["ratio"] < (each["target"] or 0) for each in record["speeds"])


def _verdict(ratio, target):
    measured = f"**{ratio:.2f}x (slower)**" if is_slower(ratio) else f"{ratio:.2f}x"
    if target is None:
        return measured, "none", ""
    return measured, f"{target:g}x", "yes" if ratio >= target else "**no**"


def _table(header, *rows):
    header, *rows = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([header, "|---" * (header.count("|") - 1) + "|", *rows])
