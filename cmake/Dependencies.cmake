# Finds the libraries that every build needs, and names all the missing ones in one error.

set(missing_packages)

# Notes the Debian package `package` unless the variable `found` is true.
macro(need found package)
  if(NOT ${found})
    list(APPEND missing_packages ${package})
  endif()
endmacro()

find_package(Threads REQUIRED)

find_package(cppzmq QUIET)
need(cppzmq_FOUND cppzmq-dev)
find_package(FlatBuffers QUIET NAMES FlatBuffers flatbuffers Flatbuffers)
need(FlatBuffers_FOUND "libflatbuffers-dev;flatbuffers-compiler")
find_package(fmt QUIET)
need(fmt_FOUND libfmt-dev)
find_package(spdlog QUIET)
need(spdlog_FOUND libspdlog-dev)
find_package(CLI11 QUIET)
need(CLI11_FOUND libcli11-dev)
find_package(hwy QUIET)
need(hwy_FOUND libhwy-dev)
find_package(nlohmann_json QUIET)
need(nlohmann_json_FOUND nlohmann-json3-dev)
# As headers alone, so that the server needs no further library to run.
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h)
need(TOMLPLUSPLUS_INCLUDE_DIR libtomlplusplus-dev)

find_package(PkgConfig QUIET)
need(PKG_CONFIG_FOUND pkg-config)
pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash)
need(xxhash_FOUND libxxhash-dev)
pkg_check_modules(rocksdb QUIET IMPORTED_TARGET rocksdb)
need(rocksdb_FOUND librocksdb-dev)
find_package(Boost 1.74 QUIET CONFIG)
need(Boost_FOUND libboost-dev)

if(SKBUILD)
  find_package(Python QUIET COMPONENTS Interpreter Development.Module)
  need(Python_Development.Module_FOUND python3-dev)
endif()

if(missing_packages)
  list(JOIN missing_packages " " missing_packages)
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR
    "Shardstep cannot be built without some packages that CMake did not find. Install them, or "
    "add their folders to CMAKE_PREFIX_PATH. On Debian or Ubuntu:\n"
    " sudo apt-get install ${missing_packages}")
endif()
