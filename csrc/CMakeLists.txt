# Builds libckpd_cpu and libckpd_cuda, each only if its compiler is there: the package runs without them.
cmake_minimum_required(VERSION 3.24)
project(ckpd_native LANGUAGES NONE)

option(CKPD_CUDA "Build the CUDA library when nvcc is found" ON)

# An editable install reads these from the checkout. As a second entry of `wheel.packages`, they would put the whole
# checkout on its `ckpd_fast.__path__`.
if(SKBUILD_STATE STREQUAL "wheel")
  install(DIRECTORY ../kernels DESTINATION ckpd_fast PATTERN __pycache__ EXCLUDE)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang: ckpd_fast will run its ops in plain PyTorch")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_MODULE_SUFFIX .so)

add_library(ckpd_cpu MODULE cpu/library.cpp)
install(TARGETS ckpd_cpu DESTINATION ckpd_fast/lib)

function(add_instruction_set name)
  add_library(${name} OBJECT cpu/scan_forward.cpp cpu/scan_backward.cpp cpu/conv.cpp cpu/steps.cpp cpu/product.cpp)
  target_compile_definitions(${name} PRIVATE CKPD_ISA=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN})
  target_link_libraries(ckpd_cpu PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mfma)
  target_compile_definitions(ckpd_cpu PRIVATE CKPD_X86)
endif()

# GCC's runtime is the one that torch loads on Linux, so both share one thread pool. Two runtimes can abort on macOS.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(ckpd_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

if(CKPD_CUDA)
  check_language(CUDA)
endif()
if(NOT CKPD_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Skipping the CUDA library: no working nvcc, or CKPD_CUDA is off")
  return()
endif()

# Machine code for Ampere, Ada and Hopper, and PTX for later GPUs. The variable CUDAARCHS overrides this.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "Skipping the CUDA library: it needs nvcc 12 or later")
  return()
endif()

add_library(ckpd_cuda MODULE cuda/scan.cu cuda/conv.cu cuda/steps.cu)
set_target_properties(ckpd_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
target_compile_options(ckpd_cuda PRIVATE -ftz=true)
# Our copy of the CUDA runtime stays private, whichever version torch has loaded.
target_link_options(ckpd_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS ckpd_cuda DESTINATION ckpd_fast/lib)
