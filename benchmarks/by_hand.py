"""Careful hand-written torch, as a peer: fused products, no autograd, and uniforms in place of torch.bernoulli."""

import torch


def draw(logits):
    return torch.rand_like(logits).lt_(logits.sigmoid_())


def rbm_sweeps(v, weight, visible_bias, hidden_bias, steps):
    transposed = weight.T.contiguous()
    for _ in range(steps):
        v = draw(torch.addmm(visible_bias, draw(torch.addmm(hidden_bias, v, weight)), transposed))
    return v


def rbm_updates(data, weight, visible_bias, hidden_bias, batch, updates, rate=0.01):
    chains = data[:batch].clone()
    sign = torch.cat([torch.ones(batch, 1), -torch.ones(batch, 1)]) * rate / batch
    for _ in range(updates):
        chains = draw(torch.addmm(visible_bias, draw(torch.addmm(hidden_bias, chains, weight)), weight.T))
        both = torch.cat([data[torch.randint(len(data), (batch,))], chains])
        hidden = torch.addmm(hidden_bias, both, weight).sigmoid_().mul_(sign)
        weight.addmm_(both.T, hidden)
        visible_bias.addmv_(both.T, sign[:, 0])
        hidden_bias += hidden.sum(0)


def dbm_updates(data, lower, upper, biases, batch, updates, rounds=10, rate=0.001):
    """Mean field for the data and one Gibbs sweep of persistent chains."""
    a, b, c = biases
    v, top = data[:batch].clone(), torch.zeros(batch, len(c))
    sign = torch.cat([torch.ones(batch, 1), -torch.ones(batch, 1)]) * rate / batch
    for _ in range(updates):
        rows = data[torch.randint(len(data), (batch,))]
        from_below = torch.addmm(b, rows, lower)
        first = (2 * from_below - b).sigmoid_()
        second = torch.addmm(c, first, upper).sigmoid_()
        for _ in range(rounds):
            first = torch.addmm(from_below, second, upper.T).sigmoid_()
            second = torch.addmm(c, first, upper).sigmoid_()
        middle = draw(torch.addmm(b, v, lower).addmm_(top, upper.T))
        v, top = draw(torch.addmm(a, middle, lower.T)), draw(torch.addmm(c, middle, upper))
        middle = torch.cat([first, torch.addmm(b, v, lower).addmm_(top, upper.T).sigmoid_()]).mul_(sign)
        below, above = torch.cat([rows, v]), torch.cat([second, top])
        lower.addmm_(below.T, middle)
        upper.addmm_(middle.T, above)
        a.addmv_(below.T, sign[:, 0])
        b += middle.sum(0)
        c.addmv_(above.T, sign[:, 0])
