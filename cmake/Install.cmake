# What `cmake --install` puts in a prefix, and what pip puts in a wheel.

set(programs shardstep shardstep-server shardstep-ckpt)

if(SKBUILD)
  install(TARGETS _core DESTINATION shardstep)
  install(TARGETS ${programs} DESTINATION shardstep_programs/bin)
  install(FILES deploy/wheel/shardstep_programs.py DESTINATION shardstep_programs
          RENAME __init__.py)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS ${programs})
if(NOT LibTorch_FOUND)
  return()
endif()

# Users get one shared library with the whole worker in it, so that their builds need LibTorch and
# none of the other dependencies. The objects of the core are listed, since the front end does not
# refer to all that the public headers declare.
add_library(shardstep_shared SHARED
  $<TARGET_OBJECTS:shardstep_torch> $<TARGET_OBJECTS:${core_for_torch}>)
target_link_libraries(shardstep_shared PRIVATE shardstep_torch PUBLIC LibTorch::LibTorch)
target_compile_features(shardstep_shared INTERFACE cxx_std_20)
set_target_properties(shardstep_shared PROPERTIES
  OUTPUT_NAME shardstep EXPORT_NAME torch LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# LibTorch is seldom on the loader's path.
cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH torch_libraries)
cmake_path(GET torch_libraries PARENT_PATH torch_root)
set_property(TARGET shardstep_shared shardstep-worker APPEND PROPERTY INSTALL_RPATH ${torch_libraries})

install(TARGETS shardstep-worker)
install(TARGETS shardstep_shared EXPORT shardstep INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY common/include/ worker/core/include/ worker/torch/include/ TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardstep)
install(EXPORT shardstep NAMESPACE shardstep:: FILE shardstep-targets.cmake
        DESTINATION ${package_folder})
configure_file(cmake/shardstep-config.cmake.in package/shardstep-config.cmake @ONLY)
write_basic_package_version_file(package/shardstep-config-version.cmake
                                 COMPATIBILITY SameMinorVersion)
install(FILES cmake/FindLibTorch.cmake ${PROJECT_BINARY_DIR}/package/shardstep-config.cmake
              ${PROJECT_BINARY_DIR}/package/shardstep-config-version.cmake
        DESTINATION ${package_folder})
