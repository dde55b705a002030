add_subdirectory(tables)

add_library(shardstep_server STATIC
  archivist.cc chunk_task.cc decision.cc exact_sum.cc job_admin.cc job_list.cc kernels.cc node.cc shard.cc
  shard_store.cc staging.cc update_rule.cc
  coordinator/announcer.cc coordinator/coordinator.cc coordinator/fixed_rounds.cc
  coordinator/keeper.cc coordinator/restorer.cc coordinator/saver.cc
  restore/assembler.cc restore/tensor_match.cc)
target_link_libraries(shardstep_server PUBLIC shardstep_checkpoints hwy::hwy)

add_executable(shardstep-server daemon.cc errand_pool.cc main.cc task_pool.cc)
target_link_libraries(shardstep-server PRIVATE shardstep_server shardstep_program spdlog::spdlog)
