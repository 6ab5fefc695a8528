import torch
from peak import PEAK, at_peak
from peers import COMPILE, JAX, on_compile
from timing import REPLAY, TYPES, captured, type_of

import fastcl

WORK = "LMN forward + backward"
CASES = {
    "cpu": [
        ({"T": 200, "B": 4, "D": 4, "H=M": 64}, {"reference": 25, JAX: 5, COMPILE: None}),
        ({"T": 40, "B": 4, "D": 4, "H=M": 64}, {"reference": 8, JAX: 2.5, COMPILE: None}),
        (
            {"T": 784, "B": 64, "D": 1, "H=M": 128},
            {"reference": 2.5, JAX: 1.5, COMPILE: None, PEAK: None},
        ),
        (
            {"T": 100, "B": 128, "D": 128, "H=M": 512},
            {PEAK: 0.8, "reference": None, JAX: None, COMPILE: None},
        ),
    ],
    "cuda": [
        ({"T": 200, "B": 64, "D": 4, "H=M": 128}, {"reference": 30, REPLAY: 3}),
        *(
            ({"T": 200, "B": B, "D": 4, "H=M": H, "type": name}, {"reference": None, REPLAY: 5})
            for B, H in ((64, 256), (16, 512), (64, 512))
            for name in TYPES
        ),
    ],
}


def assert_same_gradients(actual, expected):
    # A long recurrence amplifies rounding, so this tells only a wrong formula.
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()


def test_training(race, device, shape, rival):
    T, B, D, H, *_ = shape.values()
    like = torch.empty(0, dtype=type_of(shape), device=device)
    model, x = fastcl.nn.LMN(D, H).to(like), torch.randn(B, T, D).to(like)
    model.w_mm.data *= 0.9  # Keeps the gradients comparable between implementations.
    parameters, incoming = list(model.parameters()), torch.randn(B, T, H).to(like)

    # Every step gets a gradient. With one at the end alone, it could fade into denormals, and
    # those slow only the baselines.
    def step():
        memory, _ = model(x)
        return torch.autograd.grad(memory, parameters, incoming)

    baselines = {}
    if rival == PEAK:
        baselines[PEAK] = at_peak(B * T * H * (2 * D + 9 * H))
    if rival == REPLAY:
        baselines[REPLAY] = captured(step)
    if rival == JAX:
        from peers import on_jax

        baselines[JAX] = on_jax.lmn_training(parameters, x, incoming)
        assert_same_gradients(map(on_jax.as_tensor, baselines[JAX]()), step())
    if rival == COMPILE:
        baselines[COMPILE] = on_compile.lmn_training(parameters, x, incoming)
        assert_same_gradients(baselines[COMPILE](), step())
    race(step, baselines)
