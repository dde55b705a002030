add_library(shardstep_storage STATIC data_dir.cc files.cc safetensors.cc)
target_link_libraries(shardstep_storage PUBLIC shardstep_common PRIVATE nlohmann_json::nlohmann_json)

# A library of its own, so that workers never link RocksDB.
add_library(shardstep_checkpoints STATIC
  catalog.cc checkpoint.cc env_files.cc job_folder.cc part_format.cc part_header.cc part_reader.cc
  part_writer.cc reshard.cc spread.cc table_footer.cc verify.cc)
target_link_libraries(shardstep_checkpoints PUBLIC shardstep_storage
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::rocksdb PkgConfig::xxhash)
allow_unity_warnings(shardstep_checkpoints)

add_subdirectory(tool)
