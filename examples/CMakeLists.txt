add_executable(example-regression regression.cc)
target_link_libraries(example-regression PRIVATE shardstep::torch)
