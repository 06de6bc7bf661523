"""Train a small Llama-style model with Liger-Kernel's ops, under Headrace and under Triton, and compare the losses.

    python libraries_training.py [--from DIR]

Weights and data are seeded. With no GPU the model is tiny, and is compared with the same one in plain PyTorch.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from libraries_ops import EPS, function, rms, rotate
from libraries_setup import LAUNCHERS, add_source_option, environment, require
from torch import nn

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY = (8, 256, 512, 8, 4, 4000) if ON_GPU else (1, 8, 32, 2, 1, 16)
TOLERANCE = 0.01  # of the first loss

PLAIN = SimpleNamespace(
    norm=lambda x, w: rms(x) * w,
    rope=lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin)),
    gate=lambda a, b: F.silu(a) * b,
    loss=lambda x, w, labels: F.cross_entropy(x @ w.T, labels),
)


def liger_ops() -> SimpleNamespace:
    losses = function("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    return SimpleNamespace(
        norm=function("rms_norm", "LigerRMSNormFunction", EPS),
        rope=function("rope", "LigerRopeFunction"),
        gate=function("swiglu", "LigerSiLUMulFunction"),
        loss=lambda *tensors: losses(*tensors)[0],
    )


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, ops, x, cos, sin):
        h = ops.norm(x, self.first_norm)
        q, k, v = (linear(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(*ops.rope(q, k, cos, sin), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        h = ops.norm(x, self.second_norm)
        return x + self.down(ops.gate(self.gate(h), self.up(h)))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.layers, self.norm = nn.ModuleList(Layer() for _ in range(LAYERS)), nn.Parameter(torch.ones(WIDTH))
        angles = torch.outer(torch.arange(LENGTH), 1e4 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)).repeat(1, 1, 2)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]))

    def forward(self, ops, tokens, labels):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(ops, x, *self.turns)
        return ops.loss(ops.norm(x, self.norm).flatten(0, 1), self.head.weight, labels.flatten())


def train(ops: SimpleNamespace, steps: int) -> list[float]:
    """The text follows a rule that can be learnt, so the loss falls."""
    torch.manual_seed(0)
    model = Model().to(DEVICE, DTYPE)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-4 if ON_GPU else 1e-2), []
    for _ in range(steps):
        text = ((torch.randint(VOCABULARY, (BATCH, 1)) + 7 * torch.arange(LENGTH + 1)) % VOCABULARY).to(DEVICE)
        loss = model(ops, text[:, :-1], text[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_source_option(parser)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        require(args.job)
        print(json.dumps(train(liger_ops(), args.steps)))
        return 0
    with environment(args.source) as env:
        commands = {c: [*LAUNCHERS[c], __file__, *sys.argv[1:], "--job", c] for c in ["headrace"] + ["triton"] * ON_GPU}
        runs = {c: subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for c, command in commands.items()}
        outputs = {compiler: run.communicate()[0] for compiler, run in runs.items()}
    if any(run.returncode for run in runs.values()):
        return 1
    losses = {compiler: json.loads(output.splitlines()[-1]) for compiler, output in outputs.items()}
    if not ON_GPU:
        losses["pytorch"] = train(PLAIN, args.steps)
    for name, curve in losses.items():
        print(f"{name:9}", *(f"{loss:.3f}" for loss in curve))
    ours, theirs = losses.values()
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    follows = all(gap <= TOLERANCE * theirs[0] for gap in gaps) and ours[-1] < ours[0]
    print(f"the losses {'agree' if follows else 'DO NOT agree'}: the largest gap is {max(gaps):.1e}")
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())
