"""Where the suites run, and on which back ends.

TILEWRIGHT_TEST_DEVICE    cpu (the default), cuda or npu
TILEWRIGHT_TEST_BACKENDS  what the `backend` fixture forces: by default torch,triton on a CPU and
                          triton,cuda on a GPU
--full-grid               run the parameter grids whole, not a sample
--backend-tests-only      leave out the tests that force none of those back ends

On a CPU, Triton kernels run in the interpreter. That is a choice for the whole process, so the
suites named *compile_test.py, which need the compiler, run only apart from the others.
"""

import fcntl
import os

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.integrations.support", "tests.harness")

from tests.harness import settings  # noqa: E402

_MARKERS = {
    "gpu": "needs a GPU",
    "backends(*names)": "applies to these back ends only",
    "also_on(group)": "runs on further cases of a `Contract`",
    "sanitizer": "small, and free of graphs and torch.compile: for compute-sanitizer",
}
_MAX_CACHED_BYTES = 1 << 30

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full-grid", action="store_true", help="run the parameter grids whole")
    parser.addoption("--backend-tests-only", action="store_true", help="leave out all others")


def pytest_configure(config):
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("filterwarnings", "ignore:::triton.runtime.interpreter")
    settings.full_grid = config.getoption("--full-grid")
    if settings.DEVICE not in ("cpu", "cuda", "npu"):
        raise pytest.UsageError(
            f"TILEWRIGHT_TEST_DEVICE is {settings.DEVICE}: use cpu, cuda or npu"
        )
    if settings.DEVICE == "npu" and not (hasattr(torch, "npu") and torch.npu.is_available()):
        raise pytest.UsageError("TILEWRIGHT_TEST_DEVICE is npu, and torch finds no NPU")
    if settings.ON_GPU and not torch.cuda.is_available():
        raise pytest.UsageError("TILEWRIGHT_TEST_DEVICE is cuda, and torch finds no GPU")
    if not settings.ON_GPU and not all("compile_test.py" in path for path in config.args):
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1" and "triton" in settings.BACKENDS:
        from tests.harness.interpreter import skip_repeated_work

        skip_repeated_work()
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("backends")
        served = set(getattr(metafunc.cls, "backends", settings.BACKENDS))
        served &= set(only.args if only else served)
        metafunc.parametrize("backend", [name for name in settings.BACKENDS if name in served])


def _forces_a_backend(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") in settings.BACKENDS


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backend-tests-only"):
        config.hook.pytest_deselected(items=[x for x in items if not _forces_a_backend(x)])
        items[:] = filter(_forces_a_backend, items)
    for item in items:
        if item.get_closest_marker("gpu") and not settings.ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs TILEWRIGHT_TEST_DEVICE=cuda"))


def pytest_sessionfinish(session, exitstatus):
    """A run in which everything was skipped has shown nothing."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus != 0 or reporter is None or hasattr(session.config, "workerinput"):
        return
    if reporter.stats.get("skipped") and not reporter.stats.get("passed"):
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.fixture(scope="session")
def device():
    return torch.device("cpu") if settings.DEVICE == "cpu" else torch.device(settings.DEVICE, 0)


@pytest.fixture
def interpreted(backend):
    """Triton's interpreter takes tens of milliseconds for each block of a launch."""
    return backend == "triton" and not settings.ON_GPU


@pytest.fixture(autouse=True)
def _seeded_and_frugal():
    """Each test has the same data in any order, and leaves the GPU's memory to other workers."""
    torch.manual_seed(0)
    yield
    if settings.ON_GPU and torch.cuda.memory_reserved() > _MAX_CACHED_BYTES:
        torch.cuda.empty_cache()


@pytest.fixture
def plain_inductor():
    """Probing the CPU's vector instructions, and precompiling their headers, take half a minute."""
    from torch._inductor import config

    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield


@pytest.fixture
def much_memory(tmp_path_factory):
    """For a test that allocates gigabytes: workers take turns."""
    with open(tmp_path_factory.getbasetemp().parent / "much_memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if settings.ON_GPU:
            torch.cuda.empty_cache()


@pytest.fixture
def sm90():
    """Triton launches on CPU tensors compile for Hopper and do not run. Yields the kernels."""
    from tests.harness import compilation

    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs Triton's compiler: run the compile suites apart from the others")
    with compilation.compile_only(90) as kernels:
        yield kernels
