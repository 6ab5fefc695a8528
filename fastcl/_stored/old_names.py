"""The modules that released pickles name, and that have since moved or gone."""

import sys
import types

from fastcl._lazy import imported_on_use

_PICKLES, _GIM = "fastcl._stored.pickles", "fastcl.estimators.gim"

# Each old module's names, and where they are now.
_HOMES = {
    "fastcl.nn._convolutions": {"ConvolutionFeatures": _PICKLES},
    "fastcl.nn._reservoir": {"RandomFeatures": _PICKLES},
    "fastcl.estimators._tally": {"Tally": _PICKLES},
    "fastcl.estimators.knowledge": {"Knowledge": _PICKLES},
    "fastcl.estimators.models": dict.fromkeys(
        ["GimModel", "SequenceModel", "VectorModel"], _PICKLES
    ),
    "fastcl.estimators.recipe": {"TrainingRecipe": f"{_GIM}.recipe"},
    "fastcl.estimators.saved_model": {"SavedModel": f"{_GIM}.saved_model"},
}


def register_old_names() -> None:
    """`pickle` finds a module in `sys.modules`, as soon as it has imported `fastcl`."""
    for name, homes in _HOMES.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = imported_on_use(name, homes)
