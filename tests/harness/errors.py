"""Distances from float64."""

import torch

from tests.support import launches


def in_float64(args):
    return [arg.double() if arg.is_floating_point() and arg.itemsize > 1 else arg for arg in args]


def distance(got, exact):
    """Relative, by root mean square. Both are scaled first, since their squares may not fit even float64's sum."""
    unit = exact.abs().max().clamp(min=1e-300)
    return (((got.double() - exact) / unit).norm() / (exact / unit).norm()).item()


def assert_as_close_as_eager(run, fn, *args):
    """`run` is `fn`, compiled. Returns the kernels that it launched."""
    with torch.no_grad(), launches() as kernels:
        got = run(*args)
    exact = fn(*in_float64(args))
    assert kernels
    assert distance(got, exact) <= 1.5 * max(distance(fn(*args), exact), 2 * torch.finfo(torch.float32).eps)
    return kernels
