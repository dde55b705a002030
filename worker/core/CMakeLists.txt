set(generated ${PROJECT_BINARY_DIR}/generated/worker/core/remote)
add_custom_command(
  OUTPUT ${generated}/letters_generated.h
  COMMAND flatbuffers::flatc --cpp --scoped-enums --gen-object-api --keep-prefix
          -I ${PROJECT_SOURCE_DIR} -o ${generated} ${CMAKE_CURRENT_SOURCE_DIR}/remote/letters.fbs
  DEPENDS remote/letters.fbs ${PROJECT_SOURCE_DIR}/common/wire.fbs)

add_library(shardstep_core STATIC
  async_stepping.cc bulk_copy.cc client.cc client_calls.cc data_order.cc elastic_stepping.cc
  fixed_stepping.cc gradient_narrower.cc gradient_pusher.cc greeting.cc job_checks.cc late_changes.cc line.cc
  membership.cc model.cc neighbours.cc network.cc open_step.cc optimizer_state.cc packer.cc
  packer_choice.cc push_queue.cc replica.cc row_client.cc row_packing.cc script_state.cc session.cc
  settings.cc staged_packer.cc table_settings.cc tensor_view.cc test_device.cc weight_guard.cc
  worker.cc
  remote/caller.cc remote/courier.cc remote/hosted_part.cc remote/letter.cc remote/remote_parts.cc
  remote/serve.cc ${generated}/letters_generated.h)
target_include_directories(shardstep_core PUBLIC include)
target_link_libraries(shardstep_core PUBLIC shardstep_common PRIVATE shardstep::device PkgConfig::xxhash)
allow_unity_warnings(shardstep_core)
