"""Fine-tunes MiniLM with the Hugging Face Trainer, to tell rising numbers from falling ones.

It needs transformers and accelerate, and downloads the model.
"""

import random
import statistics
import tempfile
import time

import transformers

import opweld

NAME = "sentence-transformers/all-MiniLM-L6-v2"
VERBS = ("fell", "dropped", "sank", "slid"), ("rose", "climbed", "grew", "jumped")


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_, **__) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def fine_tune(compiled: bool, sentences: int = 640) -> tuple[float, float]:
    """The mean training loss, and the median seconds of a step."""
    transformers.set_seed(0)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(NAME), []
    for label in random.choices((0, 1), k=sentences):
        text = f"Sales {random.choice(VERBS[label])} by {random.randint(2, 60)} percent last year."
        rows.append({**tokenizer(text, padding="max_length", max_length=16), "labels": label})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)

    if compiled:
        model = opweld.compile(model)  # the one line

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=16,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        watch = Stopwatch()
        outcome = transformers.Trainer(
            model, settings, train_dataset=rows, callbacks=[watch]
        ).train()
    return outcome.training_loss, statistics.median(watch.seconds)


if __name__ == "__main__":
    figures = {name: fine_tune(name == "opweld") for name in ("PyTorch", "opweld")}
    for name, (loss, seconds) in figures.items():
        print(f"{name:8} loss {loss:.3f}, {seconds * 1e3:.0f} ms a step")
