"""Checkpoint formats, each in the ways that people unpack it. A function gives the [N, K] weight.

`SPELLINGS[name]` is the function, and what makes its random tensors from N, K and the scales' type.
"""

import torch
import torch.nn.functional as F

GROUP = 128
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
SPELLINGS = {}


def spelling(tensors):
    def register(function):
        SPELLINGS[function.__name__] = function, tensors
        return function

    return register


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def scales(*shape, dtype):
    """Powers of two, so that a weight is exact wherever its scale is applied."""
    return (2.0 ** torch.randint(-7, -3, shape)).to(dtype)


def shifts(like):
    return torch.arange(0, 32, 4, dtype=torch.int32, device=like.device)


def along_rows(packed):
    return (packed[:, :, None] >> shifts(packed) & 15).flatten(1)


def along_columns(packed):
    return (packed[:, None] >> shifts(packed)[:, None] & 15).flatten(0, 1)


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def gptq_tensors(n, k, dtype):
    return words(k // 8, n), words(k // GROUP, n // 8), scales(k // GROUP, n, dtype=dtype)


def act_order_tensors(n, k, dtype):
    return *gptq_tensors(n, k, dtype), (torch.randperm(k) // GROUP).int()


@spelling(gptq_tensors)
def gptq(packed, zeros, scale):
    codes = along_columns(packed).view(len(scale), GROUP, -1)
    return ((codes - (along_rows(zeros) + 1)[:, None]) * scale[:, None]).flatten(0, 1).T


@spelling(gptq_tensors)
def gptq_by_index_expressions(packed, zeros, scale):
    k = torch.arange(len(packed) * 8, device=packed.device)
    codes = packed[k // 8] >> (k % 8 * 4)[:, None] & 15
    return ((codes - along_rows(zeros)[k // GROUP] - 1) * scale[k // GROUP]).T


@spelling(act_order_tensors)
def act_order(packed, zeros, scale, g_idx):
    codes = along_columns(packed).to(torch.int8)
    zeros = along_rows(zeros).to(torch.int8) + 1
    return (scale[g_idx.long()] * (codes - zeros[g_idx.long()])).T


@spelling(act_order_tensors)
def act_order_by_select_and_gather(packed, zeros, scale, g_idx):
    codes = along_columns(packed).T - along_rows(zeros).T.index_select(1, g_idx) - 1
    return codes * scale.T.gather(1, g_idx.long().expand(codes.shape))


@spelling(lambda n, k, dtype: (*gptq_tensors(n, k, dtype), torch.randperm(k) - k // 2))
def act_order_by_permuting_the_weight(packed, zeros, scale, order):
    return gptq(packed, zeros, scale)[:, order]


def awq_tensors(n, k, dtype):
    return words(k, n // 8), words(k // GROUP, n // 8), scales(k // GROUP, n, dtype=dtype)


def _awq(unpack, packed, zeros, scale):
    return ((unpack(packed) - unpack(zeros).repeat_interleave(GROUP, 0)) * scale.repeat_interleave(GROUP, 0)).T


@spelling(awq_tensors)
def awq(packed, zeros, scale):
    order = torch.arange(scale.shape[1], dtype=torch.int32, device=packed.device).view(-1, 8)[:, AWQ_ORDER].view(-1)
    return _awq(lambda x: (x[:, :, None] >> shifts(x)).to(torch.int8).flatten(1)[:, order] & 15, packed, zeros, scale)


@spelling(awq_tensors)
def awq_by_a_list(packed, zeros, scale):
    return _awq(lambda x: along_rows(x).view(len(x), -1, 8)[..., AWQ_ORDER].flatten(1), packed, zeros, scale)


@spelling(awq_tensors)
def awq_by_its_shifts(packed, zeros, scale):
    by = torch.tensor(AWQ_ORDER, dtype=torch.int32, device=packed.device) * 4
    return _awq(lambda x: (x[:, :, None] >> by & 15).flatten(1), packed, zeros, scale)


@spelling(lambda n, k, dtype: (*awq_tensors(n, k, dtype), torch.tensor(AWQ_ORDER)))
def awq_by_a_buffer(packed, zeros, scale, order):
    return _awq(lambda x: along_rows(x).view(len(x), -1, 8)[..., order].flatten(1), packed, zeros, scale)


def packed_tensors(n, k, dtype):
    return words(n, k // 8), scales(n, k // GROUP, dtype=dtype)


def _symmetric(codes, scale):
    return ((codes - 8).to(torch.int8).unflatten(1, (-1, GROUP)).to(scale.dtype) * scale[..., None]).flatten(1)


@spelling(packed_tensors)
def strided_writes(packed, scale):
    codes = torch.zeros(len(packed), packed.shape[1] * 8, dtype=torch.int32, device=packed.device)
    for i in range(8):
        codes[:, i::8] = (packed >> 4 * i) & 15
    return _symmetric(codes, scale)


@spelling(packed_tensors)
def writes_to_a_last_dimension(packed, scale):
    codes = packed.new_empty(len(packed), packed.shape[1] * 8)
    for i in reversed(range(8)):
        codes.view(len(packed), -1, 8)[..., i] = packed >> 4 * i
    codes &= 15
    return _symmetric(codes, scale)


@spelling(packed_tensors)
def words_viewed_as_bytes(packed, scale):
    return _symmetric(nibbles(packed.view(torch.uint8)).view(torch.int8), scale)


def nf4_tensors(n, k, dtype):
    return octets(n * k // 2, 1), scales(n * k // 64, dtype=torch.float32), torch.randn(16).bfloat16().float()


@spelling(nf4_tensors)
def nf4(packed, absmax, table):
    codes = torch.cat((packed >> 4, packed & 15), 1)
    return table[codes.long()].view(-1, 64) * absmax[:, None]


@spelling(nf4_tensors)
def nf4_by_embedding(packed, absmax, table):
    halves = [F.embedding(half.int(), table[:, None]) for half in (packed // 16, packed % 16)]
    return torch.cat(halves, -1).flatten() * absmax.repeat_interleave(64)


def nested_tensors(n, k, dtype):
    packed, absmax, table = nf4_tensors(n, k, dtype)
    outer = scales(-(-len(absmax) // 256), dtype=torch.float32)
    return packed, octets(len(absmax)), outer, 2.0 ** torch.randint(-2, 1, (256,)), table


@spelling(nested_tensors)
def nf4_with_quantised_scales(packed, codes, outer, scale_table, table):
    """As bitsandbytes nests them: a byte for each 64 weights, and an f32 for each 256 of those."""
    return nf4(packed, scale_table[codes.long()] * outer.repeat_interleave(256)[: len(codes)], table)


def nvfp4_tensors(n, k, dtype):
    return octets(n, k // 2), (scales(n, k // 16, dtype=dtype) * 64).to(torch.float8_e4m3fn), torch.tensor([2.0**-6])


@spelling(nvfp4_tensors)
def nvfp4(packed, scale, whole):
    values = torch.tensor(E2M1, device=packed.device)[nibbles(packed).long()]
    return values.view(len(packed), -1, 16) * (scale.float() * whole)[..., None]


@spelling(nvfp4_tensors)
def nvfp4_by_sign_and_magnitude(packed, scale, whole):
    codes = nibbles(packed.flatten())
    values = torch.tensor(E2M1[:8]).to(packed.device)[(codes & 7).long()] * torch.where((codes & 8).bool(), -1.0, 1.0)
    return values.view(len(packed), -1, 16) * scale.float()[..., None] * whole


def mxfp4_tensors(n, k, dtype):
    return octets(n, k // 32, 16), torch.randint(120, 125, (n, k // 32), dtype=torch.uint8)


@spelling(mxfp4_tensors)
def mxfp4(blocks, exponents):
    table = torch.tensor(E2M1, dtype=torch.bfloat16, device=blocks.device)
    values = table.new_empty(*blocks.shape[:-1], 32)
    values[..., 0::2] = table[(blocks & 15).int()]
    values[..., 1::2] = table[(blocks >> 4).int()]
    return torch.ldexp(values, exponents.int()[..., None] - 127)


@spelling(mxfp4_tensors)
def mxfp4_by_shifting_the_exponent(blocks, exponents):
    values = torch.tensor(E2M1, device=blocks.device).take(nibbles(blocks).long())
    return values * (exponents.int() << 23).view(torch.float32)[..., None]


@spelling(mxfp4_tensors)
def mxfp4_by_e8m0(blocks, exponents):
    values = torch.tensor(E2M1, device=blocks.device)[nibbles(blocks).long()]
    return values * exponents.view(torch.float8_e8m0fnu).float()[..., None]


@spelling(mxfp4_tensors)
def mxfp4_by_a_table_of_pairs(blocks, exponents):
    pairs = torch.tensor([(low, high) for high in E2M1 for low in E2M1], device=blocks.device)
    return pairs[blocks.long()].flatten(-2) * torch.exp2(exponents.float() - 127)[..., None]


def linear_with(unpack):
    return lambda x, *tensors: F.linear(x, unpack(*tensors).reshape(-1, x.shape[-1]).to(x.dtype))
