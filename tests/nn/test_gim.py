import copy
import math

import numpy as np
import pytest
import torch
from helpers import assert_near, constant_output, ragged, reloaded
from torch import nn

from fastcl.nn import GIM

TASKS = [[7, 3], [-1, 100], [3, 8, 5]]
cells = pytest.mark.parametrize("cell", ["lmn", "lstm"])


def grown(cell="lmn", tasks=TASKS, **options):
    gim = GIM(2, 6, cell, **options)
    for classes in tasks:
        gim.add_task(classes)
    return gim


def task_batch(task, size=32):
    """Feature 0 tells the task, and feature 1 the class."""
    which = torch.randint(len(TASKS[task]), (size,))
    x = 0.1 * torch.randn(size, 5, 2)
    x[..., 0] += 2 * (task - 1)
    x[..., 1] += which[:, None] - 1
    return *ragged(x), torch.tensor(TASKS[task])[which]


def train(gim, task, optimizer, steps):
    for _ in range(steps):
        x, lengths, y = task_batch(task)
        optimizer.zero_grad(set_to_none=False)
        gim(x, y, lengths=lengths).backward()
        optimizer.step()


@cells
def test_learns_tasks_in_turn_and_forgets_none(cell):
    gim = GIM(2, 8, cell)
    for task, classes in enumerate(TASKS):
        gim.add_task(classes)
        trainable = (p for p in gim.parameters() if p.requires_grad)
        train(gim, task, torch.optim.Adam(trainable, 0.03), 100)
        gim.end_task([task_batch(task)])
    for task in range(3):
        x, lengths, y = task_batch(task, 100)
        assert (gim.route(x, lengths) == task).all()
        assert (gim.predict(x, lengths) == y).float().mean() > 0.95
        assert torch.equal(gim.predict(x, lengths), gim.predict(x, lengths, task=task))


@cells
def test_earlier_tasks_stay_bit_identical_under_weight_decay(cell):
    gim = grown(cell, TASKS[:1])
    train(gim, 0, torch.optim.AdamW(gim.parameters()), 2)
    first = copy.deepcopy(gim.state_dict())
    gim.add_task(TASKS[1])
    before = copy.deepcopy(gim.state_dict())
    train(gim, 1, torch.optim.AdamW(gim.parameters(), weight_decay=0.1), 50)
    for name, value in gim.named_parameters():
        assert torch.equal(value, before[name]) == (name in first), name


def test_loss_is_cross_entropy_plus_reconstruction_plus_penalty():
    gim = grown(orthogonality=0.1)
    gim.experts.cells[2].w_mm.data = 2 * torch.eye(6)
    x, lengths = ragged(torch.randn(3, 4, 2))
    expected = nn.functional.cross_entropy(gim.experts(x, lengths), torch.tensor([2, 0, 1]))
    expected += gim.gate.errors(x, lengths)[:, 2].mean() + 0.1 * 6 * 3**2
    assert_near(gim(x, torch.tensor([5, 3, 8]), lengths=lengths), expected)


def rigged():
    """Autoencoder n outputs n, and each expert gives its last class three times the odds."""
    gim = grown()
    for n, head in enumerate(gim.experts.heads):
        constant_output(gim.gate.autoencoders[n], n)
        head.weight.data.zero_()
        head.bias.data.zero_()[-1] = math.log(3)
    return gim, torch.tensor([0.0, 1.0, 2.0, 1.8]).view(4, 1, 1).expand(4, 3, 2)


def test_routes_per_sample_per_group_or_by_known_task():
    gim, x = rigged()
    assert gim.predict(x).tolist() == [3, 100, 5, 5]
    assert gim.predict(x, groups=torch.tensor([4, 9, 4, 2])).tolist() == [100, 100, 100, 5]
    assert gim.predict(x, task=0).tolist() == [3, 3, 3, 3]
    assert gim.predict(x, task=torch.tensor([2, 0, 1, 1])).tolist() == [5, 3, 100, 100]
    assert gim.predict(x[:0]).tolist() == []


def test_probabilities_follow_the_sorted_shared_classes():
    gim, x = rigged()
    assert gim.classes.tolist() == [-1, 3, 5, 7, 8, 100]
    expected = [[0, 0.75, 0, 0.25, 0, 0], [0.25, 0, 0, 0, 0, 0.75], [0, 0.2, 0.6, 0, 0.2, 0]]
    assert_near(gim.predict_proba(x[:3]), torch.tensor(expected))


def test_probabilities_weigh_the_ratio_of_errors():
    gim, _ = rigged()
    x = torch.full((1, 3, 2), 0.48)
    odds = (0.52**2 / 0.48**2) ** -10  # of task 1 against task 0, whose experts are equally sure
    probabilities = gim.predict_proba(x)[0]
    assert probabilities[-1] / probabilities[1] == pytest.approx(odds, rel=1e-3)
    assert gim.novelty(x).item() == pytest.approx(0.48**2)


def test_likeliest_class_is_the_routed_experts():
    gim, x = grown(tasks=[[0], [1, 2], [3, 4, 5, 6]]), torch.randn(200, 2, 2)
    assert len(gim.route(x).unique()) > 1
    assert torch.equal(gim.predict_proba(x).argmax(1), gim.predict(x, task=gim.route(x)))


def test_relatedness_is_a_ratio_of_mean_errors():
    gim, _ = rigged()
    loader = [
        (torch.full((3, 2, 2), 1.5), torch.zeros(3)),
        (torch.tensor([[[3.0, 3.0], [9.0, 9.0]]]), torch.tensor([1]), torch.zeros(1)),
    ]
    errors = torch.tensor([3 * 2.25 + 9, 3 * 0.25 + 4, 3 * 0.25 + 1])
    assert_near(gim.relatedness(loader, 2), errors[2] / errors)


@cells
@pytest.mark.parametrize("wrap", [lambda gim: gim, lambda gim: nn.ModuleDict({"inner": gim})])
def test_fresh_model_loads_three_tasks(cell, wrap):
    gim, fresh = grown(cell), GIM(2, 6, cell)
    state, random_state = reloaded(wrap(gim).state_dict()), torch.get_rng_state()
    wrap(fresh).load_state_dict(state)
    assert torch.equal(torch.get_rng_state(), random_state)

    x = 3 * torch.randn(20, 4, 2)
    assert torch.equal(fresh.predict_proba(x), gim.predict_proba(x))
    assert torch.equal(fresh.predict(x, task=2), gim.predict(x, task=2))
    frozen = [[n for n, p in m.named_parameters() if not p.requires_grad] for m in (fresh, gim)]
    assert frozen[0] == frozen[1] != []


@pytest.mark.parametrize(
    ("make_other", "message"),
    [
        (lambda: grown(gate_size=5), "other settings: gate.autoencoders.0.encoder must have shape"),
        (lambda: grown("lstm"), "other settings: experts.cells.0.w_xh"),
        (lambda: grown(tasks=TASKS[:1]), "fewer or other tasks"),
    ],
)
def test_foreign_state_is_refused_and_changes_nothing(make_other, message):
    gim = grown(tasks=TASKS[:2])
    before = copy.deepcopy(gim.state_dict())
    with pytest.raises(ValueError, match=message):
        gim.load_state_dict(make_other().state_dict())
    torch.testing.assert_close(gim.state_dict(), before, rtol=0, atol=0)


@cells
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_follows_a_dtype_given_while_empty(cell, dtype):
    gim = GIM(2, 4, cell).to(dtype)
    gim.add_task(np.array([1, 2]))
    gim.add_task(torch.tensor([3, 4]))
    x = torch.randn(2, 3, 2).to(dtype)
    gim(x, torch.tensor([3, 4])).backward()
    assert {p.dtype for p in gim.parameters()} == {gim.predict_proba(x).dtype} == {dtype}


def test_follows_a_device_given_while_empty():
    gim = GIM(2, 4).to("meta")
    gim.add_task([1, 2])
    assert {value.device.type for value in gim.state_dict().values()} == {"meta"}


X, Y = torch.zeros(2, 3, 2), torch.tensor([3, 8])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda gim: gim(X, torch.tensor([3, 7])), r"y must hold .* \[3, 8, 5\], got 7"),
        (lambda gim: gim(X, Y.float()), "y must have an integer dtype"),
        (lambda gim: gim(X, Y[:1]), "y must have shape"),
        (lambda gim: gim(X[..., :1], Y), r"x must have shape \[B, T, 2\]"),
        (lambda gim: gim(X.double(), Y), "x must be torch.float32"),
        (lambda gim: gim.predict(X, torch.tensor([1, 4])), "lengths must be in"),
        (lambda gim: gim.predict(X, task=3), r"task must be in 0\.\.2, got 3"),
        (lambda gim: gim.predict(X, task=torch.tensor([0, -1])), "task must be in .* got -1"),
        (lambda gim: gim.predict(X, task=0, groups=Y), "groups must be None when task"),
        (lambda gim: gim.add_task([]), "classes must hold at least one"),
        (lambda gim: gim.add_task([1, 1]), "none twice"),
        (lambda gim: gim.add_task(["cat"]), "in classes must be an integer, got 'cat'"),
        (lambda gim: gim.add_task(2), "classes must be a list"),
        (lambda gim: gim.relatedness([], 0), "loader must yield at least one sample"),
        (lambda gim: gim.relatedness([X], 0), r"loader must yield \(x, y\)"),
        (lambda _: GIM(2, 3).predict(X), "call add_task first"),
        (lambda _: GIM(2, 3)(X, Y), "call add_task first"),
        (lambda _: GIM(2, 3, cell="gru"), "cell must be one of lmn, lstm"),
        (lambda _: GIM(2, 3, gate="oracle"), "gate must be one of"),
        (lambda _: GIM(2, 3, gate_features=9), "gate_features applies to"),
        (lambda _: GIM(2, 3, "lstm", orthogonality=0.1), "orthogonality applies to"),
        (lambda _: GIM(2, 3, "lstm", stable_memory=False), "stable_memory=False applies to"),
        (lambda _: GIM(2, 3, "lstm", memory_size=3), "memory_size must be None"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, message):
    gim = grown()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        misuse(gim)
    assert gim.task_count == 3
    assert gim.experts.heads[2].weight.requires_grad


@pytest.mark.parametrize("sharpness", [1, 1000], ids=["unsure experts", "sure experts"])
def test_experts_rest_only_where_they_could_not_change_the_label(sharpness):
    gim, centres = GIM(3, 4, "lstm", "analytic", gate_features=100), 2 * torch.randn(7, 1, 3)
    for classes in ([5, 0], [1, 6, 3, 2], [4]):
        y = torch.tensor(classes).repeat(8)
        gim.add_task(classes)
        gim.end_task([(centres[y] + 0.3 * torch.randn(len(y), 6, 3), y)])
        gim.experts.heads[-1].weight.data *= sharpness
    runs = []
    gim.experts.cells[0].register_forward_hook(lambda *_: runs.append(1))

    x = centres[torch.randint(7, (200,))] + torch.randn(200, 6, 3)
    alone = torch.cat([gim.predict(sequence[None]) for sequence in x])
    assert 20 < len(runs) < 180
    assert torch.equal(alone, gim.classes[gim.predict_proba(x).argmax(1)])
    assert torch.equal(gim.predict(x), alone)
