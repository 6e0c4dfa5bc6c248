"""Loaders that yield all the micro-batches of a call as one batch."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from opweld.compat.poptorch.enums import DataLoaderMode
from opweld.compat.poptorch.options import Options
from opweld.ir.graph import reject


class DataLoader(data.DataLoader):
    """`batch_size` is that of one micro-batch. `mode` and the settings for it have no effect."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Any = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(options, Options):
            reject("DataLoader", "a poptorch.Options first", type(options).__name__)
        options._freeze()
        self.options, processes = options, options.Distributed
        self.combinedBatchSize = batch_size and batch_size * options.micro_batches
        if options.random_seed is not None:
            kwargs.setdefault("generator", torch.Generator().manual_seed(options.random_seed))
        if processes.numProcesses > 1 and auto_distributed_partitioning:
            if batch_sampler or "sampler" in kwargs or isinstance(dataset, data.IterableDataset):
                reject("DataLoader", "auto_distributed_partitioning=False", "a sampler or stream")
            place, seed = (processes.numProcesses, processes.processId), options.random_seed or 0
            kwargs["sampler"], shuffle = _Share(dataset, *place, bool(shuffle), seed, True), False
        if batch_sampler is None:
            drop_last = drop_last and batch_size is not None
            kwargs |= {"batch_size": self.combinedBatchSize, "drop_last": drop_last}
        else:
            kwargs["batch_sampler"] = _Joined(batch_sampler, options.micro_batches, drop_last)
            self.combinedBatchSize = None
        persists = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(
            dataset, shuffle=shuffle, num_workers=num_workers, persistent_workers=persists, **kwargs
        )

    def terminate(self) -> None:
        """Has no effect: workers end with the loader."""


class _Share(data.DistributedSampler):
    """One process's samples, shuffled anew for each epoch."""

    def __iter__(self) -> Iterator[int]:
        self.set_epoch(self.epoch + 1)
        return super().__iter__()


@dataclass
class _Joined:
    """A batch sampler that joins `count` batches of another."""

    batches: Any
    count: int
    drops_last: bool

    def __len__(self) -> int:
        whole, rest = divmod(len(self.batches), self.count)
        return whole + (rest > 0 and not self.drops_last)

    def __iter__(self) -> Iterator[list[Any]]:
        batches, least = iter(self.batches), self.count if self.drops_last else 1
        while len(group := list(itertools.islice(batches, self.count))) >= least:
            yield list(itertools.chain(*group))


class AsynchronousDataAccessor:
    """Yields what `dataset` does. For loading in the background, give it `num_workers`."""

    def __init__(self, dataset: Iterable[Any], *settings: Any, **named: Any) -> None:
        self._dataset: Any = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._dataset)

    def terminate(self) -> None:
        """Has no effect."""
