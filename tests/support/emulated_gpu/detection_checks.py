"""Each error that the emulator must detect, beside the correct code. These run only under the emulator."""

import pytest
import torch

SIZE = 256


def create_ones():
    return torch.ones(SIZE, device="cuda")


@pytest.fixture
def side_stream():
    torch.cuda.synchronize()
    yield torch.cuda.Stream()
    torch.cuda.synchronize()


def test_host_tensor_is_refused_unless_it_is_a_scalar():
    assert (create_ones() * torch.tensor(2.0)).tolist() == [2.0] * SIZE
    with pytest.raises(RuntimeError, match="other is on the CPU"):
        create_ones() * torch.ones(SIZE)


@pytest.mark.parametrize("waits", [False, True])
def test_read_races_unless_its_stream_waits(side_stream, waits):
    with torch.cuda.stream(side_stream):
        values = create_ones()
    if waits:
        torch.cuda.current_stream().wait_stream(side_stream)
        assert values.sum().item() == SIZE
    else:
        with pytest.raises(RuntimeError, match=r"read of .* races"):
            values.sum()


@pytest.mark.parametrize("records_stream", [False, True])
def test_reused_memory_races_without_record_stream(side_stream, records_stream):
    with torch.cuda.stream(side_stream):
        values = create_ones()
    torch.cuda.current_stream().wait_stream(side_stream)
    total = values.sum()
    if records_stream:
        values.record_stream(torch.cuda.current_stream())
    del values
    with torch.cuda.stream(side_stream):
        if records_stream:
            create_ones()
        else:
            with pytest.raises(RuntimeError, match=r"write of .* races"):
                create_ones()
    assert total.item() == SIZE


def test_download_is_incomplete_until_the_host_waits():
    values = create_ones().to("cpu", non_blocking=True)
    assert values.isnan().all()
    torch.cuda.synchronize()
    assert values.tolist() == [1.0] * SIZE


def test_capture_writes_no_tensor_and_a_replay_repeats_no_python():
    total, increments = create_ones(), [1.0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * total.add_(increments[0])
    assert total[0].item() == 1
    increments[0] = 100.0
    graph.replay()
    graph.replay()
    assert (total[0].item(), doubled[0].item()) == (3, 6)


def test_replay_refuses_freed_memory():
    values = torch.ones(2**23, device="cuda")  # It is large enough to get an allocation of its own.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values[:SIZE].sum()
    del values
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="is freed"):
        graph.replay()


def test_capture_refuses_a_synchronization():
    values = create_ones()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.nonzero()


def test_pinned_memory_must_not_change_during_its_upload():
    values = torch.ones(SIZE, pin_memory=True)
    values.to("cuda", non_blocking=True)
    values.zero_()
    with pytest.raises(RuntimeError, match="CUDA error"):
        torch.cuda.synchronize()
