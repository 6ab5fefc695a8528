import torch
from peers import on_compile

import fastcl

JAX, COMPILE, LIMIT, REPLAY = (
    "JAX",
    "torch.compile",
    "matrix-product limit",
    "reference, graph replay",
)
CASES = {
    "cpu": [
        ({"T": 200, "B": 4, "D": 4, "H=M": 64}, {"reference": 25, JAX: 5, COMPILE: None}),
        ({"T": 40, "B": 4, "D": 4, "H=M": 64}, {"reference": 8, JAX: 2.5, COMPILE: None}),
        (
            {"T": 784, "B": 64, "D": 1, "H=M": 128},
            {"reference": 2.5, JAX: 1.5, COMPILE: None, LIMIT: None},
        ),
        (
            {"T": 100, "B": 128, "D": 128, "H=M": 512},
            {LIMIT: 0.8, "reference": None, JAX: None, COMPILE: None},
        ),
    ],
    "cuda": [
        ({"T": 200, "B": 64, "D": 4, "H=M": 128}, {"reference": 30, REPLAY: 3}),
        ({"T": 100, "B": 128, "D": 128, "H=M": 512}, {"reference": None, REPLAY: None}),
    ],
}


def captured(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def assert_same_gradients(actual, expected):
    # A long recurrence amplifies rounding, so this tells only a wrong formula.
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()


def test_training(race, device, shape, targets):
    T, B, D, H = shape.values()
    model, x = fastcl.nn.LMN(D, H).to(device), torch.randn(B, T, D, device=device)
    model.w_mm.data *= 0.9  # Keeps the gradients comparable between implementations.
    parameters, incoming = list(model.parameters()), torch.randn(B, T, H, device=device)

    # Every step gets a gradient. With one at the end alone, it could fade into denormals, and
    # those slow only the baselines.
    def step():
        memory, _ = model(x)
        return torch.autograd.grad(memory, parameters, incoming)

    a, b, product = torch.randn(3, 2048, 2048)
    baselines = {LIMIT: lambda: torch.mm(a, b, out=product)}
    if REPLAY in targets:
        with fastcl.backend("torch"):
            baselines[REPLAY] = captured(step)
    if JAX in targets:
        from peers import on_jax

        baselines[JAX] = on_jax.lmn_training(parameters, x, incoming)
        assert_same_gradients(map(on_jax.as_tensor, baselines[JAX]()), step())
    if COMPILE in targets:
        baselines[COMPILE] = on_compile.lmn_training(parameters, x, incoming)
        assert_same_gradients(baselines[COMPILE](), step())
    multiply_adds = B * T * H * (2 * D + 9 * H)
    race("LMN forward + backward", step, baselines, {LIMIT: multiply_adds / 2048**3})
