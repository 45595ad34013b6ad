import pytest

from tools.serve_bench.oracles import import_without_fla


@pytest.hookimpl(trylast=True)  # the models import Triton, whose interpreter must be chosen first
def pytest_configure():
    import_without_fla()
