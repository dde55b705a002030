add_library(simulation STATIC disk.cc fiber.cc judge.cc script.cc server.cc wires.cc worker.cc world.cc)
target_link_libraries(simulation PUBLIC shardstep_core shardstep_server PkgConfig::rocksdb)

add_executable(simulate simulate.cc)
target_link_libraries(simulate PRIVATE simulation shardstep_program)

add_executable(sim-tests cluster.cc protocol_test.cc simulation_test.cc)
target_link_libraries(sim-tests PRIVATE simulation GTest::gmock GTest::gtest_main)
gtest_discover_tests(sim-tests)
