"""One rank of the context-parallel test, over gloo on loopback.

    python -m tests.gated_delta_rule.rank FOLDER RANK RANKS

FOLDER holds `jobs.pt`: for each call, its group's ranks and each one's inputs. The rank makes the
calls that it has a part in, and saves their outcomes beside it.
"""

import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import tilewright
from tests.gated_delta_rule.support import nothing_read_back_or_rebuilt, planned

_TIMEOUT = timedelta(minutes=5)  # one rank may be compiling while the others wait


def take_part(inputs, group, backend, with_plan):
    """Only on a GPU does a rank cut long shares into pieces, whose chunks no plan has."""
    is_whole = inputs["q"].is_cpu or inputs["q"].shape[1] < 512
    with_plan = with_plan and "cu_seqlens" in inputs
    call = planned(inputs) if with_plan else inputs
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        nothing_read_back_or_rebuilt() if with_plan and is_whole else nullcontext(),
    ):
        results = tilewright.chunk_gated_delta_rule(**call, group=group, backend=backend)
    return inputs, results, [sent.args[1].nbytes for sent in gather.call_args_list]


def main(folder, rank, ranks):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    outcomes = {}
    for name, (members, pieces, backend, with_plan) in torch.load(folder / "jobs.pt").items():
        group = dist.new_group(members, timeout=_TIMEOUT)
        if rank in members:
            outcomes[name] = take_part(pieces[members.index(rank)], group, backend, with_plan)
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
