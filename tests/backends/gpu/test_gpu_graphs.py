"""CUDA graphs: which calls get one, whose stream records it, and what follows a failure."""

import collections
import contextlib
import gc
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import opweld
from opweld import ops
from opweld.backends.gpu import cuda_graphs, replay
from opweld.backends.gpu.devices import Cuda, Interpreter
from opweld.backends.gpu.runner import Runner
from opweld.runtime.backends import device_name, open_device

pytest_plugins = ["gpu_fixtures"]


@pytest.fixture
def card(monkeypatch):
    """A card whose graphs only note what is asked of them, and on which stream."""
    seen = SimpleNamespace(graphs=[], stream=None, handles=itertools.count(1), ends=[])
    real = torch.cuda.CUDAGraph

    def new_graph():
        graph = mock.create_autospec(real, instance=True)
        graph.stream = None
        graph.capture_begin.side_effect = lambda *_, **__: setattr(graph, "stream", seen.stream)
        graph.capture_end.side_effect = seen.ends.pop() if seen.ends else None
        seen.graphs.append(graph)
        return graph

    def create_stream(handle, flags):
        assert flags == 1, "it must not wait for the default stream"
        handle._obj.value = next(seen.handles)
        return 0

    @contextlib.contextmanager
    def on_stream(stream):
        with mock.patch.object(seen, "stream", stream):
            yield

    stand_ins = {
        "CUDAGraph": new_graph,
        "Stream": None,
        "ExternalStream": lambda handle, place: handle,
        "stream": on_stream,
        "synchronize": lambda place: None,
        "graph_pool_handle": lambda: (0, 7),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    seen.allocator, seen.driver = mock.Mock(), SimpleNamespace(cuStreamCreate=create_stream)
    for name in "endAllocateToPool", "releasePool":
        monkeypatch.setattr(torch._C, f"_cuda_{name}", getattr(seen.allocator, name), raising=False)
    monkeypatch.setattr(cuda_graphs, "_driver", lambda: seen.driver)
    monkeypatch.setattr(cuda_graphs, "_spare_streams", collections.defaultdict(list))
    monkeypatch.setattr(cuda_graphs, "_spoilt", [])
    monkeypatch.setattr(torch, "empty", mock.Mock())
    seen.record = Cuda("cuda:0").record
    return seen


def test_work_is_recorded_inside_a_capture_with_the_collector_off(card):
    def work():
        (graph,) = card.graphs
        during.append((graph.capture_begin.called, graph.capture_end.called, gc.isenabled()))

    during = []
    card.record(work)()
    assert during == [(True, False, False)] and gc.isenabled()
    card.graphs[0].replay.assert_called_once_with()


def test_graphs_that_live_together_never_share_a_stream(card):
    alive = [card.record(list) for _ in range(40)]
    assert len({graph.stream for graph in card.graphs}) == 40
    assert not any(graph.reset.called for graph in card.graphs)
    del alive[3]
    card.graphs[3].reset.assert_called_once_with()
    alive += [card.record(list), card.record(list)]
    assert [graph.stream for graph in card.graphs[40:]] == [card.graphs[3].stream, 41]


@pytest.mark.parametrize("work_fails", [False, True])
def test_a_spoilt_capture_is_ended_and_cleaned_up(card, work_fails):
    card.ends.append(RuntimeError("invalidated"))
    work = mock.Mock(side_effect=RuntimeError("not permitted") if work_fails else None)
    with pytest.raises(RuntimeError, match="not permitted" if work_fails else "invalidated"):
        card.record(work)
    spoilt, trivial = card.graphs
    assert spoilt.capture_end.called and spoilt.reset.called and trivial.capture_end.called
    assert card.allocator.mock_calls == [
        mock.call.endAllocateToPool(0, (0, 7)),
        mock.call.releasePool(0, (0, 7)),
    ]
    assert card.stream is None and gc.isenabled()
    card.record(list)
    assert card.graphs[-1].stream != spoilt.stream


def test_a_driver_that_gives_no_stream_is_a_failed_recording(card):
    card.driver.cuStreamCreate = lambda handle, flags: 2
    with pytest.raises(RuntimeError, match="status 2"):
        card.record(list)


class Layers:
    """Three products on any number of rows. Each call is checked against PyTorch."""

    def __init__(self, device, width=4):
        self.place = open_device(device_name(device)).place
        self.weight = torch.randn(width, width, device=self.place) / width
        specs = (opweld.Spec(shape, "float32") for shape in [("n", width), (width, width)])
        graph = opweld.trace(lambda x, w: ops.tanh(x @ w @ w @ w), *specs)
        self._run, self._inputs = opweld.build(graph, device=device), {}

    def __call__(self, *row_counts):
        for rows in row_counts:
            w = self.weight
            x = self._inputs.setdefault(rows, w.new_empty(rows, len(w))).normal_()
            torch.testing.assert_close(self._run(x, w), (x @ w @ w @ w).tanh())

    @property
    def replay(self):
        return next(iter(self._run._versions.values())).executable.replay

    @property
    def recorded(self):
        return sorted(rows for slot in self.replay.recorded for rows in slot.known.values())


def test_each_size_that_recurs_gets_a_graph(device):
    layers = Layers(device)
    layers(5, 6, 7, 5, 8, 6, 5, 6, 0, 0, 9)
    assert layers.recorded == [5, 6] and layers.replay.recordings == 2


def test_graphs_are_few_and_only_an_idle_one_makes_way(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 2)
    monkeypatch.setattr(replay, "IDLE_CALLS", 4)
    layers = Layers(device)
    layers(*[5, 6, 7] * 4)
    assert layers.recorded == [5, 6] and layers.replay.recordings == 2
    layers(5, 7, 5, 7)
    assert layers.recorded == [5, 7]


def test_sizes_that_never_recur_are_forgotten_but_graphs_are_not(device, monkeypatch):
    monkeypatch.setattr(replay, "REMEMBERED_SIZES", 3)
    layers = Layers(device)
    layers(5, 5, 6, 7, 8, 9, 6, 5)
    assert layers.recorded == [5] and layers.replay.recordings == 1


def test_the_graphs_of_many_sizes_stay_within_their_memory(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 1000)
    layers = Layers(device)
    layers(5, 5, 100, 100, 6, 6)
    assert layers.recorded == [5, 6]


def test_a_step_whose_capture_fails_runs_plainly_from_then_on(interpreter, monkeypatch):
    record = mock.Mock(side_effect=torch.OutOfMemoryError("out of memory\nand advice"))
    monkeypatch.setattr(Interpreter, "record", record)
    layers = Layers(interpreter)
    with pytest.warns(RuntimeWarning, match="one by one.* out of memory$") as caught:
        layers(5, 5, 5, 6, 6)
    assert len(caught) == record.call_count == 1 and not layers.recorded


def test_a_capture_that_is_rejected_leaves_the_card_usable_on_cuda(cuda, monkeypatch):
    def execute(*arguments):
        plain(*arguments)
        torch.cuda.current_stream().synchronize()  # which a capture does not permit

    plain, layers, stream = Runner.execute, Layers(cuda), torch.cuda.current_stream()
    monkeypatch.setattr(Runner, "execute", execute)
    with pytest.warns(RuntimeWarning, match="one by one"):
        layers(5, 5, 5)
    monkeypatch.setattr(Runner, "execute", plain)
    assert torch.cuda.current_stream() == stream and not layers.recorded
    (others := Layers(cuda))(5, 5, 5)
    assert others.recorded == [5]


def test_more_graphs_than_pytorch_has_streams_outlive_each_other_on_cuda(cuda):
    models = [Layers(cuda, 512) for _ in range(70)]
    for layers in models:
        layers(16, 16)
    del models[:35]
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**22, device=cuda) for _ in range(32)]
    for layers in models:
        layers(16)
        assert layers.replay.recordings == 1
    assert all(x.eq(1).all() for x in bystanders)
