"""Every public name is documented, its example runs, and the API page is up to date."""

import doctest
import inspect
import re

import pytest
import torch
from torch import nn

import monofast as mf
from docs import make_api


def test_the_api_page_is_what_the_docstrings_give():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "python -m docs.make_api"


def test_the_api_page_has_every_public_name():
    public = [getattr(module, name) for module in (mf, mf.ops) for name in module.__all__]
    assert {*public} - {mf.ops} == {*map(make_api.find, make_api.NAMES)}


@pytest.mark.parametrize("name", make_api.NAMES)
def test_the_docstring_is_complete(name):
    public = make_api.find(name)
    text = inspect.getdoc(public)
    described = re.findall(r"^    \**(\w+): ", text, re.MULTILINE)
    assert set(inspect.signature(public).parameters) - {"curves"} <= set(described)
    if inspect.isfunction(public):
        assert "\nReturns:\n" in text and "\nRaises:\n" in text


@pytest.mark.parametrize("name", make_api.NAMES)
def test_the_example_runs(name):
    text, names = inspect.getdoc(make_api.find(name)), {"torch": torch, "nn": nn, "mf": mf}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
