add_library(shardstep_storage STATIC data_dir.cc files.cc safetensors.cc)
target_link_libraries(shardstep_storage PUBLIC shardstep_common PRIVATE nlohmann_json::nlohmann_json)
