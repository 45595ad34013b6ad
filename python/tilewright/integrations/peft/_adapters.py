"""Reads the adapters of one layer."""

from collections.abc import Sequence
from typing import NamedTuple

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tilewright import LORA_MAX_RANK
from tilewright.integrations.peft._watch import Watch


class Adapters(NamedTuple):
    """Parallel lists, with an entry for each adapter that is just `scale * B @ A`."""

    slots: list[int]
    scales: list[float]
    a: list[Tensor]
    b: list[Tensor]
    others: dict[str, str]  # of each other adapter, why it is not


def read_adapters(
    layer: LoraLayer, names: Sequence[str], watch: Watch, experts: int = 1
) -> Adapters:
    """Those of `names` that `layer` has. An adapter's slot is its place in `names`."""
    downs, ups, dropouts = map(watch.table, (layer.lora_A, layer.lora_B, layer.lora_dropout))
    variants, scales = watch.table(layer, "lora_variant"), watch.table(layer, "scaling")
    watch.table(layer, "use_dora")  # which the layer's own forward refuses
    found = Adapters([], [], [], [], {})
    for slot, name in enumerate(names):
        if name not in downs:
            continue
        a, b = watch.weight(downs[name]), watch.weight(ups[name])
        dropout, scale = dropouts[name], scales[name]
        may_drop = type(dropout) is not nn.Identity and dropout is not None
        if name in variants:
            found.others[name] = f"is a variant, {type(variants[name]).__name__}"
        elif a is None or b is None:
            found.others[name] = "has lora_bias, hooks, or wrapped or offloaded weights"
        elif may_drop and dropout.training:
            found.others[name] = "has dropout in training mode; call model.eval()"
        elif a.shape[0] > LORA_MAX_RANK * experts:
            found.others[name] = f"has a rank above {LORA_MAX_RANK}"
        else:
            found.slots.append(slot)
            found.scales.append(float(scale))
            found.a.append(a)
            found.b.append(b)
            if may_drop:
                watch.dropouts.append(dropout)
            if type(scale) is not float and isinstance(scale, Tensor):  # hot-swapped in place
                watch.blind = True
    if found.others:
        watch.blind = True
    return found
