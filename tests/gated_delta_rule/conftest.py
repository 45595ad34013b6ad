import pytest

from tests.gated_delta_rule.support import step_on


@pytest.fixture
def step(backend):
    return step_on(backend)
