"""Loops, memory, programs that wait for each other, and what is reported when they go wrong."""

import numpy as np
import pytest
from ir_runner import evaluate, run

from headrace.interpret import BrokenPromiseError
from headrace.simulate.errors import (
    DeadlockError,
    LaunchError,
    MisalignedError,
    OutOfBoundsError,
    StepLimitError,
    TrapError,
)

TOP = 2**31 - 1


@pytest.mark.parametrize(
    "bounds", [(0, 0, 1), (5, 2, 1), (2, 5, -1), (9, -3, -4), (TOP - 5, TOP, 3), (-TOP, TOP, TOP), (0, 9, 0)]
)
def test_a_loop_is_pythons_range(bounds):
    text = """%one = constant 1, i32
    %out = for %start, %stop, %step, (%one) body(%i: i32, %hash: i32) {
        %doubled = binary add, %hash, %hash
        %next = binary xor, %doubled, %i
        yield %next
    }"""
    wanted = 1
    for i in range(*bounds) if bounds[2] else ():
        wanted = 2 * wanted ^ i

    got = evaluate(text, **{name: ("i32", n) for name, n in zip(("start", "stop", "step"), bounds, strict=True)})

    assert got.item() % 2**32 == wanted % 2**32


COPY = """kernel copy(%x: *i32, %y: *i32, %first: i32, %n: i32) {
  %r = arange 0, 8
  %firsts = broadcast %first, (8)
  %at = binary add, %r, %firsts
  %ns = broadcast %n, (8)
  %live = compare lt, %r, %ns
  %xs = broadcast %x, (8)
  %ys = broadcast %y, (8)
  %from = offset %xs, %at
  %to = offset %ys, %r
  %v = load %from, %live at Location("user.py", 12, caller=Location("outer.py", 40))
  store %to, %v
}"""


def test_masked_lanes_touch_nothing_and_read_zero():
    y = np.full(8, -1, np.int32)
    run(COPY, np.arange(5, dtype=np.int32), y, 2, 3)
    assert y.tolist() == [2, 3, 4, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("first", "message"), [(0, "at offset 20 of `x` (20 bytes), past its end"), (-2, "8 bytes before the start of `x`")]
)
def test_a_stray_access_names_the_line_and_the_nearest_argument(first, message):
    arena = np.zeros(256, np.int32)
    with pytest.raises(OutOfBoundsError) as caught:
        run(COPY, arena[16:21], arena[200:208], first, 6)

    for part in (message, "program (0, 0, 0) of copy reads 4 bytes", "user.py:12", "called from outer.py:40"):
        assert part in str(caught.value)


def test_memory_may_be_read_only_or_misaligned():
    frozen, y = np.frombuffer(bytes(32), np.int32), np.ones(8, np.int32)
    run(COPY, frozen, y, 0, 8)
    assert not y.any()
    with pytest.raises(OutOfBoundsError, match=r"`y` .* read-only"):
        run(COPY, y, frozen, 0, 8)
    with pytest.raises(MisalignedError, match="not a multiple of 4"):
        run(COPY, np.zeros(40, np.uint8)[2:], y, 0, 8)


def test_the_wrong_number_of_arguments():
    with pytest.raises(LaunchError, match="takes 4 arguments, not 1"):
        run(COPY, 0)


def test_one_tile_of_pointers_may_span_several_arguments():
    x, y = np.array([3], np.int32), np.array([4], np.int32)
    run("kernel k(%x: *i32, %y: *i32) {\n%p = join %x, %y\n%q = join %y, %x\n%v = load %p\nstore %q, %v\n}", x, y)
    assert (x[0], y[0]) == (4, 3)


@pytest.mark.parametrize(
    ("kind", "after", "olds"),
    [
        ("add", [8, 0], [5, 5, 7, 0]),
        ("min", [1, -5], [5, 5, 2, 0]),
        ("exchange", [1, -5], [5, 5, 2, 0]),
        ("cas", [2, -5], [5, 5, 2, 0]),
    ],
)
def test_atomics_on_one_address_all_count(kind, after, olds):
    cells, at, values = (np.array(n, np.int32) for n in ([5, 5], [0, 1, 0, 99], [2, -5, 1, 7]))
    run(
        f"""kernel k(%cells: *i32, %at: *i32, %values: *i32) {{
          %r = arange 0, 4
          %five = constant 5, i32, (4)
          %a = broadcast %at, (4)
          %v = broadcast %values, (4)
          %c = broadcast %cells, (4)
          %pa = offset %a, %r
          %pv = offset %v, %r
          %i = load %pa
          %x = load %pv
          %live = compare lt, %i, %five
          %pc = offset %c, %i
          %old = atomic {kind}, %pc, %x, %live{", expected=%five" * (kind == "cas")}
          store %pv, %old
        }}""",
        *(cells, at, values),
    )
    assert (cells.tolist(), values.tolist()) == (after, olds)


BOXES = """kernel k(%x: *fp32, %y: *fp32, %rows: i32, %columns: i32, %stride: i64, %i: i32, %j: i32) {{
  %one = constant 1, i64
  %zero = constant 0, i32
  %r = arange 0, 4
  %squares = binary mul, %r, %r
  %box = load_box %x, (%rows, %columns), (%stride, %one), (%i, %j), (4, 4){}
  store_box %y, (%rows, %columns), (%stride, %one), (%zero, %zero), %box{}
}}"""


@pytest.mark.parametrize(
    ("load", "store", "wanted"),
    [
        ("", "", [[0, 0, 0, 0], [4, 5, 6, 0], [12, 13, 14, 0]]),
        (", pad_nan=true", "", [[np.nan] * 4, [4, 5, 6, np.nan], [12, 13, 14, np.nan]]),
        ("", ", reduce=add", [[1, 1, 1, 1], [5, 6, 7, 1], [13, 14, 15, 1]]),
        (", rows=%squares", "", [[0, 0, 0, 0], [4, 5, 6, 0], [0, 0, 0, 0]]),
        ("", ", rows=%squares", [[0, 0, 0, 0], [4, 5, 6, 0], [1, 1, 1, 1]]),
    ],
)
def test_boxes_are_clipped_to_the_tensor(load, store, wanted):
    x, y = np.arange(32, dtype=np.float32).reshape(4, 8), np.ones((4, 8), np.float32)

    run(BOXES.format(load, store), x, y, 3, 7, 8, -1, 4)

    np.testing.assert_array_equal(y[:3, :4], wanted)
    assert (y[3] == 1).all() and (y[:, 4:] == 1).all()


def test_a_descriptor_with_a_stride_that_no_chip_takes():
    with pytest.raises(MisalignedError, match="multiples of 16"):
        run(BOXES.format("", ""), np.zeros(32, np.float32), np.zeros(32, np.float32), 3, 7, 7, 0, 0)


RELAY = """kernel relay(%turn: *i32, %log: *i32, %counting: i32) {
  %pid = program_id 0
  %zero = constant 0, i32
  %one = constant 1, i32
  %spins = while (%zero) test(%n: i32) {
    %seen = atomic add, %turn, %zero
    %wait = compare ne, %seen, %pid
    yield %wait
  } body(%n: i32) {
    %more = binary add, %n, %counting
    yield %more
  }
  %old = load %log
  %ten = constant 10, i32
  %shifted = binary mul, %old, %ten
  %new = binary add, %shifted, %pid
  store %log, %new
  %next = binary sub, %pid, %one
  atomic exchange, %turn, %next
}"""


@pytest.mark.parametrize("counting", [0, 1])
def test_programs_may_wait_for_later_ones(counting):
    log = np.zeros(1, np.int32)
    run(RELAY, np.array([4], np.int32), log, counting, grid=(5, 1, 1))
    assert log[0] == 43210


def test_a_wait_that_cannot_end_is_an_error():
    with pytest.raises(DeadlockError, match="the other 2 that are left wait too"):
        run(RELAY, np.array([7], np.int32), np.zeros(1, np.int32), 0, grid=(3, 1, 1))
    with pytest.raises(StepLimitError, match="after 300 trips"):
        run(RELAY, np.array([7], np.int32), np.zeros(1, np.int32), 1, step_limit=300)


def test_print_has_the_format_of_a_gpu(capsys):
    run(
        """kernel k(%x: fp16) {
          %y = program_id 1
          %r = arange -1, 32
          %m = reshape %r, (1, 32)
          print " 100%s: "
          print " v: ", (%x, %y)
          print " h: ", (%x), hexadecimal=true
          print " m: ", (%m)
        }""",
        1.5,
        grid=(1, 2, 1),
    )
    assert capsys.readouterr().out.splitlines()[36:41] == [
        "pid (0, 1, 0) 100%s: ",
        "pid (0, 1, 0) idx () v: (operand 0) 1.500000",
        "pid (0, 1, 0) idx () v: (operand 1) 1",
        "pid (0, 1, 0) idx () h: 0x3e00",
        "pid (0, 1, 0) idx (0,  0) m: -1",
    ]


def test_a_failed_assertion_stops_the_launch():
    text = 'assert %ok, "must hold"\n%out = copy %ok'
    assert evaluate(text, ok=("i1", [1, 1])).all()
    with pytest.raises(TrapError, match=r"at index \[1\]: must hold"):
        evaluate(text, ok=("i1", [1, 0]))


@pytest.mark.parametrize(
    ("promise", "true", "false"),
    [
        ("multiple_of, (16)", -32, 8),
        ("multiple_of, (4)", [8, 9, 10, 11], [9, 10, 11, 12]),
        ("multiple_of, (4)", [8, 9, 0, 1], [8, 9, 2, 3]),
        ("multiple_of, (4, 4)", [[0, 1], [8, 9]], [[0, 1], [6, 7]]),
        ("contiguous, (2)", [7, 8, 1, 2], [7, 8, 1, 3]),
        ("constant, (2, 1)", [[1, 2], [1, 2]], [[1, 1], [2, 2]]),
    ],
)
def test_promises_are_checked(promise, true, false):
    text = f"promise %a, {promise}\n%out = copy %a"
    assert evaluate(text, a=("i32", true)).tolist() == true
    assert evaluate(text, {"check_promises": False}, a=("i32", false)).tolist() == false
    with pytest.raises(BrokenPromiseError, match="breaks the promise"):
        evaluate(text, a=("i32", false))
