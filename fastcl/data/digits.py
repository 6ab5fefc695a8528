"""The 8 x 8 digits that come with scikit-learn (Alpaydin and Kaynak, UCI)."""

import torch

from fastcl.data.samples import LabelledData
from fastcl.data.sequences import Sequences


def load_digits() -> LabelledData[Sequences]:
    """Gives scikit-learn's digits, with each image as a sequence of its 8 rows.

    Every fifth image of each class is for testing.
    """
    from sklearn import datasets

    digits = datasets.load_digits()
    images, labels = torch.from_numpy(digits.images), torch.from_numpy(digits.target).long()
    everything = Sequences(images.flatten(0, 1), torch.full_like(labels, images.shape[1]), labels)
    is_test = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        is_test[(labels == label).nonzero()[4::5]] = True
    train, test = (everything.take(chosen.nonzero()[:, 0]) for chosen in (~is_test, is_test))
    return LabelledData(train, test, [str(name) for name in digits.target_names])
