"""The algebra of layouts, checked against who actually holds which element."""

from collections import Counter
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.layout import Layout, Swizzle, axis_bits, bits_of, blocked, combine, log2, span

seeded = settings(max_examples=100, derandomize=True, deadline=None)
shapes = st.lists(st.sampled_from([1, 2, 4, 8, 16]), min_size=1, max_size=3).map(tuple)


@st.composite
def layouts(draw):
    shape, warp_bits = draw(shapes), draw(st.integers(0, 2))
    bits = draw(st.permutations([*bits_of(prod(shape) - 1), *[0] * draw(st.integers(0, 3))]))
    threads = (*bits, *[0] * 7)[: 5 + warp_bits]
    return Layout(shape, threads[:5], threads[5:])


def axes(shape):
    return st.integers(0, len(shape) - 1)


def held(layout, tile=None):
    """For each thread, the set of the elements of `tile` in its registers. By default those are their own indices."""
    flat = np.arange(prod(layout.shape)) if tile is None else tile.ravel()
    return [set(flat[first ^ np.array(layout.elements)].tolist()) for first in span(layout.threads)]


def indices(shape):
    return np.arange(prod(shape)).reshape(shape)


@seeded
@given(st.lists(st.integers(0, 255), max_size=6), st.integers(0, 63), st.integers(0, 63))
def test_a_map_is_linear_and_its_span_lists_it(bases, first, second):
    assert combine(bases, first ^ second) == combine(bases, first) ^ combine(bases, second)
    assert span(bases) == [combine(bases, i) for i in range(1 << len(bases))]


@seeded
@given(shapes, st.data())
def test_an_axis_bits_count_along_it(shape, data):
    axis = data.draw(axes(shape))
    assert span(axis_bits(shape, axis)) == np.moveaxis(indices(shape), axis, -1).reshape(-1, shape[axis])[0].tolist()


@seeded
@given(layouts())
def test_every_element_is_held_equally_often_and_by_one_thread_that_is_no_copy(layout):
    holders = Counter(index for mine in held(layout) for index in mine)
    firsts = [index for thread, mine in enumerate(held(layout)) if not thread & layout.copies for index in mine]

    assert set(holders.values()) == {1 << layout.copies.bit_count()}
    assert sorted(firsts) == list(range(prod(layout.shape)))
    assert [layout.register_of[index] for index in layout.elements] == list(range(len(layout.elements)))


@seeded
@given(layouts(), st.data())
def test_permuting_reshaping_and_pairing_move_nothing(layout, data):
    order, tile = tuple(data.draw(st.permutations(range(len(layout.shape))))), indices(layout.shape)

    assert held(layout.permuted(order), tile.transpose(order)) == held(layout)
    assert layout.permuted(order).permuted(tuple(np.argsort(order).tolist())) == layout
    assert held(layout.reshaped((tile.size,))) == held(layout)
    assert held(layout.paired(), np.stack([tile, tile], axis=-1)) == held(layout)
    assert layout.paired().run(tile.ndim) == 2
    assert layout.paired().without(tile.ndim) == layout


@seeded
@given(layouts(), st.data())
def test_a_collapsed_layout_holds_just_what_a_broadcast_needs(layout, data):
    smaller = tuple(data.draw(st.sampled_from([1, side])) for side in layout.shape)
    assert held(layout.collapsed(smaller)) == held(layout, np.broadcast_to(indices(smaller), layout.shape))


@seeded
@given(layouts(), st.data())
def test_a_reduction_leaves_each_result_with_those_who_contributed(layout, data):
    axis = data.draw(axes(layout.shape))
    results = np.expand_dims(indices(layout.without(axis).shape), axis)
    assert held(layout.without(axis)) == held(layout, np.broadcast_to(results, layout.shape))


@seeded
@given(layouts(), st.data())
def test_a_run_is_all_the_neighbours_that_a_thread_has(layout, data):
    axis = data.draw(axes(layout.shape))
    line, run = span(axis_bits(layout.shape, axis)), layout.run(axis)
    groups = layout.groups(axis_bits(layout.shape, axis)[: log2(run)])

    assert set(line[:run]) <= held(layout)[0] and not set(line[run : run + 1]) & held(layout)[0]
    assert sorted(register for group in groups for register in group) == list(range(len(layout.elements)))
    assert all([layout.elements[r] - layout.elements[group[0]] for r in group] == line[:run] for group in groups)


@seeded
@given(shapes, st.sampled_from([1, 2, 8]), st.sampled_from([1, 2, 8]), st.data())
def test_blocked_gives_neighbouring_runs_to_neighbouring_lanes(shape, warps, run, data):
    axis = data.draw(axes(shape))
    layout, line = blocked(shape, 32, warps, axis, run), span(axis_bits(shape, axis))

    assert (len(layout.lanes), len(layout.warps)) == (5, log2(warps))
    assert all(index in held(layout)[at // run] for at, index in enumerate(line))
    assert not layout.copies or len(layout.elements) == min(run, shape[axis])


@pytest.mark.parametrize("lanes", [(1, 1), (3,), (16,), (-1,)])
def test_threads_must_be_distinct_bits_of_the_index(lanes):
    with pytest.raises(ValueError, match="distinct bits"):
        Layout((4, 4), lanes, ())


def byte_offsets(swizzle, shape, itemsize):
    offsets = swizzle.offsets(shape, itemsize)
    return np.reshape(span(offsets[bit] for bit in bits_of(prod(shape) - 1)), shape)


@seeded
@given(st.lists(st.sampled_from([1, 4, 16, 64]), min_size=1, max_size=2), st.sampled_from([1, 2, 4, 8]), st.data())
def test_a_swizzle_fills_its_bytes_and_a_transpose_only_renames_them(shape, itemsize, data):
    shape, order = (2, *shape), tuple(data.draw(st.permutations(range(len(shape) + 1))))
    swizzle = Swizzle.widest(shape, itemsize, data.draw(axes(shape)))
    offsets = byte_offsets(swizzle, shape, itemsize)

    assert sorted(offsets.ravel()) == list(range(0, prod(shape) * itemsize, itemsize))
    assert (
        byte_offsets(swizzle.permuted(order), offsets.transpose(order).shape, itemsize) == offsets.transpose(order)
    ).all()


@pytest.mark.parametrize("columns", [8, 16, 32, 64, 256])
def test_eight_rows_of_a_piece_fall_in_different_banks(columns):
    offsets = byte_offsets(Swizzle.widest((32, columns), 2, 1), (32, columns), 2)
    pieces = offsets.reshape(4, 8, -1, 8)

    assert (np.diff(pieces, axis=-1) == 2).all()
    assert (np.sort(pieces[..., 0] % 128, axis=1) == np.arange(0, 128, 16)[:, None]).all()
