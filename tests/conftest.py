import pytest
import torch
from hypothesis import HealthCheck, settings

from monofast.ops.cpu import native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

TARGETS = [*native.instruction_sets(), *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=TARGETS)
def device(request):
    """Runs a test on every instruction set of this processor, and on the GPU if there is one."""
    if request.param == "cuda":
        yield "cuda"
        return
    before = native.instruction_set()
    native.use_instruction_set(request.param)
    yield "cpu"
    native.use_instruction_set(before)


@pytest.fixture
def threads():
    """Call it to set torch's thread count for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
