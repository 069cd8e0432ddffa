"""Internal: running on groups of devices, in one process or across MPI ranks."""
