"""Compares the code that two checkouts of Treadle generate, to show that a refactor leaves it as it was."""
