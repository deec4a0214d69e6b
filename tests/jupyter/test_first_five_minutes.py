import base64
import io

import numpy as np
import torch
from PIL import Image

SET_UP = """%%ddp
from torch import nn
model = nbddp.parallelize(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(32, 8, device=device)
y = x.sum(1, keepdim=True)
start = {name: value.clone() for name, value in model.module.state_dict().items()}
"""
TRAIN = """%%ddp
for step in range(100):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    nbddp.log(loss=loss)
    losses = nbddp.all_gather(loss, name="all losses")
"""


def test_four_ranks_match_one_process_on_the_whole_batch(kernel):
    table = kernel.ok("%ddp_init --nprocs 4").shown.splitlines()
    assert table[0].split() == ["rank", "host", "pid", "device", "backend", "state"]
    assert len(table) == 5
    kernel.ok(SET_UP)
    assert kernel.value("'torch' in __import__('sys').modules") is False
    cell = kernel.ok(TRAIN)
    assert kernel.value("'torch' in __import__('sys').modules") is False
    kernel.ok("%ddp_pull model start\n%ddp_pull x losses --all")
    kernel.ok(
        "import torch; loss = nbddp.current_cluster().metrics['loss']\n"
        "torch.save([model, start, x, losses, loss.steps, loss.values], 'result.pt')"
    )
    model, start, shares, losses, steps, values = torch.load(kernel.folder / "result.pt", weights_only=False)
    assert type(model) is torch.nn.Linear
    assert not torch.equal(shares[0], shares[1])

    reference = torch.nn.Linear(8, 1)
    reference.load_state_dict(start)
    optimizer, x, expected = torch.optim.SGD(reference.parameters(), lr=0.1), torch.cat(shares), []
    for _ in range(100):
        optimizer.zero_grad()
        errors = (reference(x) - x.sum(1, keepdim=True)) ** 2
        errors.mean().backward()
        optimizer.step()
        expected.append(errors.view(4, -1).mean(1).tolist())
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    assert steps.tolist() == list(range(100))
    np.testing.assert_allclose(values, expected, atol=1e-5)
    assert all(gathered.tolist() == values[-1].tolist() for gathered in losses)

    picture, _ = cell.displays
    assert picture.keys() == {"image/png", "text/html", "text/plain"}
    assert "loss: " in picture["text/plain"] and "all losses: [" in picture["text/plain"]
    assert Image.open(io.BytesIO(base64.b64decode(picture["image/png"]))).size == (1320, 405)
