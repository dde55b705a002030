"""Every Python block of the README and the manual: whole programs run, and fragments parse."""

import ast
import builtins
import re
import symtable

import pytest

from tests.docs.pages import blocks_of, missing_lines, python_blocks, start, usage_of

PROGRAMS = [block for block in python_blocks() if block.file_name]
FRAGMENTS = [block for block in python_blocks() if not block.file_name]


def undefined_names(source):
    """The global names that the source reads and never binds."""
    module = symtable.symtable(source, "block", "exec")
    bound = {each.get_name() for each in module.get_symbols() if each.is_local()}

    def globals_read(scope):
        own = {each.get_name() for each in scope.get_symbols() if each.is_global()}
        return own.union(*map(globals_read, scope.get_children()))

    return globals_read(module) - bound - set(dir(builtins))


def looks_whole(source):
    """It imports, does something more, leaves nothing out and needs no name from elsewhere."""
    tree = ast.parse(source)
    imports = [isinstance(each, ast.Import | ast.ImportFrom) for each in tree.body]
    elides = any(
        isinstance(each, ast.Expr) and getattr(each.value, "value", None) is ...
        for each in ast.walk(tree)
    )
    # A lone statement under its imports shows a call, and is no program.
    return any(imports) and imports.count(False) > 1 and not elides and not undefined_names(source)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda block: block.file_name)
def test_a_whole_program_runs_and_prints_what_its_page_shows(host, tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    (tmp_path / program.file_name).write_text(program.text)
    command, shown = usage_of(program)
    assert shown, f"{program}: show the output in a text block under the command"

    output = start(host, command).succeeds()

    assert not missing_lines(shown, output), output
    losses = [re.findall(r"\bloss ([\d.]+)", text) for text in (shown, output)]
    if losses[0]:
        assert float(losses[1][-1]) < 2 * float(losses[0][-1]) + 0.1, "it has not learned"


@pytest.mark.parametrize("fragment", FRAGMENTS, ids=str)
def test_a_fragment_parses_and_is_no_whole_program(fragment):
    assert not looks_whole(fragment.text), (
        f"{fragment} looks like a whole program. Start it with a line such as '# train.py', and "
        "give its command in a later sh block, so that it is run."
    )


def test_the_readme_and_the_tutorial_have_programs_that_are_found():
    assert {"README.md", "tutorial.md"} <= {program.page.name for program in PROGRAMS}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda block: block.file_name)
def test_a_program_that_lost_its_file_name_would_be_noticed(program):
    assert looks_whole(program.text.partition("\n")[2])


def test_a_program_without_a_command_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\npython a.py\n```\n\n```python\n# a.py\nprint(1)\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:5: no later sh block runs a\.py"):
        usage_of(blocks_of(page)[1])


def test_shown_output_may_differ_only_in_figures_and_omissions():
    output = "[server 0] 12:00 info: saved step 7\n[worker 1] digest 0123456789abcdef\n"
    shown = "[server 0] ... saved step 116\n...\n[worker 1] digest f30e9fdcc9ffe941\nloss 0.5\n"
    assert missing_lines(shown, output) == ["loss 0.5"]
