"""Runs plans: NVRTC, the kernel cache, the driver and cuBLASLt."""
