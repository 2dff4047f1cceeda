"""Run in the exllamav2 environment, which has torch's CUDA build and gptqmodel. No GPU is needed."""

import json

import numpy as np
import torch
from gptqmodel.nn_modules.qlinear.exllamav2 import ExllamaV2Linear
from gptqmodel.nn_modules.qlinear.torch import TorchLinear

from quantkit.backends.self_test import random_weight
from quantkit.kernels.gpu import exllamav2
from quantkit.weights import PER_CHANNEL, Scheme


def error(scheme):
    """gptqmodel's plain torch code reads the tensors that its exllamav2 layer would."""
    weight = random_weight(scheme, 64, 256, np.random.default_rng(0))
    layer = TorchLinear(4, scheme.group_size, sym=scheme.symmetric, desc_act=False, in_features=256, out_features=64)
    for name, array in zip(("qweight", "qzeros", "scales"), exllamav2.tensors_of(weight), strict=True):
        getattr(layer, name).copy_(torch.from_numpy(array))
    layer.post_init()
    return float(np.abs(layer.dequantize_weight().T.float().numpy() - weight.dequantize()).max())


assert ExllamaV2Linear.REQUIRES_FORMAT_V2 and TorchLinear.REQUIRES_FORMAT_V2
operators = exllamav2.operators()
schemas = [str(own.default._schema) for own in (operators.make_q_matrix, operators.gemm_half_q_half)]
errors = [error(own) for own in (Scheme(4, 128), Scheme(4, 32, symmetric=False), Scheme(4, PER_CHANNEL))]
print(json.dumps({"schemas": schemas, "errors": errors, "groups": ExllamaV2Linear.SUPPORTS_GROUP_SIZE}))
