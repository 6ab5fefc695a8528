"""The paper's claim: embedding regularization costs less than GEM, with 100 samples a task."""

from networks import stepper

from fastcl.strategies import GEM, EmbeddingRegularization

WORK, RIVAL = "Embedding-regularization step", "our GEM"
CASES = {
    "cpu": [
        ({"network": "perceptron", "past tasks": n, "B": 32}, {RIVAL: None}) for n in (1, 5, 10)
    ]
}


def test_step(race, shape):
    ours = stepper(
        lambda model: EmbeddingRegularization(model, memory_size=100, chunk_size=256),
        *shape.values(),
    )
    race(ours, {RIVAL: stepper(lambda model: GEM(model, 100), *shape.values())}, backend="auto")
