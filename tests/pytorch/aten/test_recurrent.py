"""LSTM, GRU and RNN layers, written out and as loops."""

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager
from torch import nn
from torch.nn.utils import rnn

import opweld


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_short_sequence_with_no_gradient_is_written_out(kind):
    compiled = assert_like_eager(kind(3, 4), (torch.randn(2, 2, 3),))
    assert "recurrence" not in compiled.graph("captured").op_names()
    assert torch.backends.mkldnn.enabled


def test_a_long_sequence_is_a_loop_in_each_layer_and_direction():
    layer = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2)
    compiled = assert_like_eager(layer, (leaf(3, 50, 3), (leaf(4, 3, 2), leaf(4, 3, 4))))
    assert compiled.graph("captured").op_names().count("recurrence") == 4
    assert not compiled.report().fallbacks


class Tagger(nn.GRU):
    def forward(self, x):
        outputs, last = super().forward(x)
        return outputs.square().mean() + last.sum()


def test_lengths_and_batches_may_change():
    batches = [(torch.randn(*shape, 3),) for shape in [(9, 2), (30, 3), (2, 5), (17, 4)]]
    step = assert_trains_like_eager(
        Tagger(3, 4), lambda model: torch.optim.SGD(model.parameters(), 0.1), batches
    )
    assert step.report().compilations == 2


class Packed(nn.LSTM):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, state = super().forward(packed)
        whole, _ = rnn.pad_packed_sequence(outputs, total_length=x.shape[1])
        return rnn.pad_packed_sequence(outputs, True, padding_value=7.0), whole, state


def test_packed_sequences():
    batches = [(leaf(3, 5, 2), torch.tensor(lengths)) for lengths in ([2, 4, 1], [5, 1, 3])]
    compiled = assert_like_eager(Packed(2, 3, bidirectional=True), *batches)
    assert compiled.report().compilations == 1
    with pytest.raises(opweld.Error, match="lengths from 1 to"):
        compiled(leaf(3, 5, 2), torch.tensor([2, 0, 1]))


def test_a_loop_has_second_gradients():
    layer, x = nn.RNN(3, 4, bias=False), leaf(9, 3)

    def second(run):
        (slope,) = torch.autograd.grad(run(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    assert_same(second(opweld.compile(layer, options=STRICT)), second(layer))


def test_dropout_stands_between_the_layers():
    layer = nn.RNN(3, 4, 2, nonlinearity="relu", dropout=1.0).requires_grad_(False)
    assert_like_eager(layer, (torch.randn(9, 2, 3),))


def test_an_archive_has_the_loop_written_out(tmp_path):
    layer, x = nn.RNN(3, 4), torch.randn(9, 2, 3)
    predict = opweld.inference_model(layer)
    expected = predict(x)
    predict.save(tmp_path / "layer")
    assert_same(tuple(map(torch.as_tensor, opweld.load(tmp_path / "layer")(x))), expected)


@pytest.mark.parametrize("bias", [True, False])
def test_cells_and_their_gradients(bias):
    assert_like_eager(nn.GRUCell(3, 4, bias), (leaf(2, 3), leaf(2, 4)), (leaf(3),))
    assert_like_eager(nn.LSTMCell(3, 4, bias), (leaf(2, 3), (leaf(2, 4), leaf(2, 4))))
    with pytest.raises(opweld.Error, match="a state for each input row"):
        opweld.compile(nn.GRUCell(3, 4, bias), options=STRICT)(leaf(2, 3), leaf(1, 4))
