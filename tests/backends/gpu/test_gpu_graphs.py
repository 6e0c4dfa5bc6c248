"""CUDA graphs: which calls get one, how it is spread over streams, and what follows a failure."""

import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import opweld
from opweld import ops
from opweld.backends.gpu import cuda_driver, lanes, legs, replay
from opweld.backends.gpu.actions import Action, Calling
from opweld.backends.gpu.devices import Cuda, Interpreter
from opweld.backends.gpu.kernels import Launch
from opweld.ir.dtypes import FLOAT32
from opweld.ir.scalar import Buffer
from opweld.runtime.backends import device_name, open_device

pytest_plugins = ["gpu_fixtures"]
BEGIN = ["beginAllocateCurrentThreadToPool", "cuStreamBeginCapture_v2"]


@pytest.fixture
def card(monkeypatch):
    """A card whose driver, allocator and streams only note what is asked of them."""
    seen = SimpleNamespace(stream=None, streams=[], calls=mock.Mock())

    def new_stream(handle, place):
        seen.streams.append(mock.Mock(cuda_stream=5, record_event=mock.Mock(side_effect=object)))
        return seen.streams[-1]

    stand_ins = {
        "ExternalStream": new_stream,
        "stream": lambda stream: mock.patch.object(seen, "stream", stream),
        "graph_pool_handle": lambda: (0, 7),
        **{name: mock.Mock() for name in ("synchronize", "MemPool")},
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in BEGIN[0], "endAllocateToPool", "releasePool":
        monkeypatch.setattr(torch._C, f"_cuda_{name}", getattr(seen.calls, name), raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 9, raising=False)
    for name in BEGIN[1], "cuStreamEndCapture", "cuGraphInstantiateWithFlags", "cuGraphLaunch":
        getattr(seen.calls, name).return_value = 0
    monkeypatch.setattr(cuda_driver, "_library", lambda: seen.calls)
    monkeypatch.setattr(cuda_driver, "new_stream", lambda: 1)
    seen.record = functools.partial(Cuda("cuda:0").record, library_lanes=())
    seen.names = lambda: [call[0] for call in seen.calls.mock_calls]
    return seen


def test_work_is_recorded_with_the_collector_off_and_its_memory_lasts_as_long_as_the_graph(card):
    during = []
    replay = card.record(lambda lanes: during.append((card.names(), gc.isenabled())))
    assert during == [(BEGIN, False)] and gc.isenabled()
    replay()
    assert card.names()[-2:] == ["endAllocateToPool", "cuGraphLaunch"]
    assert card.calls.cuGraphLaunch.call_args.args[1].value == 9
    del replay
    assert set(card.names()[-2:]) == {"releasePool", "cuGraphExecDestroy"}


def test_lanes_part_from_the_recorded_stream_and_meet_on_it(card):
    def work(lanes):
        for turn in (0, (), False), (1, (), True), (0, (1,), False):
            with lanes.turn(*turn):
                current.append(card.stream)
        lanes.meet()

    current = []
    card.record(work)
    origin, first, second = card.streams
    assert current == [origin, second, origin]
    for lane in first, second:
        lane.wait_stream.assert_called_once_with(origin)
    assert origin.wait_event.call_count == 2 and not second.wait_event.called
    assert first.wait_event.call_args_list == origin.wait_event.call_args_list[1:]


@pytest.mark.parametrize("work_fails", [False, True])
def test_a_spoilt_capture_is_ended_and_cleaned_up(card, work_fails):
    card.calls.cuStreamEndCapture.return_value = 901

    def work(lanes):
        if work_fails:
            raise RuntimeError("not permitted")

    with pytest.raises(RuntimeError, match="not permitted" if work_fails else "status 901"):
        card.record(work)
    gc.collect()
    ends = [name for name in card.names() if name != "cuGetErrorString"]
    assert ends == [*BEGIN, "cuStreamEndCapture", "endAllocateToPool", "releasePool"]
    assert card.stream is None and gc.isenabled()


@pytest.mark.parametrize("seed", range(20))
def test_lanes_keep_the_order_of_actions_that_depend_on_each_other(seed):
    draw = random.Random(seed)
    buffers, actions = [Buffer("b", (4,), FLOAT32) for _ in range(25)], []
    for _ in range(60):
        failures = (None,) * (draw.random() < 0.1)
        step = Launch(None, 1, (), (), (), failures) if draw.random() < 0.8 else None
        actions.append(Action(step, tuple(draw.sample(buffers, 2)), (draw.choice(buffers),)))
    (turns,) = lanes.plan_turns(actions, lambda buffer: 16)
    assert len({turn.lane for turn in turns}) == lanes.LANES
    before = []
    for at, (action, lane, after) in enumerate(turns):
        direct = [*after, *(x for x in range(at) if turns[x].lane == lane)]
        before.append(set(direct).union(*(before[x] for x in direct)))
        for other in (actions[x] for x in range(at) if x not in before[at]):
            assert not {*other.writes} & {*action.reads, *action.writes}
            assert not {*other.reads} & {*action.writes}
            assert not (action.step and other.step and other.step.failures)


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


def test_sizes_that_data_decides_are_read_together_and_get_graphs_if_they_recur(device):
    def function(x, w):
        y = x @ w @ w
        return y, *(ops.tanh(ops.take(y, ops.nonzero(x[:, at] > 0)[:, 0]) @ w) for at in (0, 1))

    place = open_device(device_name(device)).place
    x, w = torch.empty(9, 4, device=place), torch.randn(4, 4, device=place)
    run = opweld.build(opweld.trace(function, x.cpu().numpy(), w.cpu().numpy()), device=device)
    for count in 3, 3, 5, 3, 0, 5, 0, 7, 3, 5:
        x.uniform_(0.1, 1)[count:].neg_()
        y = x @ w @ w
        torch.testing.assert_close(run(x, w), (y, *[(y[:count] @ w).tanh()] * 2))
    (driver,) = run._versions.values()
    assert [len(leg.sizes) for leg in driver.executable.runner.legs] == [2, 0]
    recorded = sorted(tuple(slot.known.values()) for slot in driver.executable.replay.recorded)
    assert recorded == [(), (3, 3), (5, 5)]


def test_a_graph_stops_before_a_large_result(device, monkeypatch):
    monkeypatch.setattr(legs, "BYTES_PER_LAUNCH", 1000)
    layers = Layers(device)
    layers(5, 5, 5)
    graphed, rest = layers.replay.runner.legs
    assert layers.recorded == [5] and not graphed.results and rest.results and not rest.may_record


def test_a_step_whose_capture_fails_runs_plainly_from_then_on(interpreter, monkeypatch):
    record = mock.Mock(side_effect=torch.OutOfMemoryError("out of memory\nand advice"))
    monkeypatch.setattr(Interpreter, "record", record)
    layers = Layers(interpreter)
    with pytest.warns(RuntimeWarning, match="one by one.* out of memory$") as caught:
        layers(5, 5, 5, 6, 6)
    assert len(caught) == record.call_count == 1 and not layers.recorded


def test_a_capture_that_is_rejected_leaves_the_card_usable_on_cuda(cuda, monkeypatch):
    def perform(*arguments):
        plain(*arguments)
        torch.cuda.current_stream().synchronize()  # which a capture does not permit

    plain, layers, stream = Calling.perform, Layers(cuda), torch.cuda.current_stream()
    monkeypatch.setattr(Calling, "perform", perform)
    with pytest.warns(RuntimeWarning, match="one by one"):
        layers(5, 5, 5)
    monkeypatch.setattr(Calling, "perform", plain)
    assert torch.cuda.current_stream() == stream and not layers.recorded
    (others := Layers(cuda))(5, 5, 5)
    assert others.recorded == [5]


def test_graphs_outlive_each_other_and_the_workspaces_of_cublas_on_cuda(cuda):
    models = [Layers(cuda, 512) for _ in range(10)]
    for layers in models:
        layers(16, 16)
    del models[:5]
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does when it records
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**22, device=cuda) for _ in range(32)]
    for layers in models:
        layers(16)
        assert layers.replay.recordings == 1
    assert all(x.eq(1).all() for x in bystanders)


def test_other_threads_draw_random_numbers_during_a_recording_on_cuda(cuda, monkeypatch):
    def perform(*arguments):
        plain(*arguments)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: torch.rand(9, device=cuda).sum().item()).result() > 0

    plain, layers = Calling.perform, Layers(cuda)
    monkeypatch.setattr(Calling, "perform", perform)
    layers(5, 5, 5)
    assert layers.recorded == [5]


def test_threads_on_streams_of_their_own_share_a_model_on_cuda(cuda):
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for _ in range(30):
                x = torch.randn(800, 64, device=cuda)
                torch.testing.assert_close(predict(x), model(x))

    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).cuda()
    predict = opweld.inference_model(model)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
