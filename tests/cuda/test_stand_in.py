"""The stand-in and its meters do what the other tests rely on."""

import threading

import pytest
import torch
from torch import nn

from tests.cuda import meters

pytestmark = pytest.mark.usefixtures("only_the_stand_in")


def test_tensors_are_on_cuda_and_refuse_cpu_tensors():
    x = torch.ones(2).cuda()
    assert (x.device, x.is_cuda) == (torch.device("cuda", 0), True)
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        x + torch.ones(2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_cudas_rules(dtype):
    layer = nn.Linear(4, 4).cuda()
    with torch.autocast("cuda", dtype):
        logits = layer(torch.ones(2, 4, device="cuda"))
        probabilities = logits.softmax(1)  # the CPU's autocast would leave this in half precision
    probabilities[:, 0].sum().backward()
    assert (logits.dtype, probabilities.dtype, layer.weight.grad.dtype) == (dtype, torch.float32, torch.float32)


def test_one_seed_gives_other_numbers_than_on_the_cpu():
    torch.manual_seed(1)
    first = torch.rand(4, device="cuda")
    assert not torch.equal(first.cpu(), torch.rand(4))
    torch.manual_seed(1)
    assert torch.equal(first, torch.rand(4, device="cuda"))


WAITING = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "equal": lambda x: torch.equal(x, x),
    "cpu": lambda x: x.cpu(),
    "upload": lambda x: x.copy_(torch.ones(4)),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda x: (x * 2).sum(),
    "index": lambda x: x[x.long()],
    "non-blocking": lambda x: x.to("cpu", non_blocking=True),
}


@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_waits_are_told_from_other_work(name):
    x = torch.ones(4, device="cuda")
    with meters.operations() as seen:
        (WAITING | NOT_WAITING)[name](x)
    assert seen
    assert any(operation.waits for operation in seen) == (name in WAITING)


def test_work_on_another_thread_is_seen():
    thread = threading.Thread(target=torch.ones(4, device="cuda").cpu)
    with meters.operations() as seen:
        thread.start()
        thread.join()
    assert [operation.thread for operation in seen] == [thread]


def test_memory_is_counted_until_its_last_view_is_gone():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    view = torch.zeros(1000, device="cuda")[:1]
    assert torch.cuda.memory_allocated() - before == 4000
    del view
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before == 4000
