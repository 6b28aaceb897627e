# Builds libckpd_cpu if there is a compiler: the package runs without it. NVRTC compiles the CUDA source at run time.
cmake_minimum_required(VERSION 3.24)
project(ckpd_native LANGUAGES NONE)

# An editable install reads these from the checkout. As a second entry of `wheel.packages`, they would put the whole
# checkout on its `ckpd_fast.__path__`.
if(SKBUILD_STATE STREQUAL "wheel")
  install(DIRECTORY ../kernels DESTINATION ckpd_fast PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY cuda DESTINATION ckpd_fast/csrc)
  install(FILES ckpd.h common.h DESTINATION ckpd_fast/csrc)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang: ckpd_fast will run its CPU ops in plain PyTorch")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_MODULE_SUFFIX .so)

add_library(ckpd_cpu MODULE cpu/library.cpp cpu/int8/entry.cpp cpu/blocks/entry.cpp cpu/spectrum/entry.cpp)
install(TARGETS ckpd_cpu DESTINATION ckpd_fast/lib)

function(add_instruction_set name)
  add_library(${name} OBJECT cpu/scan_forward.cpp cpu/scan_backward.cpp cpu/conv.cpp cpu/steps.cpp cpu/product.cpp
                             cpu/blocks/attention.cpp cpu/blocks/pointwise.cpp cpu/spectrum/reduction.cpp)
  target_compile_definitions(${name} PRIVATE CKPD_ISA=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN})
  target_link_libraries(ckpd_cpu PRIVATE ${name})
endfunction()

# An older compiler leaves out the instruction sets that it does not know.
include(CheckCXXCompilerFlag)
function(add_int8_kernels name newest_flag)
  check_cxx_compiler_flag(${newest_flag} compiles_${name})
  if(compiles_${name})
    add_library(int8_${name} OBJECT cpu/int8/kernels.cpp)
    target_compile_definitions(int8_${name} PRIVATE CKPD_ISA=${name})
    target_compile_options(int8_${name} PRIVATE -Wall -Wextra -ffp-contract=fast -mavx2 -mfma ${newest_flag} ${ARGN})
    target_link_libraries(ckpd_cpu PRIVATE int8_${name})
    target_compile_definitions(ckpd_cpu PRIVATE CKPD_INT8_${name})
  endif()
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mfma)
  add_int8_kernels(avx2 -mavx2)
  add_int8_kernels(avx_vnni -mavxvnni)
  add_int8_kernels(avx512_vnni -mavx512vnni -mavx512f -mavx512dq)
  add_int8_kernels(amx -mamx-int8 -mamx-tile -mavx512f -mavx512dq)
  target_compile_definitions(ckpd_cpu PRIVATE CKPD_X86)
endif()

# GCC's runtime is the one that torch loads on Linux, so both share one thread pool. Two runtimes can abort on macOS.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(ckpd_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
