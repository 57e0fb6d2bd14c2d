"""Runs a function in several processes."""

import torch

# One process imports these for all, which would otherwise take longer than their work.
_SHARED = (
    "peft",
    "te_rtc.torch.convert.hf.models",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
)


def in_processes(function, count, *arguments):
    """Calls function(rank, *arguments) in each."""
    torch.multiprocessing.get_context("forkserver").set_forkserver_preload(list(_SHARED))
    # Those imports start CUDA where there is a GPU, and a fork cannot use it after that.
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.start_processes(function, arguments, count, start_method=method)
