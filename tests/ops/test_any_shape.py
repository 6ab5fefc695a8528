"""Kernels against references, on shapes, strides, dtypes, lengths and threads from Hypothesis.

tests/native runs this file again under AddressSanitizer and UBSan.
"""

import contextlib
from functools import partial

import op_cases
import pytest
import torch
from helpers import (
    TOLERANCE,
    assert_near,
    bfloat16_products,
    instruction_set,
    instruction_sets,
    padded,
    strided,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcl
from fastcl.nn import LMN, LSTM
from fastcl.ops import gem_project, lmn
from fastcl.ops._contests import LEVELS, RIVALS, pool_contests
from fastcl.ops._convolution import TAPS, pool_convolutions
from fastcl.ops._kaf import Basis
from fastcl.ops._pull import Term, pull
from fastcl.ops._scoring import score

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)

# Sizes on the edges of vectors, tiles, strips and blocks come up more often than by chance.
widths = st.integers(1, 20) | st.sampled_from([31, 32, 33, 47, 48, 49, 63, 64, 65, 129, 200])
batches = st.integers(0, 14) | st.sampled_from([65, 66, 67, 133])
steps = st.integers(1, 7)
dtypes = st.sampled_from([torch.float32, torch.float64])
layouts = st.sampled_from([lambda tensor: tensor, strided])
machines = st.tuples(st.sampled_from(instruction_sets()), st.integers(1, 5))


@contextlib.contextmanager
def running_on(machine):
    name, threads = machine
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    try:
        with fastcl.backend("native"), instruction_set(name):
            yield
    finally:
        torch.set_num_threads(before)


def recurrences(B, T, D, H, dtype):
    """The inputs of each, and its comparison with float64."""
    yield op_cases.make_lstm_inputs(B, T, D, H, dtype), op_cases.assert_lstm_equals_reference
    yield op_cases.make_lmn_inputs(B, T, D, H, H + 1, dtype), op_cases.assert_lmn_equals_reference


def with_lengths(x, is_ragged):
    lengths = torch.randint(1, x.shape[1] + 1, (len(x),))
    return (padded(x, lengths), lengths) if is_ragged else (x, None)


@SEEDED
@given(batches, steps, widths, widths, widths, dtypes, st.booleans(), layouts, machines, st.data())
def test_lmn(B, T, D, H, M, dtype, is_ragged, layout, machine, data):
    with running_on(machine):
        inputs = op_cases.make_lmn_inputs(B, T, D, H, M, dtype)
        inputs["x"], lengths = with_lengths(inputs["x"], is_ragged)
        for name in data.draw(st.sets(st.sampled_from(["b_h", "b_m", "m0"]))):
            del inputs[name]
        used = sorted(data.draw(st.sets(st.integers(0, 2), min_size=1)))
        op_cases.assert_lmn_equals_reference(inputs, lengths, layout, used)


@SEEDED
@given(batches, steps, st.just(0) | widths, widths, dtypes, st.booleans(), layouts, machines)
def test_lstm(B, T, D, H, dtype, is_ragged, layout, machine):
    with running_on(machine):
        inputs = op_cases.make_lstm_inputs(B, T, D, H, dtype)
        inputs["x"], lengths = with_lengths(inputs["x"], is_ragged)
        op_cases.assert_lstm_equals_reference(inputs, lengths, layout)


@SEEDED
@given(st.integers(1, 3), st.integers(1, 110), widths, widths, st.booleans(), machines)
def test_few_rows_over_many_steps(B, T, D, H, is_ragged, machine):
    with running_on(machine):
        for inputs, assert_equal in recurrences(B, T, D, H, torch.float64):
            inputs["x"], lengths = with_lengths(inputs["x"], is_ragged)
            assert_equal(inputs, lengths)


@SEEDED
@given(batches, steps, widths, widths, st.booleans(), layouts, machines)
def test_products_in_bfloat16(B, T, D, H, is_ragged, layout, machine):
    with running_on(machine), bfloat16_products():
        for inputs, assert_equal in recurrences(B, T, D + 7, H + 7, torch.float32):
            inputs["x"], lengths = with_lengths(inputs["x"], is_ragged)
            assert_equal(inputs, lengths, layout, tolerance=TOLERANCE[torch.bfloat16])


@SEEDED
@given(
    st.sampled_from([LSTM, LMN, partial(LMN, stable_memory=True)]),
    st.integers(1, 9),
    st.lists(st.just(1) | st.integers(1, 60), min_size=1, max_size=5),
    widths,
    widths,
    st.sampled_from(["native", "torch"]),
    machines,
)
def test_any_cut_of_a_sequence_gives_the_whole(cell, B, sizes, D, H, backend, machine):
    with running_on(machine), fastcl.backend(backend):
        x = torch.randn(B, sum(sizes), D, dtype=torch.float64)
        layer = cell(D, H).double()
        for parameter in layer.parameters():  # At its start, some gradients cancel to nothing.
            parameter.data *= 0.9
        op_cases.assert_pieces_equal_whole(layer, x, sizes, 1e-9)


@SEEDED
@given(
    batches,
    steps,
    widths,
    st.lists(widths, min_size=1, max_size=3),
    dtypes,
    st.booleans(),
    layouts,
    machines,
)
def test_scoring(B, T, D, sizes, dtype, is_ragged, layout, machine):
    with running_on(machine):
        weights = op_cases.make_weights(D, sizes, dtype)
        x, lengths = with_lengths(torch.randn(B, T, D, dtype=dtype), is_ragged)
        actual = score(layout(x), [layout(weight) for weight in weights], lengths)
        assert_near(actual, op_cases.exact_errors(x, weights, lengths))


@SEEDED
@given(
    st.integers(0, 14),
    st.integers(0, 20) | st.sampled_from([127, 128, 129, 2047, 2048, 2049, 30_001]),
    st.sampled_from([0, 0.5]),
    dtypes,
    layouts,
    machines,
)
def test_projection(K, P, margin, dtype, layout, machine):
    with running_on(machine):
        grad, rows = torch.randn(P, dtype=dtype), torch.randn(K, P, dtype=dtype)
        actual = gem_project(layout(grad), layout(rows), margin=margin)
        in_place = grad.clone()
        gem_project(in_place, layout(rows), margin=margin, out=in_place)
        assert torch.equal(in_place, actual)
        with fastcl.backend("torch"):
            expected = gem_project(grad, rows, margin=margin)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@SEEDED
@given(
    st.integers(0, 6),
    st.integers(1, 40) | st.sampled_from([511, 512, 513]),
    st.integers(1, 20),
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 90)), min_size=1, max_size=4),
    dtypes,
    layouts,
    machines,
)
def test_convolutions_and_contests(B, T, D, groups, dtype, layout, machine):
    with running_on(machine):
        weight, spans = op_cases.make_filters(D, len(groups), dtype), [*zip(*groups, strict=True)]
        x, lengths = with_lengths(torch.randn(B, T, D, dtype=dtype), is_ragged=True)
        actual = pool_convolutions(layout(x), lengths, layout(weight), *spans)
        with fastcl.backend("torch"):
            assert_near(actual, pool_convolutions(x.double(), lengths, weight.double(), *spans))

        weight = torch.randn(D + RIVALS * (TAPS + LEVELS), weight.shape[1], dtype=dtype)
        spans = spans[0], [window % 4 for window in spans[1]]
        actual = pool_contests(layout(x), lengths, layout(weight), *spans)
        with fastcl.backend("torch"):
            assert_near(actual, pool_contests(x.double(), lengths, weight.double(), *spans))


@SEEDED
@given(
    st.tuples(batches, widths, widths),
    st.integers(0, 2),
    st.builds(Basis, st.sampled_from(["gaussian", "softplus"]), st.integers(2, 45), st.just(3.0)),
    dtypes,
    layouts,
    machines,
)
def test_kaf(shape, dim, basis, dtype, layout, machine):
    with running_on(machine):
        x, alpha = (
            torch.randn(shape, dtype=dtype),
            torch.randn(shape[dim], basis.points, dtype=dtype),
        )
        op_cases.assert_kaf_equals_formula(x, alpha, basis, dim, layout)


@SEEDED
@given(st.lists(widths | st.sampled_from([0, 1025, 70_001]), max_size=4), dtypes, machines)
def test_pull(sizes, dtype, machine):
    with running_on(machine):
        terms = [Term(*(torch.rand(size, dtype=dtype) for _ in range(5))) for size in sizes]
        start, others = torch.ones((), dtype=dtype), [Term(*map(torch.clone, own)) for own in terms]
        actual = pull(terms, start, 2.0)
        with fastcl.backend("torch"):
            torch.testing.assert_close((actual, terms), (pull(others, start, 2.0), others))


@pytest.mark.parametrize("letter", "TDHM")
def test_a_size_of_zero_is_named(letter):
    sizes = dict.fromkeys("TDHM", 2) | {letter: 0}
    T, D, H, M = sizes.values()
    with pytest.raises(ValueError, match=f"{letter} >= 1"):
        lmn(*map(torch.ones, [(2, T, D), (H, D), (H, M), (M, H), (M, M)]))
