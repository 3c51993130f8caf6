# Builds optica._C from csrc/. setup.py runs this, and passes Python's and pybind11's locations.
cmake_minimum_required(VERSION 3.25)

# Ampere, Ada and Hopper (H20, H100, H200), and PTX for later GPUs. CUDAARCHS overrides the list.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(use_default_architectures TRUE)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90a-real 90-virtual)
endif()

project(optica LANGUAGES CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "Optica needs CUDA 12.4 or later, and ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer nvcc, or OPTICA_BUILD_KERNELS=0.")
endif()
# Blackwell needs native SASS, because a driver older than the toolkit cannot JIT-compile the
# PTX. nvcc supports these targets from 12.8, and its version is known only after project().
if(use_default_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB kernels CONFIGURE_DEPENDS csrc/*.cu)
Python_add_library(_C MODULE WITH_SOABI csrc/bindings.cpp ${kernels})
target_compile_features(_C PRIVATE cxx_std_17 cuda_std_17)
target_include_directories(_C PRIVATE csrc ${PYBIND11_INCLUDE_DIR})
target_compile_definitions(_C PRIVATE OPTICA_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
# Line numbers for compute-sanitizer and Nsight, at no cost in speed.
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)

# The CUDA runtime is linked statically and hidden, so it cannot clash with the one torch loads.
set_target_properties(_C PROPERTIES
  CUDA_RUNTIME_LIBRARY Static CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
