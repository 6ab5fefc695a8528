"""The recurrences in JAX: jitted scans, time-major, with the input projection hoisted."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def _array(tensor):
    return jnp.asarray(tensor.detach().contiguous().numpy())


def as_tensor(array):
    return torch.from_numpy(np.array(array))


def _lmn(weights, x):
    w_xh, w_mh, w_hm, w_mm, b_h, b_m = weights

    def step(m, projected):
        m = jnp.tanh(projected + m @ w_mh.T) @ w_hm.T + m @ w_mm.T + b_m
        return m, m

    return jax.lax.scan(step, jnp.zeros((x.shape[1], len(b_m))), x @ w_xh.T + b_h)[1]


def lmn_training(parameters, x, incoming):
    """A call that gives the parameters' gradients."""

    @jax.jit
    def gradients(weights, x, incoming):
        return jax.vjp(lambda own: _lmn(own, x), weights)[1](incoming)[0]

    arguments = [*map(_array, parameters)], *(_array(v.transpose(0, 1)) for v in (x, incoming))
    return lambda: jax.block_until_ready(gradients(*arguments))


def _cell(gates, c):
    i, f, g, o = jnp.split(gates, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _errors(encoder, decoder, readout, x):
    T, B, D = x.shape

    def encode(state, projected):
        return _cell(projected + state[0] @ encoder[D:-1], state[1]), None

    def decode(state, _):
        state = _cell(state[0] @ decoder[:-1] + decoder[-1], state[1])
        return state, state[0]

    zeros = jnp.zeros((B, len(decoder) - 1))
    state, _ = jax.lax.scan(encode, (zeros, zeros), x @ encoder[:D] + encoder[-1])
    _, decoded = jax.lax.scan(decode, state, length=T)
    return jnp.square(decoded @ readout[:-1] + readout[-1] - x).mean((0, 2))


def scoring(stacked_weights, x):
    """A call that gives the errors [B, N]."""
    errors = jax.jit(jax.vmap(_errors, (0, 0, 0, None), 1))
    arguments = *map(_array, stacked_weights), _array(x.transpose(0, 1))
    return lambda: errors(*arguments).block_until_ready()
