# Turns the CUDA language on, as SHARDSTEP_CUDA asks.

if(SHARDSTEP_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(wants_cuda ${CMAKE_CUDA_COMPILER})
else()
  set(wants_cuda ${SHARDSTEP_CUDA})
endif()

if(wants_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Machine code and PTX for each, so that newer GPUs work too.
    set(CMAKE_CUDA_ARCHITECTURES 80 90)
  endif()
  enable_language(CUDA)
endif()
