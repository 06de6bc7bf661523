"""Ops of Liger-Kernel and flash-linear-attention, each beside what it means in plain PyTorch.

An op is a function from `Inputs` to a `Case`. It imports its library itself, so that listing the ops needs neither.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module

import torch
import torch.nn.functional as F

EPS = 1e-6


@dataclass(frozen=True)
class Size:
    batch: int
    length: int  # of a sequence
    heads: int
    head: int  # the width of one
    width: int  # of a hidden state
    vocabulary: int


# The first two leave partial tiles and chunks.
SIZES = {
    "small": Size(1, 70, 2, 32, 96, 200),
    "medium": Size(2, 300, 4, 128, 1200, 40_008),
    "training": Size(4, 4096, 16, 128, 4096, 32_000),
}


@dataclass
class Inputs:
    size: Size
    dtype: torch.dtype
    device: str

    def __post_init__(self):
        size = self.size
        self.tokens = size.batch * size.length if size.length > 100 else 9  # the simulator takes a while for each
        self.hidden, self.logits = (self.tokens, size.width), (self.tokens, size.vocabulary)
        self.heads = size.batch, size.length, size.heads

    def normal(self, *shape, scale=1.0, dtype=None):
        return (torch.randn(shape, device=self.device) * scale).to(dtype or self.dtype)

    def unit(self, *shape):
        return F.normalize(self.normal(*shape, dtype=torch.float32), dim=-1).to(self.dtype)

    def log_decay(self, *shape):
        return F.logsigmoid(self.normal(*shape, dtype=torch.float32) + 3)

    def integers(self, below, *shape):
        return torch.randint(below, shape, device=self.device)

    def labels(self):
        labels = self.integers(self.size.vocabulary, self.tokens)
        labels[::5] = -100
        return labels


@dataclass
class Case:
    """Both functions take `inputs`, which get gradients, and then `fixed`, which do not."""

    run: Callable
    reference: Callable
    inputs: Sequence[torch.Tensor]
    fixed: Sequence[torch.Tensor] = field(default_factory=tuple)


@dataclass(frozen=True)
class Op:
    build: Callable[[Inputs], Case]
    tolerances: dict[torch.dtype, float]  # on |found - expected| / |expected|, for each type that is tried
    needs_gpu: bool = False  # the library itself asks torch.cuda


OPS: dict[str, Op] = {}
ROWWISE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
WITH_DOTS = {torch.float32: 5e-3, torch.bfloat16: 3e-2}  # float32 goes through the tensor cores as tf32
RECURRENT = {torch.bfloat16: 3e-2}


def liger(tolerances=ROWWISE, needs_gpu=False):
    return lambda build: OPS.setdefault(f"liger/{build.__name__}", Op(build, tolerances, needs_gpu))


def function(module, name, *options):
    """One of Liger's autograd functions, with its last arguments given."""
    apply = getattr(import_module(f"liger_kernel.ops.{module}"), name).apply
    return lambda *tensors: apply(*tensors, *options)


def rms(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


@liger()
def rms_norm(i):
    run = function("rms_norm", "LigerRMSNormFunction", EPS)
    return Case(run, lambda x, w: rms(x) * w, [i.normal(*i.hidden), i.normal(i.size.width)])


@liger()
def fused_add_rms_norm(i):
    run = function("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", EPS)
    inputs = [i.normal(*i.hidden), i.normal(*i.hidden), i.normal(i.size.width)]
    return Case(run, lambda x, r, w: (rms(x + r) * w, x + r), inputs)


@liger()
def modulated_rms_norm(i):
    run = function("modulated_rms_norm", "LigerModulatedRMSNormFunction", EPS)
    inputs = [i.normal(*i.hidden), i.normal(i.size.width), i.normal(*i.hidden), i.normal(*i.hidden)]
    return Case(run, lambda x, w, scale, shift: (1 + scale) * rms(x) * w + shift, inputs)


@liger()
def layer_norm(i):
    run = function("layer_norm", "LigerLayerNormFunction", EPS)
    inputs = [i.normal(*i.hidden), i.normal(i.size.width), i.normal(i.size.width)]
    return Case(run, lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS), inputs)


@liger()
def group_norm(i):
    run = function("group_norm", "LigerGroupNormFunction", 6, 2, EPS)
    inputs = [i.normal(3, 6, i.size.width), i.normal(6), i.normal(6)]
    return Case(run, lambda x, w, b: F.group_norm(x, 2, w, b, EPS), inputs)


@liger()
def poly_norm(i):
    def reference(x, w, b):
        return w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b

    run = function("poly_norm", "LigerPolyNormFunction", EPS)
    return Case(run, reference, [i.normal(*i.hidden), i.normal(3), i.normal()])


@liger(needs_gpu=True)
def dyt(i):
    inputs = [i.normal(*i.hidden), i.normal(1).abs() + 0.5, i.normal(i.size.width), i.normal(i.size.width)]
    return Case(function("dyt", "LigerDyTFunction"), lambda x, a, w, b: w * torch.tanh(a * x) + b, inputs)


@liger()
def swiglu(i):
    inputs = [i.normal(*i.hidden), i.normal(*i.hidden)]
    return Case(function("swiglu", "LigerSiLUMulFunction"), lambda a, b: F.silu(a) * b, inputs)


def gated(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


@liger()
def fused_gate_up_swiglu(i):
    return Case(function("swiglu", "LigerFusedGateUpSiLUMulFunction"), gated, [i.normal(*i.hidden)])


@liger()
def geglu(i):
    inputs = [i.normal(*i.hidden), i.normal(*i.hidden)]
    return Case(function("geglu", "LigerGELUMulFunction"), lambda a, b: F.gelu(a, approximate="tanh") * b, inputs)


@liger()
def relu_squared(i):
    return Case(function("relu_squared", "LigerReLUSquaredFunction"), lambda x: x.relu() ** 2, [i.normal(*i.hidden)])


@liger()
def softmax(i):
    return Case(function("softmax", "LigerSoftmaxFunction"), lambda x: x.softmax(-1), [i.normal(*i.hidden)])


@liger({torch.float32: 1e-4})
def sparsemax(i):
    def reference(x):
        totals = x.sort(descending=True).values.cumsum(-1)
        thresholds = (totals - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
        return (x - thresholds.amax(-1, keepdim=True)).relu()

    return Case(function("sparsemax", "LigerSparsemaxFunction", -1), reference, [i.normal(*i.hidden)])


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def rotary_inputs(i, *leading):
    batch, length = i.size.batch, i.tokens // i.size.batch
    angles = i.normal(*leading, length, i.size.head // 2).repeat(*[1] * len(leading), 1, 2)
    q, k = (i.normal(batch, length, heads, i.size.head).transpose(1, 2) for heads in (i.size.heads + 1, i.size.heads))
    return [q, k], [angles.cos(), angles.sin()]


@liger()
def rope(i):
    def reference(q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)

    return Case(function("rope", "LigerRopeFunction"), reference, *rotary_inputs(i, 1))


@liger()
def qwen2vl_mrope(i):
    sections = [i.size.head // 4, i.size.head // 8, i.size.head // 8]

    def reference(q, k, *tables):
        cos, sin = (torch.cat([p[n % 3] for n, p in enumerate(t.split(sections * 2, -1))], -1) for t in tables)
        return rotate(q, cos[:, None], sin[:, None]), rotate(k, cos[:, None], sin[:, None])

    run = function("qwen2vl_mrope", "LigerQwen2VLMRopeFunction", sections)
    return Case(run, reference, *rotary_inputs(i, 3, i.size.batch))


@liger()
def llama4_rope(i):
    length = i.tokens // i.size.batch
    turns = torch.exp(1j * i.normal(length, i.size.head // 2, dtype=torch.float32))

    def reference(*tensors):
        pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in tensors)
        return [torch.view_as_real(pair * turns[:, None]).flatten(-2) for pair in pairs]

    inputs = [i.normal(i.size.batch, length, i.size.heads, i.size.head) for _ in "qk"]
    return Case(function("llama4_rope", "LigerLlama4RopeFunction", turns), reference, inputs)


@liger()
def embedding(i):
    run = function("experimental.embedding", "LigerEmbeddingFunction")
    return Case(run, lambda table, at: table[at], [i.normal(100, i.size.width)], [i.integers(100, i.tokens)])


@liger()
def cross_entropy(i):
    def reference(logits, labels):
        return F.cross_entropy(30 * torch.tanh(logits / 30), labels, label_smoothing=0.1)

    run = function("cross_entropy", "LigerCrossEntropyFunction", None, -100, 0.0, 0.1, "mean", 30.0)
    return Case(run, reference, [i.normal(*i.logits, scale=3)], [i.labels()])


def projection(i):
    return [i.normal(*i.hidden), i.normal(i.size.vocabulary, i.size.width, scale=2 * i.size.width**-0.5)]


@liger()
def fused_linear_cross_entropy(i):
    run = function("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    return Case(run, lambda x, w, labels: F.cross_entropy(x @ w.T, labels), projection(i), [i.labels()])


def kl(log_q, p):
    return F.kl_div(log_q, p, reduction="batchmean")


def jensen_shannon(log_q, log_p):
    log_mean = ((log_q.exp() + log_p.exp()) / 2).log()
    return (kl(log_mean, log_p.exp()) + kl(log_mean, log_q.exp())) / 2


def distribution(i):
    return i.normal(*i.logits, scale=2).softmax(-1)


@liger()
def kl_div(i):
    return Case(function("kl_div", "LigerKLDivLossFunction"), kl, [distribution(i).log()], [distribution(i)])


@liger()
def jsd(i):
    return Case(function("jsd", "LigerJSDFunction"), jensen_shannon, [distribution(i).log()], [distribution(i).log()])


@liger({torch.float32: 1e-4})
def tvd(i):
    run = function("tvd", "LigerTVDLossFunction")
    return Case(run, lambda p, q: (p - q).abs().sum() / 2 / len(p), [distribution(i)], [distribution(i)])


@liger()
def fused_linear_jsd(i):
    def reference(x, w, teacher_x, teacher_w):
        return jensen_shannon((x @ w.T).log_softmax(-1), (teacher_x @ teacher_w.T).log_softmax(-1))

    return Case(function("fused_linear_jsd", "LigerFusedLinearJSDFunction"), reference, projection(i), projection(i))


@liger()
def fused_linear_kl_div(i):
    run = function("fused_linear_kl_div", "LigerFusedLinearKLDivFunction")
    return Case(run, lambda x, w, p: kl((x @ w.T).log_softmax(-1), p), projection(i), [distribution(i)])


@liger({torch.float32: 1e-3})
def fused_ce_tvd(i):
    def reference(student, teacher, labels):
        distance = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
        return F.cross_entropy(student, labels, reduction="none"), distance * (labels >= 0)

    run = function("fused_ce_tvd", "LigerFusedCETVDFunction")
    return Case(run, reference, [i.normal(*i.logits)], [i.normal(*i.logits), i.labels()])


@liger()
def grpo_loss(i):
    shape, apply = (2, 5), function("grpo_loss", "GrpoLossFunction", None, 0.9, 0.1, 0.2, 0.2, False)
    logits, tokens = i.normal(2, 6, i.size.vocabulary), i.integers(i.size.vocabulary, *shape)

    def chosen(logits):
        return (logits[:, :-1].float() / 0.9).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]

    def reference(logits, old, base, tokens, advantages):
        new = chosen(logits)
        ratio, gain = (new - old).exp(), advantages[:, None]
        penalty = (base - new).exp() - (base - new) - 1
        return (0.1 * penalty - torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)).mean()

    old, base = (chosen(logits) + i.normal(*shape, scale=0.3, dtype=torch.float32) for _ in range(2))
    fixed = [old, base, tokens, i.normal(2, dtype=torch.float32)]
    return Case(lambda *tensors: apply(*tensors)[0], reference, [logits], fixed)


@liger()
def attn_res(i):
    def reference(blocks, query, w):
        return ((rms(blocks) * w @ query).softmax(0)[..., None] * blocks).sum(0)

    width = i.size.width
    inputs = [i.normal(3, 1, *i.hidden), i.normal(width, scale=width**-0.5), i.normal(width)]
    return Case(function("attn_res", "LigerAttnResFunction", EPS), reference, inputs)


@liger()
def mhc_pre(i):
    inputs = [i.normal(1, i.tokens, 4, i.size.width), i.normal(1, i.tokens, 4, dtype=torch.float32)]
    return Case(function("mhc", "LigerMHCPreFunction"), lambda x, h: (x * h[..., None]).sum(-2), inputs)


@liger()
def mhc_post_res(i):
    mixes = [i.normal(1, i.tokens, *shape, dtype=torch.float32) for shape in ([4], [4, 4])]
    inputs = [i.normal(1, i.tokens, 4, i.size.width), i.normal(1, *i.hidden), *mixes]
    run = function("mhc", "LigerMHCPostResFunction")
    return Case(run, lambda x, f, post, res: res @ x + post[..., None] * f[..., None, :], inputs)


@liger(WITH_DOTS)
def multi_token_attention(i):
    length = i.size.length
    later = torch.ones(length, length, dtype=torch.bool, device=i.device).triu(1)

    def reference(scores, w, b):
        weights = F.pad(scores.masked_fill(later, -1e9).softmax(-1), (1, 1, 2, 0))
        return F.conv2d(weights, w, b).masked_fill(later, 0)

    run = function("multi_token_attention", "LigerMultiTokenAttentionFunction", 1, 1)
    return Case(run, reference, [i.normal(1, 2, length, length), i.normal(2, 2, 3, 3), i.normal(2)])


def attention(q, k, v, bias):
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


@liger(WITH_DOTS)
def neighborhood_attention(i):
    at = torch.arange(i.size.length, device=i.device)
    bias = torch.where((at[:, None] - at).abs() <= 3, 0, -torch.inf)
    inputs = [i.normal(i.size.batch, 1, i.size.length, i.size.head) for _ in "qkv"]
    run = function("fused_neighborhood_attention", "LigerFusedNeighborhoodAttentionFunction", 7)
    return Case(run, lambda q, k, v: attention(q, k, v, bias), inputs)


@liger({torch.bfloat16: 3e-2})
def fused_moe(i):
    experts, width, apply = 4, 4 * i.size.head, function("fused_moe", "LigerFusedMoEFunction")
    weights, routes = i.normal(i.tokens, experts).softmax(-1).topk(2)

    def reference(x, first, second, weights):
        each = (gated(x @ first.mT) @ second.mT).transpose(0, 1)
        return (each.take_along_dim(routes[..., None], 1) * weights[..., None]).sum(1)

    matrices = [i.normal(experts, rows, width, scale=width**-0.5) for rows in (2 * width, width)]
    inputs = [i.normal(i.tokens, width), *matrices, weights]
    return Case(lambda x, a, b, weights: apply(x, a, b, routes.int(), weights), reference, inputs)


@liger({torch.bfloat16: 3e-2}, needs_gpu=True)
def mlp(i):
    width = 4 * i.size.head
    inputs = [i.normal(1, i.tokens, width), *(i.normal(width, width, scale=width**-0.5) for _ in range(3))]
    return Case(function("mlp", "LigerMLPFunction"), lambda x, g, u, d: F.silu(x @ g.T) * (x @ u.T) @ d.T, inputs)


def recurrence(q, k, v, decay=None, beta=None, bonus=None):
    """Linear attention, a token at a time. `decay` is a logarithm; `beta` makes it a delta rule, and `bonus` RWKV."""
    q, outputs = q * q.shape[-1] ** -0.5, []
    state = q.new_zeros(q.shape[0], q.shape[2], k.shape[-1], v.shape[-1])
    decay = q.new_zeros(q.shape[:3]) if decay is None else decay
    keep = decay.reshape(*q.shape[:3], -1, 1).exp().unbind(1)
    rates = [None] * len(keep) if beta is None else beta[..., None, None].unbind(1)
    steps = zip(q[..., None].unbind(1), k[..., None].unbind(1), v[..., None, :].unbind(1), keep, rates, strict=True)
    for query, key, value, kept, rate in steps:
        before, state = state, state * kept
        if rate is not None:
            value = rate * (value - (key * state).sum(-2, keepdim=True))
        state = state + key * value
        outputs.append((query * (state if bonus is None else before + bonus[..., None] * key * value)).sum(-2))
    return torch.stack(outputs, 1), state


def fla(family, forms, extras, reference=recurrence, backward=True, **options):
    """Add `fla.ops.<family>.<form>_<family>`, which takes q, k, v and then what `extras` makes, for each form."""

    def build(form, i):
        op = getattr(import_module(f"fla.ops.{family}"), f"{form}_{family}")
        given = extras(i)
        names, state = list(given), {} if form == "parallel" else {"output_final_state": True}
        if form == "fused_recurrent" and family == "gla":
            names = ["gk"]

        def run(q, k, v, *rest):
            return op(q, k, v, **dict(zip(names, rest, strict=True)), **state, **options)

        def expected(*tensors):
            return reference(*tensors)[: 1 + len(state)]

        shape = *i.heads, i.size.head
        tensors = [i.normal(*shape), i.unit(*shape), i.normal(*shape), *given.values()]
        return Case(run, expected, *((tensors, []) if backward else ([], tensors)))

    for form in forms.split():
        OPS[f"fla/{form}_{family}"] = Op(lambda i, form=form: build(form, i), RECURRENT)


def by_head(i):
    return {"g": i.log_decay(*i.heads)}


def by_key(i):
    return {"g": i.log_decay(*i.heads, i.size.head)}


def rates(i):
    return {"beta": i.normal(*i.heads).sigmoid()}


def retention(q, k, v):
    decay = (1 - 2 ** (-5.0 - torch.arange(q.shape[2], device=q.device))).log()
    return recurrence(q, k, v, decay.expand(q.shape[:3]))


def causal_attention(q, k, v, decay=None):
    bias = torch.full((q.shape[1],) * 2, -torch.inf, device=q.device).triu(1)
    if decay is not None:
        total = decay.cumsum(1).transpose(1, 2)
        bias = bias + total[..., None] - total[..., None, :]
    return [attention(*(x.transpose(1, 2) for x in (q, k, v)), bias).transpose(1, 2)]


fla("gated_delta_rule", "chunk", lambda i: by_head(i) | rates(i))
fla("gated_delta_rule", "fused_recurrent", lambda i: by_head(i) | rates(i), backward=False)  # the library has none
fla("delta_rule", "chunk fused_recurrent", rates, lambda q, k, v, beta: recurrence(q, k, v, beta=beta))
fla("kda", "chunk", lambda i: by_key(i) | rates(i))
fla("gla", "chunk fused_recurrent", by_key)
fla("simple_gla", "chunk fused_chunk fused_recurrent parallel", by_head)
fla("linear_attn", "chunk", lambda i: {}, normalize=False)
fla("retention", "chunk", lambda i: {}, retention)
fla(
    "rwkv6",
    "chunk fused_recurrent",
    lambda i: {"w": by_key(i)["g"], "u": i.normal(i.size.heads, i.size.head)},
    lambda r, k, v, w, u: recurrence(r, k, v, w, bonus=u),
)
fla("attn", "parallel", lambda i: {}, causal_attention)
fla("forgetting_attn", "parallel", by_head, causal_attention)


def hgrn(form, i):
    def reference(x, decay):
        states = [torch.zeros_like(x[:, 0])]
        for step, kept in zip(x.unbind(1), decay.exp().unbind(1), strict=True):
            states.append(states[-1] * kept + step)
        return torch.stack(states[1:], 1)

    shape = i.size.batch, i.size.length, i.size.width
    return Case(getattr(import_module("fla.ops.hgrn"), form), reference, [i.normal(*shape), i.log_decay(*shape)])


for _form in ("chunk_hgrn", "fused_recurrent_hgrn"):
    OPS[f"fla/{_form}"] = Op(lambda i, form=_form: hgrn(form, i), RECURRENT)


def outputs_of(result):
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if x is not None]


def evaluate(call, case, widen):
    """The outputs, then the gradients of the inputs. Everything is copied first, since many ops work in place."""

    def copy(x):
        return x.float().clone() if widen and x.is_floating_point() else x.clone()

    leaves = [copy(x).requires_grad_() for x in case.inputs]
    outputs = outputs_of(call(*(x.clone() for x in leaves), *map(copy, case.fixed)))
    kept = [x.detach().clone() for x in outputs]
    if not leaves:
        return kept
    random = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=random).bfloat16().to(x) for x in outputs]
    return [*kept, *torch.autograd.grad(outputs, leaves, seeds)]


def relative_errors(case):
    pairs = zip(evaluate(case.run, case, widen=False), evaluate(case.reference, case, widen=True), strict=True)
    errors = [(found.float().reshape(want.shape) - want).norm() / want.norm() for found, want in pairs]
    return [error.nan_to_num(torch.inf).item() for error in errors]


def thin_autotuning(keep, only=None):
    """Have every autotuner try `keep` of its configurations, evenly spread, or `only` one of those."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def thinned(self, kwargs):
        configs = prune(self, kwargs)
        spread = [configs[(2 * n + 1) * len(configs) // (2 * keep)] for n in range(keep)]
        return list({id(config): config for config in spread}.values()) if only is None else [spread[only]]

    Autotuner.prune_configs = thinned
