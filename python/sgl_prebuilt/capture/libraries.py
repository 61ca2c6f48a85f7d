"""What is known of other people's software. Boot imports this, so it has only plain tables."""

#: Each adapter in sgl_prebuilt.compilers, and the module after whose import it starts.
ADAPTERS = {
    "native.adapter": "subprocess",
    "triton.jit": "triton",
    "triton.adapter": "triton",
    "inductor.caches": "torch._inductor.runtime.cache_dir_utils",
    "inductor.dynamo": "torch._dynamo.convert_frame",
    "inductor.traces.adapter": "torch._dynamo",
    "inductor.hashing": "triton",
    "inductor.loading": "torch._inductor.standalone_compile",
    "inductor.adapter": "torch._inductor.compile_fx",
    "inductor.of_sglang": "sglang.srt.compilation.compiler_interface",
    "vllm.functions": "vllm.compilation.decorators",
    "vllm.models": "vllm.model_executor.models.registry",
    "vllm.network": "vllm.utils.flashinfer",
    "cute.lowering": "cutlass.cutlass_dsl",
    "cute.of_flashinfer": "flashinfer.jit.cute_dsl_core",
    "cute.of_quack": "quack.cache.jit",
    "cute.of_sglang": "sglang.kernels.jit.cute_aot_cache",
    "nvrtc.of_cupy": "cupy.cuda.compiler",
    "nvrtc.of_humming": "humming.jit.compiler",
    "nvrtc.cached_files": "subprocess",
    "flashinfer.tunings": "flashinfer.autotuner",
    "flashinfer.downloads": "flashinfer.jit.cubin_loader",
}
#: Those with `variables` or `finished`. The others are not even imported until their library is.
EARLY_ADAPTERS = "native.adapter", "triton.adapter", "inductor.caches", "nvrtc.cached_files"

#: The libraries that look for compilers or caches as they are imported. Each has its name as the
#: origin of a native module, where the first that fits is taken.
LIBRARIES = {
    "tilelang": "TileLang",
    "humming": "Humming",
    "sglang": "SGLang",
    "deep_gemm": "DeepGEMM",
    "flashinfer": "FlashInfer",
    "tvm_ffi": "tvm-ffi",
    "torch.utils.cpp_extension": "torch.utils.cpp_extension",
    **dict.fromkeys(("torch._inductor", "vllm", "sgl_kernel", "cupy", "cutlass", "quack"), ""),
}
#: These choose their kernels by whether the machine has nvcc and ninja, and by their versions.
ENGINES = "vllm", "sglang", "flashinfer"

#: By the kind of artifact that takes their place, the variables that name the libraries' caches.
CACHES = {
    "native": (
        *("TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "FLASHINFER_WORKSPACE_BASE"),
        *("SGLANG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "DG_JIT_CACHE_DIR", "TILELANG_CACHE_DIR"),
    ),
    "vllm": ("VLLM_CACHE_ROOT",),
    "cute": (
        *("CUTE_DSL_CACHE_DIR", "QUACK_CACHE_DIR", "SGLANG_CUTE_AOT_CACHE_DIR"),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
    ),
    "nvrtc": ("CUPY_CACHE_DIR", "HUMMING_CACHE_DIR"),
}
#: Further folders that libraries write to, which lie in the home folder unless these are set.
OTHER_FOLDERS = "SGLANG_CACHE_DIR", "HUMMING_TMP_DIR", "VLLM_CONFIG_ROOT"

#: By the variable that can name another, those that Triton and Inductor look for.
HOST_COMPILERS = {"CC": ("gcc", "clang"), "CXX": ("g++",)}
#: In the name of a program that compiles.
COMPILER_WORDS = ("cc", "++", "clang", "ninja")
#: Programs that never start a compiler, and that libraries run to learn about the machine.
HARMLESS = frozenset(
    "cat cut date df echo file free git grep head hostname id ldconfig ls lscpu lspci lsb_release "  # noqa: SIM905
    "nproc nvidia-smi ps sleep sort tail true uname wc whoami".split()
)
