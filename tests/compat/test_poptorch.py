"""PopTorch's API gives what the same loop gives in plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from eager import assert_same
from torch import nn

import opweld
from opweld.compat import poptorch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = poptorch.BeginBlock(nn.Linear(3, 4), ipu_id=0)
        self.last, self.loss = nn.Linear(4, 2), nn.CrossEntropyLoss()

    def forward(self, x, labels=None):
        with poptorch.Block("head", ipu_id=1), poptorch.NameScope("head"):
            hidden = poptorch.recomputationCheckpoint(poptorch.nop(self.first(x).tanh()))
            scores = poptorch.set_available_memory(self.last(hidden), 0.2)
        return scores if labels is None else (self.loss(scores, labels), scores)


def batch(rows):
    return torch.randn(rows, 3), torch.randint(2, (rows,))


def train_by_hand(model, optimizer, x, labels, updates, parts, scale):
    results = []
    for number, call in enumerate(
        zip(*(t.chunk(updates * parts) for t in (x, labels)), strict=True)
    ):
        loss, scores = model(*call)
        (loss * scale).backward()
        results.append((loss.detach().view(1), scores.detach()))
        if number % parts == parts - 1:
            nn.utils.clip_grad_norm_(model.parameters(), optimizer.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
    return tuple(map(torch.cat, zip(*results, strict=True)))


@pytest.mark.parametrize(
    ("reduction", "scale", "make"),
    [
        ("Mean", 1 / 6, lambda p: poptorch.optim.SGD(p, 0.1, momentum=0.9, loss_scaling=128)),
        ("Sum", 1, lambda p: poptorch.optim.SGD(p, 0.1, max_grad_norm=1.5)),
        ("Mean", 1 / 6, lambda p: poptorch.optim.LAMB(p, 0.1, accum_type=torch.float16)),
        ("Sum", 1, lambda p: poptorch.optim.RMSprop(p, lr=0.01, eps=1.0, momentum=None)),
    ],
)
def test_a_call_is_cut_into_updates_and_micro_batches(reduction, scale, make):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    options.outputMode(poptorch.OutputMode.All).Training.gradientAccumulation(3)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType[reduction])
    model, (x, labels) = Classifier(), batch(24)
    reference = copy.deepcopy(model)
    step = poptorch.trainingModel(model, options, make(model.parameters()))
    assert not step.isCompiled()
    with poptorch.profiling.Channel("training").tracepoint("compile"):
        step.compile(x, labels)
    assert step.isCompiled()
    expected = train_by_hand(reference, make(reference.parameters()), x, labels, 2, 6, scale)
    assert_same(step(x, labels), expected)
    assert_same(step.state_dict(), reference.state_dict())
    assert not step.report().fallbacks and step.graph("captured").outputs


def test_output_modes_and_changes_to_arguments():
    def model(x, out):
        torch.mul(x, 2, out=out)
        return {"y": x.add_(1) * 3, "total": x.sum()}

    x = torch.arange(8.0)
    y, totals = ((x + 1) * 3).view(4, 2), (x + 1).view(4, 2).sum(1)
    for mode, expected in {
        "Default": (y.flatten(), totals),
        "Final": (y[-1], totals[-1]),
        "Sum": (y.sum(0), totals.sum()),
        "EveryN": (y[1::2].flatten(), totals[1::2]),
    }.items():
        options = poptorch.Options().deviceIterations(4).outputMode(poptorch.OutputMode[mode], 2)
        result = poptorch.inferenceModel(model, options)(given := x.clone(), out := torch.zeros(8))
        assert_same((*result.values(), given, out), (*expected, x + 1, x * 2))


def test_the_last_loss_is_trained_and_a_new_optimizer_keeps_the_state():
    class TwoLosses(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            total = poptorch.identity_loss(y.abs() + F.mse_loss(y, x[:, :1]), "sum")
            return total, y.max()

    model, x = TwoLosses(3, 1), torch.randn(4, 3)
    reference = copy.deepcopy(model)
    theirs = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.5)
    step = poptorch.trainingModel(model)
    for rate in (0.1, 0.02):
        step.setOptimizer(poptorch.optim.SGD(model.parameters(), rate, momentum=0.5))
        step(x)
        theirs.param_groups[0]["lr"] = rate
        reference(x)[0].backward()
        theirs.step()
        theirs.zero_grad()
    assert_same(step.weight, reference.weight)
    step.destroy()
    assert not step.isCompiled()


def test_adamw_without_bias_correction():
    model = nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.1, weight_decay=0, bias_correction=False)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.ones(1))
    assert before - model.weight.item() == pytest.approx(0.1 * 0.1 / 0.001**0.5, rel=1e-4)


def test_control_flow_and_dynamic_slices():
    def model(x, start):
        (few,) = poptorch.for_loop(3, lambda y: y.mul_(2), [x])
        many, _ = poptorch.for_loop(40, lambda a, b: (b, a * 0.5 + x), [x, few])
        (chosen,) = poptorch.cond(start > 0, torch.sin, [many], lambda: few + 1, [])
        part = poptorch.dynamic_slice(chosen, 0, start, 4, 2)
        return chosen, poptorch.dynamic_update(x, part, 0, start, 2)

    predict, x = poptorch.inferenceModel(model), torch.arange(6.0)
    for start in torch.tensor([[1], [0]]):
        assert_same(predict(x, start), model(x, start))
    assert_same(predict(x, start)[1], torch.tensor([1.0, 17, 2, 3, 4, 5]))
    assert not predict.report().fallbacks


def test_a_tensor_and_its_gradient_are_printed_at_each_call(capsys):
    model = nn.Linear(1, 1)
    step = poptorch.trainingModel(lambda x: poptorch.ipu_print_tensor(model(x), "y").sum() * 3)
    for _ in range(2):
        step(torch.ones(1))
    printed = capsys.readouterr().out
    assert printed.count("y: ") == printed.count("y_gradient: tensor([3.])") == 2


def test_a_saved_executor_loads(tmp_path):
    model, x = Classifier(), batch(2)[0]
    poptorch.inferenceModel(model).compileAndExport(tmp_path / "model", x)
    assert_same(torch.as_tensor(poptorch.load(tmp_path / "model")(x)), model(x).detach())


def test_the_loader_yields_whole_calls(tmp_path):
    settings = tmp_path / "settings.conf"
    settings.write_text(
        "deviceIterations(2)  # twice\r\n\r\nTraining.gradientAccumulation(3)\n"
        "setExecutionStrategy(poptorch.ShardedExecution())\nenableSyntheticData(False)\n"
        "outputMode(poptorch.OutputMode.Sum)\nPrecision.setPartialsType(torch.half)",
        "utf-8-sig",
    )
    options = poptorch.Options().loadFromFile(settings)
    assert options.output_mode is poptorch.OutputMode.Sum
    loader = poptorch.DataLoader(options, range(30), 2, mode=poptorch.DataLoaderMode.Async)
    assert [x.tolist() for x in loader] == [list(range(12)), list(range(12, 24))]
    singles = [[n] for n in range(7)]
    assert [len(x) for x in poptorch.DataLoader(options, range(30), batch_sampler=singles)] == [6]
    with pytest.raises(poptorch.Error, match="frozen"):
        options.deviceIterations(3)
    second = options.clone()
    second.Distributed.configureProcessId(1, 2)
    assert next(iter(poptorch.DataLoader(second, range(30)))).tolist() == [1, 3, 5, 7, 9, 11]
    for mistake in ("print(1)", "deviceIterations = 4", "deviceIterations(0)"):
        settings.write_text(f"replicationFactor(5)\n{mistake}")
        with pytest.raises(poptorch.Error, match=r"settings\.conf:2"):
            (untouched := poptorch.Options()).loadFromFile(settings)
        assert untouched.replication_factor == 1


def half_model_with_stochastic_rounding():
    options = poptorch.Options()
    options.Precision.enableStochasticRounding(True)
    poptorch.trainingModel(nn.Linear(1, 1).half(), options)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: poptorch.Options().deviceIterations(0), "positive integer"),
        (lambda: poptorch.Options().anchorTensor("a", "b"), "return the tensor"),
        (lambda: poptorch.optim.RMSprop([torch.ones(1)], use_tf_variant=True), "use_tf_variant"),
        (lambda: poptorch.Options().enableSyntheticData(True), "pass random tensors"),
        (lambda: poptorch.inferenceModel(abs).cycleCount(), "time the call"),
        (half_model_with_stochastic_rounding, "stochastic rounding"),
        (
            lambda: poptorch.inferenceModel(abs, poptorch.Options().deviceIterations(2))(
                torch.ones(3)
            ),
            "multiple of 2",
        ),
    ],
)
def test_what_would_change_results_is_refused(action, message):
    with pytest.raises(opweld.Error, match=message):
        action()


def train_on_rank(rank, store, model, x, labels, results):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    options = poptorch.Options().replicationFactor(4).outputMode(poptorch.OutputMode.All)
    model = copy.deepcopy(model)
    outputs = poptorch.trainingModel(model, options)(x, labels)
    torch.save((outputs, model.state_dict()), results / str(rank))
    torch.distributed.destroy_process_group()


def test_replicas_are_shared_among_ranks(tmp_path):
    model, (x, labels) = Classifier(), batch(8)
    arguments = tmp_path / "store", model, x, labels, tmp_path
    torch.multiprocessing.start_processes(train_on_rank, arguments, nprocs=2, start_method="spawn")
    optimizer = poptorch.optim.SGD(model.parameters(), 0.01)
    expected = train_by_hand(model, optimizer, x, labels, 1, 4, 1 / 4), model.state_dict()
    for rank in "01":
        assert_same(torch.load(tmp_path / rank), expected)


def test_an_executor_keeps_its_mode():
    model, x = nn.Dropout(1.0), torch.ones(2)
    drops, keeps = poptorch.inferenceModel(model.train()), poptorch.inferenceModel(model.eval())
    assert not drops(x).any() and keeps(x).all() and not model.training


@pytest.mark.parametrize(("drop_last", "lengths"), [(True, [4]), (False, [4, 2])])
def test_a_batch_sampler_may_keep_its_last_batches(drop_last, lengths):
    options, sampler = poptorch.Options().deviceIterations(2), [[0, 1], [2, 3], [4, 5]]
    loader = poptorch.DataLoader(options, range(6), batch_sampler=sampler, drop_last=drop_last)
    assert list(map(len, loader)) == lengths and len(loader) == len(lengths)


def test_point_clouds_are_sampled_and_matched():
    points = torch.tensor([0.0, 1, 9, 4, 20, 21, 30])[:, None]
    sample = poptorch.inferenceModel(lambda x: poptorch.fps(x, [0, 4, 7], 0.6))
    assert sample(points).tolist() == [0, 2, 3, 4, 6]
    match = poptorch.inferenceModel(lambda x, y: poptorch.nearest(x, y, [0, 0, 1], [0, 0, 1]))
    assert match(points[:3], torch.tensor([[3.0], [0.0], [90.0]])).tolist() == [1, 1, 2]


def test_hooks_parsers_and_floating_point_exceptions():
    class Pair:
        def __init__(self, x):
            self.x, self.rows = x, len(x)

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.x

        def reconstruct(self, original_structure, tensor_iterator):
            return Pair(*tensor_iterator)

    options, calls = poptorch.Options().deviceIterations(2), []
    options.Precision.enableFloatingPointExceptions(True)
    poptorch.registerCustomArgParser(Pair, Parser())
    model = poptorch.inferenceModel(lambda pair: pair.rows / pair.x, options)
    with (
        poptorch.registerPreCompileHook(lambda: calls.append("before")),
        poptorch.registerPostCompileHook(lambda: calls.append("after")),
    ):
        assert model(Pair(torch.ones(4))).tolist() == [2] * 4
        with pytest.raises(poptorch.UnrecoverableError, match="floating point"):
            model(Pair(torch.zeros(4)))
    assert calls == ["before", "after"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"  deviceIterations(4", r"conf:3:19 is not a setting: '\(' was never closed"),
        (b"deviceIteration(4)", "conf:3:1 is not a setting: there is no setting deviceIteration"),
        ("logDir('é'); deviceIterations(0)".encode(), "conf:3:14 .* a positive integer"),
        ("logDir(“a”)".encode(), "conf:3:8 .* invalid character"),
        (b"anchorTensor('a', 'b')", "conf:3:1: anchorTensor is not available"),
        ("# café".encode("cp1252"), "conf: the byte at offset 35 is not text"),
    ],
)
def test_a_bad_file_of_options_is_refused_with_the_place(line, message, tmp_path):
    # A form feed does not end a line.
    start = "replicationFactor(5)\r\n# \f\r\n".encode("utf-8-sig")
    (settings := tmp_path / "settings.conf").write_bytes(start + line)
    with pytest.raises(poptorch.Error, match=message):
        poptorch.Options().loadFromFile(settings)
