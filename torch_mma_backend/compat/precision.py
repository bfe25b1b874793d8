"""torch's precision switches, read without the properties of `torch.backends`, which take several times as long."""

from torch._C import _get_cublas_allow_fp16_accumulation, _get_fp32_precision_getter


def read_switches() -> tuple[str, bool, str]:
    """Return the `fp32_precision` of matmuls, `allow_fp16_accumulation`, and the `fp32_precision` of convolutions."""
    return (
        _get_fp32_precision_getter("cuda", "matmul"),
        _get_cublas_allow_fp16_accumulation(),
        _get_fp32_precision_getter("cuda", "conv"),
    )
