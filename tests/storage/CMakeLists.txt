add_executable(checkpoint-tests
  crash_test.cc damage_test.cc forgetful_disk.cc part_test.cc read_error_test.cc reshard_test.cc
  sample.cc shared_files_test.cc)
target_link_libraries(checkpoint-tests PRIVATE
  shardstep_checkpoints PkgConfig::rocksdb GTest::gmock GTest::gtest_main)
allow_unity_warnings(checkpoint-tests)
gtest_discover_tests(checkpoint-tests)

add_executable(checkpoint-driver checkpoint_driver.cc)
target_link_libraries(checkpoint-driver PRIVATE shardstep_checkpoints)
