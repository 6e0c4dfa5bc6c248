"""Runs a user's whole script in plain PyTorch and in opweld, and compares what it returns."""

import functools
import random
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_flatten

import opweld


def eager_step(model, optimizer, loss_fn=None):
    def step(*args):
        optimizer.zero_grad()
        result = model(*args) if loss_fn is None else (y := model(*args[:-1]), loss_fn(y, args[-1]))
        (result[-1] if isinstance(result, tuple) else result).backward()
        optimizer.step()
        return result

    return step


EAGER = SimpleNamespace(compile=lambda f: f, infer=torch.no_grad(), step=eager_step, made=[])


def compiled_system(options):
    made = []

    def noting(wrap):
        return lambda *args, **kwargs: (
            made.append(wrap(*args, **kwargs, options=options)) or made[-1]
        )

    wraps = opweld.compile, opweld.inference_model, opweld.training_model
    named = zip(("compile", "infer", "step"), map(noting, wraps), strict=True)
    return SimpleNamespace(**dict(named), made=made)


def play(script, system):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return tree_flatten(script(system))


def assert_plays_like_eager(script, options):
    expected, expected_structure = play(script, EAGER)
    found, structure = play(script, system := compiled_system(options))
    assert structure == expected_structure
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs) or isinstance(ours, float) and isinstance(theirs, float)
        if isinstance(theirs, torch.Tensor | float | np.ndarray):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
        else:
            assert ours == theirs
    return system.made


def whole(script=None, *, compilations=None):
    """Makes a test of `script(system)`, which must be compiled whole, at most so many times."""
    if script is None:
        return functools.partial(whole, compilations=compilations)

    def test():
        made = assert_plays_like_eager(script, opweld.Options(strict=True))
        assert compilations is None or made[-1].report().compilations <= compilations

    return test


def falls_back(cause):
    """The same for a script that leaves the first tier with one warning, which names its line."""

    def decorate(script):
        def test():
            torch.compiler.reset()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                made = assert_plays_like_eager(script, None)
            (warning,) = (x for x in caught if str(x.message).startswith("opweld"))
            assert cause in str(warning.message), warning.message
            assert warning.filename == script.__code__.co_filename
            assert any(cause in x.name for x in made[-1].report().fallbacks)

        return test

    return decorate


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def leaf(*shape, seed=0):
    return numbers(*shape, seed=seed).requires_grad_()


def gradients(model):
    return [x.grad for x in model.parameters()]


def outcome(function, *args):
    """What a call returns, or the class of what it raises."""
    try:
        return function(*args)
    except Exception as error:  # noqa: BLE001
        return type(error).__name__
