add_library(shardstep_tables STATIC
  row_kernels.cc row_map.cc row_map_snapshot.cc row_rule.cc scratch_folder.cc snapshot.cc
  spill_database.cc spill_options.cc spill_store.cc table.cc table_set.cc)
target_link_libraries(shardstep_tables PUBLIC shardstep_common PRIVATE hwy::hwy PkgConfig::rocksdb)
# A square root that may set errno keeps its loop from being vectorised.
set_source_files_properties(row_kernels.cc PROPERTIES COMPILE_OPTIONS -fno-math-errno)
allow_unity_warnings(shardstep_tables)
