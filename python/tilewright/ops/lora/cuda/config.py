"""Which CUDA kernels serve a call, and how their work is cut into clusters and blocks.

The host knows the tokens and the slots, but not how many tiles they make. Where a wrong guess would
cost far more than a launch that does nothing, a call has a step for each case, and their predicates
pick among them on the device.
"""

from typing import NamedTuple

from tilewright._runtime.backend import DoesNotFit
from tilewright.ops.lora.table import TILE_SIZES, max_tiles

_SMALL, _LARGE = TILE_SIZES
UNLIMITED = 2**31 - 1
_CLUSTERS = (2, 4, 8, 16)
_LARGEST_BALANCED = 4  # larger clusters leave SMs over, and are slower if their blocks share SMs

# A block reads A at about 40 KB a microsecond, and more slowly up to rank 16. These are how much of
# it a larger cluster must take off each block, to pay for itself and for a launch of its own.
_WORTH_A_CLUSTER = 32_000
_WORTH_A_LAUNCH, _WORTH_A_LAUNCH_AT_LOW_RANK = 100_000, 48_000
_WORTH_DEALING = 60_000  # a block with less of B than this needs no help from idle clusters
_MIN_WEIGHTS = 24_000  # of a block, once the blocks take over half of the SMs
_WORTH_PREFETCHING = 256  # tiles times ranks: beside a heavier call, a prefetch only slows it


class Work(NamedTuple):
    """What a call has to do. An expand alone has no `k`, and a shrink alone 0 `columns`."""

    tokens: int
    adapters: int
    k: int | None
    columns: int
    rank: int
    slices: int
    mixed_ranks: bool = False

    @property
    def a_bytes(self) -> int:
        return 2 * self.rank * self.slices * (self.k or 0)

    @property
    def b_bytes(self) -> int:
        return 2 * self.rank * self.columns

    @property
    def rank_groups(self) -> int:
        """A decode warp shrinks one group."""
        return self.slices * -(-self.rank // (16 if self.rank <= 16 else 32))

    @property
    def rank_tiles(self) -> int:
        """A narrow prefill cluster shrinks one tile of ranks."""
        return max(-(-self.slices * self.rank // 64), 1)


# csrc/lora/cuda/params.h explains the fields of the next five.
class Predicate(NamedTuple):
    slope: int
    bias: int
    least: int = 0
    most: int = UNLIMITED
    spread: int = 0


class SumOrder(NamedTuple):
    chains: int = 0
    chain_k: int = 0
    bundles: int = 0


class Decode(NamedTuple):
    predicate: Predicate
    sum_order: SumOrder
    cluster: int
    blocks: int
    blocks_per_tile: int
    useful_blocks: int
    prefetches: bool
    balances: bool

    def takes_fast_path(self, work: Work) -> bool:
        """Whether it runs both stages in one pass, with nothing left to decide."""
        return (
            work.k is not None
            and work.columns > 0
            and work.rank <= 64
            and self.predicate == NEVER_DENSE
            and self.useful_blocks <= self.blocks_per_tile
        )


class PrefillShrink(NamedTuple):
    predicate: Predicate
    sum_order: SumOrder
    cluster: int
    narrow: bool


class PrefillExpand(NamedTuple):
    predicate: Predicate
    sum_order: SumOrder
    blocks: int
    spans_per_block: int


Step = Decode | PrefillShrink | PrefillExpand

NEVER_DENSE, ALWAYS_DENSE = Predicate(0, UNLIMITED), Predicate(0, 0)


class Device(NamedTuple):
    """A GPU or a MIG slice. It is taken to hold each kernel's largest cluster until it refuses."""

    num_sms: int
    max_decode_cluster: int = _CLUSTERS[-1]
    max_prefill_cluster: int = 8

    def refusing(self, step: Step) -> "Device":
        if isinstance(step, Decode):
            return self._replace(max_decode_cluster=step.cluster // 2)
        cluster = step.cluster if isinstance(step, PrefillShrink) else 1
        return self._replace(max_prefill_cluster=cluster // 2)


def choose(
    work: Work, device: Device, *, vectorised: bool, batch_invariant: bool, spread: int = 0
) -> list[Step]:
    """The launches of a call, in order. Any one plan meets the predicates of just one schedule.

    If the device holds only one kind of kernel, that takes every batch. So `DoesNotFit` is raised
    for all batches or for none, and a token's bits never come from two back ends. A plan with less
    than `spread` meets none.
    """
    decodes = bool(_decode_clusters(work, device, batch_invariant))
    least = _invariant_order(work).bundles if batch_invariant else 1
    prefills = vectorised and least <= device.max_prefill_cluster
    if decodes and prefills:
        predicate = density_predicate(work, batch_invariant)
    elif decodes or prefills:
        predicate = NEVER_DENSE if decodes else ALWAYS_DENSE
    else:
        raise DoesNotFit("the device cannot hold the clusters of any of its schedules")
    steps: list[Step] = []
    if predicate != ALWAYS_DENSE:
        steps += _decode(work, predicate, device, batch_invariant)
    if predicate != NEVER_DENSE:
        steps += _prefill(work, predicate, device, batch_invariant, may_idle=spread > 0)
    return [step._replace(predicate=step.predicate._replace(spread=spread)) for step in steps]


def density_predicate(work: Work, batch_invariant: bool) -> Predicate:
    """Large tiles pay once they are well filled, and the sooner the larger the weights."""
    slope = 12 if work.rank <= 16 else 10 if work.rank <= 32 else 7
    bias = min(max(24_000_000 // max(work.a_bytes + work.b_bytes, 1), 8), 128)
    if batch_invariant:  # many small tiles are slow in large clusters
        bias = min(bias, max(2 * bias // _min_invariant_cluster(work), 16))
    if work.tokens // _SMALL < slope * work.tokens // (4 * _LARGE) + bias + 6:
        return NEVER_DENSE
    if work.tokens >= 2 * _LARGE * max(work.adapters, 8):
        return ALWAYS_DENSE  # even a sparse plan costs little beside that
    return Predicate(slope, bias)


def _decode_clusters(work: Work, device: Device, batch_invariant: bool) -> list[int]:
    sizes = _invariant_clusters(work) if batch_invariant else _CLUSTERS
    if work.k is None:
        sizes = (1,)
    return [size for size in sizes if size <= device.max_decode_cluster]


def _decode(
    work: Work, predicate: Predicate, device: Device, batch_invariant: bool
) -> list[Decode]:
    """From the smallest cluster, for the most tiles, to the largest."""
    num_sms, clusters = device.num_sms, _decode_clusters(work, device, batch_invariant)
    tiles = max(min(work.tokens, work.adapters), work.tokens // _SMALL, 1)  # a likely count
    if predicate != NEVER_DENSE:
        sparse = predicate.slope * work.adapters // 4 + predicate.bias + 1
        tiles = min(tiles, sparse)
        # There are at most as many large tiles as adapters, plus an eighth of the small ones.
        predicate = predicate._replace(most=min(32 * sparse // (32 - predicate.slope), UNLIMITED))

    def step(predicate: Predicate, cluster: int) -> Decode:
        order = _invariant_order(work) if batch_invariant else SumOrder()
        likely = min(tiles, predicate.most)
        # A second block on each SM repeats the shrink, and pays by a faster expand.
        crowds = cluster <= _LARGEST_BALANCED and work.b_bytes >= work.a_bytes
        blocks = 2 * num_sms if crowds else num_sms
        columns_at_once = cluster * (1024 if work.rank <= 16 else 512)
        useful = power_of_two_below(2 * max(cluster * -(-work.columns // columns_at_once), 1) - 1)
        share = max(min(power_of_two_below(blocks // likely), useful), cluster)
        if (share >= 16 and predicate == NEVER_DENSE) or work.b_bytes // share <= _WORTH_DEALING:
            useful = share
        prefetches = likely * work.rank <= _WORTH_PREFETCHING and not work.mixed_ranks
        balances = cluster <= _LARGEST_BALANCED and 2 * likely * share > num_sms
        return Decode(predicate, order, cluster, blocks, share, useful, prefetches, balances)

    def saved(smaller: int, larger: int) -> int:
        return work.a_bytes // smaller - work.a_bytes // larger

    def suits(cluster: int) -> bool:
        """The likely tiles must fit the GPU at once, though those of low rank soon make room."""
        room = _resident_blocks(num_sms, cluster)
        if work.mixed_ranks and work.a_bytes >= 4 * _WORTH_A_LAUNCH and cluster <= 8:
            room = 2 * num_sms
        is_busy = work.a_bytes + work.b_bytes >= cluster * _MIN_WEIGHTS
        return tiles * cluster <= (room if is_busy else num_sms // 2)

    first = max(size for size in clusters if size == clusters[0] or suits(size))
    steps = [step(predicate, first)]
    worth_a_launch = _WORTH_A_LAUNCH_AT_LOW_RANK if work.rank <= 16 else _WORTH_A_LAUNCH
    for cluster in [size for size in clusters if size > first]:
        last, most = steps[-1], max(_resident_blocks(num_sms, cluster) // cluster, 1)
        if most >= min(last.predicate.most, max_tiles(_SMALL, work.tokens, work.adapters)):
            if saved(last.cluster, cluster) >= _WORTH_A_CLUSTER:  # any plan fits the GPU at once
                steps[-1] = step(last.predicate, cluster)
        elif saved(last.cluster, cluster) >= worth_a_launch and len(steps) < 3:
            steps[-1] = last._replace(predicate=last.predicate._replace(least=most + 1))
            steps.append(step(predicate._replace(most=most), cluster))
    return steps


def _prefill(
    work: Work, predicate: Predicate, device: Device, batch_invariant: bool, may_idle: bool
) -> list[Step]:
    num_sms = device.num_sms
    tiles = max(work.tokens // _LARGE, 1)  # a likely count
    # Of expand blocks, at three to an SM. Few, if they may all be idle.
    waves = 2 if may_idle or predicate != ALWAYS_DENSE else 16
    if predicate != ALWAYS_DENSE:
        # There are at most as many small tiles as large ones, plus those that the tokens fill.
        predicate = predicate._replace(most=4 * work.tokens // (_SMALL * (predicate.slope - 4)))
    order = _invariant_order(work) if batch_invariant else SumOrder()
    spans = tiles * work.columns // 128
    expand = PrefillExpand(predicate, order, waves * 3 * num_sms, 1 if spans < 5 * num_sms else 2)
    if work.k is None:
        return [expand]
    if batch_invariant:
        return [PrefillShrink(predicate, order, order.bundles, narrow=True), expand]

    # Most tokens may be the base model's.
    few = max(tiles // 6, 16)
    for_all, for_few = (_shrink(work, predicate, count, device) for count in (tiles, few))
    if tiles < 2 * few or for_all == for_few:
        return [for_all, expand]
    return [
        for_few._replace(predicate=predicate._replace(most=few)),
        for_all._replace(predicate=predicate._replace(least=few + 1)),
        expand,
    ]


def _shrink(work: Work, predicate: Predicate, tiles: int, device: Device) -> PrefillShrink:
    """Few tiles are spread by their K and their ranks. Many read x only once."""
    budget = _resident_blocks(device.num_sms, 8) // (tiles * work.rank_tiles)
    wanted = max(budget, 2 if tiles < 2 * device.num_sms else 1)
    cluster = power_of_two_below(min(wanted, device.max_prefill_cluster, (work.k or 0) // 256))
    return PrefillShrink(predicate, SumOrder(), cluster, narrow=budget >= 2)


def _invariant_clusters(work: Work) -> tuple[int, ...]:
    """Those that can follow the order: a warp takes one chain, and a block at least one."""
    least, most = _min_invariant_cluster(work), _invariant_order(work).chains
    return tuple(size for size in _CLUSTERS if least <= size <= most)


def _min_invariant_cluster(work: Work) -> int:
    """A small one suits many tiles, but leaves long chains and idle warps to the larger ones."""
    if work.a_bytes >= 1 << 20:
        return 16
    return 2 if work.a_bytes <= 112_000 else 4 if work.a_bytes <= 270_000 else 8


def _invariant_order(work: Work) -> SumOrder:
    """A chain for each way of the least cluster. It depends on neither tokens nor adapters."""
    k, cluster = work.k or 0, _min_invariant_cluster(work)
    ways = power_of_two_below(min(8 // max(work.rank_groups, 1), k // (64 * cluster)))
    chains = cluster * ways
    bundles = min(chains, 8 if work.rank_tiles == 1 else 4, power_of_two_below(k // 256))
    return SumOrder(chains, 64 * max(-(-k // (64 * chains)), 1), bundles)


def _resident_blocks(num_sms: int, cluster: int) -> int:
    """At two to an SM, less those that whole clusters leave over."""
    return 2 * num_sms if cluster <= _LARGEST_BALANCED else 7 * num_sms // 4


def power_of_two_below(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)
