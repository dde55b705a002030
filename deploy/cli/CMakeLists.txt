add_executable(shardstep child.cc main.cc run.cc supervisor.cc)
target_link_libraries(shardstep PRIVATE shardstep_program)
