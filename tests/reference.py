"""Slow float64 definitions, written from the papers, for one unpadded item at a time."""

import math

import torch


def randomized(module, std=0.3):
    """Zero biases and unit gains hide mistakes."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(
                torch.randn_like(weight) * std / max(weight.shape[1:].numel() / 8, 1) ** 0.5
            )
    return module.eval()


def sees(window, query, key):
    if window is None:
        return True
    first = query - query % window.chunk
    last = first + window.chunk - 1
    return (window.left is None or key >= first - window.left) and (
        window.right is None or key <= last + window.right
    )


def sinusoid(time, dim):
    """Vaswani et al. (2017), section 3.5."""
    angles = [time / 10_000 ** (2 * (c // 2) / dim) for c in range(dim)]
    values = [math.cos(a) if c % 2 else math.sin(a) for c, a in enumerate(angles)]
    return torch.tensor(values, dtype=torch.float64)


def rotation(time, dim):
    """Su et al. (2021), equation 15."""
    blocks = []
    for pair in range(dim // 2):
        angle = time * 10_000 ** (-2 * pair / dim)
        cos, sin = math.cos(angle), math.sin(angle)
        blocks.append(torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64))
    return torch.block_diag(*blocks)


def attention(layer, positions, x, memory=None, window=None, mask=None, bias=None):
    """Return the output and the weights. The relative scores are Dai et al. (2019), section 3.3."""
    memory = x if memory is None else memory
    heads, dim = layer.num_heads, x.shape[1]
    width = layer.query.out_features // heads
    shift = len(memory) - len(x) if window is not None else 0

    def project(linear, frame, time=None):
        if time is not None and positions == "sinusoidal":
            frame = frame + sinusoid(time, len(frame))
        if time is not None and positions == "learned":
            frame = frame + layer.positions.embedding.weight[time]
        y = linear(frame).view(heads, width)
        return y @ rotation(time, width).T if time is not None and positions == "rotary" else y

    keys = [project(layer.key, frame, j) for j, frame in enumerate(memory)]
    outputs, weights = [], torch.zeros(heads, len(x), len(memory), dtype=torch.float64)
    for i, frame in enumerate(x):
        query = project(layer.query, frame, i + shift)
        for j, key in enumerate(keys):
            score = (query * key).sum(1)
            if positions == "relative":
                p = layer.positions
                r = project(p.project, sinusoid(i + shift - j, dim))
                score = score + (query * r + p.content_bias * key + p.position_bias * r).sum(1)
            score = score / math.sqrt(width) + (0 if bias is None else bias[..., i, j])
            visible = sees(window, i + shift, j) * (1 if mask is None else mask[..., i, j])
            weights[:, i, j] = score.exp() * visible
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-300)
    values = layer.value(memory).view(len(memory), heads, width)
    outputs = torch.einsum("hij,jhd->ihd", weights, values).reshape(len(x), heads * width)
    return layer.output(outputs), weights


def depthwise(x, weight, bias, past, window=None):
    y = torch.zeros_like(x) + bias
    for time in range(len(x)):
        for tap in range(weight.shape[2]):
            source = time + tap - past
            if 0 <= source < len(x) and (source <= time or sees(window, time, source)):
                y[time] += weight[:, 0, tap] * x[source]
    return y
