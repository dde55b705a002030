foreach(example elastic regression)
  add_executable(example-${example} ${example}.cc)
  target_link_libraries(example-${example} PRIVATE shardstep::torch)
endforeach()
