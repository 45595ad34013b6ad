"""The sizes of the models whose layers the benchmarks time."""

from typing import NamedTuple


class Projection(NamedTuple):
    k: int
    widths: tuple[int, ...]  # of the slices that lie side by side in its output


class Model(NamedTuple):
    hidden: int
    q_heads: int
    kv_heads: int
    intermediate: int
    head_dim: int = 128

    def shard(self, ways: int) -> "Model":
        """One GPU's part under tensor parallelism."""
        return self._replace(
            q_heads=self.q_heads // ways,
            kv_heads=self.kv_heads // ways,
            intermediate=self.intermediate // ways,
        )

    @property
    def projections(self) -> dict[str, Projection]:
        q, kv = self.q_heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "qkv": Projection(self.hidden, (q, kv, kv)),
            "o": Projection(q, (self.hidden,)),
            "gate_up": Projection(self.hidden, (self.intermediate, self.intermediate)),
            "down": Projection(self.intermediate, (self.hidden,)),
        }


class Moe(NamedTuple):
    """A layer's routed experts."""

    hidden: int
    inner: int
    experts: int
    top_k: int = 8

    def shard(self, ways: int) -> "Moe":
        """One GPU's part under tensor parallelism."""
        return self._replace(inner=self.inner // ways)

    @property
    def projections(self) -> dict[str, Projection]:
        return {
            "up": Projection(self.hidden, (self.inner, self.inner)),
            "down": Projection(self.inner, (self.hidden,)),
        }


LLAMA_3_8B = Model(hidden=4096, q_heads=32, kv_heads=8, intermediate=14336)
LLAMA_3_70B = Model(hidden=8192, q_heads=64, kv_heads=8, intermediate=28672)
QWEN_3_5_4B = Model(hidden=2560, q_heads=16, kv_heads=4, intermediate=9216, head_dim=256)
QWEN_3_30B = Moe(hidden=2048, inner=768, experts=128)
QWEN_3_235B = Moe(hidden=4096, inner=1536, experts=128)
DEEPSEEK_V3 = Moe(hidden=7168, inner=2048, experts=256)

# What the sweeps of several families share, by the names that their cases carry.
SWEPT = {
    **{f"llama3_70b_tp{ways}": LLAMA_3_70B.shard(ways) for ways in (1, 4, 8)},
    "qwen3_0.6b": Model(hidden=1024, q_heads=16, kv_heads=8, intermediate=3072),
}
DENSE = {"llama3_8b": LLAMA_3_8B, **SWEPT}
MOE = {
    f"{name}_tp{ways}": model.shard(ways)
    for name, model in {
        "qwen3_30b": QWEN_3_30B,
        "qwen3_235b": QWEN_3_235B,
        "dsv3": DEEPSEEK_V3,
    }.items()
    for ways in (1, 2, 4, 8)
}
