"""`SoundClassifier` on spoken digits, with each speaker held out in turn.

    python bench/sounds.py FOLDER [--seeds N]
    python bench/sounds.py FOLDER --choose

The folder has one for each word, with files such as `speaker1-take0.wav`. The set is too small to
spare a validation split, so `--choose` nests the choice of the constants: for each speaker it picks
the setting that does best among the other five, and only then scores that speaker.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import operator
from pathlib import Path
from unittest import mock

import numpy as np

from fastcl import cli
from fastcl.analytic.features import cepstrum, sounds
from fastcl.estimators import SoundClassifier

CHOICES = {"half_time": (1e-9, 5e-3), "floor": (1e-4, 3e-5), "levels": (1, 0.1), "ridge": (0, 0.3)}


def words_in(folder):
    paths = np.array(sorted(folder.glob("*/*.wav")))
    words = np.array([path.parent.name for path in paths])
    return paths, words, np.array([path.name.split("-")[0] for path in paths])


def from_the_command_line(folder, seed):
    command = f"--by speaker\\d+ --folds 6 --json --seed {seed}".split()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["evaluate", str(folder), *command]) == 0
    result = json.loads(output.getvalue())
    return result["accuracy"], min(group["accuracy"] for group in result["groups"].values())


def one_more_word(paths, words, speakers, word, tested, seed):
    """Its recall from a take of each other speaker, and what the other words lose by it."""
    is_old, is_learned = words != word, speakers != tested
    classifier = SoundClassifier(random_state=seed)
    classifier.fit(paths[is_old & is_learned], words[is_old & is_learned])
    old, new = (
        (paths[rows & ~is_learned], words[rows & ~is_learned]) for rows in (is_old, ~is_old)
    )
    before = classifier.score(*old)
    takes = paths[~is_old & is_learned][seed % 5 :: 5]
    classifier.partial_fit(takes, 5 * [word])
    return classifier.score(*new), before - classifier.score(*old)


def scores_of_speakers(paths, words, speakers):
    """[S, S]: the accuracy on each row's speaker, with the column's held out as well."""
    masks = [speakers == name for name in np.unique(speakers)]
    parts = [
        SoundClassifier(random_state=0).fit(paths[mask], words[mask])._learned for mask in masks
    ]
    reader = SoundClassifier().fit(paths[:1], words[:1])
    samples = [reader._read(paths[mask], None) for mask in masks]
    scores = np.empty((len(masks), len(masks)))
    for pair in itertools.combinations_with_replacement(range(len(masks)), 2):
        learned = functools.reduce(operator.add, (p for k, p in enumerate(parts) if k not in pair))
        for tested, other in {pair, pair[::-1]}:
            given = learned.classes[learned.answers(samples[tested], False)[0].argmax(1)]
            scores[tested, other] = np.mean(given == words[masks[tested]])
    return scores


def choose(data):
    settings, scores = [*itertools.product(*CHOICES.values())], []
    for half_time, floor, levels, ridge in settings:
        with (
            mock.patch.multiple(cepstrum, HALF_TIME=half_time, FLOOR=floor),
            mock.patch.multiple(sounds, _SHARE_OF_LEVELS=levels, _MORE_RIDGE=ridge),
        ):
            scores.append(scores_of_speakers(*data))
        inner = scores[-1][~np.eye(len(scores[-1]), dtype=bool)].mean()
        print(
            f"{half_time}, {floor}, {levels}, {ridge}: {inner:.1%} from four speakers", flush=True
        )
    outer = np.diagonal(scores, axis1=1, axis2=2)
    best = (np.sum(scores, 1) - outer).argmax(0)
    print("Chosen without each speaker:", *(settings[index] for index in best))
    print(f"With those, the held-out speakers get {outer[best, range(len(best))].mean():.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--choose", action="store_true")
    arguments = parser.parse_args()
    data = words_in(arguments.folder)
    if arguments.choose:
        return choose(data)
    for seed in range(arguments.seeds):
        figures = from_the_command_line(arguments.folder, seed)
        print(
            "Seed {}: {:.1%}, and {:.0%} for the worst speaker".format(seed, *figures), flush=True
        )
    cases = itertools.product(np.unique(data[1]), np.unique(data[2]))
    recall, cost = np.mean([one_more_word(*data, *case, n) for n, case in enumerate(cases)], 0)
    print(
        f"A word from five takes: {recall:.1%} recalled, at {100 * cost:.1f} points to the others"
    )
    return None


if __name__ == "__main__":
    main()
