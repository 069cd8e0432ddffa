"""Lowering SORT and SEARCH to ordinary ops, once the class of their sizes is known."""
