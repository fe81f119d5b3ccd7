"""The variables with which engines do without what no checkpoint can bring back."""

# A live multicast object hangs a checkpoint, and a fabric handle cannot be made again.
WITHOUT_MULTICAST_OR_FABRIC = {
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}
