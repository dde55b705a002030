add_library(shardstep_core STATIC
  async_stepping.cc bulk_copy.cc client.cc client_calls.cc data_order.cc elastic_stepping.cc
  fixed_stepping.cc gradient_narrower.cc gradient_pusher.cc greeting.cc job_checks.cc line.cc
  membership.cc model.cc neighbours.cc network.cc open_step.cc optimizer_state.cc packer.cc
  push_queue.cc replica.cc row_client.cc row_packing.cc script_state.cc session.cc settings.cc
  staged_packer.cc table_settings.cc tensor_view.cc test_device.cc weight_guard.cc worker.cc)
target_include_directories(shardstep_core PUBLIC include)
target_link_libraries(shardstep_core PUBLIC shardstep_common PRIVATE shardstep::device PkgConfig::xxhash)
allow_unity_warnings(shardstep_core)
