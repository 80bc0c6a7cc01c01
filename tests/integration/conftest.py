import pytest
import torch

from tests.integration.ranks import Ranks


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("error:PrimalDual.step found no backward pass"))


@pytest.fixture(autouse=True)
def small_and_fresh(threads):
    threads(1)
    yield
    torch.compiler.reset()


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("ranks")) as started:
        yield started
