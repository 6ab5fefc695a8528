cmake_minimum_required(VERSION 3.24)
project(fastcl LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector types of GCC and Clang, not ${CMAKE_CXX_COMPILER_ID}")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code from one instruction set's file into another's.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

if(FASTCL_DRIVER)
  # The source of a program to build in place of the module, which needs no Python to cross-compile.
  set(product driver)
  add_executable(driver ${FASTCL_DRIVER})
else()
  set(product _C)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_C module.cpp)
  target_compile_definitions(
    _C PRIVATE FASTCL_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
endif()
target_sources(${product} PRIVATE cpu/dispatch.cpp cpu/runtime.cpp cpu/team.cpp)

# Compiles the CPU kernels once more, for one instruction set. Further arguments are its flags.
function(add_instruction_set name vector_bytes)
  add_library(${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(
    ${name} PRIVATE FASTCL_KERNEL_SET=${name}_kernels FASTCL_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(${product} PRIVATE ${name})
endfunction()

# For tests, FASTCL_ONLY_GENERIC builds that set alone, on vectors of so many bytes.
if(FASTCL_ONLY_GENERIC)
  add_instruction_set(generic ${FASTCL_ONLY_GENERIC})
  return()
endif()
add_instruction_set(generic 16)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FASTCL_X86)
if(FASTCL_X86)
  target_compile_definitions(${product} PRIVATE FASTCL_X86)
  add_instruction_set(avx2 32 -mavx2 -mfma)
  add_instruction_set(avx512 64 -mavx512f -mfma)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 FASTCL_BF16)
  if(FASTCL_BF16)
    target_compile_definitions(${product} PRIVATE FASTCL_BF16)
    add_instruction_set(avx512bf16 64 -mavx512f -mavx512bf16 -mfma)
  endif()
endif()

# setup.py asks for CUDA by naming a compiler and the architectures.
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # With the runtime linked in, the module imports where there is no toolkit and no driver.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    message(FATAL_ERROR "The CUDA kernels need nvcc 11.8 or later")
  endif()
  file(GLOB_RECURSE cuda_sources cuda/*.cu)
  target_sources(_C PRIVATE ${cuda_sources})
  string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(_C PRIVATE FASTCL_CUDA_ARCHITECTURES="${architectures}")
endif()
