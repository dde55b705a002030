add_library(shardstep_watch STATIC metrics.cc status_json.cc timeline.cc)
target_compile_definitions(shardstep_watch PRIVATE SHARDSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardstep_watch PUBLIC shardstep_common PRIVATE nlohmann_json::nlohmann_json)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
file(READ page.html page)
file(CONFIGURE OUTPUT page.inc CONTENT [[R"page(@page@)page"]] @ONLY)

# A library of its own, since only the server needs it.
add_library(shardstep_http STATIC http_listener.cc http_server.cc)
target_include_directories(shardstep_http SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(shardstep_http PUBLIC shardstep_watch PRIVATE Boost::headers)
