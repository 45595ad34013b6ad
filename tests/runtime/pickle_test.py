"""Pickles name only public classes, and the changelog's recipe loads those of 0.1."""

import base64
import io
import pickle
import re
import zlib

import torch

import tilewright

# What 0.1 pickled of the two objects that `assert_whole` describes, compressed.
OLD = """
eNrdlc9P2zAUx/OrFLWA0A6TQJq0y6TuEpVSSjkh0YlpitYxdlguyAqOaTzcpHYcGJMqlQNom3LDu+0P2L+2P2ESh70kDAqiU48b
iZL4PX/98vzxkz2yvg1ntfxKH0vKyLGgvUDaPdLv2zgKD2hPpZWXYHUK40I9P1VDVUutTK266UwsvR6JoVXGLIklEdCcjXFA/CQX
VD2Mk37CPBllXeV4wKhEh8ox07mrNupHPlEQigjqMZVaOLNrjnbnNh1NqmQ/XR7LlIY++UiEfUwyM1bpwqvC8/7KcZ1xacA8Gqp0
6Z7RCHuMweDSTq65APkc5IsDGyUgh55HSJD9hDIfSRLGkUBHjVw2X8hi+AAHlS4iFnk+OhBRH+2fSJIl0LkcGV8r7PL79q+nH37s
LNkj4/VPE95DrtXcRYA/EJGMcMTQERExjUKug8Cdhx4AJBlBJPSpF3Ljs1sBpzwZEBTTTyTm5pBbNbcEzjiIhOQlx3BNsGgo+Yxj
uVYWIwp7vOxYSQL/rLnlTFzkyzWc51/pBJ54V/gqXHcXQLLRXKmvtdv1jfpqs9HkRVg8SLjpGF3JrbcQbI9r92l1zzaKqtJ0XZ2p
XQWrpzvGuXIMRz9XX9IqTJYRLGGuALf6RvhEEP8FxTJbsF0lYUywXAuebJm6pv3z+LZh0eVkfu31xtT8Mu0YP5j8Zvb8oZjzA5YZ
xeDZLVLG/0BqK0e10poIq7naqE8LK9eOwRpt3oAaL7c7oLSHAWq91b4FSv8LqEwLoPRrUDeYHng9rTVWWtPWU66dUE/GGWA6e6iQ
Wq2pd/hcOy2kbleqUzjamXcSJRIO2DwhcAw8fEh8tQfn+bmyfwOefoRs
"""


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        old = r"^tilewright\.(gemm|indexer)\._?"
        return super().find_class(re.sub(old, r"tilewright.ops.\1.", module), name)


def assert_whole(config, weights):
    assert config == tilewright.GemmConfig(split_k=3)
    assert weights.plain.wk.tolist() == [[1, 1]]


def test_an_old_pickle_loads_and_is_saved_again_under_public_names():
    objects = Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(OLD)))).load()
    assert_whole(*objects)
    plans = tilewright.LoraPlan(1, 2, "cpu"), tilewright.GatedDeltaPlan(1, 5, "cpu")
    plans[1].update([0, 5])
    assert b"tilewright." not in pickle.dumps((*objects, *plans))
    torch.save((*objects, *plans), file := io.BytesIO())
    with torch.serialization.safe_globals([*map(type, objects + plans)]):
        *objects, _, delta = torch.load(io.BytesIO(file.getvalue()))
    assert_whole(*objects)
    assert delta.tables.cu_seqlens.tolist() == [0, 5]
