"""Models that use what a tensor subclass finds hard. Each takes a batch of shape (4, 6, 8)."""

import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Around(nn.Module):
    """A linear layer, and then `function(self, hidden)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.stem, self.block = nn.Linear(8, 8), nn.Linear(8, 8)
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, self.stem(x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@torch.library.custom_op("opgauge_tests::narrow_only", mutates_args=())
def narrow_only(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype != torch.float64
    return x.sin()


narrow_only.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def calls_custom_op(self, h):
    return narrow_only(h)


def writes_through_views(self, h):
    out = torch.zeros_like(h)
    out[:, :3] = h[:, 3:].sin()
    out.transpose(0, 1)[3:].add_(h.transpose(0, 1)[:3])
    out[..., torch.tensor([0, 2])] *= 1.5
    return out.unsqueeze_(0).transpose_(1, 2).mul_(1.1)


def writes_to_out(self, h):
    out = h.new_empty(0)
    torch.cumsum(h.detach(), -1, out=out)
    return h + out


def clips_its_weight(self, h):
    self.block.weight.data.clamp_(-0.1, 0.1)
    self.block.bias.data = self.block.bias.data.abs()
    return self.block(h)


def leaves_torch(self, h):
    plain = h.detach().float()
    through_numpy = torch.from_numpy(np.cos(plain.numpy())).to(h.dtype)
    f"{plain.max():.2f} {plain}"
    return h * plain.max().item() + through_numpy + h.new_tensor(plain[0, 0].tolist())


def uses_storage(self, h):
    plain = h.detach().clone()
    twin = plain.new_empty(0).set_(plain.untyped_storage(), 0, plain.shape)
    width = torch.empty(3, 2, device="meta").sin().sum(0).shape[0]
    return h + twin + pickle.loads(pickle.dumps(plain)) * width


def loops(self, h):
    start = torch.zeros((), dtype=torch.int64), h
    return torch.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, self.block(h).tanh()), start)[
        1
    ]


def branches(self, h):
    return torch.cond(h.abs().mean() > 9, lambda h: self.block(h), lambda h: self.block(-h), (h,))


def filters(self, h):
    spectrum = torch.fft.rfft(h.float())
    turned = spectrum * spectrum.conj().roll(1, -1) * torch.polar(torch.ones(5), torch.arange(5.0))
    return torch.fft.irfft(turned), torch.view_as_real(turned), turned, turned.real * turned.imag


def multiplies_sparse(self, h):
    adjacency = (torch.arange(24 * 24).view(24, 24) % 5 == 0).float().div(3).to_sparse()
    with torch.autocast("cpu", enabled=False):
        return torch.sparse.mm(adjacency, h.view(24, 8).float())


def attends(self, h):
    q = h.view(4, 6, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q.flip(-1), q, is_causal=True)


def encodes(self, h):
    padding = torch.arange(6) >= torch.tensor([6, 4, 5, 3])[:, None]
    return self.encoder(h, src_key_padding_mask=padding)


def unpacks(self, h):
    packed = nn.utils.rnn.pack_padded_sequence(h, [6, 5, 3, 2], batch_first=True)
    return self.rnn(packed)[0].data


def narrows_inside(self, h):
    with torch.autocast("cpu", torch.bfloat16):
        return self.block(h).float()


def collects_numbers(self, h):
    plain = h.detach()
    numbers = torch.tensor([plain.max(), plain.min()]).sum()
    return h * numbers.to(h.dtype) + torch.from_dlpack(plain * 2)


def pools_by_maximum(self, h):
    groups = (torch.arange(8) % 3).expand(h.shape)
    pooled = torch.zeros_like(h).scatter_reduce(2, groups, h, "amax")
    return pooled + h.norm(torch.inf, -1, True) * torch.equal(h, h)


def draws_from_a_seed(self, h):
    return h * torch.rand(h.shape, generator=torch.Generator().manual_seed(0)).to(h.dtype)


def shares_with_numpy(self, h):
    copy, array = h.detach().float().clone(), np.zeros(h.shape, np.float32)
    copy.numpy()[0] *= 2
    torch.from_numpy(array).add_(copy)
    return h + torch.tensor(array)


def infers(self, h):
    with torch.inference_mode():
        found = self.block(h.view(24, 8)).double().view(h.shape).sin()
    return h + found.to(h.dtype)


def _encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def _checkpointed(reentrant):
    return Around(lambda self, h: checkpoint(self.block, h.sin(), use_reentrant=reentrant))


MODELS = {
    "views": lambda: Around(writes_through_views),
    "out": lambda: Around(writes_to_out),
    "weight write": lambda: Around(clips_its_weight),
    "numpy": lambda: Around(leaves_torch),
    "numbers": lambda: Around(collects_numbers),
    "maximum": lambda: Around(pools_by_maximum),
    "seeded": lambda: Around(draws_from_a_seed),
    "shared array": lambda: Around(shares_with_numpy),
    "inference mode": lambda: Around(infers),
    "storage": lambda: Around(uses_storage),
    "while_loop": lambda: Around(loops),
    "cond": lambda: Around(branches),
    "reentrant": lambda: _checkpointed(True),
    "checkpoint": lambda: _checkpointed(False),
    "function": lambda: Around(lambda self, h: Cube.apply(h)),
    "custom op": lambda: Around(calls_custom_op),
    "complex": lambda: Around(filters),
    "sparse": lambda: Around(multiplies_sparse),
    "attention": lambda: Around(attends),
    "encoder": lambda: Around(encodes, encoder=_encoder()),
    "lstm": lambda: Around(lambda self, h: self.rnn(h), rnn=nn.LSTM(8, 8, 2, bidirectional=True)),
    "packed gru": lambda: Around(unpacks, rnn=nn.GRU(8, 8)),
    "batch norm": lambda: Around(lambda self, h: self.norm(h).exp(), norm=nn.BatchNorm1d(6)),
    "own autocast": lambda: Around(narrows_inside),
    "spectral norm": lambda: Around(
        lambda self, h: self.last(h), last=nn.utils.spectral_norm(nn.Linear(8, 8))
    ),
}
