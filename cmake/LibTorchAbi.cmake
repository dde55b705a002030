# The torch wheels before 2.7 use libstdc++'s old ABI, in which std::string is another type. The
# system's C++ libraries, which the server needs, use the new one. So against such a LibTorch, the
# libraries under the front end are compiled a second time.

# Sets `result` to the target `name`, or to a copy of it and of its dependencies for LibTorch's ABI.
function(with_libtorch_abi result name)
  set(${result} ${name} PARENT_SCOPE)
  if(NOT LibTorch_OLD_ABI OR NOT TARGET ${name})
    return()
  endif()
  if(name STREQUAL "fmt::fmt")
    set(${result} fmt::fmt-header-only PARENT_SCOPE)
    return()
  endif()
  get_target_property(imported ${name} IMPORTED)
  if(imported)
    return()
  endif()

  get_target_property(original ${name} NAME)
  set(copy ${original}_old_abi)
  set(${result} ${copy} PARENT_SCOPE)
  if(TARGET ${copy})
    return()
  endif()

  get_target_property(folder ${original} SOURCE_DIR)
  get_target_property(sources ${original} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.(cc|cu)$")
  list(TRANSFORM sources PREPEND ${folder}/)
  foreach(source ${sources})
    get_source_file_property(is_alone ${source} TARGET_DIRECTORY ${original} SKIP_UNITY_BUILD_INCLUSION)
    set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ${is_alone})
  endforeach()
  add_library(${copy} STATIC ${sources})
  add_dependencies(${copy} ${original})  # For its generated headers.
  foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS CUDA_RUNTIME_LIBRARY CUDA_STANDARD
                   INCLUDE_DIRECTORIES INTERFACE_INCLUDE_DIRECTORIES
                   INTERFACE_SYSTEM_INCLUDE_DIRECTORIES)
    get_property(value TARGET ${original} PROPERTY ${property})
    set_property(TARGET ${copy} PROPERTY ${property} ${value})
  endforeach()
  target_include_directories(${copy} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(${copy} PUBLIC _GLIBCXX_USE_CXX11_ABI=0)

  get_property(dependencies TARGET ${original} PROPERTY LINK_LIBRARIES)
  foreach(dependency ${dependencies})
    with_libtorch_abi(dependency ${dependency})
    target_link_libraries(${copy} PUBLIC ${dependency})
  endforeach()
endfunction()
