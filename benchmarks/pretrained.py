"""Checks pretrained models against eager PyTorch, with no op left to PyTorch.

    python benchmarks/pretrained.py              all five
    python benchmarks/pretrained.py resnet vit   those with a word in their name

Each is compared in inference, then in the loss of five fine-tuning steps with dropout off. Needs
`pip install transformers`. The first run downloads about 1.2 GB from Hugging Face.
"""

import copy
import sys

import torch
import transformers

import opweld

STEPS = 5
# Relative to the largest logit, and to the first loss.
INFERENCE_TOLERANCE, LOSS_TOLERANCE = 1e-4, 1e-3


def padded_tokens():
    mask = (torch.arange(16) < torch.tensor([[16], [11]])).long()
    tokens = torch.randint(1000, 20_000, mask.shape)
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.randint(1000, (1,))}


def small_images():
    return {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.randint(1000, (4,))}


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(20_000, (1, 8))}


MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, padded_tokens),
    "distilbert/distilbert-base-uncased": (transformers.AutoModelForMaskedLM, padded_tokens),
    "google/vit-base-patch16-224": (transformers.AutoModelForImageClassification, image),
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, small_images),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, speech),
}


def load(name, auto_class):
    config = transformers.AutoConfig.from_pretrained(name)
    for setting, value in config.to_dict().items():
        if "drop" in setting and isinstance(value, float):
            setattr(config, setting, 0.0)
    return auto_class.from_pretrained(name, config=config)


def inference_error(model, batch):
    predict = opweld.inference_model(model.eval(), options=opweld.Options(strict=True))
    with torch.no_grad():
        actual, expected = predict(**batch).logits, model(**batch).logits
    return float((actual - expected).abs().max() / expected.abs().max())


def fine_tune(model, batch):
    """The loss at each step, in opweld and in eager PyTorch."""
    reference = copy.deepcopy(model.train())
    ours, theirs = (torch.optim.AdamW(m.parameters(), 1e-5) for m in (model, reference))
    step = opweld.training_model(model, ours, options=opweld.Options(strict=True))
    losses = []
    for _ in range(STEPS):
        theirs.zero_grad()
        expected = reference(**batch).loss
        expected.backward()
        theirs.step()
        losses.append([float(step(**batch).loss), float(expected.detach())])
    return torch.tensor(losses).T


def check(name):
    auto_class, make_batch = MODELS[name]
    torch.manual_seed(0)
    model, batch = load(name, auto_class), make_batch()
    logit_error = inference_error(model, batch)
    actual, expected = fine_tune(model, batch)
    loss_error = float((actual - expected).abs().max() / expected[0])
    passed = logit_error <= INFERENCE_TOLERANCE and loss_error <= LOSS_TOLERANCE
    print(
        f"{'ok' if passed else 'FAILED':6} {name:36} logits off by {logit_error:.1e}, "
        f"loss {expected[0]:.3f} to {expected[-1]:.3f} off by {loss_error:.1e}",
        flush=True,
    )
    return passed


def main(words):
    names = [name for name in MODELS if not words or any(word in name for word in words)]
    if not names:
        sys.exit(f"no model matches {' '.join(words)}; choose among {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    failures = [name for name in names if not check(name)]
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
