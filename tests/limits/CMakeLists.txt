add_executable(light-worker light_worker.cc)
target_link_libraries(light-worker PRIVATE shardstep_core shardstep_program)

add_library(mock-resolver MODULE mock_resolver.cc)
target_link_libraries(mock-resolver PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(mock-resolver PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
