import pytest

from kernels.indexer.inputs import Case, make_inputs


@pytest.fixture
def inputs(device):
    """Of a small call of the prolog."""
    return make_inputs(Case(), device)
