find_package(GTest REQUIRED)
include(GoogleTest)

# Optimising the tests would take longer than it saves. What they measure is in the libraries.
add_compile_options(-O1)

# Only `make bench` builds these. `make lint` checks them.
add_custom_target(benchmarks)
function(add_benchmark name source)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_dependencies(benchmarks ${name})
endfunction()

add_executable(unit-tests
  common/address_test.cc common/cgroup_test.cc common/channel_test.cc common/message_test.cc
  common/copy_placement_test.cc common/placement_test.cc common/quantize_test.cc
  server/arithmetic_test.cc server/staging_test.cc server/slot_affinity_test.cc
  server/step_time_test.cc
  storage/files_test.cc
  worker/settings_test.cc worker/wire_test.cc)
target_link_libraries(unit-tests PRIVATE
  shardstep_core shardstep_server shardstep_storage hwy::hwy GTest::gmock GTest::gtest_main)
gtest_discover_tests(unit-tests)

add_subdirectory(sim)
add_subdirectory(fuzz)
add_subdirectory(limits)
add_subdirectory(storage)

add_executable(device-tests gpu/device_test.cc)
target_link_libraries(device-tests PRIVATE shardstep_core GTest::gmock GTest::gtest_main)
gtest_discover_tests(device-tests)
add_executable(bench-copy gpu/copy_rate.cc)
target_link_libraries(bench-copy PRIVATE shardstep_core)

add_executable(kernel-driver server/kernel_driver.cc)
target_link_libraries(kernel-driver PRIVATE shardstep_server shardstep_storage)

add_subdirectory(tables)

add_benchmark(bench-coordinator bench/coordinator.cc shardstep_server)
add_benchmark(delay-line bench/delay_line.cc shardstep_common)

if(LibTorch_FOUND)
  # Its oracle for the 16-bit types is torch's own conversion, which is all in headers. They come
  # last, since torch has its own copies of other libraries' headers.
  target_sources(unit-tests PRIVATE worker/tensor_view_test.cc)
  target_compile_options(unit-tests PRIVATE -idirafter ${LibTorch_INCLUDE_DIR})

  add_executable(parity-worker parity/cases.cc)
  target_link_libraries(parity-worker PRIVATE shardstep::torch)
  add_executable(modes-worker worker/modes_worker.cc remote/cpp_ends.cc)
  target_link_libraries(modes-worker PRIVATE shardstep::torch)
  foreach(program parity-worker modes-worker)
    target_compile_options(${program} PRIVATE -O0)
  endforeach()

  add_benchmark(bench-dense bench/dense_worker.cc shardstep::torch)
  if(NOT LibTorch_OLD_ABI)  # It links the server, which has the new one.
    add_benchmark(bench-kernel bench/kernel.cc shardstep_server LibTorch::LibTorch)
  endif()
endif()
