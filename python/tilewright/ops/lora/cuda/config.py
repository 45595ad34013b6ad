"""Which CUDA kernels serve a call, and how their work is cut into clusters and blocks.

The host knows the tokens and the slots, but not how many tiles they make. Where a wrong guess would
cost far more than a launch that does nothing, a call has a step for each case, and their predicates
pick among them on the device.
"""

from typing import NamedTuple

from tilewright._runtime.backend import DoesNotFit
from tilewright.ops.lora.cuda import clusters
from tilewright.ops.lora.cuda.clusters import power_of_two_below
from tilewright.ops.lora.table import TILE_SIZES, max_tiles

_SMALL, _LARGE = TILE_SIZES
UNLIMITED = 2**31 - 1

_WORTH_DEALING = 60_000  # a block with less of B than this needs no help from idle clusters
_MARGIN = 6  # of small tiles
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
            and max(self.useful_blocks, self.cluster) <= self.blocks_per_tile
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
    max_decode_cluster: int = clusters.SIZES[-1]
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
    least = _wide_cluster(work) if batch_invariant else 1
    prefills = vectorised and least <= device.max_prefill_cluster
    if decodes and prefills:
        predicate = density_predicate(work)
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


def density_predicate(work: Work) -> Predicate:
    """Large tiles pay once they are well filled, and the sooner the larger the weights.

    To launch both kinds costs microseconds, so a batch that could gain little gets only one.
    """
    slope, most = (15, 256) if work.rank <= 16 else (11, 128) if work.rank <= 32 else (7, 64)
    bias = min(max(144_000_000 // max(3 * work.a_bytes + 2 * work.b_bytes, 1), 8), most)
    if work.tokens // _SMALL < slope * work.tokens // (4 * _LARGE) + bias + _MARGIN:
        return NEVER_DENSE
    if work.tokens >= _LARGE * max(work.adapters, 8):
        return ALWAYS_DENSE
    return Predicate(slope, bias)


def _decode_clusters(work: Work, device: Device, batch_invariant: bool) -> tuple[int, ...]:
    sizes = _invariant_clusters(work) if batch_invariant else clusters.SIZES
    if work.k is None:
        sizes = (1,)
    return tuple(size for size in sizes if size <= device.max_decode_cluster)


def _decode(
    work: Work, predicate: Predicate, device: Device, batch_invariant: bool
) -> list[Decode]:
    """For many tiles, and then perhaps for few."""
    num_sms = device.num_sms
    tiles = max(min(work.tokens, work.adapters), work.tokens // _SMALL, 1)  # a likely count
    if predicate != NEVER_DENSE:
        sparse = predicate.slope * work.adapters // 4 + predicate.bias + 1
        tiles = min(tiles, sparse)
        # There are at most as many large tiles as adapters, plus an eighth of the small ones.
        predicate = predicate._replace(most=min(32 * sparse // (32 - predicate.slope), UNLIMITED))

    def step(predicate: Predicate, launch: clusters.Launch) -> Decode:
        order = _invariant_order(work) if batch_invariant else SumOrder()
        likely, cluster = min(tiles, predicate.most), launch.cluster
        is_balanced = cluster <= clusters.LARGEST_BALANCED
        # A second block on each SM repeats the shrink, and pays by a faster expand.
        blocks = 2 * num_sms if is_balanced and work.b_bytes >= work.a_bytes else num_sms
        columns_at_once = cluster * (1024 if work.rank <= 16 else 512)
        useful = power_of_two_below(2 * max(cluster * -(-work.columns // columns_at_once), 1) - 1)
        if launch.least_team < cluster:
            share, blocks = launch.least_team, clusters.resident_blocks(num_sms, cluster)
        else:
            share = max(min(power_of_two_below(blocks // likely), useful), cluster)
        if likely == 1 or work.b_bytes // max(share, cluster) <= _WORTH_DEALING:
            useful = max(share, cluster)
        prefetches = likely * work.rank <= _WORTH_PREFETCHING and not work.mixed_ranks
        balances = is_balanced and 2 * likely * max(share, launch.team(likely, num_sms)) > num_sms
        return Decode(predicate, order, cluster, blocks, share, useful, prefetches, balances)

    most = max(min(predicate.most, max_tiles(_SMALL, work.tokens, work.adapters)), 1)
    first, *second = clusters.choose(
        clusters.Weights(work.a_bytes, work.b_bytes, work.mixed_ranks),
        _decode_clusters(work, device, batch_invariant),
        clusters.Tiles(tiles, min(max(-(-work.tokens // _SMALL), 1), tiles), most),
        num_sms,
    )
    if not second:
        return [step(predicate, first)]
    few = second[0].resident_tiles(num_sms)
    return [
        step(predicate._replace(least=few + 1), first),
        step(predicate._replace(most=few), second[0]),
    ]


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

    # Most tokens may be the base model's.
    few, shrink = max(tiles // 6, 16), _invariant_shrink if batch_invariant else _shrink
    for_all, for_few = (shrink(work, predicate, count, device) for count in (tiles, few))
    if tiles < 2 * few or for_all == for_few:
        return [for_all, expand]
    return [
        for_few._replace(predicate=predicate._replace(most=few)),
        for_all._replace(predicate=predicate._replace(least=few + 1)),
        expand,
    ]


def _shrink(work: Work, predicate: Predicate, tiles: int, device: Device) -> PrefillShrink:
    """Few tiles are spread by their K and their ranks. Many read x only once."""
    budget = clusters.resident_blocks(device.num_sms, 8) // (tiles * work.rank_tiles)
    wanted = max(budget, 2 if tiles < 2 * device.num_sms else 1)
    cluster = power_of_two_below(min(wanted, device.max_prefill_cluster, (work.k or 0) // 256))
    return PrefillShrink(predicate, SumOrder(), cluster, narrow=budget >= 2)


def _invariant_shrink(
    work: Work, predicate: Predicate, tiles: int, device: Device
) -> PrefillShrink:
    """Wide blocks pay once they fill most of the GPU."""
    order, cluster = _invariant_order(work), _wide_cluster(work)
    if 4 * tiles * cluster < 3 * device.num_sms and order.bundles <= device.max_prefill_cluster:
        cluster = order.bundles
    return PrefillShrink(predicate, order, cluster, narrow=cluster == order.bundles)


def _wide_cluster(work: Work) -> int:
    """A block that has several tiles of ranks takes two bundles."""
    bundles = _invariant_order(work).bundles
    return bundles if work.rank_tiles == 1 else max(bundles // 2, 1)


def _invariant_clusters(work: Work) -> tuple[int, ...]:
    """Those that can follow the order: a warp takes one chain, and a block at least one."""
    least, most = _min_invariant_cluster(work), _invariant_order(work).chains
    return tuple(size for size in clusters.SIZES if least <= size <= most)


def _min_invariant_cluster(work: Work) -> int:
    """A small one suits many tiles, but leaves long chains and idle warps to the larger ones."""
    groups = max(work.rank_groups, 1)
    of_a_warp = work.a_bytes // (groups * power_of_two_below(8 // groups))  # in a lone block
    return 4 if of_a_warp < 60_000 else 8 if of_a_warp < 240_000 else 16


def _invariant_order(work: Work) -> SumOrder:
    """A chain for each way of the least cluster. It depends on neither tokens nor adapters."""
    k, cluster = work.k or 0, _min_invariant_cluster(work)
    ways = power_of_two_below(min(8 // max(work.rank_groups, 1), k // (64 * cluster)))
    chains = cluster * ways
    bundles = min(
        chains, 8 if work.rank_tiles == 1 and k > 4096 else 4, power_of_two_below(k // 256)
    )
    return SumOrder(chains, 64 * max(-(-k // (64 * chains)), 1), bundles)
