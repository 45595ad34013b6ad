"""The class that vLLM builds as its punica wrapper."""

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from tilewright.integrations.vllm._punica import Punica

# The plug-in patches the platform object, so its class still names vLLM's own wrapper.
_Replaced = resolve_obj_by_qualname(type(current_platform).get_punica_wrapper())


class TilewrightPunicaWrapper(Punica, _Replaced):  # type: ignore[misc,valid-type]
    pass
