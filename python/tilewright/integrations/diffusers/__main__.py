"""Says whether the installed diffusers is served."""

import diffusers
import torch

from tilewright.integrations._survey import survey
from tilewright.integrations.diffusers import _log, accelerate


def _attempt() -> None:
    with torch.device("meta"):
        models = diffusers.FluxTransformer2DModel(), diffusers.QwenImageTransformer2DModel()
    for model in models:
        accelerate(model)


survey(_attempt, _log, "by tilewright.integrations.diffusers.accelerate")
