set(generated ${PROJECT_BINARY_DIR}/generated/worker/core/remote)
add_custom_command(
  OUTPUT ${generated}/letters_generated.h
  COMMAND flatbuffers::flatc --cpp --scoped-enums --gen-object-api --keep-prefix
          -I ${PROJECT_SOURCE_DIR} -o ${generated} ${CMAKE_CURRENT_SOURCE_DIR}/remote/letters.fbs
  DEPENDS remote/letters.fbs ${PROJECT_SOURCE_DIR}/common/wire/wire.fbs)

add_library(shardstep_core STATIC
  replica.cc
  device/test_device.cc
  embedding/row_client.cc embedding/row_packing.cc
  job/gradient_pusher.cc job/neighbours.cc job/optimizer_state.cc job/script_state.cc
  job/weight_guard.cc job/worker.cc
  model/job_checks.cc model/model.cc model/table_settings.cc
  modes/async_stepping.cc modes/data_order.cc modes/elastic_stepping.cc modes/fixed_stepping.cc
  modes/late_changes.cc modes/open_step.cc
  net/client.cc net/client_calls.cc net/gradient_narrower.cc net/greeting.cc net/line.cc
  net/membership.cc net/network.cc net/push_queue.cc net/session.cc
  packing/packer.cc packing/packer_choice.cc packing/staged_packer.cc
  remote/caller.cc remote/courier.cc remote/hosted_part.cc remote/letter.cc remote/remote_parts.cc
  remote/serve.cc
  settings/settings.cc
  tensor/bulk_copy.cc tensor/tensor_view.cc
  ${generated}/letters_generated.h)
target_include_directories(shardstep_core PUBLIC include)
target_link_libraries(shardstep_core PUBLIC shardstep_common PRIVATE shardstep::device PkgConfig::xxhash)
allow_unity_warnings(shardstep_core)
