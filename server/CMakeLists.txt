add_subdirectory(tables)
add_subdirectory(watch)

add_library(shardstep_server STATIC
  archivist.cc async_store.cc chunk_task.cc decision.cc exact_sum.cc exchange.cc job_admin.cc
  job_list.cc kernels.cc node.cc node_status.cc shard.cc staging.cc store.cc sync_store.cc
  update_rule.cc version_feed.cc
  coordinator/announcer.cc coordinator/chronicle.cc coordinator/coordinator.cc coordinator/fixed_rounds.cc
  coordinator/keeper.cc coordinator/restorer.cc coordinator/saver.cc
  coordinator/async_rounds.cc coordinator/elastic_rounds.cc coordinator/open_rounds.cc
  rows/row_engine.cc rows/row_store.cc
  restore/assembler.cc restore/tensor_match.cc)
target_link_libraries(shardstep_server PUBLIC shardstep_checkpoints shardstep_tables hwy::hwy)

add_executable(shardstep-server
  config_file.cc connection_budget.cc daemon.cc errand_pool.cc flags.cc gate.cc log.cc main.cc
  switchboard.cc task_pool.cc)
target_link_libraries(shardstep-server PRIVATE
  shardstep_server shardstep_watch shardstep_http shardstep_program spdlog::spdlog
  nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_include_directories(shardstep-server SYSTEM PRIVATE ${TOMLPLUSPLUS_INCLUDE_DIR})
# It has all of toml++, which the other files need not be compiled with.
set_source_files_properties(config_file.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Highway includes this file again for each target.
set_source_files_properties(kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
