from sgl_prebuilt.build import CudaKernel, Variant

SIGNATURE = "out: *fp32, x: *const fp32, count: i64, coefficients: *const fp32, terms: i32"
VARIANTS = [Variant("fp32", SIGNATURE, {"BLOCK": 256}, threads=256)]
KERNELS = [CudaKernel("horner", "horner.cu", VARIANTS, namespace="series", fuse_multiply_add=True)]
