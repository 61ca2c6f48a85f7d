"""Random weights of four bits, and the matrices that they stand for."""

import torch

import sgl_prebuilt as sp

#: "int4" has no zero points. A number is the group size.
FORMS = ["int4-128", "zeros-128", "zeros-32", "int4-96", "zeros-384", "mxfp4-32"]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_packed(*shape, form, dtype, device, short=False):
    """The PackedWeight, and in fp64 its matrix, whose rows have norms of about 1.

    `short` scales have four bits, so it makes no difference whether a kernel rounds the weights.
    """
    (kind, group_size), width = form.split("-"), shape[-1]
    group_size, size = int(group_size), width**-0.5 / 4
    by_group = *shape[:-1], -(-width // group_size)
    codes = torch.randint(16, shape, dtype=torch.uint8, device=device)

    def by_column(values):
        return values.double().repeat_interleave(group_size, -1)[..., :width]

    if kind == "mxfp4":
        powers = (size * (0.5 + 2 * torch.rand(by_group, device=device))).log2().round()
        blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).unflatten(-1, (-1, 16))
        packed = sp.pack_mxfp4(blocks, (powers + 127).byte(), dtype)
        exact = _E2M1.to(device)[codes.long()] * by_column(powers).exp2()
    else:
        scales = size * torch.randn(by_group, device=device)
        if short:
            scales = (scales.view(torch.int32) & -(2**20)).view(torch.float32)
        scales = scales.to(dtype)
        zeros = torch.randint(17, by_group, device=device) if kind == "zeros" else None
        packed = sp.pack_int4(codes, scales, zeros, group_size=group_size)
        exact = (codes.double() - (8 if zeros is None else by_column(zeros))) * by_column(scales)
    return packed, exact.to(dtype).double()
