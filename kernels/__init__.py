"""The oracles and the cases of every family.

Hugging Face's `kernels`, which transformers imports, has the same name. Where that is installed, it
takes this module's place, and this folder joins its search path, so that both can be imported.
"""

import sys
from importlib import metadata, util


def _share_the_name(namesake: metadata.Distribution) -> None:
    folder = namesake.locate_file(__name__)
    spec = util.spec_from_file_location(
        __name__, f"{folder}/__init__.py", submodule_search_locations=[str(folder), *__path__]
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[__name__] = util.module_from_spec(spec)
    spec.loader.exec_module(module)


if _namesake := next(iter(metadata.distributions(name=__name__)), None):
    _share_the_name(_namesake)
