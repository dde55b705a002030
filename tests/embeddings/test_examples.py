"""The examples that have tables, run as scripts on two workers."""

import contextlib
import io
import re
import runpy
import sys
from unittest import mock

from tests.processes import ROOT


def run_script(name, *arguments):
    script = str(ROOT / "examples" / name)
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(script, run_name="__main__")
    return output.getvalue()


def test_word_vectors_put_related_words_together(pair):
    first, _ = pair.run(
        run_script, "word_vectors.py", "--steps", 600, "--words", "fitness", "zebra"
    )
    assert "merchantability" in re.search(r"^fitness: .*", first, re.MULTILINE)[0]
    assert "zebra is in the text fewer than 5 times" in first


def test_the_recommender_learns_from_its_tables(pair):
    outputs = pair.run(run_script, "recommender.py", "--steps", 150)
    assert float(re.search(r"test AUC (\S+)", outputs[0])[1]) > 0.75
    first, second = re.findall(r"weight digest: (\w+)", "".join(outputs))
    assert first == second
