"""Checks for your own test suite: is the compiled model accurate, and did our kernels run it?"""

from .accuracy import Accuracy, Error, assert_accurate
from .counting import MatmulCount, count_matmuls
from .tuning import autotuning

__all__ = ["Accuracy", "Error", "MatmulCount", "assert_accurate", "autotuning", "count_matmuls"]
