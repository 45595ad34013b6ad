"""`Int4Weights`: packing, checkpoints, pickles, and what they refuse."""

import hashlib
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import tilewright
from kernels.gemm import bounds, int4_cases
from kernels.gemm.int4_cases import Case, make_inputs
from tests import harness
from tests.gemm.int4_support import pack
from tilewright import GemmConfig, Int4Weights
from tilewright.ops.gemm.int4 import layout

CPU, CASE = torch.device("cpu"), Case(3, 72, 192, 64, is_reordered=True)
GPTQ = ["autogptq", "gptqmodel_gptq", "gptqmodel_gptq_v2"]
CHECKPOINTS = [*GPTQ, "autoawq", "compressed_zeros", "compressed_channel", "compressed_order"]


def checkpoint(name, device=CPU):
    path = Path(__file__).with_name("int4_checkpoints") / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).to(device) for key in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()["quantization_config"])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_the_weight_that_its_writer_reads(name, backend, device):
    tensors, config = checkpoint(name, device)
    packed, expected = Int4Weights.from_checkpoint(tensors, config, "layer."), tensors["expected"]
    assert torch.equal(packed.dequantize(), expected)
    dense = {"a": torch.randn(4, len(expected), device=device).to(packed.dtype), "b": expected}
    got = tilewright.gemm(dense["a"], packed, backend=backend)
    harness.assert_within(got, bounds.exact(dense, got.dtype), bounds.error_bound(dense, got.dtype))


def test_scales_take_the_dtype_that_is_asked_for():
    tensors, config = checkpoint("autoawq")
    packed = Int4Weights.from_checkpoint(tensors, config, "layer.", dtype=torch.bfloat16)
    assert packed.dtype == torch.bfloat16
    torch.testing.assert_close(packed.dequantize().half(), tensors["expected"], rtol=2**-7, atol=0)


def _scheme(packing, **weights):
    return {"config_groups": {"group_0": {"format": packing, "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("autogptq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("autogptq", {"quant_method": None}, "None"),
        ("autogptq", {"bits": 8}, "8"),
        ("autogptq", {"is_marlin_format": True}, "True"),
        ("gptqmodel_gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptqmodel_gptq", {"format": "gptq_p"}, "'gptq_p'"),
        ("gptqmodel_gptq", {"pack_dtype": "int16"}, "'int16'"),
        ("autoawq", {"version": "GEMV"}, "'GEMV'"),
        ("autoawq", {"backend": "llm-awq"}, "'llm-awq'"),
        ("compressed_zeros", {"format": "marlin-24"}, "marlin-24 int4"),
        ("compressed_zeros", _scheme(None, num_bits=8), "pack-quantized int8"),
        ("compressed_zeros", _scheme("nvfp4", num_bits=4, type="float"), "nvfp4 float4"),
    ],
)
def test_any_other_packing_is_refused_by_name(name, change, named):
    tensors, config = checkpoint(name)
    with pytest.raises(ValueError, match=rf"^Int4Weights.from_checkpoint: config.* got {named}$"):
        Int4Weights.from_checkpoint(tensors, config | change, "layer.")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("autogptq", "g_idx"),
        ("autoawq", "qzeros"),
        ("compressed_zeros", "weight_zero_point"),
        ("compressed_order", "weight_g_idx"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen_is_named(name, key):
    tensors, config = checkpoint(name)
    cut = tensors.pop(f"layer.{key}")[1:]
    with pytest.raises(ValueError, match=f"has 'layer.{key}'"):
        Int4Weights.from_checkpoint(tensors, config, "layer.")
    with pytest.raises(ValueError, match=f"layer.{key} must be of shape"):
        Int4Weights.from_checkpoint(tensors | {f"layer.{key}": cut}, config, "layer.")


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("codes", torch.Tensor.int, TypeError, "codes must be torch.uint8"),
        ("codes", lambda x: x + 1, ValueError, "codes must be from 0 to 15, got 16"),
        ("codes", lambda x: x[:-2], ValueError, "scales must be one row, or .* 190, got 3 rows"),
        ("scales", torch.Tensor.float, TypeError, "scales must be torch.float16 or"),
        ("scales", lambda x: x.T, ValueError, "scales must be of shape"),
        ("scales", lambda x: x - 2.0**26, ValueError, r"scales must be below 2\^26"),
        ("zeros", lambda x: x[:1], ValueError, "zeros must be of shape"),
        ("zeros", lambda x: x + 16, ValueError, "zeros must be from 0 to 15"),
        ("group_index", lambda x: x // 2, ValueError, "group_index must be each group's number 64"),
    ],
)
def test_pack_refuses(name, spoil, error, message):
    inputs = make_inputs(CASE, CPU)
    with pytest.raises(error, match=f"^Int4Weights.pack: {message}"):
        pack(inputs | {name: spoil(inputs[name])})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.zeros(3, 192).half()}, TypeError, "a must be torch.bfloat16"),
        ({"a": torch.zeros(3, 190).bfloat16()}, ValueError, r"a must be of shape \[M, 192\]"),
        ({"out": torch.zeros(3, 70)}, ValueError, r"out must be of shape \[3, 72\]"),
        ({"out": torch.zeros(3, 72), "out_dtype": torch.half}, TypeError, "out_dtype must be"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be"),
        ({"alpha": 2}, ValueError, "left out with Int4Weights"),
        ({"scale_b": torch.ones(())}, ValueError, "left out with Int4Weights"),
        ({"config": GemmConfig()}, ValueError, "left out with Int4Weights"),
    ],
)
def test_gemm_refuses(change, error, message):
    inputs = make_inputs(CASE, CPU)
    with pytest.raises(error, match=message):
        tilewright.gemm(**{"a": inputs["a"], "b": pack(inputs)} | change)


def test_an_order_that_changes_nothing_is_not_stored():
    inputs = make_inputs(CASE, CPU)
    inputs["group_index"].copy_(inputs["group_index"].sort()[0])
    packed = pack(inputs)
    assert packed.order is None
    assert torch.equal(packed.dequantize(), int4_cases.weight(inputs).bfloat16())


def test_saved_weights_load_on_any_device(device):
    inputs, file = make_inputs(CASE, device), io.BytesIO()
    torch.save(pack(inputs), file)
    file.seek(0)
    with torch.serialization.safe_globals([Int4Weights]):
        loaded = torch.load(file, map_location="cpu").to(device)
    assert torch.equal(loaded.dequantize(), int4_cases.weight(inputs).bfloat16())


def test_a_pickle_of_another_layout_is_refused(monkeypatch):
    saved = pickle.dumps(pack(make_inputs(CASE, CPU)))
    monkeypatch.setattr(layout, "VERSION", 2)
    with pytest.raises(ValueError, match=r"saved in layout 1, .* reads layout 2; pack them again"):
        pickle.loads(saved)


def test_the_layout_changes_only_with_its_version():
    packed = Int4Weights.from_checkpoint(*checkpoint("compressed_zeros"), "layer.")
    digest = hashlib.sha256(bytes(packed.records.flatten().tolist())).hexdigest()[:16]
    assert (layout.VERSION, digest) == (1, "da3525364c9c26c9")
