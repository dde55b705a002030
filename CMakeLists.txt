cmake_minimum_required(VERSION 3.22)
# The only statement of the version. pyproject.toml reads it from this line.
project(shardstep VERSION 0.1.0 LANGUAGES CXX)

set(SHARDSTEP_TORCH AUTO CACHE STRING "Build the LibTorch front end: ON, OFF or AUTO")
set(SHARDSTEP_PYTHON AUTO CACHE STRING "Build the Python package: ON, OFF or AUTO")
set(SHARDSTEP_CUDA AUTO CACHE STRING "Build the CUDA path: ON, OFF or AUTO")
set(SHARDSTEP_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")
option(SHARDSTEP_TESTS "Build the tests and benchmarks" OFF)
option(SHARDSTEP_WERROR "Treat warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(BuildSettings)
include(Dependencies)
include(EnableCuda)

add_subdirectory(common)
add_subdirectory(storage)
add_subdirectory(server)
add_subdirectory(worker/cuda)
add_subdirectory(worker/core)
add_subdirectory(deploy/cli)

find_optional(SHARDSTEP_TORCH LibTorch)
if(LibTorch_FOUND)
  include(LibTorchAbi)
  with_libtorch_abi(core_for_torch shardstep_core)
  with_libtorch_abi(program_for_torch shardstep_program)
  with_libtorch_abi(storage_for_torch shardstep_storage)
  add_subdirectory(worker/torch)
  add_subdirectory(examples)
  # These spend their time inside LibTorch, so optimising them further only slows the build.
  foreach(program shardstep-worker example-regression)
    target_compile_options(${program} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endif()

find_optional(SHARDSTEP_PYTHON Python 3.10 COMPONENTS Interpreter Development.Module)
if(SHARDSTEP_PYTHON AND Python_Development.Module_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_optional(SHARDSTEP_PYTHON nanobind CONFIG QUIET HINTS ${nanobind_hint})
endif()
if(nanobind_FOUND)
  add_subdirectory(worker/python)
endif()

include(Install)

if(SHARDSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
