"""Fused and unfused optimizers, sparse updates, micro-batches and checkpoints."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from eager import STRICT, assert_same, assert_trains_like_eager
from torch import nn, optim

import opweld
from opweld.pytorch import LAMB, RowWiseAdagrad
from opweld.regularizers import ConstantNorm, LogBarrier, MaxNorm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Lookups(nn.Module):
    """One table is read twice, and the other has a padding row."""

    def __init__(self, rows=20, sparse=True):
        super().__init__()
        self.bags = nn.EmbeddingBag(rows, 8, mode="mean", sparse=sparse)
        self.words = nn.Embedding(rows, 8, padding_idx=0, sparse=sparse)

    def forward(self, ids):
        mixed = self.bags(ids) * self.bags(ids[:, :2]) + self.words(ids).sum(1)
        return (mixed - 1).square().mean()


class Normed(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.table = nn.Embedding(20, 4, sparse=sparse)
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, ids):
        return (self.head(self.norm(self.table(ids).sum(1))) - 1).square().mean()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batches(count=3, size=6):
    return [(torch.randint(20, (size, 3)),) for _ in range(count)]


def slow_down(optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 0.7


OPTIMIZERS = {
    "adagrad": (optim.Adagrad, {"weight_decay": 0.1}, {"lr_decay": 0.5, "maximize": True}, False),
    "rmsprop": (optim.RMSprop, {"weight_decay": 0.1}, {"momentum": 0.5, "centered": True}, False),
    "adadelta": (optim.Adadelta, {"weight_decay": 0.1}, {"rho": 0.5, "maximize": True}, False),
    "lamb": (LAMB, {"weight_decay": 0.1}, {"bias_correction": False, "max_weight_norm": 2}, False),
    "row_wise": (RowWiseAdagrad, {"weight_decay": 0.1}, {"initial_accumulator_value": 1}, False),
    "sparse_sgd": (optim.SGD, {}, {"maximize": True}, True),
    "sparse_adagrad": (optim.Adagrad, {}, {"lr_decay": 0.5}, True),
    "sparse_adam": (optim.SparseAdam, {}, {"betas": (0.5, 0.6), "maximize": True}, True),
    "sparse_row_wise": (RowWiseAdagrad, {}, {"initial_accumulator_value": 1}, True),
}


@pytest.mark.parametrize(("kind", "first", "second", "sparse"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_fused_optimizers_follow_eager(kind, first, second, sparse):
    def make(model):
        groups = [
            {"params": [model.bags.weight], **first},
            {"params": [model.words.weight], **second},
        ]
        return kind(groups, lr=0.05)

    only_padding = (torch.zeros(6, 3, dtype=torch.int64),)
    data = [*batches(2), only_padding, *batches(1)]
    step = assert_trains_like_eager(Lookups(sparse=sparse), make, data, slow_down)
    assert step.report().compilations == 1


def test_our_own_optimizers_follow_their_formulas():
    weight, grad = torch.tensor([[3.0, 0.0], [0.0, 4.0]]), torch.tensor([[1.0, -7.0], [2.0, 2.0]])
    # Adam's first step is the gradient's sign, of length 2, and the weight's length is 5.
    for kind, change in (
        (LAMB, 2.5 * grad.sign()),
        (RowWiseAdagrad, grad / torch.tensor([[5], [2]])),
    ):
        parameter = nn.Parameter(weight.clone())
        parameter.grad = grad
        kind([parameter], lr=0.1).step()
        assert_same(parameter.detach(), weight - 0.1 * change)


def test_sparse_momentum_passes_between_pytorch_and_opweld():
    model, data = Lookups(), batches(4)
    reference = copy.deepcopy(model)
    ours, theirs = (optim.SGD(x.parameters(), 0.1, momentum=0.9) for x in (model, reference))
    step = opweld.training_model(model, ours, options=STRICT)
    for number, batch in enumerate(data):
        eager_step(reference, theirs, batch)
        step(*batch) if number in (1, 2) else eager_step(model, ours, batch)
    assert_same(model.state_dict(), reference.state_dict())


def eager_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(*batch).backward()
    optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_step_touches_only_its_rows(dtype):
    model, ids = Lookups(rows=200_000).to(dtype), torch.tensor([[7, 0, 7], [199_999, 7, 5]])
    nn.init.normal_(model.words.weight)
    before = copy.deepcopy(model)
    optimizer = RowWiseAdagrad(model.parameters())
    step = opweld.training_model(model, optimizer, regularizers={"*": ConstantNorm(9)})
    step(ids)
    for name, rows in (("bags", [0, 5, 7, 199_999]), ("words", [5, 7, 199_999])):
        new, old = (getattr(x, name).weight for x in (model, before))
        assert (new != old).any(1).nonzero().flatten().tolist() == rows
        assert_same(new[rows].float().norm(dim=1), torch.full([len(rows)], 9.0), 1e-2)
    assert step.report().scratch_bytes < 100_000


def test_many_rows_and_changing_sizes_follow_eager():
    data = [((torch.rand(n, 3) ** 6 * 5000).long(),) for n in (3000, 2000, 2500)]
    make = lambda model: optim.Adagrad(model.parameters(), eps=1e-3)
    assert assert_trains_like_eager(Lookups(5000), make, data).report().compilations == 2


def test_compile_gives_sparse_gradients_unless_a_dense_one_joins():
    class Mixed(Lookups):
        def forward(self, ids):
            return super().forward(ids) + self.bags.weight.sum()

    model, ((ids,),) = Mixed(), batches(1)
    ids[0, 0] = 0
    reference = copy.deepcopy(model)
    for run in (opweld.compile(model, options=STRICT), reference):
        run(ids).backward()
    assert model.words.weight.grad.is_sparse and not model.bags.weight.grad.is_sparse
    assert_same(model.words.weight.grad.coalesce(), reference.words.weight.grad.coalesce())
    assert_same(model.bags.weight.grad, reference.bags.weight.grad)


@pytest.mark.parametrize(
    ("make", "sparse", "message"),
    [
        (optim.Adam, True, "Adam cannot take the sparse gradient of bags.weight"),
        (optim.SparseAdam, False, "cannot take the dense gradient"),
        (partial(optim.Adagrad, weight_decay=0.1), True, "weight_decay=0"),
    ],
)
def test_what_pytorch_refuses_is_refused(make, sparse, message):
    model = Lookups(sparse=sparse)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(opweld.Error, match=message):
        opweld.training_model(model, make(model.parameters()))(*batches(1)[0])
    assert_same(model.state_dict(), before, 0)


def test_a_damaged_optimizer_is_refused_by_name():
    model, (batch,) = Lookups(sparse=False), batches(1)
    before, (bags, words) = copy.deepcopy(model.state_dict()), model.parameters()
    with pytest.warns(UserWarning, match="duplicate"):
        twice = optim.SGD([bags, words, bags])
    with pytest.raises(opweld.InvalidArgument, match="bags.weight twice"):
        opweld.training_model(model, twice)

    optimizer = optim.Adagrad([bags, words])
    step, state = opweld.training_model(model, optimizer), optimizer.state[words]
    for name, damaged, message in [
        ("sum", torch.zeros(20), r"sum for words.weight needs the shape \(20, 8\), got \(20,\)"),
        ("sum", torch.zeros(8).expand(20, 8), "words.weight.sum, which has gaps or repeats"),
        ("step", 3, "step needs a tensor, got 3"),
        ("step", optimizer.state[bags]["step"], "one for bags.weight.step and words.weight.step"),
    ]:
        sound, state[name] = state[name], damaged
        with pytest.raises(opweld.Error, match=message):
            step(*batch)
        state[name] = sound
    assert_same(model.state_dict(), before, 0)
    step(*batch)
    assert state["step"] == 1


def test_scaling_by_frequency_pays_only_for_its_rows():
    table = nn.Embedding(200_000, 2, sparse=True, scale_grad_by_freq=True)
    nn.init.zeros_(table.weight)
    step = opweld.training_model(table, optim.SGD(table.parameters(), 1.0), loss_fn=weighted_sum)
    step(torch.tensor([[9, 4], [9, 9]]), torch.tensor([[1.0, 5.0], [2.0, 6.0]]))
    assert table.weight[[4, 9], 0].tolist() == [-5, -3] and step.report().scratch_bytes < 100_000


def weighted_sum(rows, weights):
    return (rows * weights[..., None]).sum()


class Sign(optim.SGD):
    """A subclass with a step of its own, which also insists on sparse gradients."""

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            assert weight.grad.is_sparse
            weight -= 0.1 * weight.grad.to_dense().sign()


@pytest.mark.parametrize(
    ("make", "sparse"), [(Sign, True), (partial(optim.LBFGS, lr=0.5, max_iter=3), False)]
)
def test_other_optimizers_run_in_pytorch_and_are_reported(make, sparse):
    model = Lookups(sparse=sparse)
    reference = copy.deepcopy(model)
    ours, theirs, seen = make(model.parameters()), make(reference.parameters()), []
    ours.register_step_post_hook(lambda *_: seen.append("hook"))
    step = opweld.training_model(model, ours)
    for (ids,) in batches(2):

        def closure(ids=ids):
            theirs.zero_grad()
            (loss := reference(ids)).backward()
            return loss

        assert_same(step(ids), closure().detach())
        theirs.step(closure)
    assert_same(model.state_dict(), reference.state_dict(), 1e-3)
    assert seen == ["hook"] * 2 and all(x.grad is None for x in model.parameters())
    assert [x.name for x in step.report().fallbacks] == [f"{type(ours).__name__}.step"]
    with pytest.raises(opweld.Unsupported, match="no fused form"):
        opweld.training_model(model, ours, options=STRICT)


@pytest.mark.parametrize(("iterations", "accumulation"), [(2, 3), (3, 1)])
def test_micro_batches_follow_eager_and_a_failure_undoes_only_its_update(iterations, accumulation):
    model, reference = Normed(), Normed(sparse=False)
    reference.load_state_dict(model.state_dict())
    ours, theirs = (optim.Adagrad(x.parameters(), 0.1, eps=1e-2) for x in (model, reference))
    options = opweld.Options(
        strict=True,
        device_iterations=iterations,
        gradient_accumulation=accumulation,
        max_grad_norm=0.5,
    )
    step = opweld.training_model(model, ours, options=options)

    def follow(updates):
        for update in updates:
            theirs.zero_grad()
            for part in update.chunk(accumulation):
                ((loss := reference(part)) / accumulation).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            theirs.step()
        return loss.detach()

    (good,), (bad,) = batches(2, size=24)
    assert_same(step(ids=good), follow(good.chunk(iterations)))
    bad[-1, -1] = 20
    with pytest.raises(IndexError):
        step(ids=bad)
    follow(bad.chunk(iterations)[:-1])
    with pytest.raises(opweld.InvalidArgument, match=r"a multiple of \d along axis 0"):
        step(ids=good[1:])
    assert_same(step(ids=good), follow(good.chunk(iterations)))
    assert_same(model.state_dict(), reference.state_dict(), 1e-3)
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"], 1e-3)


def test_inference_joins_the_results_of_its_iterations():
    options, x = opweld.Options(device_iterations=2), torch.arange(4.0)
    predict = opweld.inference_model(lambda x: {"x": x * 2, "sum": x.sum()}, options=options)
    assert_same(predict(x), {"x": x * 2, "sum": torch.tensor([1.0, 5.0])})


@pytest.mark.parametrize("name", ["device_iterations", "gradient_accumulation", "max_grad_norm"])
def test_bad_options_are_refused(name):
    assert type(getattr(opweld.Options(**{name: np.int64(2)}), name)) in (int, float)
    for bad in (0, "2", True, float("nan")):
        with pytest.raises(opweld.InvalidArgument, match=name):
            opweld.Options(**{name: bad})


def checkpoint(*owners):
    torch.save([x.state_dict() for x in owners], file := io.BytesIO())
    return file.getvalue()


def restore(saved, *owners):
    for owner, state in zip(owners, torch.load(io.BytesIO(saved)), strict=True):
        owner.load_state_dict(state)


class Loud(Normed):
    """Its gradients overflow float16 at the first loss scale."""

    def forward(self, ids):
        return 3 * super().forward(ids)


RUNS = {
    "sparse_adam": (Lookups, optim.SparseAdam, {}),
    "dampened": (Normed, partial(optim.SGD, momentum=0.9, dampening=0.5), {}),
    "float16": (Loud, RowWiseAdagrad, {"precision": "float16", "gradient_accumulation": 2}),
}


@pytest.mark.parametrize(("make_model", "make_optimizer", "settings"), RUNS.values(), ids=RUNS)
def test_resuming_after_any_step_gives_the_same_bits(make_model, make_optimizer, settings):
    def start():
        model = make_model()
        optimizer = make_optimizer(model.parameters(), lr=0.05)
        chosen = {"[bh]*.weight": LogBarrier(1e-3), "[tw]*.weight": MaxNorm()}
        options = opweld.Options(**settings)
        step = opweld.training_model(model, optimizer, regularizers=chosen, options=options)
        return step, (model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9))

    def train(step, owners, data):
        for batch in data:
            step(*batch)
            owners[2].step()
            yield checkpoint(*owners)

    def outcome(step, owners):
        return (
            owners[0].state_dict(),
            owners[1].state_dict()["state"],
            step.penalty,
            step.loss_scale,
        )

    data, whole = batches(5), start()
    saved = list(train(*whole, data))
    if settings:
        assert whole[0].loss_scale < 2**16 and whole[1][1].state, "some steps skip, and some do not"
    step, owners = start()
    for done in (1, 3, 2, 4):
        restore(saved[done - 1], *owners)
        list(train(step, owners, data[done:]))
        assert_same(outcome(step, owners), outcome(*whole), 0)


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad, RowWiseAdagrad])
def test_plain_pytorch_takes_over_from_a_checkpoint(kind):
    model, heir, data = Lookups(), Lookups(), batches(4)
    reference = copy.deepcopy(model)
    ours, inherited, theirs = (kind(x.parameters(), lr=0.05) for x in (model, heir, reference))
    step = opweld.training_model(model, ours, regularizers={"*": MaxNorm(1e6)})
    for batch in data[:2]:
        step(*batch)
    restore(checkpoint(model, ours), heir, inherited)
    for batch in data[2:]:
        eager_step(heir, inherited, batch)
    for batch in data:
        eager_step(reference, theirs, batch)
    assert_same(heir.state_dict(), reference.state_dict(), 1e-3)


def test_lamb_takes_the_direction_of_adamw_at_the_length_of_the_weight():
    ours, theirs = (nn.Parameter(torch.linspace(-1, 2, 12).view(3, 4)) for _ in range(2))
    lamb, adam = (
        LAMB([ours], 0.1, weight_decay=0.3),
        optim.AdamW([theirs], 1, eps=1e-6, weight_decay=0.3),
    )
    for _ in range(3):
        before, ours.grad = ours.detach().clone(), torch.randn(3, 4)
        theirs.data, theirs.grad = before.clone(), ours.grad
        lamb.step()
        adam.step()
        direction = before - theirs.detach()
        assert_same(ours.detach(), before - 0.1 * before.norm() * direction / direction.norm())
