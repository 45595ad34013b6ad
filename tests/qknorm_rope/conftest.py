import pytest

from tests.qknorm_rope.support import step_on


@pytest.fixture
def step(backend):
    return step_on(backend)
