"""Pretrained models, written on the public API."""
