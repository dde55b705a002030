add_library(shardstep_storage STATIC files/data_dir.cc files/files.cc files/safetensors.cc)
target_link_libraries(shardstep_storage PUBLIC shardstep_common PRIVATE nlohmann_json::nlohmann_json)

# A library of its own, so that workers never link RocksDB.
add_library(shardstep_checkpoints STATIC
  checkpoint/catalog.cc checkpoint/checkpoint.cc checkpoint/env_files.cc checkpoint/job_folder.cc
  checkpoint/job_record.cc checkpoint/part_format.cc checkpoint/part_header.cc
  checkpoint/part_reader.cc checkpoint/part_writer.cc checkpoint/redundant_part.cc
  checkpoint/reshard.cc checkpoint/spread.cc checkpoint/table_footer.cc checkpoint/verify.cc
  transfer/part_copy.cc transfer/part_upload.cc transfer/remote_folders.cc transfer/shared_files.cc)
target_link_libraries(shardstep_checkpoints PUBLIC shardstep_storage
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::rocksdb PkgConfig::xxhash)
allow_unity_warnings(shardstep_checkpoints)

add_subdirectory(tool)
