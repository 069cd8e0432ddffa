"""How an opt says that it does not apply."""


class Refusal(Exception):
    """Why an opt does not apply. `apply_opt` adds which opt it was."""


def demand(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
