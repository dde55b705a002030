set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/common/wire/wire_generated.h
  COMMAND flatbuffers::flatc --cpp --scoped-enums --gen-object-api --gen-compare
          -o ${generated}/common/wire ${CMAKE_CURRENT_SOURCE_DIR}/wire/wire.fbs
  DEPENDS wire/wire.fbs)

add_library(shardstep_common STATIC
  base/error.cc base/text.cc
  job/copy_placement.cc
  job/fragments.cc job/hyperparameters.cc job/manifest.cc job/manifest_difference.cc
  job/metrics.cc job/placement.cc
  job/row_block.cc job/run_settings.cc job/shard_map.cc job/staleness.cc
  memory/bytes.cc memory/segment.cc
  net/access.cc net/address.cc net/channel.cc net/host_lookup.cc net/reconnecting_socket.cc
  net/server_connection.cc net/shm_link.cc net/transport.cc
  os/cgroup.cc os/output_queue.cc os/posix.cc os/signals.cc
  wire/bf16_payload.cc wire/combine.cc wire/message.cc wire/quantize.cc
  wire/quantize_kernels.cc wire/wire_checks.cc
  ${generated}/common/wire/wire_generated.h)
target_include_directories(shardstep_common PUBLIC include ${PROJECT_SOURCE_DIR})
target_include_directories(shardstep_common SYSTEM PUBLIC ${generated})
target_link_libraries(shardstep_common PUBLIC
  cppzmq flatbuffers::flatbuffers fmt::fmt Threads::Threads
  PRIVATE hwy::hwy nlohmann_json::nlohmann_json)
# Highway includes this file again for each target.
set_source_files_properties(wire/quantize_kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(shardstep_program STATIC os/program.cc)
target_compile_definitions(shardstep_program PRIVATE SHARDSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardstep_program PUBLIC shardstep_common CLI11::CLI11)
