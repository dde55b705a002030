add_subdirectory(embedding)
add_subdirectory(monitoring)

add_library(shardstep_server STATIC
  coordinator/async_rounds.cc coordinator/checkpoint_scheduler.cc
  coordinator/collective_monitor.cc coordinator/coordinator.cc coordinator/coordinator_status.cc
  coordinator/coordinator_succession.cc
  coordinator/decision_broadcaster.cc coordinator/elastic_rounds.cc coordinator/fixed_rounds.cc
  coordinator/host_survey.cc coordinator/local_rounds.cc coordinator/open_job_rounds.cc
  coordinator/restore_coordinator.cc coordinator/save_coordinator.cc
  coordinator/snapshot_collector.cc
  coordinator/leases/lease_table.cc coordinator/leases/loop_roster.cc
  coordinator/leases/slot_affinity.cc
  coordinator/stats/run_stats.cc coordinator/stats/step_time_meter.cc
  node/job_admin.cc node/move_holds.cc node/node.cc node/node_commands.cc
  node/node_replicas.cc node/node_status.cc
  optim/chunk_task.cc optim/exact_sum.cc optim/kernels.cc optim/update_rule.cc
  protocol/arrivals.cc protocol/decision.cc protocol/message_checks.cc
  relay/module_relay.cc
  replication/election.cc replication/planner.cc
  shard/backup.cc shard/checkpoint_loader.cc shard/handover.cc shard/parked_copies.cc
  shard/part_mirror.cc shard/part_receiver.cc shard/reducer.cc shard/shard.cc shard/shard_budget.cc
  shard/shard_checkpointer.cc shard/tensor_match.cc
  store/async_store.cc store/backup_links.cc store/fetch_queue.cc store/publish.cc
  store/push_staging.cc store/row_engine.cc store/row_store.cc store/slot_folder.cc
  store/snapshot_staging.cc store/sync_store.cc store/sync_store_replicas.cc store/weight_store.cc)
target_link_libraries(shardstep_server PUBLIC shardstep_checkpoints shardstep_tables hwy::hwy)

add_executable(shardstep-server
  runtime/authenticator.cc runtime/config_file.cc runtime/connection_budget.cc
  runtime/event_loop.cc runtime/flags.cc runtime/log.cc runtime/main.cc runtime/peer_connections.cc)
target_link_libraries(shardstep-server PRIVATE
  shardstep_server shardstep_watch shardstep_http shardstep_program spdlog::spdlog
  nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_include_directories(shardstep-server SYSTEM PRIVATE ${TOMLPLUSPLUS_INCLUDE_DIR})
# It has all of toml++, which the other files need not be compiled with.
set_source_files_properties(runtime/config_file.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Highway includes this file again for each target.
set_source_files_properties(optim/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
