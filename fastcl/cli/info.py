"""`fastcl info`."""

from fastcl._errors import SettingError
from fastcl._installation import describe_installation, setup_problem


def execute() -> None:
    for name, value in describe_installation().items():
        print(f"{name:<16}{value}")
    if problem := setup_problem():
        raise SettingError(problem)
