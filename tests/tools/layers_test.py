"""The lint of who may use whom finds each kind of violation, and lets the rest be."""

import pytest

from tools.layers import violations

OPS, ENGINES = "python/tilewright/ops/", "python/tilewright/integrations/"
LAWFUL = {
    "python/tilewright/__init__.py": "from .ops.a.api import op\n__all__ = ['op']",
    OPS + "a/api.py": "from .cuda import launch\nDeferred('tilewright.ops.a.triton.launch')",
    OPS + "a/triton/launch.py": "import triton\nfrom ..calls import Call",
    OPS + "a/sub/api.py": "from . import torch\nfrom ..plan import Plan",
    OPS + "a/sub/triton/launch.py": "import triton\nfrom ...triton import launch",
    OPS + "lora/linear/cuda/launch.py": "from tilewright.ops.gemm.cuda import launch",
    ENGINES + "x/b.py": "from tilewright import op\nfrom tilewright._runtime import checks",
    "csrc/common/cuda/host/python.h": "#include <pybind11/pybind11.h>",
    "csrc/a/cuda/binding.cc": '#include "csrc/common/cuda/host/python.h"',
    "csrc/b/cuda/tile.cuh": '#include "csrc/common/cuda/pipeline.cuh"',
}
PLANTED = [
    (ENGINES + "x/c.py", "from tilewright.ops.a.api import op", "public ops alone"),
    (ENGINES + "x/c.py", "def f():\n  from ..._runtime import dispatch", "public ops alone"),
    (ENGINES + "x/c.py", "import tilewright\ntilewright.ops.a", "public ops alone"),
    (ENGINES + "x/c.py", "from ..y import z", "never import each other"),
    ("python/tilewright/_cli/c.py", "import tilewright.integrations.x", "imports an integration"),
    ("python/tilewright/_runtime/c.py", "import_module('tilewright.ops.a')", "knows no op"),
    (OPS + "a/calls.py", "from ..b import calls", "only itself and the runtime"),
    (OPS + "lora/calls.py", "from ..gemm import calls", "only itself and the runtime"),
    (OPS + "lora/linear/calls.py", "from ...gemm.cuda import launch", "nor another back end"),
    (OPS + "a/torch.py", "import tilewright", "only itself and the runtime"),
    (OPS + "a/torch.py", "from . import api", "neither the API"),
    (OPS + "a/cuda/launch.py", "from ..torch import op", "nor another back end"),
    (OPS + "a/calls.py", "from .cuda import launch", "nor another back end"),
    (OPS + "a/sub/cuda.py", "from .torch import op", "nor another back end"),
    (OPS + "a/sub/api.py", "from .triton import launch", "import Triton"),
    (OPS + "a/plan.py", "from .triton import launch", "import Triton"),
    (OPS + "a/calls.py", "import triton.language", "import Triton"),
    (OPS + "a/calls.py", "from kernels.a import reference", "not shipped"),
    ("kernels/a/reference.py", "from tilewright import op", "oracles never"),
    ("csrc/a/cuda/k.cu", '#include "csrc/b/cuda/tile.cuh"', "only itself and common"),
    ("csrc/a/cuda/k.cu", '#include "../../b/cuda/tile.cuh"', "only itself and common"),
    ("csrc/common/cuda/k.h", "#include <csrc/b/cuda/tile.cuh>", "sees no family"),
    ("csrc/a/cuda/k.cu", '#include "csrc/a/ascend/k.h"', "never include each other"),
    ("csrc/a/cuda/k.cu", '#include "tests/k.h"', "not shipped"),
    ("csrc/a/cuda/k.cu", "#include <Python.h>", "sees Python"),
    ("csrc/a/cuda/k.cu", '#include "csrc/common/cuda/host/python.h"', "sees Python"),
]


@pytest.mark.parametrize(("file", "text", "rule"), PLANTED)
def test_a_planted_violation_is_the_only_one_found(file, text, rule, tmp_path):
    for name, content in (LAWFUL | {file: text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    (found,) = violations(tmp_path)
    assert found.startswith(f"{file}:{len(text.splitlines())}: ") and rule in found
