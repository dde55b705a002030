"""The API pages of docs/reference cover the whole package. python.md is made from docstrings."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import shardstep

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "docs" / "reference"
# Read and not imported, since each would import its framework.
INTEGRATIONS = sorted((ROOT / "worker/python/shardstep/integrations").glob("[!_]*.py"))


def public_members(cls):
    """Methods and properties that Shardstep defines, in `cls` or in a base."""
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] == "shardstep":
            for name, member in vars(base).items():
                if not name.startswith("_") and (callable(member) or isinstance(member, property)):
                    yield name, member


@pytest.mark.parametrize("name", shardstep.__all__)
def test_a_public_name_and_its_members_have_docstrings(name):
    value = getattr(shardstep, name)
    assert value.__doc__
    assert not value.__doc__.startswith(f"{name}("), "a dataclass made this one up"
    if inspect.isclass(value):
        assert [each for each, member in public_members(value) if not member.__doc__] == []


@pytest.mark.parametrize("path", INTEGRATIONS, ids=lambda path: path.stem)
def test_an_integration_and_its_classes_have_docstrings(path):
    module = ast.parse(path.read_text())
    for node in [module, *(each for each in module.body if isinstance(each, ast.ClassDef))]:
        assert ast.get_docstring(node), getattr(node, "name", path.name)


def test_the_python_page_has_every_public_name_once():
    listed = re.findall(r"^::: shardstep\.(\S+)$", (REFERENCE / "python.md").read_text(), re.M)
    modules = ["integrations", *(f"integrations.{path.stem}" for path in INTEGRATIONS)]
    assert sorted(listed) == sorted([*shardstep.__all__, *modules])


def test_every_setting_is_in_the_docstring_and_on_the_settings_page():
    arguments = list(inspect.signature(shardstep.DistributedOptimizer).parameters)
    docstring = inspect.getdoc(shardstep.DistributedOptimizer)
    assert re.findall(r"^    ([a-z_]+): ", docstring, re.M) == arguments
    rows = re.findall(r"^\| `(\w+)` \|", (REFERENCE / "settings.md").read_text(), re.M)
    assert set(rows) == set(arguments) - {"model", "optimizer"}


def test_the_errors_page_has_every_error_with_its_code():
    rows = re.findall(r"^\| `(\w+)`[^|]*\| (\d+) \|", (REFERENCE / "errors.md").read_text(), re.M)
    errors = [name for name in shardstep.__all__ if name.endswith("Error")]
    assert dict(rows) == {name: str(getattr(shardstep, name).exit_code) for name in errors}
