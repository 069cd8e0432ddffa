"""CUDA C and OpenCL C, as dialects of the GPU renderer."""
