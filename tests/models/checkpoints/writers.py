"""Writes quantised checkpoints from the formats' specifications, by rounding to nearest. It shares no code with ours.

A quantiser takes an [N, K] weight. It returns the tensors to store, by the ends of their names, and the weight that
they stand for, in float64.
"""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
QUANTILES = torch.special.ndtri(torch.linspace(0.03, 0.97, 16)) / 1.88
LAYERS = r"(_proj|\.w[123]|c_attn|c_fc)\.weight$"


def bit_stream(codes, bits, word=np.int32):
    """Packs each row's codes from the lowest bit up."""
    spread = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    spread = F.pad(spread, (0, -spread.shape[-1] % (8 * np.dtype(word).itemsize)))
    return torch.from_numpy(np.packbits(spread.contiguous().numpy(), -1, "little").view(word))


def nearest(values, table):
    return (values[..., None] - table).abs().argmin(-1)


def groups_of(k, group, act_order=False):
    in_order = torch.arange(k) // (k if group == -1 else group)
    return in_order[torch.randperm(k)] if act_order else in_order


def reduced(weight, g_idx, how):
    start = weight.new_zeros(len(weight), int(g_idx.max()) + 1)
    return start.scatter_reduce(1, g_idx.expand_as(weight), weight, how)


def affine(weight, bits, g_idx, symmetric, dtype):
    """Returns unsigned codes, their zero points and scales, and the weight."""
    most = 2**bits - 1
    high = reduced(weight.abs() if symmetric else weight, g_idx, "amax")
    low = -high if symmetric else reduced(weight, g_idx, "amin")
    scales = ((high - low).clamp(min=1e-4) / most).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, most)
    codes = ((weight / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, most)
    return codes, zeros, scales, (codes - zeros[:, g_idx]).double() * scales[:, g_idx]


def gptq(weight, bits=4, group=32, symmetric=False, act_order=False, v2=False, borrows=False):
    g_idx = groups_of(weight.shape[1], group, act_order)
    codes, zeros, scales, wide = affine(weight, bits, g_idx, symmetric, torch.float16)
    qzeros = bit_stream(zeros.T if v2 or borrows else (zeros.T - 1) % 2**bits, bits)
    if borrows:  # as GPTQModel saves them
        qzeros -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    return {"qweight": bit_stream(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx.int()}, wide


def awq(weight, group=32):
    def packed(codes):
        return bit_stream(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zeros, scales, wide = affine(weight, 4, groups_of(weight.shape[1], group), False, torch.float16)
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, wide


def pack_quantized(weight, bits=4, group=32, symmetric=True, act_order=False):
    g_idx = groups_of(weight.shape[1], group, act_order)
    codes, zeros, scales, wide = affine(weight, bits, g_idx, symmetric, torch.bfloat16)
    stored = {
        "weight_packed": bit_stream(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(wide.shape),
    }
    stored |= {} if symmetric else {"weight_zero_point": bit_stream(zeros.T, bits).T}
    return stored | ({"weight_g_idx": g_idx.int()} if act_order else {}), wide


def in_bytes(weight, block, code=E4M3, name="weight_scale"):
    rows, columns = (size if side == -1 else side for side, size in zip(block, weight.shape, strict=True))
    most = 448 if code == E4M3 else 127
    scales = F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / most
    spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / spread if code == E4M3 else (weight / spread).round()).clamp(-most, most).to(code)
    return {"weight": codes, name: scales.squeeze() if block == (-1, -1) else scales}, codes.double() * spread


def nvfp4(weight):
    outer = (448 * 6 / weight.abs().max()).view(1)
    blocks = weight.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6 * outer).clamp(max=448).to(E4M3)
    steps = scales.float()[..., None] / outer
    codes = nearest(blocks / steps, E2M1)
    stored = {"weight_packed": bit_stream(codes.flatten(1), 4, np.uint8), "weight_scale": scales}
    return stored | {"weight_global_scale": outer}, (E2M1[codes].double() * steps).flatten(1)


def mxfp4(weight):
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = nearest(blocks / 2**exponents, E2M1)
    stored = {"weight_packed": bit_stream(codes.flatten(-2), 4, np.uint8)}
    return stored | {"weight_scale": (exponents[..., 0] + 127).byte()}, (E2M1[codes] * 2**exponents).flatten(
        -2
    ).double()


def mxfp8(weight):
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 7
    codes = (blocks / 2**exponents).to(E4M3)
    stored = {"weight": codes.flatten(1), "weight_scale": (exponents[..., 0] + 127).byte()}
    return stored, (codes.double() * 2**exponents).flatten(1)


def nf4(weight, nested=False, storage=torch.uint8):
    blocks = weight.reshape(-1, 64)
    absmax = blocks.abs().amax(1)
    codes = nearest(blocks / absmax[:, None], QUANTILES)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(weight.shape)}
    pairs = codes.view(-1, 2)
    stored = {"weight": (pairs[:, 0] * 16 + pairs[:, 1]).byte().view(storage)[:, None], "weight.absmax": absmax}
    if nested:
        offset = absmax.mean()
        g_idx = groups_of(len(absmax), 256)
        outer = reduced((absmax - offset).abs()[None], g_idx, "amax")[0]
        table = torch.linspace(-1, 1, 256)
        small = nearest((absmax - offset) / outer[g_idx], table)
        absmax = table[small] * outer[g_idx] + offset
        stored |= {"weight.absmax": small.byte(), "weight.nested_absmax": outer, "weight.nested_quant_map": table}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset.item()}
    stored["weight.quant_map"] = QUANTILES
    stored["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return stored, (QUANTILES[codes].double() * absmax[:, None]).view(weight.shape)


def gptq_config(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False} | changes


def compressed_config(storage, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": storage, "quantization_status": "compressed"}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


_INT = partial(compressed_config, "pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)
_FP8 = partial(compressed_config, "float-quantized", type="float", num_bits=8)
_FP4 = {"type": "float", "num_bits": 4}
_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
# Each format's quantiser and its quantization_config.
FORMATS = {
    "gptq": (gptq, gptq_config()),
    "gptq-symmetric": (partial(gptq, symmetric=True), gptq_config(sym=True)),
    "gptq-v2": (partial(gptq, v2=True), gptq_config(checkpoint_format="gptq_v2")),
    "gptq-act-order": (partial(gptq, act_order=True), gptq_config(desc_act=True)),
    "gptq-one-group": (partial(gptq, group=-1), gptq_config(group_size=-1)),
    "gptq-short-group": (partial(gptq, group=128), gptq_config(group_size=128)),
    **{f"gptq-{bits}-bit": (partial(gptq, bits=bits), gptq_config(bits=bits)) for bits in (2, 3, 8)},
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "auto-round": (partial(gptq, v2=True), _ROUND | {"packing_format": "auto_round"}),
    "auto-round-gptq": (partial(gptq, borrows=True), _ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto-round-awq": (awq, _ROUND | {"packing_format": "auto_round:auto_awq"}),
    "int4": (pack_quantized, _INT()),
    "int4-zero-points": (partial(pack_quantized, symmetric=False), _INT(symmetric=False)),
    "int4-act-order": (partial(pack_quantized, act_order=True), _INT(actorder="group")),
    "int8-packed": (partial(pack_quantized, bits=8, group=-1), _INT(num_bits=8, strategy="channel", group_size=None)),
    "int8": (partial(in_bytes, block=(1, -1), code=torch.int8), compressed_config("int-quantized", strategy="channel")),
    "fp8-tensor": (partial(in_bytes, block=(-1, -1)), _FP8(strategy="tensor")),
    "fp8-channel": (partial(in_bytes, block=(1, -1)), _FP8(strategy="channel")),
    "fp8-block": (partial(in_bytes, block=(32, 32)), _FP8(strategy="block", block_structure=[32, 32])),
    "nvfp4": (nvfp4, compressed_config("nvfp4-pack-quantized", strategy="tensor_group", group_size=16, **_FP4)),
    "mxfp4": (mxfp4, compressed_config("mxfp4-pack-quantized", strategy="group", group_size=32, **_FP4)),
    "nf4": (nf4, _NF4),
    "nf4-nested": (partial(nf4, nested=True), _NF4 | {"bnb_4bit_use_double_quant": True}),
    "nf4-stored-as-bf16": (partial(nf4, storage=torch.bfloat16), _NF4 | {"bnb_4bit_quant_storage": "bfloat16"}),
    "fp8": (partial(in_bytes, block=(128, 128), name="weight_scale_inv"), {"quant_method": "fp8", "fmt": "e4m3"}),
    "mxfp8": (mxfp8, compressed_config("mxfp8-quantized", type="float", strategy="group", group_size=32)),
    "gpt-oss": (mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
}  # fmt: skip


def write(model, folder, name="gptq", layers=LAYERS, others=None):
    """Saves a model with the weights that match `layers` quantised. Returns a wide model of what the folder holds.

    `others` gives some layers another quantiser, by a part of their names.
    """
    quantise, settings = FORMATS[name]
    model.save_pretrained(folder)
    wide = {key: value.clone() for key, value in load_file(Path(folder, "model.safetensors")).items()}
    if re.search(layers, "lm_head.weight"):
        wide["lm_head.weight"] = model.lm_head.weight.detach().cpu()
    stored = dict(wide)
    for key, weight in list(wide.items()):
        if name == "gpt-oss" and weight.dim() == 3:
            parts, exact = quantise(stored.pop(key).mT.float())
            stored[f"{key}_blocks"] = parts["weight_packed"].unflatten(-1, (-1, 16))
            stored[f"{key}_scales"] = parts["weight_scale"]
            wide[key] = exact.mT.to(weight.dtype).contiguous()
        elif name != "gpt-oss" and re.search(layers, key):
            oriented = (lambda tensor: tensor.T) if model.config.model_type == "gpt2" else (lambda tensor: tensor)
            chosen = next((other for part, other in (others or {}).items() if part in key), quantise)
            parts, exact = chosen(oriented(stored.pop(key)).float().contiguous())
            stored |= {key.removesuffix("weight") + end: tensor for end, tensor in parts.items()}
            wide[key] = oriented(exact).to(weight.dtype).contiguous()
    save_tensors(stored, Path(folder, "model.safetensors"))
    edit_json(Path(folder, "config.json"), quantization_config=settings)
    reference = type(model).from_pretrained(
        None, config=model.config, state_dict=wide, dtype=model.dtype, use_kernels=False
    )
    return reference.to(model.device)


def save_tensors(tensors, path):
    save_file({key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}, path)


def edit_tensors(folder, changes):
    """Replaces some of a folder's tensors, and removes those that are None."""
    path = Path(folder, "model.safetensors")
    save_tensors({key: value for key, value in (load_file(path) | changes).items() if value is not None}, path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
