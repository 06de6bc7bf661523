"""Thread IR as the text of an LLVM module."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, islice

from headrace.backends.amd.intrinsics import GLOBAL, SHARED, bits_in, is_call, registers_of, type_of, vector_of
from headrace.backends.amd.spelling import spell
from headrace.backends.amd.writer import SHARED_MEMORY, Typed, Writer, literal
from headrace.ir import Location, dtype_named
from headrace.ir.plan import LaunchPlan
from headrace.targets import Options, Target
from headrace.thread import Branch, Code, Instr, Loop, Operand, Reg

TRIPLE = "amdgcn-amd-amdhsa"

_DATA_LAYOUT = (
    "e-m:e-p:64:64-p1:64:64-p2:32:32-p3:32:32-p4:64:64-p5:32:32-p6:32:32-p7:160:256:256:32-p8:128:128:128:48-"
    "p9:192:256:256:32-i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-v1024:1024-v2048:2048-"
    "n32:64-S32-A5-G1-ni:7:8:9"
)
_SCOPES = {"cta": ' syncscope("workgroup")', "gpu": ' syncscope("agent")', "sys": ""}
_NO_WAIT_FOR_SHARED, _WAIT_FOR_SHARED = 0x0F70, 0xC07F  # s_waitcnt: lgkmcnt is bits 8-11, vmcnt bits 0-3 and 14-15


def entry_name(name: str) -> str:
    """`name` as an identifier. The module's other names all have a dot."""
    plain = re.sub(r"[^A-Za-z0-9_]", lambda found: f"_u{ord(found[0]):x}", name)
    return plain if re.match(r"[A-Za-z_]", plain) else f"kernel_{plain}"


def print_module(code: Code, plan: LaunchPlan, target: Target, options: Options, declarations: Iterable[str]) -> str:
    printer = _Printer(code, plan, options)
    printer.code(code)
    printer.put("ret void")
    attributes = {
        "target-cpu": target.assembler_name,
        "amdgpu-flat-work-group-size": f"{plan.threads},{plan.threads}",
        "uniform-work-group-size": "true",
    }
    if options.waves_per_eu:
        attributes["amdgpu-waves-per-eu"] = str(options.waves_per_eu)
    if options.schedule_hint == "memory-bound-attention":
        attributes["amdgpu-sched-strategy"] = "iterative-ilp"
    flags = {"amdhsa_code_object_version": 500, "Debug Info Version": 3}
    listed = ", ".join(printer.metadata(f'!{{i32 1, !"{name}", i32 {value}}}') for name, value in flags.items())
    params = ", ".join(map(str, printer.params))
    lines = [
        f'target datalayout = "{_DATA_LAYOUT}"',
        f'target triple = "{TRIPLE}"',
        f"{SHARED_MEMORY} = external addrspace(3) global [0 x i8], align 16",
        *declarations,
        f"\ndefine amdgpu_kernel void @{plan.entry}({params}) #0 !dbg {printer.function} {{",
        *printer.lines,
        "}\n",
        *printer.declarations.values(),
        "attributes #0 = { nounwind " + " ".join(f'"{name}"="{value}"' for name, value in attributes.items()) + " }",
        f"!llvm.module.flags = !{{{listed}}}",
        f"!llvm.dbg.cu = !{{{printer.unit}}}",
        *(f"{number} = {node}" for node, number in printer.nodes.items()),
    ]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


class _Printer(Writer):
    def __init__(self, top: Code, plan: LaunchPlan, options: Options) -> None:
        super().__init__()
        self.options = options
        self.nodes: dict[str, str] = {}
        dtypes = map(dtype_named, plan.params)
        types = (GLOBAL if dtype.pointee else f"i{max(dtype.bits, 8)}" for dtype in dtypes)
        self.params = [Typed(type, f"%param{i}") for i, type in enumerate(types)]
        # Source lines serve the simulator's reports. No debugging section is made of them.
        file = self.metadata('!DIFile(filename: "kernel", directory: "")')
        self.unit = self.metadata(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {file}, emissionKind: NoDebug)"
        )
        self.function = self.metadata(
            f'distinct !DISubprogram(name: "{plan.entry}", type: !DISubroutineType(types: !{{}}), '
            f"spFlags: DISPFlagDefinition, unit: {self.unit})"
        )
        self.location: Location | None = None
        self.inflow: dict[Reg, Sequence[Operand]] = {}  # what each merged register may be
        for node in top.walk():
            if isinstance(node, Loop):
                self.inflow.update((reg, [value]) for reg, value in zip(node.carried, node.body.yields, strict=True))
                self.inflow.update((reg, [value]) for reg, value in zip(node.results, node.body.yields, strict=True))
            elif isinstance(node, Branch):
                self.inflow.update(
                    zip(node.results, zip(node.then.yields, node.otherwise.yields, strict=True), strict=True)
                )
        self.as_copy = self.as_shared = ""
        if any(is_call(node, "amdgcn.global.load.lds") for node in top.walk()):
            self.separate_copies()
        self.start_block("entry")

    def metadata(self, node: str) -> str:
        return self.nodes.setdefault(node, f"!{len(self.nodes)}")

    def separate_copies(self) -> None:
        """Unless told that an access to LDS is apart from the direct copies, LLVM first waits for all of them."""
        domain = self.metadata('!{!"shared memory"}')
        copies, others = (f"!{{{self.metadata(f'!{{!{name}, {domain}}}')}}}" for name in ('"copies"', '"others"'))
        self.as_copy = f", !alias.scope {self.metadata(copies)}"
        self.as_shared = f", !alias.scope {self.metadata(others)}, !noalias {self.metadata(copies)}"

    def start_block(self, label: str) -> None:
        self.block = label
        self.lines.append(f"{label}:")

    def code(self, code: Code) -> None:
        for when, nodes in groupby(code.nodes, lambda node: getattr(node, "when", None)):
            if when is not None:
                self.only_if(when, nodes)  # type: ignore[arg-type]
                continue
            for node in nodes:
                if isinstance(node, Instr):
                    self.instruction(node)
                elif isinstance(node, Loop):
                    self.loop(node)
                elif isinstance(node, Branch):
                    self.branch(node)

    def only_if(self, condition: Reg, instrs: Iterable[Instr]) -> None:
        """Instructions with no results."""
        then, after = self.fresh("when"), self.fresh("after")
        self.put(f"br {self.scalar(condition, 'i1')}, label %{then}, label %{after}")
        self.start_block(then)
        with self.region():
            for instr in instrs:
                self.instruction(instr)
        self.put(f"br label %{after}")
        self.start_block(after)

    def merged_type(self, reg: Reg) -> str:
        """A float if floats flow into `reg`, which spares the casts at both ends."""
        pending, seen = [reg], {reg}
        while pending:
            source = (current := pending.pop()).source
            if source and source.op == "call":
                return registers_of(source.detail.returns)[1]
            if source and source.dtype and source.dtype.is_float and source.dtype.bits == reg.bits:
                return type_of(source.dtype)
            inflow = source.args[1:] if source and source.op == "select" else self.inflow.get(current, ())
            fresh = [value for value in inflow if isinstance(value, Reg) and value not in seen]
            seen.update(fresh)
            pending += fresh
        return f"i{reg.bits}"

    def leaving(self, values: Sequence[Operand], types: Sequence[str]) -> list[str]:
        """The entries of phis for the edge that leaves this block."""
        return [f"[{self.scalar(value, type).text}, %{self.block}]" for value, type in zip(values, types, strict=True)]

    def loop(self, loop: Loop) -> None:
        top, after, types = self.fresh("loop"), self.fresh("after"), list(map(self.merged_type, loop.carried))
        entries, phis = self.leaving(loop.inits, types), [Typed(type, self.fresh("%v")) for type in types]
        self.put(f"br label %{top}")
        self.start_block(top)
        first = len(self.lines)
        for reg, phi in zip(loop.carried, phis, strict=True):
            self.define([reg], phi)
        self.code(loop.body)
        for reg, value, type in zip(loop.results, loop.body.yields, types, strict=True):
            self.define([reg], self.scalar(value, type))
        edges = zip(phis, entries, self.leaving(loop.body.yields, types), strict=True)
        self.lines[first:first] = [f"  {phi.text} = phi {phi.type} {entry}, {again}" for phi, entry, again in edges]
        self.put(f"br {self.scalar(loop.again, 'i1')}, label %{top}, label %{after}")
        self.start_block(after)

    def branch(self, branch: Branch) -> None:
        labels, after = (self.fresh("then"), self.fresh("else")), self.fresh("after")
        types, entries = list(map(self.merged_type, branch.results)), []
        self.put(f"br {self.scalar(branch.condition, 'i1')}, label %{labels[0]}, label %{labels[1]}")
        for label, arm in zip(labels, branch.codes, strict=True):
            self.start_block(label)
            with self.region():
                self.code(arm)
                entries.append(self.leaving(arm.yields, types))
            self.put(f"br label %{after}")
        self.start_block(after)
        for reg, type, first, second in zip(branch.results, types, *entries, strict=True):
            self.define([reg], self.compute(type, f"phi {type} {first}, {second}"))

    def instruction(self, instr: Instr) -> None:
        at = instr.location
        if at is not None and at is not self.location:
            file = self.metadata(f'!DIFile(filename: {_quoted(at.file)}, directory: "")')
            scope = self.metadata(f"!DILexicalBlockFile(scope: {self.function}, file: {file}, discriminator: 0)")
            line = self.metadata(f"!DILocation(line: {max(at.line, 0)}, scope: {scope})")
            self.location, self.suffix = at, f", !dbg {line}"
        method = getattr(self, f"op_{instr.op}", None)
        value = method(instr) if method else spell(self, instr, self.options.enable_fp_fusion)
        if instr.results:
            self.define(instr.results, value)

    # Each instruction that is no arithmetic has a method, which gives its value if it has one.

    def op_thread_id(self, instr: Instr) -> Typed:
        return self.call("amdgcn.workitem.id.x", "i32")

    def op_program_id(self, instr: Instr) -> Typed:
        return self.call(f"amdgcn.workgroup.id.{'xyz'[instr.detail]}", "i32")

    def op_num_programs(self, instr: Instr) -> Typed:
        """The hidden arguments start with the grid's three sizes."""
        hidden = self.call("amdgcn.implicitarg.ptr", "ptr addrspace(4)")
        place = self.compute(hidden.type, f"getelementptr i32, {hidden}, i64 {instr.detail}")
        return self.compute("i32", f"load i32, {place}, align 4")

    def op_param(self, instr: Instr) -> Typed:
        param = self.params[instr.detail]
        return self.convert("ptrtoint", param, f"i{bits_in(param.type)}")

    def op_data(self, instr: Instr) -> Typed:
        return self.convert("ptrtoint", Typed(GLOBAL, instr.detail), "i64")

    def op_region(self, instr: Instr) -> Typed:
        return literal(instr.detail.start, "i32")

    def op_call(self, instr: Instr) -> Typed:
        name, returns, params = instr.detail
        operands = iter(instr.args)
        args = [self.vector(list(islice(operands, registers_of(type)[0])), type) for type in params]
        metadata = self.as_copy if GLOBAL in params else self.as_shared if SHARED in params else ""
        return self.call(name, returns, *args, metadata=metadata)

    def op_shuffle(self, instr: Instr) -> Typed:
        value, lane = (self.scalar(arg, "i32") for arg in instr.args)
        if isinstance(instr.args[1], int):
            return self.call("amdgcn.readlane.i32", "i32", value, lane)
        return self.call("amdgcn.ds.bpermute", "i32", self.compute("i32", f"shl {lane}, 2"), value)

    def op_shuffle_xor(self, instr: Instr) -> Typed:
        value, flip = self.scalar(instr.args[0], "i32"), instr.args[1]
        if isinstance(flip, int) and flip < 32:  # lane = (lane & 31) ^ flip, in each half of the wave
            return self.call("amdgcn.ds.swizzle", "i32", value, literal(flip << 10 | 31, "i32"))
        lane = self.compute("i32", f"xor {self.op_thread_id(instr)}, {self.scalar(flip, 'i32').text}")
        return self.call("amdgcn.ds.bpermute", "i32", self.compute("i32", f"shl {lane}, 2"), value)

    def access(self, instr: Instr, pointer: Typed, metadata: str, volatile: bool = False) -> Typed | None:
        """A load if `instr` has results, and else a store."""
        assert instr.dtype is not None
        count = len(instr.results or instr.args[1:])
        type, tail = (
            vector_of(count, type_of(instr.dtype)),
            f"{pointer}, align {count * instr.dtype.itemsize}{metadata}",
        )
        if instr.results:
            return self.compute(type, f"load{' volatile' * volatile} {type}, {tail}")
        self.put(f"store {self.vector(instr.args[1:], type)}, {tail}")
        return None

    def op_load_shared(self, instr: Instr) -> Typed | None:
        return self.access(instr, self.moved(self.scalar(instr.args[0], SHARED), instr.detail), self.as_shared)

    def op_load_global(self, instr: Instr) -> Typed | None:
        metadata = f", !nontemporal {self.metadata('!{i32 1}')}" if instr.detail.nontemporal else ""
        return self.access(instr, self.scalar(instr.args[0], GLOBAL), metadata, instr.detail.volatile)

    op_store_shared, op_store_global = op_load_shared, op_load_global

    def op_add_shared(self, instr: Instr) -> None:
        pointer, value = self.moved(self.scalar(instr.args[0], SHARED), instr.detail), self.scalar(instr.args[1], "i32")
        self.compute("i32", f"atomicrmw add {pointer}, {value}{_SCOPES['cta']} monotonic, align 4")

    def op_atomic(self, instr: Instr) -> Typed:
        operation, type, scope = instr.detail
        pointer = self.scalar(instr.args[0], GLOBAL)
        values = ", ".join(str(self.vector([arg], type)) for arg in instr.args[1:])
        tail = f"{pointer}, {values}{_SCOPES[scope]} monotonic"
        if operation != "cas":
            return self.compute(type, f"atomicrmw {operation} {tail}")
        outcome = self.compute(f"{{ {type}, i1 }}", f"cmpxchg {tail} monotonic")
        return self.compute(type, f"extractvalue {outcome}, 0")

    def op_fence(self, instr: Instr) -> None:
        ordering, scope = instr.detail
        self.put(f"fence{_SCOPES[scope]} {ordering}")

    def op_barrier(self, instr: Instr) -> None:
        """A fence would wait for the direct copies. The waves of a program share their cache, so all that it must do is
        to wait for LDS."""
        if self.as_copy:
            self.call("amdgcn.s.waitcnt", "void", literal(_WAIT_FOR_SHARED, "i32"))
            self.call("amdgcn.s.barrier", "void")
            return
        self.put(f"fence{_SCOPES['cta']} release")
        self.call("amdgcn.s.barrier", "void")
        self.put(f"fence{_SCOPES['cta']} acquire")

    def op_wait_copies(self, instr: Instr) -> None:
        (count,) = instr.args
        assert isinstance(count, int)
        self.call("amdgcn.s.waitcnt", "void", literal(_NO_WAIT_FOR_SHARED | count & 15 | count >> 4 << 14, "i32"))

    def op_commit(self, instr: Instr) -> None:
        self.lines.append("  ; a group of copies ends")

    def op_feeds(self, instr: Instr) -> None:
        self.lines += [f"  ; for operand {instr.detail}"] * (instr.detail is not None)

    def op_trap(self, instr: Instr) -> None:
        self.call("trap", "void", metadata=f", !annotation {self.metadata(f'!{{!{_quoted(instr.detail)}}}')}")
