"""GPUs through wgpu, which drives Metal, Vulkan and Direct3D 12."""
