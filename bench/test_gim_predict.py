import torch
from peers import ONNX

from fastcl.nn import GIM

WORK = "GIM.predict on one sequence"
CASES = {
    "cpu": [
        ({"cell": cell, "gate": gate, "tasks": 5, "T": 40, "H": 64, "from": source}, {ONNX: 1})
        for cell in ("lmn", "lstm")
        for gate, source in (
            ("autoencoder", "the last task"),
            ("analytic", "the last task"),
            ("analytic", "no task"),
        )
    ],
}


def sequences(labels, steps):
    """Each class is a wave of its own frequency."""
    angles = (1 + labels[:, None, None]) * torch.arange(steps)[:, None] / 8 + torch.arange(4)
    return angles.sin() + 0.1 * torch.randn(len(labels), steps, 4)


def doubtful(gim, steps):
    """Of a hundred sequences of noise, this is the one with the flattest probabilities."""
    noise = torch.randn(100, steps, 4)
    return noise[gim.predict_proba(noise).amax(1).argmin()][None]


@torch.no_grad()
def test_predict(race, device, shape, rival):
    """The last task needs every expert, and some noise leaves the analytic gate in doubt."""
    from peers import on_onnx

    cell, gate, tasks, T, H, source = shape.values()
    gim = GIM(4, H, cell, gate)
    for task in range(tasks):
        labels = 2 * task + torch.arange(16) % 2
        gim.add_task(labels[:2])
        gim.end_task([(sequences(labels, T), labels)])
    x = sequences(labels[:1], T) if source == "the last task" else doubtful(gim, T)
    if gate == "autoencoder":  # Untrained, the earlier ones must be made to fit worse.
        for autoencoder in gim.gate.autoencoders[:-1]:
            autoencoder.readout[-1] += 3
    assert source == "no task" or gim.route(x) == tasks - 1

    baselines = {}
    if rival == ONNX:
        baselines[ONNX] = on_onnx.gim(gim, x)
        probabilities = torch.from_numpy(baselines[ONNX]()[0])
        torch.testing.assert_close(probabilities, gim.predict_proba(x), rtol=0, atol=1e-3)
    race(lambda: gim.predict(x), baselines)
