"""Internal."""


def rest_openmp() -> None:
    pass
