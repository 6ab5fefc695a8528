# Builds the CUDA sources against the emulator: as a Python module, and as a driver per sanitizer.
cmake_minimum_required(VERSION 3.24)
project(emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# This folder comes first, so that its cuda/wide/ptx.cuh stands in for the real one.
include_directories(${CMAKE_CURRENT_SOURCE_DIR} ${CSRC})
# Shared memory is one byte array, read as many types.
add_compile_options(-O1 -fno-strict-aliasing -Wall -Wno-unknown-pragmas)
find_package(Threads REQUIRED)
link_libraries(Threads::Threads)

file(GLOB_RECURSE kernels ${CSRC}/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(emulated_cuda NO_EXTRAS module.cpp runtime.cpp ptx.cpp fibers.cpp ${kernels})

function(add_driver name sanitizers)
  add_executable(${name} driver.cpp runtime.cpp ptx.cpp threads.cpp ${kernels})
  target_compile_options(${name} PRIVATE -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
endfunction()

add_driver(thread_sanitizer thread)
add_driver(address_sanitizer address,undefined)
