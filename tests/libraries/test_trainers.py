"""Libraries that take a compiled module for the module. `make test-libraries` runs these."""

import runpy
from pathlib import Path

import pytest
import pytorch_lightning as lightning
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from accelerate import Accelerator
from safetensors.torch import load_file
from scripts import numbers, whole
from torch import nn

import opweld

EXAMPLES = Path(__file__).parents[2] / "examples"


@whole(compilations=3)
def test_generate_has_a_cache_of_symbolic_length(system):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = system.compile(transformers.LlamaForCausalLM(config).eval())
    return model.generate(torch.tensor([[3, 7, 20]]), min_new_tokens=8, max_new_tokens=8)


def test_accelerate_saves_the_weights_that_it_has_trained(tmp_path):
    accelerator, model = Accelerator(gradient_accumulation_steps=2), nn.Linear(4, 1)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.bias.item()
    compiled, optimizer = accelerator.prepare(opweld.compile(model), optimizer)
    for _ in range(2):
        with accelerator.accumulate(compiled):
            accelerator.backward(compiled(numbers(3, 4)).mean())
            optimizer.step()
    accelerator.save_state(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["bias"].item() == pytest.approx(before - 0.1)
    assert compiled.report().kernels


def test_lightning_reaches_the_compiled_forward(tmp_path):
    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.error = nn.Linear(4, 1), torchmetrics.MeanAbsoluteError()

        def forward(self, x):
            return self.layer(x).tanh()

        def training_step(self, batch):
            self.error.update(y := self.forward(batch), batch[:, :1])
            return F.mse_loss(y, batch[:, :1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(wrap):
        torch.manual_seed(0)
        trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, logger=False)
        trainer.fit(model := wrap(Regressor()), torch.utils.data.DataLoader(numbers(8, 4), 4))
        return model, (model.state_dict(), model.error.compute())

    compiled, found = fit(opweld.compile)
    torch.testing.assert_close(found, fit(lambda model: model)[1])
    assert compiled.report().kernels and not compiled.report().fallbacks


@pytest.mark.filterwarnings("error:opweld")
@pytest.mark.parametrize(
    ("name", "function", "amount", "tolerance"),
    [
        ("molecule_regression", "fit", 1, 0.1),
        ("molecular_dynamics", "simulate", 10, 0.01),
        ("trainer_fine_tuning", "fine_tune", 64, 0.05),  # Dropout draws other masks.
    ],
)
def test_an_example_is_whole_and_agrees_with_pytorch(name, function, amount, tolerance):
    run = runpy.run_path(str(EXAMPLES / f"{name}.py"))[function]
    assert run(True, amount)[0] == pytest.approx(run(False, amount)[0], abs=tolerance)
