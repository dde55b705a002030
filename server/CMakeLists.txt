add_subdirectory(tables)

add_library(shardstep_server STATIC
  chunk_task.cc coordinator.cc decision.cc exact_sum.cc kernels.cc node.cc shard.cc shard_store.cc
  staging.cc update_rule.cc)
target_link_libraries(shardstep_server PUBLIC shardstep_common hwy::hwy)

add_executable(shardstep-server daemon.cc main.cc task_pool.cc)
target_link_libraries(shardstep-server PRIVATE
  shardstep_server shardstep_storage shardstep_program spdlog::spdlog)
