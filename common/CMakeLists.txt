set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/common/wire_generated.h
  COMMAND flatbuffers::flatc --cpp --scoped-enums --gen-object-api --gen-compare
          -o ${generated}/common ${CMAKE_CURRENT_SOURCE_DIR}/wire.fbs
  DEPENDS wire.fbs)

add_library(shardstep_common STATIC
  access.cc address.cc bf16_payload.cc bytes.cc cgroup.cc channel.cc error.cc hatch.cc
  host_lookup.cc hyperparameters.cc link.cc manifest.cc message.cc output_queue.cc placement.cc
  posix.cc row_block.cc segment.cc signals.cc staleness.cc text.cc transport.cc wire_checks.cc
  ${generated}/common/wire_generated.h)
target_include_directories(shardstep_common PUBLIC include ${PROJECT_SOURCE_DIR})
target_include_directories(shardstep_common SYSTEM PUBLIC ${generated})
target_link_libraries(shardstep_common PUBLIC
  cppzmq flatbuffers::flatbuffers fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json)

add_library(shardstep_program STATIC program.cc)
target_compile_definitions(shardstep_program PRIVATE SHARDSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardstep_program PUBLIC shardstep_common CLI11::CLI11)
