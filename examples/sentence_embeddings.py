"""Embeds sentences with the pretrained all-MiniLM-L6-v2, with no op left to PyTorch.

Needs `pip install transformers`. The first run downloads the model from Hugging Face.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import opweld

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is playing a guitar on the street.",
    "Someone performs music outdoors.",
    "The central bank raised interest rates again.",
    "Borrowing has become more expensive.",
]


class SentenceEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((states * attention_mask[..., None]).sum(1), dim=1)


def main():
    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    inputs = tokens["input_ids"], tokens["attention_mask"]
    model = SentenceEncoder().eval()
    encode = opweld.inference_model(model, options=opweld.Options(strict=True, freeze=True))

    embeddings = encode(*inputs)
    with torch.no_grad():
        expected = model(*inputs)
    torch.testing.assert_close(embeddings, expected, rtol=1e-4, atol=1e-5)
    print(f"Largest difference from PyTorch: {(embeddings - expected).abs().max():.1e}")

    similarity = (embeddings @ embeddings.T).fill_diagonal_(-1)
    for sentence, score, nearest in zip(SENTENCES, *similarity.max(1), strict=True):
        print(f"{sentence}\n  is nearest to ({score:.2f}): {SENTENCES[nearest]}")


if __name__ == "__main__":
    main()
