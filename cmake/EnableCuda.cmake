# Turns the CUDA language on, as SHARDSTEP_CUDA asks.

if(NOT SHARDSTEP_CUDA)
  return()
endif()

# That an earlier run found no compiler says nothing about this one.
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
endif()

if(SHARDSTEP_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    return()
  endif()
endif()

set(oldest_cuda 12.0)
set(cuda_remedy "Put a newer one on PATH, or run `deploy/setup.sh cuda`.")

# The language cannot be turned off again, so AUTO has to ask the compiler first.
if(SHARDSTEP_CUDA STREQUAL AUTO)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_says)
  if(nvcc_says MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
    message(WARNING "Building without GPU support: ${CMAKE_CUDA_COMPILER} is CUDA "
                    "${CMAKE_MATCH_1}, and Shardstep needs ${oldest_cuda}. ${cuda_remedy}")
    unset(CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    return()
  endif()
endif()

if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "CUDA architectures")
endif()

if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  enable_language(CUDA)
else()
  # Machine code and PTX for each, so that newer GPUs work too. 75 is the T4.
  set(CMAKE_CUDA_ARCHITECTURES 75 80)
  enable_language(CUDA)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    list(PREPEND CMAKE_CUDA_ARCHITECTURES 70)  # The V100, which CUDA 13 dropped.
  endif()
endif()

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_cuda)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_CUDA_COMPILER_VERSION}, and "
                      "Shardstep needs ${oldest_cuda}. ${cuda_remedy}")
endif()
