"""What serves a GEMM on a Hopper where the first choice cannot. Deciding needs no GPU."""

import pytest
import torch

import tilewright
from tests.harness import batch_invariant, hopper
from tilewright._cli import samples
from tilewright._cli.main import main
from tilewright._cli.samples.gemm import MAKERS
from tilewright._runtime import native, native_toolchain
from tilewright._runtime.backend import DoesNotFit, Unavailable, do_nothing
from tilewright.ops.gemm.calls import GemmCall
from tilewright.ops.gemm.cuda import launch as cuda
from tilewright.ops.gemm.cuda import library


@pytest.fixture(autouse=True)
def _on_a_hopper():
    with hopper.pretend():
        yield


def prepare(m, n=4096, k=4096):
    a, weight, out = (torch.empty(x, dtype=torch.bfloat16) for x in ((m, k), (n, k), (m, n)))
    return cuda.gemm(GemmCall(a, weight.T, None, out, None, None, None, 1.0, 0.0, 0, False, None))


def hold_clusters_of(blocks, monkeypatch):
    """Returns a list that gains each choice that is tried."""
    tried = []

    def bind(call, choice):
        tried.append(choice)
        if choice.cluster > blocks:
            raise DoesNotFit("it cannot hold the cluster")
        return do_nothing

    monkeypatch.setattr(library, "prebuilt", lambda: None)
    monkeypatch.setattr(cuda, "bind", bind)
    return tried


@pytest.mark.parametrize(("m", "n", "blocks"), [(8, 1024, 2), (8, 1024, 1), (4096, 4096, 1)])
def test_a_cluster_that_does_not_fit_gives_way_to_a_smaller_one(m, n, blocks, monkeypatch):
    tried = hold_clusters_of(blocks, monkeypatch)
    assert prepare(m, n) is do_nothing
    assert tried[0].cluster > blocks >= tried[-1].cluster


@pytest.mark.parametrize(("m", "n"), [(4096, 4096), (8, 1024)])
def test_in_batch_invariant_mode_the_smaller_one_has_the_same_split(m, n, monkeypatch):
    tried = hold_clusters_of(1, monkeypatch)
    with batch_invariant():
        assert prepare(m, n) is do_nothing
    assert len(tried) > 1 and len({choice.splits * choice.runs for choice in tried}) == 1


def test_where_nothing_fits_the_next_back_end_serves(monkeypatch):
    tried = hold_clusters_of(0, monkeypatch)
    a = torch.ones(24, 136, dtype=torch.bfloat16)
    assert tilewright.gemm(a, a.T).eq(136).all()
    assert tried[-1].cluster == 1


@pytest.fixture
def source_install(tmp_path, monkeypatch):
    """With an empty cache, and a toolchain that is never run."""
    toolchain = native_toolchain.Toolchain(tmp_path, tmp_path, (), "")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "_PACKAGE", tmp_path)
    monkeypatch.setattr(library, "_IN_WHEEL", tmp_path / "absent")
    monkeypatch.setattr(native_toolchain, "cutlass", lambda: native_toolchain.Headers(tmp_path, ""))
    library.prebuilt.cache_clear()
    yield toolchain
    library.prebuilt.cache_clear()


@pytest.mark.parametrize(
    ("has_nvcc", "reason"), [(True, "not compiled yet"), (False, "no nvcc was found")]
)
def test_a_call_and_info_give_the_same_remedy(
    has_nvcc, reason, source_install, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if has_nvcc:
        monkeypatch.setattr(native_toolchain, "find", lambda: source_install)
    with pytest.raises(Unavailable, match=f"{reason}.* `python -m tilewright build`") as refusal:
        prepare(16)
    monkeypatch.setattr(samples, "makers", lambda: MAKERS)
    assert main(["info", "--device", "cpu"]) == 0
    assert f"cuda    no: {refusal.value}\n" in capsys.readouterr().out
