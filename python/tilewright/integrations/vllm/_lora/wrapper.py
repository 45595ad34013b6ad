"""The class that vLLM builds as its punica wrapper, and its trial against vLLM's own."""

import torch
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations.vllm._lora import layers, trials
from tilewright.integrations.vllm._lora.punica import Punica

# The plug-in patches the platform object, so its class still names vLLM's own wrapper.
_Replaced = resolve_obj_by_qualname(type(current_platform).get_punica_wrapper())


class TilewrightPunicaWrapper(Punica, _Replaced):  # type: ignore[misc,valid-type]
    pass


def require_compatible(device: torch.device) -> None:
    """Raises unless this release calls its wrapper as we expect, and gets what we give."""
    for method in layers.SERVED:
        ours, theirs = (named_parameters(getattr(kind, method)) for kind in (Punica, _Replaced))
        theirs = [name for name in theirs if name != "buffer"]  # which vLLM itself refuses
        if theirs != ours[: len(theirs)]:
            raise Incompatible(f"{method} takes ({', '.join(theirs[1:])})")
    layers.require_known_keywords()
    trials.require_same_dense(TilewrightPunicaWrapper, _Replaced, device)
