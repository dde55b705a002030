add_library(shardstep_core STATIC
  client.cc connection.cc gradient_pusher.cc model.cc packer.cc replica.cc session.cc settings.cc
  tensor_view.cc)
target_include_directories(shardstep_core PUBLIC include)
target_link_libraries(shardstep_core PUBLIC shardstep_common PRIVATE PkgConfig::xxhash)
