# Both define the two functions at the end of worker/core/device/device.h. shardstep::device is the one
# that this build uses.
add_library(shardstep_no_cuda STATIC no_cuda.cc)
target_link_libraries(shardstep_no_cuda PRIVATE shardstep_common)

if(NOT CMAKE_CUDA_COMPILER_LOADED)
  add_library(shardstep::device ALIAS shardstep_no_cuda)
  return()
endif()

add_library(shardstep_cuda STATIC cuda_device.cc kernels.cu)
add_library(shardstep::device ALIAS shardstep_cuda)
set_target_properties(shardstep_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_include_directories(shardstep_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(shardstep_cuda PRIVATE shardstep_common ${CMAKE_DL_LIBS})
