"""Any device with an OpenCL driver, through pyopencl."""
