"""`python -m tilewright` tells the truth about this machine, and fails when it should."""

import inspect
import re
from dataclasses import replace

import pytest
import torch

import tilewright
from tests import harness
from tilewright._cli import samples
from tilewright._cli.main import main
from tilewright._runtime import native
from tilewright._runtime.backend import Declined

ENGINES = ["vllm", "sglang", "transformers", "peft", "diffusers", "fla"]
NOT_OPS = {"set_batch_invariant", "warmup"}
OPS = {name for name in tilewright.__all__ if inspect.isfunction(getattr(tilewright, name))}
OPS = OPS - NOT_OPS | {"gemm_int4"}  # which `gemm` calls


def as_a_user(*arguments):
    """The output of the command in a process with no GPU and none of the optional packages."""
    code = (
        "import runpy, sys; "
        f"sys.modules |= dict.fromkeys({['kernels', 'matplotlib', 'triton', *ENGINES]});"
        "runpy.run_module('tilewright', run_name='__main__')"
    )
    return harness.run_python(code, *arguments, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")


def demo_rows(output):
    """(op, back end, verdict) for each row."""
    return re.findall(r"^(\w+) .* (\w+) +[\d,.]+ +\S+  (ok|WRONG)$", output, re.MULTILINE)


def test_the_demo_checks_every_op_on_the_cpu_and_says_so():
    output = as_a_user("demo")
    assert "Running on the CPU (no GPU was found)" in output
    assert sorted(demo_rows(output)) == [(op, "torch", "ok") for op in sorted(OPS)]


def test_info_gives_each_back_end_a_verdict():
    facts, *sections, engines = as_a_user("info").split("\n\n")
    assert re.findall(r"(\w+) +not installed", engines) == ENGINES
    assert tilewright.__version__ in facts
    assert {section.split()[0] for section in sections} == OPS
    for section in sections:
        assert "cuda    no: it needs an NVIDIA GPU, and the tensors are on cpu" in section
        assert "triton  no: triton is not installed" in section
        assert "torch   yes, the default" in section


@pytest.mark.gpu
def test_every_back_end_serves_the_gpu(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert torch.cuda.get_device_name() in output
    backends = ("cuda", "triton", "torch")
    assert set(demo_rows(output)) == {(op, backend, "ok") for op in OPS for backend in backends}
    assert main(["info"]) == 0
    assert capsys.readouterr().out.count("cuda    yes, the default") == len(OPS)


@pytest.mark.parametrize("make", list(samples.makers()))
def test_a_sample_fails_its_check_until_it_is_called(make, device):
    sample = make(device, small=True)
    assert not sample.error() <= sample.tolerance
    assert sample.attempt("torch") is None
    assert sample.error() <= sample.tolerance


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_wrong_result_fails_the_demo(value, monkeypatch, capsys):
    right = next(samples.makers())

    def wrong(device, *, small):
        sample = right(device, small=small)
        return replace(sample, call=lambda backend: sample.outputs[0].fill_(value))

    monkeypatch.setattr(samples, "makers", lambda: [wrong])
    assert main(["demo", "--device", "cpu"]) == 1
    assert {verdict for _, _, verdict in demo_rows(capsys.readouterr().out)} == {"WRONG"}


def test_bad_input_is_not_taken_for_a_refusal(device):
    with pytest.raises(ValueError, match="backend must be"):
        next(samples.makers())(device, small=True).attempt("fast")


def test_info_says_why_it_cannot_compile(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(samples, "makers", list)
    assert main(["info"]) == 0
    assert "cannot compile: no nvcc was found in CUDA_HOME" in capsys.readouterr().out


def test_build_goes_on_after_a_failure_and_reports_it(monkeypatch, tmp_path, capsys):
    def build(family, *, verbose):
        assert verbose
        if family == "first":
            raise Declined("no nvcc was found")
        return tmp_path / family

    monkeypatch.setattr(native, "families", lambda: ["first", "second"])
    monkeypatch.setattr(native, "build", build)
    assert main(["build"]) == 1
    output = capsys.readouterr()
    assert "first: no nvcc was found" in output.err
    assert str(tmp_path / "second") in output.out
    assert main(["build", "second"]) == 0


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tilewright {tilewright.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["build", "lorra"], "must be .*lora.* got 'lorra'"),
        (["cache", "clean"], "invalid choice: 'clean'"),
        (["demo", "--device", "cuda:99"], "must be cpu.* got 'cuda:99'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.search(message, capsys.readouterr().err)
