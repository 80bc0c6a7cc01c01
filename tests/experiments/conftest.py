import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def one_thread(threads):
    """The commands set one thread; this restores the count after them."""
    threads(1)


@pytest.fixture
def data():
    if "MONOFAST_DATA" not in os.environ:
        pytest.skip("MONOFAST_DATA does not name the data folder")
    return Path(os.environ["MONOFAST_DATA"])
