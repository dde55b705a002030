option(SHARDSTEP_LIBFUZZER "Build the fuzz targets for libFuzzer, as tests/fuzz/run.sh does" OFF)
find_package(ZLIB REQUIRED)

# These two are compiled again, as their own libraries bring in far more.
set(idx ${PROJECT_SOURCE_DIR}/worker/torch/trainer/idx.cc)
set(harness conversations.cc fields.cc files_target.cc node_target.cc recorder.cc rig.cc
  wire_target.cc ../sim/disk.cc)

if(SHARDSTEP_LIBFUZZER)
  set(program fuzz)
  add_library(fuzz_idx OBJECT ${idx})
  target_link_libraries(fuzz_idx PUBLIC shardstep_common)
  add_executable(fuzz ${harness} libfuzzer.cc)
  # Only the product's coverage is to guide it.
  target_compile_options(fuzz PRIVATE -fno-sanitize=fuzzer-no-link)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz PRIVATE fuzz_idx)
else()
  set(program fuzz-tests)
  add_executable(fuzz-tests ${harness} ${idx} regression_test.cc slice_test.cc)
  target_link_libraries(fuzz-tests PRIVATE GTest::gmock GTest::gtest_main)
  gtest_discover_tests(fuzz-tests)
endif()
target_compile_definitions(${program} PRIVATE
  SHARDSTEP_WIRE_SCHEMA="${PROJECT_SOURCE_DIR}/common/wire/wire.fbs")
target_link_libraries(${program} PRIVATE shardstep_core shardstep_server PkgConfig::rocksdb ZLIB::ZLIB)
allow_unity_warnings(${program})
