"""WGSL, the language of WebGPU, as a dialect of the GPU renderer. It needs the extension for 64-bit integers."""
