"""What only the Ascend back end of the delta rule must do."""

from unittest import mock

import pytest

from kernels.gated_delta_rule.cases import Case
from tests import harness
from tests.gated_delta_rule import net_support
from tests.gated_delta_rule.support import FP32, check, make, planned, run, step_on
from tilewright._runtime import ascend

pytestmark = pytest.mark.backends("ascend")


def test_the_simulator_runs_only_when_it_is_forced(backend, device):
    inputs = make("plain", device)
    with mock.patch.object(ascend.Kernels, "launch", autospec=True) as launch:
        run(None, **inputs)
        assert launch.called == (device.type == "npu")
        run(backend, **inputs)
    assert [call.args[1] for call in launch.call_args_list[-2:]] == ["state_pass", "output"]


@pytest.mark.parametrize("name", ["prefill", "step"])
def test_the_delta_net_runs_the_rules_kernels(backend, device, name):
    launch = ascend.Kernels("gated_delta_rule", device).launch
    with mock.patch.object(ascend.Kernels, "launch", side_effect=launch) as spy:
        net_support.check(backend, net_support.make(name, device))
    assert {call.args[0] for call in spy.call_args_list} == {"state_pass", "output"}


def test_a_models_head_size_in_fp32(backend, device):
    case = Case((130, 0, 65), key_dim=128, value_dim=129, dtype=FP32)  # `make` shrinks 128 by 128
    check(step_on(backend), planned(make(case, device)))


@pytest.mark.parametrize("blocks", [1, 2, 24])
def test_the_count_of_cores_changes_no_bit(backend, device, blocks):
    inputs = make(Case((200, 3, 70), key_dim=72, value_dim=80), device)
    kernels = ascend.Kernels("gated_delta_rule", device)
    kernels.blocks = min(blocks, kernels.blocks) if device.type == "npu" else blocks
    expected, launch = run(backend, **inputs), kernels.launch
    with mock.patch.object(ascend.Kernels, "launch", side_effect=launch):
        harness.assert_same_bits(run(backend, **inputs), expected)
