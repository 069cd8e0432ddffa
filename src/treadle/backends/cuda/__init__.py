"""NVIDIA GPUs: NVRTC compiles, and the driver API runs."""
