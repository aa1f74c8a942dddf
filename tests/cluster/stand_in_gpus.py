"""`python -m megapos.train` up to the point where the ranks have joined, with stand-ins for CUDA and NCCL.

The GPUs are those that Slurm lists in CUDA_VISIBLE_DEVICES. Each rank prints what it took, and exits.
"""

import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megapos.train.cli import main
from megapos.train.launch import rank

if __name__ == "__main__":
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    join, init_process_group = rank.join, dist.init_process_group

    def join_and_report(*arguments, **options):
        device = join(*arguments, **options)
        print(
            f"task {os.environ['SLURM_LOCALID']} sees GPUs {visible} and runs on {device} "
            f"with LOCAL_RANK={os.environ['LOCAL_RANK']} over {os.environ.get('GLOO_SOCKET_IFNAME')}"
        )
        dist.all_reduce(torch.zeros(()))
        rank.leave(0)

    torch.cuda.device_count = lambda: len(visible.split(","))
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=visible.split(",")[device.index])
    torch.cuda.set_device = lambda device: None
    dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
    rank.join = join_and_report
    main(["train", *sys.argv[1:]])
