# Compiler settings for every target of the project.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

# Nearly all of a file's compile time goes to the headers of the protocol or of LibTorch. Compiling
# several files as one pays for them once, in the build and in clang-tidy.
option(CMAKE_UNITY_BUILD "Compile several files as one" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Without contraction a multiply and an add are fused only where the code says so, which keeps
# results the same on every compiler and CPU.
set(flags -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)
if(SHARDSTEP_WERROR)
  # GCC 12 wrongly gives the restrict warning for "text" + std::string.
  list(APPEND flags -Werror $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
endif()
if(SHARDSTEP_SANITIZE)
  list(APPEND flags -fsanitize=${SHARDSTEP_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${SHARDSTEP_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

# find_package(ARGN), as the ON, OFF or AUTO variable `choice` asks.
macro(find_optional choice)
  if(${choice} STREQUAL AUTO)
    find_package(${ARGN})
  elseif(${choice})
    find_package(${ARGN} REQUIRED)
  endif()
endmacro()

# GCC takes the .cc files of a unity build for headers, and so warns of their private types. It also
# sees more across them, and then wrongly doubts a std::optional.
function(allow_unity_warnings target)
  target_compile_options(${target} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage -Wno-maybe-uninitialized>)
endfunction()
