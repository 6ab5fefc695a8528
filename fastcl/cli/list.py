"""`fastcl list`."""

from fastcl.experiments.methods import METHODS
from fastcl.experiments.scenarios import OWN_KINDS, SCENARIOS
from fastcl.experiments.scenarios.scenario import own_presets


def execute() -> None:
    print(f"{'SCENARIO':<18}{'KIND':<11}{'PRESETS':<21}")
    for name, scenario in SCENARIOS.items():
        print(f"{name:<18}{scenario.kind:<11}{', '.join(scenario.presets):<21}{scenario.summary}")
    for files, kind in zip(("FILE or FOLDER", "FILE.npz"), OWN_KINDS, strict=True):
        print(f"{files:<18}{kind:<11}{', '.join(own_presets()):<21}your own {kind}")
    print(f"\n{'METHOD':<18}FOR")
    for name, method in METHODS.items():
        print(f"{name:<17} {', '.join(method.kinds):<32}{method.summary}")
