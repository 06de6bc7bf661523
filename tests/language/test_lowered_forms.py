"""What the language's functions become in the tile IR."""

from types import SimpleNamespace

import pytest
from snippets import lift, value_of

from headrace import ir
from headrace.frontend import Descriptor

MATRIX = "m = tl.zeros([32, 32], tl.float32)\n"


def test_booleans_are_accessed_as_bytes():
    kernel = lift("tl.store(p, tl.load(p))", p="*i1")
    assert kernel.find(ir.Load)[0].result.dtype is kernel.find(ir.Store)[0].value.dtype is ir.I8


def test_hints_on_an_access_are_kept():
    kernel = lift(
        """
        x = tl.load(p, cache_modifier=".cg", eviction_policy="evict_last", volatile=True)
        p.store(x, cache_modifier=".wt", eviction_policy="evict_first")
        p.atomic_max(x, sem="release", scope="cta")
        tl.atomic_add(p, x)
        """,
        p="*fp32",
    )
    (load,), (store,) = kernel.find(ir.Load), kernel.find(ir.Store)
    assert (load.cache, load.eviction, load.volatile, store.cache, store.eviction) == (
        "cg",
        "last",
        True,
        "wt",
        "first",
    )
    assert [(op.ordering, op.scope) for op in kernel.find(ir.Atomic)] == [("release", "cta"), ("acq_rel", "gpu")]


def test_alignment_hints_become_promises_on_the_value():
    kernel = lift("i = tl.max_contiguous(tl.multiple_of(n + tl.arange(0, 8), 8), [4])", n="i32")
    facts = [(op.subject.name, op.fact, op.amounts) for op in kernel.find(ir.Promise)]
    assert facts == [("i", "multiple_of", (8,)), ("i", "contiguous", (4,))]


@pytest.mark.parametrize(
    ("keywords", "options", "dots", "operand", "tf32"),
    [
        ("", {}, 1, ir.F32, True),
        ("", {"fp32_default": "ieee"}, 1, ir.F32, False),
        ("", {"fp32_default": "tf32x3"}, 3, ir.F32, True),
        ("allow_tf32=True", {"fp32_default": "ieee"}, 1, ir.F32, False),
        ("allow_tf32=False", {}, 1, ir.F32, False),
        ("input_precision='IEEE'", {}, 1, ir.F32, False),
        ("input_precision='bf16x3'", {}, 3, ir.BF16, False),
        ("input_precision='bf16x6'", {}, 6, ir.BF16, False),
    ],
)
def test_precisions_become_plain_dots(keywords, options, dots, operand, tf32):
    kernel = lift(MATRIX + f"tl.dot(m, m, {keywords})", options=options)
    assert [(dot.a.dtype, dot.tf32) for dot in kernel.find(ir.Dot)] == [(operand, tf32)] * dots


def test_batch_axes_are_flattened():
    kernel = lift("x = tl.zeros([2, 4, 16, 16], tl.float16)\ntl.static_assert(tl.dot(x, x).shape == x.shape)")
    assert kernel.find(ir.Dot)[0].a.shape == (8, 16, 16)


def test_a_block_pointer_checks_only_the_axes_it_is_asked_to():
    body = "tl.load(tl.make_block_ptr(p, (n, n), (n, 1), (0, 0), (8, 8), (1, 0)), boundary_check={})"
    kernels = [lift(body.format(axes), p="*fp16", n="i32") for axes in ("()", "(1,)", "(0, 1)")]
    assert [len(kernel.find(ir.Compare)) for kernel in kernels] == [0, 2, 4]
    assert {op.offset.dtype for op in kernels[0].find(ir.Offset)} == {ir.I64}


def test_a_descriptors_methods_become_box_accesses():
    kernel = lift(
        """
        rows = tl.arange(0, 8)
        d.atomic_max([1, n], d.load([0, n]))
        d.scatter(d.gather(rows, n), rows, 0)
        """,
        d=Descriptor(ir.F16, (1, 16), pad_nan=True),
        n="i32",
    )
    assert [param.name for param in kernel.params] == ["d", "d.extent0", "d.extent1", "d.stride0", "n"]
    assert [(op.shape, op.pad_nan) for op in kernel.find(ir.LoadBox)] == [((1, 16), True), ((8, 16), True)]
    assert [(op.reduce, op.rows is None) for op in kernel.find(ir.StoreBox)] == [("max", True), (None, False)]


@pytest.mark.parametrize("statement", ["assert n > 0, 'bad'", "tl.device_assert(n > 0, 'bad')"])
def test_assertions_exist_only_under_debug(statement):
    assert not lift(statement, n="i32").find(ir.Assert)
    assert [op.message for op in lift(statement, n="i32", options={"debug": True}).find(ir.Assert)] == ["bad"]


def test_overflow_is_checked_under_debug_unless_it_is_meant():
    def checks(statement, **options):
        return len(lift(statement, n="i32", options=options).find(ir.Assert))

    assert checks("n * n", debug=True) == 1
    assert checks("n * n") == checks("n * n", debug=True, sanitize_overflow=False) == 0
    assert checks("tl.mul(n, n, sanitize_overflow=False); tl.rand(n, n)", debug=True) == 0


@pytest.mark.parametrize(("call", "prefix"), [("print('x', n)", " x: "), ("tl.device_print('%s here')", " %s here")])
def test_print_keeps_its_prefix_as_text(call, prefix):
    assert lift(call, n="i32").find(ir.Print)[0].prefix == prefix


@pytest.mark.parametrize("arch", [80, 90])
def test_a_kernel_can_ask_about_its_chip(arch):
    options = {"target": SimpleNamespace(backend="cuda", arch=arch)}
    assert value_of("tl.target_info.cuda_capability_geq(9)", options=options) is (arch == 90)
    assert len(lift("tl.extra.cuda.gdc_wait()", options=options).find(ir.InlineAsm)) == (arch == 90)


def test_a_users_builtin_sees_what_it_would_in_triton():
    around = """
        @tl.core.extern
        def scaled_erf(x, factor, _semantic=None):
            table = {(tl.core.dtype("fp32"),): ("__nv_erff", tl.core.dtype("fp32"))}
            erf = tl.core.extern_elementwise("", "", [x], table, is_pure=True, _semantic=_semantic)
            return erf.__mul__(factor.value, _semantic=_semantic)
    """
    kernel = lift("scaled_erf(x, 3)", x="fp32", around=around)
    assert kernel.find(ir.Extern)[0].symbol == "__nv_erff"
    assert ir.constant_of(kernel.find(ir.Binary)[0].right) == 3.0
