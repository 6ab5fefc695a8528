"""Baselines that need other libraries, or minutes to compile. `--peers` adds them."""

ONNX = "ONNX Runtime"  # This one is quick to start, so it always runs.
JAX, COMPILE = "JAX", "torch.compile"
QUADPROG, CVXPY, TORCHJD = "Gram + quadprog", "Gram + cvxpy", "TorchJD"
# As installed, NumPy's threads fight torch's for the cores. The targets are against the better.
AVALANCHE, AS_INSTALLED = "Avalanche, NumPy on 1 thread", "Avalanche as installed"
PEERS = JAX, COMPILE, QUADPROG, CVXPY, TORCHJD, AVALANCHE, AS_INSTALLED
