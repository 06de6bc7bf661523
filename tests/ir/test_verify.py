"""Each rule of the verifier, broken in the way that a faulty pass would break it."""

import pytest

from headrace import ir
from headrace.ir.text import parse_kernel
from headrace.ir.verify import verify
from headrace.layout import blocked


@pytest.fixture
def kernel():
    kernel = parse_kernel("""
        kernel k(%n: i32, %wide: i64) {
          %row = arange 0, 32
          %sum = for %n, %n, %n, (%row) body(%i: i32, %acc: i32[32]) {
            %next = binary add, %acc, %row at Location("user.py", 7)
            yield %next
          }
          %last = copy %sum
        }""")
    verify(kernel)
    return kernel


def rejected(kernel):
    with pytest.raises(ir.InvalidIR) as caught:
        verify(kernel)
    return str(caught.value)


def test_a_use_before_the_definition(kernel):
    kernel.body.ops.reverse()
    assert "%sum is used but not defined earlier" in rejected(kernel)


def test_a_loop_that_uses_its_own_result(kernel):
    (loop,) = kernel.find(ir.For)
    loop.body.yields = [loop.result]
    assert "%sum is yielded but not defined earlier" in rejected(kernel)


def test_a_value_that_escapes_its_block(kernel):
    kernel.find(ir.Copy)[0].source = kernel.find(ir.Binary)[0].result
    assert "%next is used outside the block that defines it" in rejected(kernel)


def test_an_op_that_is_there_twice(kernel):
    kernel.body.ops += [ir.Barrier()] * 2
    assert "twice" in rejected(kernel)


def test_a_block_argument_shared_by_two_blocks(kernel):
    kernel.find(ir.For)[0].body.args[0] = kernel.params[0]
    assert "%n is defined twice" in rejected(kernel)


def test_a_result_that_points_at_another_op(kernel):
    kernel.body.ops[0].result.op = kernel.body.ops[2]
    assert "%row claims to be the result of another op" in rejected(kernel)


def test_an_operand_of_the_wrong_type_is_shown_with_its_op_and_source_line(kernel):
    kernel.find(ir.Binary)[0].right = kernel.params[1]
    message = rejected(kernel)
    assert "needs one type" in message
    assert "%next: i32[32] = binary add, %acc, %wide" in message
    assert "user.py:7" in message


def test_a_result_whose_type_no_longer_follows(kernel):
    kernel.find(ir.Copy)[0].source = kernel.params[0]
    assert "the results should be of the types" in rejected(kernel)


def test_a_list_where_a_tuple_belongs(kernel):
    kernel.find(ir.For)[0].inits = [kernel.body.ops[0].result]
    assert "`inits` of For must be tuple[Value, ...]" in rejected(kernel)


def test_a_side_that_is_no_power_of_two(kernel):
    kernel.body.ops.append(ir.Arange(0, 24))
    assert "powers of two" in rejected(kernel)


def test_a_layout_of_another_shape(kernel):
    kernel.body.ops[0].result.layout = blocked((64,), 32, 1)
    assert "a layout for [64] does not fit the shape [32]" in rejected(kernel)


def test_a_parameter_that_is_no_scalar(kernel):
    kernel.params.append(ir.Value(ir.Tile((4,), ir.I32)))
    assert "parameters must be scalars" in rejected(kernel)
