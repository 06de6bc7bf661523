"""A bf16 GEMM for the H100 as generated PTX, in six forms that have all run on the chip.

C[M,N] = A[M,K] @ B, with B stored as [K,N] ("kn", MN-major) or as [N,K] ("nk", K-major).
  a  cp.async ring + wgmma                    d  c + persistent tiles, stmatrix + TMA store
  b  TMA + mbarrier + wgmma                   e  d + 2-CTA cluster, B multicast
  c  b + producer warp, 2 consumer groups     chain  (Q @ K.T) @ V, accumulator as the A operand

Rungs a-c need whole tiles. Rungs d and e take any M, and any N and K that are multiples of 8.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from ptx_launch import Box, Job

BM, BN, BK = 128, 256, 64  # two warpgroups, each 64 x 256 of C: 128 accumulators a thread
STAGING = 8 * 4096  # the TMA epilogue's buffers: two 16 x 64 pieces for each of 8 warps


@dataclass(frozen=True)
class Tile:
    """A bf16 tile in shared memory: column slabs `sw` bytes wide, one after the other."""

    rows: int
    cols: int
    sw: int

    @property
    def size(self):
        return self.rows * self.cols * 2

    def at(self, row, col):
        """Byte offset before swizzling: what descriptors and TMA destinations are given."""
        slab, within = divmod(col * 2, self.sw)
        return (slab * self.rows + row) * self.sw + within

    def descriptor(self, k_major):
        """The constant bits of a wgmma matrix descriptor; bits 0-13 take address >> 4."""
        lbo = 16 if k_major else self.rows * self.sw  # slab to slab; unused when K-major
        sbo = 8 * self.sw  # from one group of 8 rows to the next
        return (lbo >> 4) << 16 | (sbo >> 4) << 32 | {128: 1, 64: 2, 32: 3}[self.sw] << 62


@dataclass(frozen=True)
class Config:
    rung: str = "e"
    layout: str = "kn"
    sw: int = 128
    stages: int = 4
    group: int = 16  # rows of tiles walked together, for L2 reuse
    debug: bool = False  # trap instead of spinning for ever

    cluster = property(lambda c: 2 if c.rung == "e" else 1)
    threads = property(lambda c: {"chain": 128, "a": 256, "b": 256}.get(c.rung, 384))
    persistent = property(lambda c: c.rung in ("d", "e"))
    a = property(lambda c: Tile(BM, BK, c.sw))
    b = property(lambda c: Tile(BN, BK, c.sw) if c.layout == "nk" else Tile(BK, BN, c.sw))
    stage = property(lambda c: c.a.size + c.b.size)
    barriers = property(lambda c: c.stages * c.stage + STAGING * c.persistent)
    smem = property(lambda c: c.barriers + 16 * c.stages)


class Ptx:
    """Collects instructions. `p(text)` emits one; `p.op(...)` emits one into a new register."""

    def __init__(self):
        self.decls, self.lines, self.labels = [], [], 0

    def __call__(self, text, when=None):
        self.lines.append(f"  @{when} {text};" if when else f"  {text};")

    def reg(self, ty="b32"):
        self.decls.append(f"  .reg .{ty} %v{len(self.decls)};")
        return f"%v{len(self.decls) - 1}"

    def op(self, opcode, *args, ty="b32"):
        out = self.reg("pred" if opcode.startswith("setp") else ty)
        self(f"{opcode} {out}, {', '.join(map(str, args))}")
        return out

    def label(self):
        self.labels += 1
        return f"L{self.labels}"

    @contextmanager
    def only_if(self, pred):
        end = self.label()
        self(f"bra {end}", when="!" + pred)
        yield
        self.lines.append(end + ":")

    @contextmanager
    def loop(self, start, stop, step=1):
        """A do-while loop: the body runs at least once."""
        i, top = self.op("mov.u32", start), self.label()
        self.lines.append(top + ":")
        yield i
        self(f"add.u32 {i}, {i}, {step}")
        self(f"bra {top}", when=self.op("setp.lt.u32", i, stop))


def vec(regs):
    return "{" + ", ".join(regs) + "}"


class Kernel:
    def __init__(self, c):
        self.c, self.p = c, Ptx()
        p = self.p
        self.M, self.N, self.K = (p.op("ld.param.u32", f"[{n}]") for n in "MNK")
        self.ptr = {n: p.op("ld.param.u64", f"[ptr{n}]", ty="b64") for n in "ABC"}
        self.map = {n: p.op("cvta.param.u64", f"map{n}", ty="b64") for n in "ABC"}
        self.smem, self.tid = p.op("mov.u32", "smem"), p.op("mov.u32", "%tid.x")
        self.lane = p.op("and.b32", self.tid, 31)
        # The shuffle tells ptxas that the value is warp-uniform: descriptors stay in uniform registers.
        self.warp = p.op("shfl.sync.idx.b32", p.op("shr.u32", self.tid, 5), 0, 31, -1)
        self.rank = p.op("mov.u32", "%cluster_ctarank" if c.cluster > 1 else 0)
        self.steps = self.cdiv(self.K, BK)
        self.tiles_m, self.tiles_n = self.cdiv(self.M, BM * c.cluster), self.cdiv(self.N, BN)
        self.full = p.op("add.u32", self.smem, c.barriers)  # one 8-byte mbarrier a stage
        self.empty = p.op("add.u32", self.full, 8 * c.stages)
        self.acc = [p.reg("f32") for _ in range(BN // 2)]

    def cdiv(self, x, n):
        return self.p.op("div.u32", self.p.op("add.u32", x, n - 1), n)

    def elect(self):
        pred = self.p.reg("pred")
        self.p(f"elect.sync _|{pred}, -1")
        return pred

    def swizzle(self, offset, sw):
        """offset ^ (((offset >> 7) & (sw/16 - 1)) << 4), for a base aligned to 8 * sw bytes."""
        p = self.p
        return p.op("xor.b32", offset, p.op("and.b32", p.op("shr.u32", offset, 3), sw - 16))

    @contextmanager
    def tiles(self):
        """Yields the row and column at which this CTA's tile of C starts, tile after tile."""
        p, c = self.p, self.c
        first, step = (p.op("div.u32", p.op("mov.u32", r), c.cluster) for r in ("%ctaid.x", "%nctaid.x"))

        def origin(t):
            rows = c.group // c.cluster
            span = p.op("mul.lo.u32", self.tiles_n, rows)
            top, t = p.op("mul.lo.u32", p.op("div.u32", t, span), rows), p.op("rem.u32", t, span)
            height = p.op("min.u32", p.op("sub.u32", self.tiles_m, top), rows)
            m = p.op("mad.lo.u32", p.op("add.u32", top, p.op("rem.u32", t, height)), c.cluster, self.rank)
            return p.op("mul.lo.u32", m, BM), p.op("mul.lo.u32", p.op("div.u32", t, height), BN)

        if c.persistent:
            with p.loop(first, p.op("mul.lo.u32", self.tiles_m, self.tiles_n), step) as t:
                yield origin(t)
        else:
            yield origin(first)

    # ---- the ring of stages and its barriers

    def advance(self, stage, phase=None):
        p = self.p
        p(f"add.u32 {stage}, {stage}, 1")
        wrap = p.op("setp.eq.u32", stage, self.c.stages)
        p(f"mov.u32 {stage}, 0", when=wrap)
        if phase:
            p(f"xor.b32 {phase}, {phase}, 1", when=wrap)

    def buffer(self, stage):
        return self.p.op("mad.lo.u32", stage, self.c.stage, self.smem)

    def init_barriers(self):
        p, c = self.p, self.c
        with p.only_if(p.op("setp.eq.u32", self.tid, 0)):
            for s in range(c.stages):
                p(f"mbarrier.init.shared::cta.b64 [{self.full}+{8 * s}], 1")
                p(f"mbarrier.init.shared::cta.b64 [{self.empty}+{8 * s}], {8 * c.cluster}")
            p("fence.mbarrier_init.release.cluster")
            p("fence.proxy.async.shared::cta")
        self.sync_cluster() if c.cluster > 1 else p("bar.sync 0")

    def sync_cluster(self):
        self.p("barrier.cluster.arrive")
        self.p("barrier.cluster.wait")

    def wait(self, barriers, stage, phase):
        p = self.p
        bar, tries, top = p.op("mad.lo.u32", stage, 8, barriers), p.op("mov.u32", 0), p.label()
        p.lines.append(top + ":")
        if self.c.debug:
            p(f"add.u32 {tries}, {tries}, 1")
            p("trap", when=p.op("setp.gt.u32", tries, 1 << 20))
        done = p.op("mbarrier.try_wait.parity.shared::cta.b64", f"[{bar}]", phase, ty="pred")
        p(f"bra {top}", when="!" + done)

    def release(self, stage):
        """Each consumer warp tells every CTA that writes this stage that it has finished reading."""
        p, c = self.p, self.c
        bar, mine = p.op("mad.lo.u32", stage, 8, self.empty), p.op("setp.lt.u32", self.lane, c.cluster)
        if c.cluster > 1:
            bar = p.op("mapa.shared::cluster.u32", bar, p.op("and.b32", self.lane, c.cluster - 1))
        p(f"mbarrier.arrive.shared::{'cluster' if c.cluster > 1 else 'cta'}.b64 _, [{bar}]", when=mine)

    # ---- loads

    def operands(self, m, n, step):
        k = self.p.op("mul.lo.u32", step, BK)
        b = (n, k, self.K) if self.c.layout == "nk" else (k, n, self.N)
        return ("A", self.c.a, 0, m, k, self.K), ("B", self.c.b, self.c.a.size, *b)

    def copy_async(self, dst, tile, ptr, row, col, pitch):
        """All threads copy a tile in 16-byte pieces. A warp stays inside one slab, which is faster."""
        p, per_row = self.p, tile.sw // 16
        r, piece = p.op("div.u32", self.tid, per_row), p.op("rem.u32", self.tid, per_row)
        dst = p.op("add.u32", dst, self.swizzle(p.op("shl.b32", self.tid, 4), tile.sw))
        index = p.op("mad.lo.u32", p.op("add.u32", row, r), pitch, p.op("mad.lo.u32", piece, 8, col))
        src, inside = p.op("mad.wide.u32", index, 2, ptr, ty="b64"), p.op("setp.lt.u32", r, tile.rows)
        when = inside if self.c.threads // per_row > tile.rows else None
        for j in range(0, tile.cols, tile.sw // 2):
            for i in range(0, tile.rows, self.c.threads // per_row):  # 8 rows on, the XOR term repeats
                at = p.op("mad.wide.u32", pitch, 2 * i, src, ty="b64")
                p(f"cp.async.cg.shared.global [{dst}+{tile.at(i, j)}], [{at}+{2 * j}], 16", when=when)

    def load_tma(self, stage, m, n, step):
        """One thread asks for a whole stage. In a cluster each CTA fetches its share of B for all."""
        p, c = self.p, self.c
        bar, base = p.op("mad.lo.u32", stage, 8, self.full), self.buffer(stage)
        p(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [{bar}], {c.stage}")  # the peer's bytes too
        for name, tile, offset, row, col, _ in self.operands(m, n, step):
            op, dst, mask = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes", base, ""
            if name == "B" and c.cluster > 1:
                share = p.op("mul.lo.u32", self.rank, tile.rows // c.cluster)
                row, dst = p.op("add.u32", row, share), p.op("mad.lo.u32", share, tile.sw, base)
                op, mask = op + ".multicast::cluster", ", " + p.op("mov.b16", 2**c.cluster - 1, ty="b16")
            for j in range(0, tile.cols, tile.sw // 2):  # coordinates go innermost first
                xy = vec([p.op("add.u32", col, j), row])
                p(f"{op} [{dst}+{offset + tile.at(0, j)}], [{self.map[name]}, {xy}], [{bar}]{mask}")

    # ---- the tensor cores

    def descriptors(self, address, tile, k_major):
        """One descriptor for each 16 of K. The mask drops the CTA's rank from the address."""
        p = self.p
        low = p.op("cvt.u64.u32", p.op("shr.u32", p.op("and.b32", address, 0x3FFFF), 4), ty="b64")
        steps = [tile.at(0, k) if k_major else tile.at(k, 0) for k in range(0, BK, 16)]
        return [p.op("add.u64", low, hex(tile.descriptor(k_major) + (s >> 4)), ty="b64") for s in steps]

    def mma(self, acc, a_operands, b_descriptors, b_k_major, accumulate):
        """acc = A @ B (+ acc). An A operand is a descriptor, or a vector of four registers."""
        p = self.p
        p("wgmma.fence.sync.aligned")
        for i, (a, b) in enumerate(zip(a_operands, b_descriptors, strict=True)):
            transposes = ("" if a.startswith("{") else "0, ") + ("0" if b_k_major else "1")
            shape = f"m64n{2 * len(acc)}k16.f32.bf16.bf16"
            keep = 1 if i else accumulate
            p(f"wgmma.mma_async.sync.aligned.{shape} {vec(acc)}, {a}, {b}, {keep}, 1, 1, {transposes}")
        p("wgmma.commit_group.sync.aligned")

    def mma_stage(self, stage, step, warp):
        """Starts this stage's product and returns once the previous stage's has finished."""
        p, c, base = self.p, self.c, self.buffer(stage)
        a = self.descriptors(p.op("mad.lo.u32", p.op("shr.u32", warp, 2), c.a.at(64, 0), base), c.a, True)
        b = self.descriptors(p.op("add.u32", base, c.a.size), c.b, c.layout == "nk")
        self.mma(self.acc, a, b, c.layout == "nk", p.op("setp.ne.u32", step, 0))
        p("wgmma.wait_group.sync.aligned 1")

    # ---- epilogues. acc[i] is at row 16*warp + lane/4 + 8*(i/2 % 2), column 8*(i/4) + 2*(lane%4) + i%2

    def pack(self, acc):
        return [self.p.op("cvt.rn.bf16x2.f32", hi, lo) for lo, hi in zip(acc[::2], acc[1::2], strict=True)]

    def store_direct(self, acc, m, n, warp):
        p = self.p
        row = p.op("add.u32", p.op("mad.lo.u32", warp, 16, m), p.op("shr.u32", self.lane, 2))
        index = p.op("mad.lo.u32", row, self.N, p.op("mad.lo.u32", p.op("and.b32", self.lane, 3), 2, n))
        upper = p.op("mad.wide.u32", index, 2, self.ptr["C"], ty="b64")
        rows = upper, p.op("mad.wide.u32", self.N, 16, upper, ty="b64")
        for i, pair in enumerate(self.pack(acc)):
            p(f"st.global.b32 [{rows[i % 2]}+{i // 2 * 16}], {pair}")

    def store_tma(self, m, n, warp):
        """Each warp sends its own 16 rows, 64 columns at a time, so no CTA barrier is needed."""
        p, c = self.p, self.c
        base = p.op("mad.lo.u32", warp, 4096, p.op("add.u32", self.smem, c.stages * c.stage))
        row, leader = p.op("mad.lo.u32", warp, 16, m), self.elect()
        # Lane l addresses row l % 16 of a 16 x 16 block: its left half if l < 16, else its right.
        offset = p.op("mad.lo.u32", p.op("and.b32", self.lane, 15), 128, p.op("and.b32", self.lane, 16))
        blocks = [p.op("add.u32", base, self.swizzle(p.op("add.u32", offset, 32 * j), 128)) for j in range(4)]
        for piece in range(BN // 64):
            half, pairs = piece % 2 * 2048, self.pack(self.acc[32 * piece : 32 * piece + 32])
            p("cp.async.bulk.wait_group.read 1", when=leader)  # the store that last used this half
            p("bar.warp.sync -1")
            for j, at in enumerate(blocks):
                p(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [{at}+{half}], {vec(pairs[4 * j : 4 * j + 4])}")
            p("fence.proxy.async.shared::cta")
            p("bar.warp.sync -1")
            xy = vec([p.op("add.u32", n, 64 * piece), row])
            with p.only_if(leader):
                p(f"cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [{self.map['C']}, {xy}], [{base}+{half}]")
                p("cp.async.bulk.commit_group")

    # ---- whole kernels

    def unspecialised(self):
        """Rungs a and b: the same eight warps load and multiply, with one CTA barrier a step."""
        p, c, tma = self.p, self.c, self.c.rung == "b"
        ahead = c.stages - (1 if tma else 2)  # a: the barrier only proves step - 2 has been read
        write, read, phase = (p.op("mov.u32", 0) for _ in range(3))
        if tma:
            self.init_barriers()

        def load(step):
            with p.only_if(p.op("setp.lt.u32", step, self.steps)):
                if tma:
                    with p.only_if(p.op("setp.eq.u32", self.warp, 0)), p.only_if(self.elect()):
                        self.load_tma(write, m, n, step)
                else:
                    for name, tile, offset, *where in self.operands(m, n, step):
                        self.copy_async(p.op("add.u32", self.buffer(write), offset), tile, self.ptr[name], *where)
            if not tma:
                p("cp.async.commit_group")  # also when empty, so that wait_group's count holds
            self.advance(write)

        with self.tiles() as (m, n):
            for step in range(ahead):
                load(step)
            with p.loop(0, self.steps) as step:
                if tma:
                    self.wait(self.full, read, phase)
                    self.mma_stage(read, step, self.warp)
                    p("bar.sync 0")
                    load(p.op("add.u32", step, ahead))
                else:
                    p(f"cp.async.wait_group {ahead - 1}")
                    p("fence.proxy.async.shared::cta")
                    p("bar.sync 0")
                    self.mma_stage(read, step, self.warp)
                    load(p.op("add.u32", step, ahead))
                self.advance(read, phase)
            p("wgmma.wait_group.sync.aligned 0")
            self.store_direct(self.acc, m, n, self.warp)

    def specialised(self):
        """Rungs c to e: warpgroup 0 gives up its registers and one of its threads does the loads."""
        p, c = self.p, self.c
        self.init_barriers()
        producer = p.op("setp.lt.u32", self.warp, 4)
        with p.only_if(producer):
            p("setmaxnreg.dec.sync.aligned.u32 40")
            with p.only_if(p.op("setp.eq.u32", self.warp, 0)), p.only_if(self.elect()):
                stage, phase = p.op("mov.u32", 0), p.op("mov.u32", 1)  # parity 1 passes on a new barrier
                with self.tiles() as (m, n), p.loop(0, self.steps) as step:
                    self.wait(self.empty, stage, phase)
                    self.load_tma(stage, m, n, step)
                    self.advance(stage, phase)
            if c.cluster > 1:
                self.sync_cluster()  # no CTA may exit while its peer can still signal it
            p("ret")
        p("setmaxnreg.inc.sync.aligned.u32 232")
        warp, (stage, phase, previous) = p.op("sub.u32", self.warp, 4), (p.op("mov.u32", 0) for _ in range(3))
        with self.tiles() as (m, n):
            with p.loop(0, self.steps) as step:
                self.wait(self.full, stage, phase)
                self.mma_stage(stage, step, warp)
                with p.only_if(p.op("setp.ne.u32", step, 0)):
                    self.release(previous)
                p(f"mov.u32 {previous}, {stage}")
                self.advance(stage, phase)
            p("wgmma.wait_group.sync.aligned 0")
            self.release(previous)
            self.store_tma(m, n, warp) if c.persistent else self.store_direct(self.acc, m, n, warp)
        if c.persistent:
            p("cp.async.bulk.wait_group.read 0")  # shared memory must outlive the last store
        if c.cluster > 1:
            self.sync_cluster()

    def chain(self):
        """C = bf16(Q @ K.T) @ V, all 64 x 64; A holds Q, and B holds K above V."""
        p, tile = self.p, Tile(64, 64, self.c.sw)
        q, k, v = (p.op("add.u32", self.smem, i * tile.size) for i in range(3))
        for dst, name, row in (q, "A", 0), (k, "B", 0), (v, "B", 64):
            self.copy_async(dst, tile, self.ptr[name], row, 0, self.K)
        p("cp.async.wait_all")
        p("fence.proxy.async.shared::cta")
        p("bar.sync 0")
        scores, out = self.acc[:32], self.acc[32:64]
        self.mma(scores, self.descriptors(q, tile, True), self.descriptors(k, tile, True), True, 0)
        p("wgmma.wait_group.sync.aligned 0")
        pairs = self.pack(scores)  # 8 consecutive accumulators are one k16 A operand: no shuffle
        self.mma(out, [vec(pairs[i : i + 4]) for i in range(0, 16, 4)], self.descriptors(v, tile, False), False, 0)
        p("wgmma.wait_group.sync.aligned 0")
        self.store_direct(out, 0, 0, self.warp)

    def text(self):
        c = self.c
        {"a": self.unspecialised, "b": self.unspecialised, "chain": self.chain}.get(c.rung, self.specialised)()
        params = [f".param .align 64 .b8 map{n}[128]" for n in "ABC"]
        params += [f".param .u64 ptr{n}" for n in "ABC"] + [f".param .u32 {n}" for n in "MNK"]
        head = [".version 8.7", ".target sm_90a", ".address_size 64", ".extern .shared .align 1024 .b8 smem[];"]
        head += [f".visible .entry gemm({', '.join(params)})", f".reqntid {c.threads}", ".minnctapersm 1"]
        head += [f".reqnctapercluster {c.cluster}"] * (c.cluster > 1)
        return "\n".join([*head, "{", *self.p.decls, *self.p.lines, "  ret;", "}", ""])


def problem(c, m, n, k, programs=2):
    """A job whose buffers are A, B and C, and what C should become. Every sum is of small integers, so is exact."""
    random, bf16 = np.random.default_rng(0), ml_dtypes.bfloat16
    b_shape = (128, 64) if c.rung == "chain" else (n, k) if c.layout == "nk" else (k, n)
    a, b = (random.integers(-1, 2, shape).astype(np.float32) for shape in ((m, k), b_shape))
    want = a @ b[:64].T @ b[64:] if c.rung == "chain" else a @ (b.T if c.layout == "nk" else b)
    buffers = [a.astype(bf16), b.astype(bf16), np.full((m, n), np.nan, bf16)]
    boxes = [(BM, c.sw), (c.b.rows // c.cluster, c.sw), (16, 128)]
    maps = [Box(i, (rows, width // 2), swizzle=width) for i, (rows, width) in enumerate(boxes)]
    grid = programs if c.persistent else -(-m // BM) * -(-n // BN)
    arguments = [*maps, 0, 1, 2, *(np.uint32(extent).tobytes() for extent in (m, n, k))]
    return Job(Kernel(c).text(), buffers, arguments, grid, c.smem), want.astype(bf16)
