"""All features of a sound's frames. They are those of any sequence, with other shares."""

import dataclasses
from functools import cached_property

from fastcl.analytic.features.base import Head
from fastcl.analytic.features.sequences import SequenceFeatures

_SHARE_OF_LEVELS, _MORE_RIDGE = 0.1, 0.3  # Chosen with bench/sounds.py.


@dataclasses.dataclass(frozen=True, eq=False)
class SoundFeatures(SequenceFeatures):
    """A sound's levels are its mean spectrum, which tells much of the voice and the microphone.

    The sums cannot show that, since the samples of one speaker flatter each other. So that head
    starts from a smaller share, and all have a larger penalty.
    """

    kind = "sounds"

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        *others, levels, plain = (h._replace(ridge=h.ridge + _MORE_RIDGE) for h in super().heads)
        return *others, levels._replace(prior=_SHARE_OF_LEVELS * levels.prior), plain
