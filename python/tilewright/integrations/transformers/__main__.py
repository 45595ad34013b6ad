"""Says whether the installed transformers is served."""

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

from tilewright.integrations._survey import survey
from tilewright.integrations.transformers import _log, accelerate
from tilewright.integrations.transformers._models import MODEL_TYPES


def _attempt() -> None:
    for kind, options in MODEL_TYPES.items():
        if kind in CONFIG_MAPPING:
            with torch.device("meta"):
                model = AutoModel.from_config(AutoConfig.for_model(kind, **options))
            accelerate(model)


survey(_attempt, _log, "by tilewright.integrations.transformers.accelerate")
