"""Learns five digits, discards their data, and adds the other five later. `make demo` runs this."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastcl.estimators import SequenceClassifier, load

digits = load_digits()  # Each image serves as a sequence of 8 rows.
X, X_test, y, y_test = train_test_split(digits.images, digits.target, random_state=0)


def report(step: str, classifier: SequenceClassifier) -> None:
    right = classifier.predict(X_test) == y_test
    old, new = right[y_test < 5].mean(), right[y_test >= 5].mean()
    print(f"{step}: accuracy {old:.2f} on 0-4, and {new:.2f} on 5-9")


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "digits.pt")
    first = SequenceClassifier(random_state=0).partial_fit(X[y < 5], y[y < 5])
    first.save(path)
    report("After learning 0-4", first)

    X, y = X[y >= 5], y[y >= 5]  # The old samples are gone, and the file holds none.
    report("After adding 5-9 from their samples alone", load(path).partial_fit(X, y))
