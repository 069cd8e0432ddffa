"""Internal: settings, errors, host memory and small helpers that every layer uses."""
