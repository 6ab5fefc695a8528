"""`fastcl learn` on the CSV files of CLINC150 and Banking77, ten intents a call, beside SetFit.

    python bench/texts.py FOLDER [--encoder NAME]
    python bench/texts.py FOLDER --few-shot [--encoder NAME]

`--few-shot` needs `pip install setfit`. Both learn five texts of each intent but the last, and then
get five of that one. SetFit cannot add a class, so it trains again on all of them.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from classifiers import some_of
from sklearn.metrics import roc_auc_score

from fastcl import cli
from fastcl.estimators import TextClassifier, load

INTENTS_IN_CALL, SHOTS = 10, 5


def texts_in(folder, name):
    return pd.read_csv(folder / f"{name}.csv").to_numpy(str).T


def in_calls(folder, name, encoder, scratch):
    table, model = pd.read_csv(folder / f"{name}-train.csv"), scratch / f"{name}.pt"
    for _, part in table.groupby(pd.factorize(table.iloc[:, 1])[0] // INTENTS_IN_CALL):
        part.to_csv(scratch / "part.csv", index=False)
        with contextlib.redirect_stdout(io.StringIO()):
            command = ["learn", str(model), str(scratch / "part.csv"), "--encoder", encoder]
            assert cli.main(command) == 0
    classifier, (X, y) = load(model), texts_in(folder, f"{name}-test")
    probabilities, novelty = classifier.answers(X)
    print(f"{name}: {np.mean(classifier.classes_[probabilities.argmax(1)] == y):.2%}")

    strangers, split = texts_in(folder, "clinc150-out-of-scope")
    of_strangers = classifier.novelty(strangers[split == "test"])
    is_stranger = np.arange(len(X) + len(of_strangers)) >= len(X)
    area = roc_auc_score(is_stranger, [*novelty, *of_strangers])
    print(f"  AUC for CLINC150's requests that are out of scope: {area:.2%}", flush=True)


def ours(encoder, X, y):
    """What predicts, and the seconds that the last intent took."""
    classifier = TextClassifier(encoder, random_state=0, verbose=False).fit(X[:-SHOTS], y[:-SHOTS])
    classifier.predict(X[:1])
    start = time.perf_counter()
    classifier.partial_fit(X[-SHOTS:], y[-SHOTS:]).predict(X[:1])  # That solves the model.
    return classifier, time.perf_counter() - start


def setfit(encoder, X, y):
    """With 20 pairs of each kind for each text, as in its paper. By default it takes all pairs."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model, start = SetFitModel.from_pretrained(encoder), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, num_iterations=20, save_strategy="no", report_to="none"
        )
        data = Dataset.from_dict({"text": X.tolist(), "label": y.tolist()})
        Trainer(model, settings, train_dataset=data).train()
    return model, time.perf_counter() - start


def few_shot(folder, name, encoder):
    train, (X, y) = texts_in(folder, f"{name}-train"), texts_in(folder, f"{name}-test")
    few = some_of(*train, np.unique(y), SHOTS, 0)
    for rival in ours, setfit:
        model, seconds = rival(encoder, *few)
        accuracy = np.mean(np.array(model.predict(X.tolist())) == y)
        print(f"{name}, {rival.__name__}: {accuracy:.2%}; one more in {seconds:.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default=TextClassifier().encoder)
    parser.add_argument("--few-shot", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in "banking77", "clinc150":
            if arguments.few_shot:
                few_shot(arguments.folder, name, arguments.encoder)
            else:
                in_calls(arguments.folder, name, arguments.encoder, Path(scratch))


if __name__ == "__main__":
    main()
