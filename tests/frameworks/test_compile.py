import numpy as np
import pytest
import torch

import padcollate as pc
from tests.jobs import toy


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_compiled_model_sees_no_more_graphs_than_boundaries(side):
    torch.compiler.reset()
    samples, graphs = toy.samples(96), []
    lengths = list(map(toy.length, samples))
    boundaries = pc.bucket_boundaries(lengths, 3)
    model = torch.nn.Linear(4, 1)

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def loss(batch):
        errors = model(batch.data)[..., 0] - batch.data.sum(-1)
        return (errors * batch.mask()).square().sum() / batch.lengths.sum()

    compiled = torch.compile(loss, backend=counting, fullgraph=True, dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rule = pc.Bucket(boundaries, dim=0, side=side)
    losses = []
    for batch in pc.make_loader(samples, rule, batch_size=8, lengths=lengths, shuffle=True):
        optimizer.zero_grad()
        losses.append(compiled(batch["x"]))
        torch.testing.assert_close(losses[-1], toy.loss(model, batch))
        losses[-1].backward()
        optimizer.step()
    assert len(graphs) == len(boundaries) == 3
    assert losses[-1] < losses[0] / 10


def test_transforms_compile():
    transform, clip = pc.audio.LogMel(8000, n_mels=20), torch.randn(2, 3000)
    torch.testing.assert_close(torch.compile(transform, backend="eager")(clip), transform(clip))


def test_five_epochs_under_a_budget_stay_within_the_recompile_limit(data):
    torch.compiler.reset()
    lengths = np.loadtxt(data / "lengths" / "ljspeech.txt", np.int64)[:1003] // 2000
    rule, graphs = pc.Bucket(pc.bucket_boundaries(lengths, 6), dim=0), []
    model = torch.nn.Linear(4, 1)

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def loss(batch):
        return (model(batch.data)[..., 0] * batch.mask()).square().sum()

    compiled = torch.compile(loss, backend=counting, fullgraph=True, dynamic=False)
    samples = [torch.ones(length, 4) for length in lengths]
    loader = pc.make_loader(samples, rule, lengths=lengths, budget=2000, shuffle=True)
    for _ in range(5):
        for batch in loader:
            compiled(batch).backward()  # with fullgraph=True, reaching the limit is an error
    assert 6 <= len(graphs) <= 8
