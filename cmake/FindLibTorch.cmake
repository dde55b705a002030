# Finds LibTorch in LibTorch_ROOT, or else in the torch package of Python_EXECUTABLE, and defines
# the target LibTorch::LibTorch and LibTorch_VERSION. It is installed with the CMake package.
#
# torch's own CMake package is not used: for the CUDA build of the wheel it insists on a CUDA
# toolkit, which a host that trains on its CPU does not have.

if(LibTorch_ROOT)
  set(torch_package ${LibTorch_ROOT})
else()
  find_package(Python QUIET COMPONENTS Interpreter)
  if(Python_Interpreter_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endif()

find_path(LibTorch_INCLUDE_DIR torch/csrc/api/include/torch/torch.h HINTS ${torch_package}/include)
find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${torch_package}/lib)
find_library(LibTorch_C10_LIBRARY c10 HINTS ${torch_package}/lib)

find_library(LibTorch_CUDA_LIBRARY torch_cuda HINTS ${torch_package}/lib)

# Newer releases state their version in the first of these.
foreach(torch_header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
  if(EXISTS ${LibTorch_INCLUDE_DIR}/${torch_header})
    file(STRINGS ${LibTorch_INCLUDE_DIR}/${torch_header} torch_lines
         REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    string(REGEX MATCHALL "[0-9]+" torch_numbers "${torch_lines}")
    list(JOIN torch_numbers . LibTorch_VERSION)
    break()
  endif()
endforeach()

# Whether it was built with libstdc++'s old ABI, as the wheels before 2.7 were.
set(torch_config ${LibTorch_INCLUDE_DIR}/../share/cmake/Torch/TorchConfig.cmake)
if(EXISTS ${torch_config})
  file(STRINGS ${torch_config} LibTorch_OLD_ABI REGEX "_GLIBCXX_USE_CXX11_ABI=0")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch VERSION_VAR LibTorch_VERSION
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR)

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_include_directories(LibTorch::LibTorch INTERFACE
    ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(LibTorch::LibTorch INTERFACE
    ${LibTorch_CPU_LIBRARY} ${LibTorch_C10_LIBRARY})
  if(LibTorch_OLD_ABI)
    target_compile_definitions(LibTorch::LibTorch INTERFACE _GLIBCXX_USE_CXX11_ABI=0)
  endif()
  if(LibTorch_CUDA_LIBRARY AND (CMAKE_CUDA_COMPILER_LOADED OR shardstep_WITH_CUDA))
    # It only registers itself and nothing refers to it, so the linker would drop it. A target
    # with the property LOADS_TORCH_CUDA does without, and loads it when it finds a GPU.
    set(torch_keep "-Wl,--push-state,--no-as-needed,${LibTorch_CUDA_LIBRARY},--pop-state")
    target_link_libraries(LibTorch::LibTorch INTERFACE
      "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:LOADS_TORCH_CUDA>>>:${torch_keep}>")
  endif()
endif()
