add_library(shardstep_core STATIC
  client.cc connection.cc gradient_pusher.cc job_checks.cc model.cc neighbours.cc optimizer_state.cc packer.cc
  replica.cc script_state.cc session.cc settings.cc
  staged_packer.cc tensor_view.cc test_device.cc weight_guard.cc)
target_include_directories(shardstep_core PUBLIC include)
target_link_libraries(shardstep_core PUBLIC shardstep_common PRIVATE shardstep::device PkgConfig::xxhash)
