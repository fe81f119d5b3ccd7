"""What the operating system and NVML say: /proc, control groups, GPUs and child processes."""
