"""Building blocks for models."""
