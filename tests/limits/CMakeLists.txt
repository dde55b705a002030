add_executable(light-worker light_worker.cc)
target_link_libraries(light-worker PRIVATE shardstep_core shardstep_program)
