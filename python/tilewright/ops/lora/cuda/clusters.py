"""Which clusters a small batch is launched in, by a model of the decode kernel's time.

Few tiles want large teams of blocks, and only the device knows how many there are. A launch can
cut its clusters into smaller teams, but large clusters leave SMs over. A second launch avoids that,
at the price of one that does nothing.
"""

import functools
import itertools
import math
from typing import NamedTuple

SIZES = (2, 4, 8, 16)
_MAX_TEAMS = 4  # in a cluster
LARGEST_BALANCED = 4  # larger clusters leave SMs over, and are slower if their blocks share SMs

# The odds that a batch has these parts of the tiles that an even one would have.
_ODDS = {0.03: 0.5, 0.1: 1, 0.3: 1, 0.5: 2, 0.7: 2, 1.0: 5, 1.4: 1}
_ODDS_OF_FULL_TILES = 1  # as a batch of few adapters has

# Fitted to an H200, in nanoseconds and bytes for each.
_LATENCY, _SHARING_AN_SM, _DEALING, _IDLE_LAUNCH = 2900, 450, 150, 800
_A_INTO_A_BLOCK, _B_INTO_A_BLOCK, _INTO_AN_SM = 46, 45, 30
_MAX_BLOCKS_OF_A_TILE = 64
# Factors: of a cluster of each size that is cut into teams, and of the largest when it shares SMs.
_COST_OF_TEAMS, _COST_OF_CROWDING = {4: 1.03, 8: 1.06, 16: 1.13}, 1.1


class Weights(NamedTuple):
    """The bytes of one adapter."""

    a: int
    b: int
    are_bounds: bool  # the true ranks may be lower


def power_of_two_below(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def resident_blocks(num_sms: int, cluster: int) -> int:
    """At two to an SM, less those that whole clusters leave over."""
    return 2 * num_sms if cluster <= LARGEST_BALANCED else 7 * num_sms // 4


class Tiles(NamedTuple):
    """How many a batch makes."""

    if_even: int
    if_full: int
    most: int


class Launch(NamedTuple):
    cluster: int
    least_team: int

    def resident_tiles(self, num_sms: int) -> int:
        return max(resident_blocks(num_sms, self.cluster) // self.least_team, 1)

    def team(self, tiles: int, num_sms: int) -> int:
        room = min(resident_blocks(num_sms, self.cluster) // tiles, self.cluster)
        return max(power_of_two_below(room), self.least_team)


@functools.lru_cache(4096)
def choose(
    weights: Weights, sizes: tuple[int, ...], counts: Tiles, num_sms: int
) -> tuple[Launch, ...]:
    """One launch, or one and then another for the batches whose tiles fit the GPU in that."""
    batches = [(math.ceil(part * counts.if_even), odds) for part, odds in _ODDS.items()]
    batches.append((counts.if_full, _ODDS_OF_FULL_TILES))
    batches = [(min(tiles, counts.most), odds) for tiles, odds in batches]
    lone = [
        Launch(size, team) for size in sizes for team in sizes if size // _MAX_TEAMS <= team <= size
    ]
    pairs = [(a, b) for a, b in itertools.product(lone, lone) if a.cluster < b.least_team]

    def expected(launches: tuple[Launch, ...]) -> float:
        first, last, total = launches[0], launches[-1], 0.0
        for tiles, odds in batches:
            launch = last if tiles <= last.resident_tiles(num_sms) else first
            time = _nanoseconds(weights, tiles, launch, num_sms)
            total += odds * math.log(time + (len(launches) - 1) * _IDLE_LAUNCH)
        return total

    return min([*zip(lone), *pairs], key=expected)


def _nanoseconds(weights: Weights, tiles: int, launch: Launch, num_sms: int) -> float:
    """The waves of blocks and the stream from memory overlap, but get in each other's way."""
    team, resident = launch.team(tiles, num_sms), resident_blocks(num_sms, launch.cluster)
    dealt = min(power_of_two_below(resident // tiles), _MAX_BLOCKS_OF_A_TILE)
    expanders = max(math.sqrt(dealt * min(dealt, num_sms / tiles)), team)  # two may share an SM
    block = weights.a / team / _A_INTO_A_BLOCK + weights.b / expanders / _B_INTO_A_BLOCK
    block += _LATENCY + _SHARING_AN_SM * min(tiles * team / num_sms, 2)
    if weights.are_bounds and launch.cluster <= 8:  # light tiles soon make room
        resident = 2 * num_sms
    stream = tiles * (weights.a + weights.b) / (num_sms * _INTO_AN_SM)
    time = math.hypot(math.ceil(tiles * team / resident) * block, stream)
    if team < launch.cluster:
        time *= _COST_OF_TEAMS[launch.cluster]
    elif team == SIZES[-1] and 4 * tiles * team > 5 * num_sms:
        time *= _COST_OF_CROWDING
    return time + _DEALING * (launch.least_team < launch.cluster)
