set(generated ${PROJECT_BINARY_DIR}/generated/worker/core/remote)
add_custom_command(
  OUTPUT ${generated}/call_messages_generated.h
  COMMAND flatbuffers::flatc --cpp --scoped-enums --gen-object-api --keep-prefix
          -I ${PROJECT_SOURCE_DIR} -o ${generated} ${CMAKE_CURRENT_SOURCE_DIR}/remote/call_messages.fbs
  DEPENDS remote/call_messages.fbs ${PROJECT_SOURCE_DIR}/common/wire/wire.fbs)

add_library(shardstep_core STATIC
  worker_core.cc worker_core_replicated.cc worker_core_slots.cc worker_core_steps.cc
  collective/communicator.cc
  device/test_device.cc
  embedding/row_client.cc embedding/row_packing.cc
  host/chunk_carrier.cc host/host_links.cc host/piece_carrier.cc
  job/data_order.cc job/gradient_pusher.cc job/loop_tracker.cc job/optimizer_state.cc
  job/open_worker_registration.cc job/script_state.cc job/weight_guard.cc job/worker_state.cc
  model/job_checks.cc model/model_adapter.cc
  modes/async_step_mode.cc modes/elastic_step_mode.cc modes/fixed_loop.cc modes/fixed_step_mode.cc
  modes/local_step_mode.cc modes/pending_step.cc modes/post_step_edit_detector.cc modes/replicated_step_mode.cc
  modes/sigterm_deferral.cc
  net/client.cc net/client_calls.cc net/client_host.cc net/client_joining.cc
  net/gradient_encoder.cc net/handshake.cc net/link_window.cc net/lookups.cc net/network.cc
  net/push_queue.cc net/reduce_queue.cc net/round_journal.cc net/server_link.cc
  net/weight_decoder.cc
  packing/chunk_packer.cc packing/device_packer.cc
  remote/call_message.cc remote/relay_client.cc remote/remote_module_client.cc
  remote/remote_module_weight_sync.cc remote/remote_modules.cc remote/serve.cc
  replica/gradient_averager.cc replica/job_collectives.cc replica/snapshotter.cc
  session/reconnecting_session.cc session/session.cc
  settings/settings.cc
  tensor/bulk_copy.cc tensor/tensor_view.cc
  ${generated}/call_messages_generated.h)
target_include_directories(shardstep_core PUBLIC include)
target_link_libraries(shardstep_core PUBLIC shardstep_common PRIVATE shardstep::device PkgConfig::xxhash)
allow_unity_warnings(shardstep_core)
