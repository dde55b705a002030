add_executable(table-tests disk_test.cc model_test.cc table_set_test.cc)
target_link_libraries(table-tests PRIVATE shardstep_tables hwy::hwy GTest::gmock GTest::gtest_main)
gtest_discover_tests(table-tests)

add_executable(row-driver row_driver.cc)
target_link_libraries(row-driver PRIVATE shardstep_tables shardstep_storage hwy::hwy)

add_benchmark(bench-rows bench_rows.cc shardstep_tables CLI11::CLI11)
