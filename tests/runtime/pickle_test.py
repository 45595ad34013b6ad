"""Pickles name only public classes, and the changelog's recipe loads those of the old layout."""

import base64
import io
import pickle
import re
import zlib

import torch

import tilewright

# What the old layout pickled of the four objects that `assert_whole` describes, compressed.
OLD = """
eNrtl29r20Ycx/XH/+Y0wYzRkQ1GYTC8J8aWFSV+VEhKu6Ity7rB/CQcF+lqaZF1lnRqm0HAfZCyDT3r7dlewN7aXsKgsP1OslI5
s4IobCzBCnLuzl+fTp/vV3e6ee3X+YdSehzzbnKXuR55HroTh/UmZDrtWdR/6k540n4EtYOs8pp//pKfg7om1PwwaUQMT0gEpabl
xREjIRRbkeUQO04FG9iy4mnsYUbFV81o5rkMnXJTTe4symhKbcKhKxK62ONJzRL1rild+VNNifH4JPmgMFKPhrg387DPk9aXUD4S
xctRvjfFL5CQRNyUk7aoMXpKfKgqSbNQbiCGT2C8yR0YpuX0UAzXiHjyPgrJSex6NmKgpCF6pkHv3WQzk0XwD26fJx24CrbR05BO
0ckZAyCv+f5IlqS58kvbe/Pbwz/v/fD70XZvrnz1hwqf54HUHXeA/CykjFrUQ89IGLnUD2QQjDfhG0DDPIKIb7vYD5Sfxm1oZGcz
giL3RxIF6nlQ647r0Bg5NGRB3VTGKtRcnwUNszauiT6oPwmaZi2O4ZrdcVOIsyEHkpXeQvuxz77NmtqBPN4CxUjva9pI2xnoO0Nt
L8h6tWZxoJqdQxbUvoG+jgNplVbGvU6WKElenIq0fMjX1P+CI2/jF/wJB9M7F2DdBf852QBKHrEYQAJjNr4ObRIS+4FrMeH3E85A
D+G4V4wxZsRGNvEYRiHEcRGUrUei/YFoXo7LpghIRIKY+BYRkXHumvWkhTziT5gTcXhMTMWU4YRPAgGakikNz7jzcdf5ZH/7Rttt
jHRjMNCW7G6V2J1rwe5Wwb56ia1FO1sLO53PFpYlWzlwZNHYZ2uYVWE2BcgrMBv5lFaHopjR4FH59LonAuWqxndZAWa3tQOV46xc
dWDNriI75Z/pXbOryE5d5+6d2dXF+v0qzd+rAj/GX8JLhUMjls+Izhe3ZSIcGvpeVaipdj0R/ofsbu9E+O+zU9e5e2d210yEsI36
qPDS6Po2eUHC3nMiqvCuuPU4a/l+0XC5garDBsuFHdb2il8jC3tiS10/SjX5e+bBm/+9TwcODlcbtTsY9A1NXzJKKTEq14JR+Z5Y
lvPpc6UVWZTVmxDlhx7FZWHWR9rVVb2MUa4tMIKbvy/Oy4VGMAJeK0gpN4HUfopqYJTBMvpGf68irExbgDW//xbUNZGSbj4ofbS7
MzKWQckloHItgJIvQb3FdKvzNNT0XaNinhbakjyVrLS3AdJgONzT+9UgLbRVIR0epjuLhofPaMxg9UsHBA0zbJ0Smx/DYkt6fwPB
s1zq
"""


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        old = r"^tilewright\.(gated_delta_rule|gemm|indexer|lora)\._?"
        return super().find_class(re.sub(old, r"tilewright.ops.\1.", module), name)


def assert_whole(config, lora, delta, weights):
    assert config == tilewright.GemmConfig(split_k=3)
    assert delta.tables.cu_seqlens.tolist() == delta.host_tables.cu_seqlens.tolist() == [0, 5]
    assert weights.plain.wk.tolist() == [[1, 1]]
    ones, y = torch.ones(1, 2, 2), torch.zeros(2, 2)
    tilewright.lora_apply(ones[0], [ones], [ones], y, lora)
    assert y.tolist() == [[4, 4], [0, 0]]


def test_an_old_pickle_loads_and_is_saved_again_under_public_names():
    objects = Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(OLD)))).load()
    assert_whole(*objects)
    assert b"tilewright." not in pickle.dumps(objects)
    torch.save(objects, file := io.BytesIO())
    with torch.serialization.safe_globals([*map(type, objects)]):
        assert_whole(*torch.load(io.BytesIO(file.getvalue())))
