add_executable(shardstep-ckpt
  arrays.cc destination_folders.cc diff.cc export.cc import.cc list.cc main.cc numbers.cc
  report.cc reshard.cc selection.cc show.cc verify.cc)
target_link_libraries(shardstep-ckpt PRIVATE
  shardstep_checkpoints shardstep_program nlohmann_json::nlohmann_json PkgConfig::rocksdb)
