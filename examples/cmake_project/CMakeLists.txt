cmake_minimum_required(VERSION 3.26...4.1)
project(example_series LANGUAGES CXX) # not CUDA: the builder brings its own nvcc

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
python_add_library(_taylor MODULE USE_SABI 3.10 WITH_SOABI native/taylor.cpp)
install(TARGETS _taylor LIBRARY DESTINATION series_ops)

find_package(sgl_prebuilt CONFIG REQUIRED)
sgl_prebuilt_add_kernels(kernels PACKAGE series_ops KERNELS kernels)
